"""Writes tables that a spreadsheet or a program can read back."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from layerknn.core.errors import Error, warn
from layerknn.core.files import replacing

if TYPE_CHECKING:
    import pandas as pd

Choices = Mapping[str, Sequence[str]]
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
SHEET_ROWS, CELL_LENGTH = 1_048_576, 32_767
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def write(frames: Iterable["pd.DataFrame"], path: Path, choices: Choices | None = None) -> None:
    """Streams the rows of `frames` to a file, in the format that its name says.

    `choices` makes it a sheet for people to fill in. It gives some columns' possible values, which
    a workbook offers in a list. A CSV file then has the mark by which Excel knows UTF-8.
    """
    suffix = path.suffix.lower()
    with replacing(path) as partial:
        if suffix == ".parquet":
            _parquet(iter(frames), partial)
        elif suffix == ".xlsx":
            _workbook(frames, partial, choices or {})
        elif suffix == ".jsonl":
            with partial.open("w", encoding="utf-8", newline="") as file:
                file.writelines(f"{json.dumps(finite(record))}\n" for record in records(frames))
        else:
            encoding = "utf-8" if choices is None else "utf-8-sig"
            with partial.open("w", encoding=encoding, newline="") as file:
                delimited(frames, file, "\t" if suffix == ".tsv" else ",")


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


def delimited(frames: Iterable["pd.DataFrame"], file: IO[str], separator: str) -> None:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in _rows(frames))


def _rows(frames: Iterable["pd.DataFrame"]) -> Iterator[Iterable[Any]]:
    """The header, even of an empty frame, and then the rows."""
    for index, frame in enumerate(frames):
        if not index:
            yield map(str, frame.columns)
        yield from (record.values() for record in records([frame]))


def _workbook(frames: Iterable["pd.DataFrame"], path: Path, choices: Choices) -> None:
    """Texts are written as texts, so none becomes a formula or a link, and 007 stays 007."""
    import xlsxwriter

    with path.open("wb") as file, xlsxwriter.Workbook(file, {"constant_memory": True}) as book:
        sheet, rows = book.add_worksheet(), _rows(frames)
        bold, as_typed = book.add_format({"bold": True}), book.add_format({"num_format": "@"})
        sheet.freeze_panes(1, 0)
        for column, name in enumerate(next(rows, ())):
            width = 60 if name.startswith(("text", "path")) else len(name) + 10
            sheet.set_column(column, column, width, as_typed if name in choices else None)
            sheet.write_string(0, column, _sheet_text(name), bold)
            if choices.get(name):
                _offer(book.add_worksheet(), choices[name], sheet, column)
        for number, row in enumerate(rows, 1):
            if number == SHEET_ROWS:
                raise Error(f"A workbook holds {SHEET_ROWS:,} rows. Write a .csv file instead.")
            for column, value in enumerate(map(finite, row)):
                # A spreadsheet keeps 15 digits of a number.
                if isinstance(value, list) or (isinstance(value, int) and abs(value) >= 10**15):
                    value = json.dumps(value, ensure_ascii=False)
                if not isinstance(value, str):
                    sheet.write(number, column, value)
                elif value:
                    sheet.write_string(number, column, _sheet_text(value))


def _offer(hidden: Any, values: Sequence[str], sheet: Any, column: int) -> None:
    """Gives a column a list to choose from. Only a short list could do without a sheet."""
    hidden.hide()
    for number, value in enumerate(values):
        hidden.write_string(number, 0, _sheet_text(value))
    source = f"={hidden.name}!$A$1:$A${len(values)}"
    rule = {"validate": "list", "source": source, "error_type": "warning"}
    sheet.data_validation(1, column, SHEET_ROWS - 1, column, rule)


def _sheet_text(text: str) -> str:
    if len(text) > CELL_LENGTH:
        warn(f"A workbook's cell holds {CELL_LENGTH:,} characters, so some texts are cut.")
    text = (text if unguarded(text) == text else guarded(text))[:CELL_LENGTH]
    # XlsxWriter would copy a text of this form into the file as markup.
    return f" {text}"[:CELL_LENGTH] if text.startswith("<r>") and text.endswith("</r>") else text


def _parquet(frames: Iterator["pd.DataFrame"], path: Path) -> None:
    """Writes a row group for each frame. The first one settles the columns' types."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    by_kind = {"b": pa.bool_(), "i": pa.int64(), "f": pa.float64()}
    lists = {"prediction_set": pa.list_(pa.int64()), "prediction_set_names": pa.list_(pa.string())}
    first = next(frames)
    schema = pa.schema(
        (str(name), lists.get(str(name), by_kind.get(dtype.kind, pa.string())))
        for name, dtype in first.dtypes.items()
    )

    def column(values: list[Any], kind: Any) -> Any:
        if kind == pa.string():
            values = [x if isinstance(x, str | None) else json.dumps(x) for x in values]
        return pa.array(values, kind)

    try:
        with path.open("wb") as file, ParquetWriter(file, schema) as writer:
            for frame in chain([first], frames):
                values = (finite(frame[name].tolist()) for name in first)
                writer.write_table(pa.table(list(map(column, values, schema.types)), schema=schema))
    except (pa.ArrowException, UnicodeError) as error:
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
