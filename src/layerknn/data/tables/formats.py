"""Reads a table file as a header and a stream of rows, with each cell as it was typed."""

from collections.abc import Iterable
from pathlib import Path

from layerknn.core.errors import Error, some
from layerknn.core.wording import loose
from layerknn.data.settings import refuse_given
from layerknn.data.tables import delimited, typed, workbooks
from layerknn.data.tables.table import Number, Table

__all__ = ["DELIMITED", "SUFFIXES", "WORKBOOKS", "Number", "Table", "loose", "open_table"]

DELIMITED = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*DELIMITED, *WORKBOOKS, *JSON_LINES, ".parquet")


def open_table(
    path: Path,
    needed: Iterable[Iterable[str]],
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """The header is the first row with the most `needed` columns, each under any of its names."""
    columns, suffix = [set(map(loose, names)) for names in needed], path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Error(f"Cannot tell the format of {path}. A table ends in {some(SUFFIXES, 20)}.")
    unused = ["sheet"] * (suffix not in WORKBOOKS)
    unused += ["encoding"] * (suffix not in DELIMITED + JSON_LINES)
    refuse_given({"sheet": sheet, "encoding": encoding}, unused, f"on a {suffix} file")
    if suffix in DELIMITED:
        return delimited.read(path, columns, encoding)
    if suffix in WORKBOOKS:
        return workbooks.read(path, columns, sheet)
    if suffix in JSON_LINES:
        return typed.json_lines(path, encoding)
    return typed.parquet(path)
