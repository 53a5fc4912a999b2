"""Writes tables that a spreadsheet or a program can read back."""

import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import clear_frames
from typing import IO, TYPE_CHECKING, Any

from layerknn.core.errors import Error
from layerknn.core.files import replacing
from layerknn.data.tables.table import DELIMITED, WORKBOOKS, Row, Table

if TYPE_CHECKING:
    import pandas as pd

ColumnChoices = Mapping[str, Sequence[str]]
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")
SHEET_ROWS, CELL_LENGTH = 1_048_576, 32_767
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
# The columns by which reviews, verdicts, labels and findings are known as files of layerknn.
_OWN = (
    {"record", "prediction"},
    {"prediction", "error_probability"},
    {"by", "error_probability"},
    {"duplicate_group"},
)
_OF_A_REVIEW = ("record", "time", "prediction", "second_opinion", "reviewer", "answered")
# XlsxWriter writes control characters as codes like _x000D_, and escapes such codes in a text. It
# gets that wrong where two share an underscore, and in a text that looks like its own markup.
_CODE = r"(_x[0-9a-fA-F]{4}_|[\x00-\x08\x0b-\x1f\ufffe\uffff])"
_MISWRITTEN = re.compile(rf"_x[0-9a-fA-F]{{4}}{_CODE}|\A<r>(?=.*</r>\Z).*{_CODE}", re.DOTALL)


def write(
    frames: Iterable["pd.DataFrame"], path: Path, choices: ColumnChoices | None = None
) -> None:
    """Streams the rows of `frames` to a file, in the format that its name says.

    `choices` makes it a sheet for people to fill in. It gives some columns' possible values, which
    a workbook offers in a list.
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
            # With the mark by which Excel knows UTF-8.
            with partial.open("w", encoding="utf-8-sig", newline="") as file:
                delimited(frames, file, "\t" if suffix == ".tsv" else ",")


def guarded(text: str) -> str:
    """`text` with an apostrophe before it, if a spreadsheet could take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    """Undoes `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def restorer(path: Path) -> Callable[[str], str]:
    """What gives back the texts that were written to a file of this format."""
    return unguarded if path.suffix.lower() in DELIMITED + WORKBOOKS else str


def restored(table: Table) -> Table:
    """A table that layerknn wrote, as data. In anyone else's, an apostrophe is text.

    What a table of reviews says about its inputs is none of their features.
    """
    header = list(table.header)
    # Where an input has a column of the same name, the review's has a prefix.
    about = [f"review_{x}" if f"review_{x}" in header else x for x in _OF_A_REVIEW]
    if set(about) <= set(header):
        table = replace(table, index=[*table.index, *map(header.index, about)])
    is_own = any(names <= set(header) for names in _OWN)
    if not is_own or restorer(table.path) is str:
        return table

    def rows() -> Iterator[Row]:
        return ((number, list(map(unguarded, cells))) for number, cells in table)

    return replace(table, header=list(map(unguarded, header)), _rows=rows)


def records(frames: Iterable["pd.DataFrame"]) -> Iterator[dict[str, Any]]:
    """The rows of `frames`, as plain Python values."""
    for frame in frames:
        for values in zip(*(frame[name].tolist() for name in frame), strict=True):
            yield dict(zip(frame.columns, values, strict=True))


def delimited(frames: Iterable["pd.DataFrame"], file: IO[str], separator: str) -> None:
    """Before Python 3.13, the csv module would leave a carriage return without quotes."""
    for row in _rows(frames):
        file.write((separator.join(_cell(value, separator) for value in row) or '""') + "\n")


def _rows(frames: Iterable["pd.DataFrame"]) -> Iterator[Iterable[Any]]:
    """The header, even of an empty frame, and then the rows."""
    for index, frame in enumerate(frames):
        if not index:
            yield map(str, frame.columns)
        yield from (map(_whole, record.values()) for record in records([frame]))


def _whole(value: Any) -> Any:
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise Error(
            f"The text {value!r:.60} has half of a surrogate pair, which is no character. Write a "
            ".jsonl file instead."
        )
    return value


def _workbook(frames: Iterable["pd.DataFrame"], path: Path, choices: ColumnChoices) -> None:
    import xlsxwriter

    # After a failure, XlsxWriter leaves its archive open, and files with the rows behind.
    packed = io.BytesIO()
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        book = xlsxwriter.Workbook(packed, {"constant_memory": True, "tmpdir": scratch})
        _fill(book, _rows(frames), choices)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            # This closes the archive now. Collected after `packed`, it would print a traceback.
            clear_frames(error.args[0].__traceback__)
            raise error.args[0] from None
    path.write_bytes(packed.getvalue())


def _fill(book: Any, rows: Iterator[Iterable[Any]], choices: ColumnChoices) -> None:
    sheet = book.add_worksheet()
    bold, as_typed = book.add_format({"bold": True}), book.add_format({"num_format": "@"})
    sheet.freeze_panes(1, 0)
    for column, name in enumerate(next(rows, ())):
        width = 60 if name.startswith(("text", "path")) else len(name) + 10
        sheet.set_column(column, column, width, as_typed if name in choices else None)
        _write_text(sheet, 0, column, name, bold)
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
                _write_text(sheet, number, column, value)


def _offer(hidden: Any, values: Sequence[str], sheet: Any, column: int) -> None:
    """Gives a column a list to choose from. Only a short list could do without a sheet."""
    hidden.hide()
    for number, value in enumerate(values):
        _write_text(hidden, number, 0, value)
    source = f"={hidden.name}!$A$1:$A${len(values)}"
    rule = {"validate": "list", "source": source, "error_type": "warning"}
    sheet.data_validation(1, column, SHEET_ROWS - 1, column, rule)


def _write_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> None:
    """As a text, so that none becomes a formula or a link, and 007 stays 007."""
    text = text if unguarded(text) == text else guarded(text)
    if len(text.encode("utf-16-le")) > 2 * CELL_LENGTH or _MISWRITTEN.search(text):
        raise Error(
            f"A workbook cannot hold the text {text!r:.60} of row {row + 1}: a cell has at most "
            f"{CELL_LENGTH:,} characters, and not every code like _x0041_. Write a .csv file "
            "instead."
        )
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would copy a text of this form into the file as markup.
        sheet.write_rich_string(row, column, "<", text[1:-1], ">", *style)
    else:
        sheet.write_string(row, column, text, *style)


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


def _cell(value: Any, separator: str) -> str:
    if isinstance(value, list):
        text = json.dumps(value, ensure_ascii=False)
    elif value is None or (isinstance(value, float) and math.isnan(value)):
        text = ""
    else:
        text = guarded(value) if isinstance(value, str) else str(value)
    is_plain = not any(mark in text for mark in (separator, '"', "\n", "\r", "\ufeff"))
    return text if is_plain else '"' + text.replace('"', '""') + '"'


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
