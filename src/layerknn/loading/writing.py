"""Writes tables that a spreadsheet or a program can read back."""

import csv
import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from layerknn.errors import Error
from layerknn.files import replacing

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_PARQUET_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "f": "DOUBLE"}
_PARQUET_LISTS = {"prediction_set": "BIGINT[]", "prediction_set_names": "VARCHAR[]"}


def write(frames: Iterable["pd.DataFrame"], path: Path) -> None:
    """Streams the rows of `frames` to a file, in the format that its name says."""
    with replacing(path) as partial:
        _write(frames, partial, path.suffix.lower())


def guarded(text: str) -> str:
    """`text` with an apostrophe before it, if a spreadsheet could take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    """Undoes `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def records(frames: Iterable["pd.DataFrame"]) -> Iterator[dict[str, Any]]:
    """The rows of `frames`, as plain Python values."""
    for frame in frames:
        for values in zip(*(frame[name].tolist() for name in frame), strict=True):
            yield dict(zip(frame.columns, values, strict=True))


def _write(frames: Iterable["pd.DataFrame"], path: Path, suffix: str) -> None:
    if suffix == ".parquet":
        _parquet(iter(frames), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(f"{json.dumps(finite(record))}\n" for record in records(frames))
        else:
            delimited(frames, file, "\t" if suffix == ".tsv" else ",")


def delimited(frames: Iterable["pd.DataFrame"], file: IO[str], separator: str) -> None:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    for index, record in enumerate(records(frames)):
        if not index:
            writer.writerow(record)
        writer.writerow(map(_cell, record.values()))


def _parquet(frames: Iterator["pd.DataFrame"], path: Path) -> None:
    """DuckDB converts a file of JSON lines, so the rows are never all in memory."""
    import duckdb

    from layerknn.loading.tables.duck import database, literal

    first = next(frames)
    types = {
        str(name): _PARQUET_LISTS.get(str(name)) or _PARQUET_TYPES.get(dtype.kind, "VARCHAR")
        for name, dtype in first.dtypes.items()
    }
    with tempfile.TemporaryDirectory() as folder, database() as connection:
        lines = Path(folder) / "rows"
        _write(chain([first], frames), lines, ".jsonl")
        rows = "FROM read_json($lines, format = 'newline_delimited', columns = $types)"
        arguments = {"lines": literal(lines), "types": types, "path": str(path.absolute())}
        try:
            connection.execute(f"COPY ({rows}) TO $path (FORMAT parquet)", arguments)
        except duckdb.Error as error:
            raise Error(f"Cannot write the Parquet file: {error}") from error


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    # Before Python 3.13, the writer does not quote a carriage return unless it ends lines.
    return guarded(value.replace("\r", "\n")) if isinstance(value, str) else value


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
