"""Reads a table file as a header and a stream of rows, with each cell as it was typed."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from layerknn.cli.settings import refuse_given
from layerknn.cli.tables import delimited, records, workbooks
from layerknn.cli.tables.table import Table, loose
from layerknn.errors import Error, some

__all__ = ["DELIMITED", "SUFFIXES", "WORKBOOKS", "Table", "loose", "open_table"]

DELIMITED = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*DELIMITED, *WORKBOOKS, *JSON_LINES, ".parquet")


@contextmanager
def open_table(
    path: Path,
    needed: Iterable[Iterable[str]],
    encoding: str | None = None,
    sheet: str | None = None,
) -> Iterator[Table]:
    """The header is the first row with the most `needed` columns, each under any of its names."""
    columns, suffix = [set(map(loose, names)) for names in needed], path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Error(f"Cannot tell the format of {path}. A table ends in {some(SUFFIXES, 20)}.")
    unused = ["sheet"] * (suffix not in WORKBOOKS)
    unused += ["encoding"] * (suffix not in DELIMITED + JSON_LINES)
    refuse_given({"sheet": sheet, "encoding": encoding}, unused, f"on a {suffix} file")
    if suffix in DELIMITED:
        with tempfile.TemporaryDirectory() as folder:
            yield delimited.read(path, columns, encoding, Path(folder) / "rows")
    elif suffix in WORKBOOKS:
        yield workbooks.read(path, columns, sheet)
    elif suffix in JSON_LINES:
        yield records.json_lines(path, encoding)
    else:
        yield records.parquet(path)
