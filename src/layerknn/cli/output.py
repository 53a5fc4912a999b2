"""Writes results: as tables for people, as JSON for scripts, and to files."""

import csv
import json
import math
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from layerknn.cli.messages import printable
from layerknn.errors import Error
from layerknn.files import replacing

if TYPE_CHECKING:
    import pandas as pd

Record = Mapping[str, Any]
SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")

_STDOUT = "layerknn.stdout"
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_PARQUET_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "f": "DOUBLE"}
_PARQUET_LISTS = {"prediction_set": "BIGINT[]", "prediction_set_names": "VARCHAR[]"}


@contextmanager
def reserved() -> Iterator[None]:
    """Sends to standard error whatever other code prints, such as the user's model."""
    click.get_current_context().meta[_STDOUT] = sys.stdout
    with redirect_stdout(sys.stderr):
        yield


def guarded(text: str) -> str:
    """`text` with an apostrophe before it, if a spreadsheet could take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    """Undoes `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def size(count: float) -> str:
    """A number of bytes, such as `3.2 MB`."""
    power = min(int(math.log(max(count, 1), 1000)), 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count:.0f} B"


def show(result: Any, as_json: bool, *lines: str) -> None:
    """Prints `result` as JSON, or else `lines`."""
    text = json.dumps(_finite(result), indent=2) if as_json else printable("\n".join(lines))
    click.echo(text, _stdout())


def table(rows: Sequence[Record]) -> str:
    """Aligned columns under their names, with numbers on the right."""
    columns = []
    for name in rows[0]:
        cells = [name, *(_shown(row[name]) for row in rows)]
        align = str.rjust if type(rows[0][name]) in (int, float) else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def records(frames: Iterable["pd.DataFrame"]) -> Iterator[dict[str, Any]]:
    """The rows of `frames`, as plain Python values."""
    for frame in frames:
        for values in zip(*(frame[name].tolist() for name in frame), strict=True):
            yield dict(zip(frame.columns, values, strict=True))


def deliver(frames: Iterable["pd.DataFrame"], out: Path | None, as_json: bool) -> bool:
    """Streams all rows to `out`, or else to standard output unless a person is reading it.

    Returns whether standard output is still free for a summary.
    """
    stdout = _stdout()
    if out is not None:
        with replacing(out) as partial:
            _write(frames, partial, out.suffix.lower())
    elif as_json:
        for index, record in enumerate(records(frames)):
            stdout.write(f"{',' if index else '['}\n{json.dumps(_finite(record))}")
        stdout.write("\n]\n")
    elif stdout.isatty():
        for _ in frames:
            pass
    else:
        with redirect_stdout(stdout):
            pipe = click.open_file("-", "w", encoding="utf-8")
        with pipe:
            _delimited(frames, pipe, ",")
            pipe.flush()
    return out is not None or (not as_json and stdout.isatty())


def _stdout() -> IO[str]:
    return click.get_current_context().meta[_STDOUT]


def _write(frames: Iterable["pd.DataFrame"], path: Path, suffix: str) -> None:
    if suffix == ".parquet":
        _parquet(iter(frames), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(f"{json.dumps(_finite(record))}\n" for record in records(frames))
        else:
            _delimited(frames, file, "\t" if suffix == ".tsv" else ",")


def _delimited(frames: Iterable["pd.DataFrame"], file: IO[str], separator: str) -> None:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    for index, record in enumerate(records(frames)):
        if not index:
            writer.writerow(record)
        writer.writerow(map(_cell, record.values()))


def _parquet(frames: Iterator["pd.DataFrame"], path: Path) -> None:
    """DuckDB converts a file of JSON lines, so the rows are never all in memory."""
    import duckdb

    from layerknn.cli.tables.duck import database, literal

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


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3f}"
    return " ".join(str(value).split())


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
