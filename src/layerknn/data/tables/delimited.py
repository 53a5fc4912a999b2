"""CSV and TSV files."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from layerknn.data.tables.lines import MAX_ROW_LENGTH, lines_of
from layerknn.data.tables.quotes import watching_quotes
from layerknn.data.tables.table import (
    MOST_TITLE_ROWS,
    Needed,
    Row,
    Table,
    header_position,
    matches,
    row_error,
    without_empty,
)

# Commas come last, since they are also the punctuation of names such as "Weight, kg".
_SEPARATORS = "\t;|,"
# For a single column, whose commas are text. Decoded lines cannot hold half of a surrogate pair.
_NO_SEPARATOR = "\ud800"
_TOO_LONG = "it has more cells than the header. Put double quotes around a cell with a separator."
_TOO_SHORT = "it has fewer cells than the header. Complete it, delete it, or quote its line break."
_UNCLOSED = (
    "it has a double quote that is not closed, or text after a closing one. Put double quotes "
    'around the whole cell, and write those inside it as "".'
)


def read(path: Path, needed: Needed, encoding: str | None) -> Table:
    """The separator is the one under which a header has the most of the `needed` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))

    def top(separator: str) -> list[list[str]]:
        rows = islice(_rows(path, encoding, separator), MOST_TITLE_ROWS)
        return [cells if "".join(cells).strip(f" {_SEPARATORS}") else [] for _, cells in rows]

    def merit(rows: list[list[str]]) -> tuple[int, ...]:
        named = [matches((cell.strip(' "') for cell in cells), needed) for cells in rows]
        filled = (i for i, cells in enumerate(rows) if cells)
        if (best := max(filled, key=named.__getitem__, default=None)) is None:
            return ()
        alike = sum(len(cells) == len(rows[best]) for cells in rows[best:])
        return named[best], -best, len(rows[best]) > 1, alike

    separator, rows = max(((mark, top(mark)) for mark in _SEPARATORS), key=lambda x: merit(x[1]))
    above = header_position(path, [[cell.strip(' "') for cell in cells] for cells in rows], needed)
    spaced = len(rows[above]) > 1 and all(name.startswith(" ") for name in rows[above][1:])
    separator = separator if len(rows[above]) > 1 else _NO_SEPARATOR
    _, header = next(_rows(path, encoding, separator, spaced, above))

    def body() -> Iterator[Row]:
        last = above + 1
        for number, cells in islice(_rows(path, encoding, separator, spaced, above), 1, None):
            if not cells:
                continue
            # Blank lines count as empty rows only if a row follows them.
            yield from ((blank, []) for blank in range(last + 1, number))
            last = number
            if "".join(cells[len(header) :]).strip():
                raise row_error(path, number, _TOO_LONG)
            if len(cells) < len(header) and "".join(cells).strip():
                raise row_error(path, number, _TOO_SHORT)
            yield number, cells[: len(header)]

    def samples() -> Iterator[Row]:
        # In a single column, "" is how a program writes an empty cell.
        kept = without_empty(path, body(), keep_cells=len(header) == 1)
        return watching_quotes(path, kept, separator)

    return Table(path, [name.strip() for name in header], samples)


def _rows(
    path: Path, encoding: str | None, separator: str, spaced: bool = False, above: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Every row, whatever its quotes. With `above`, the rows after that many, read strictly."""
    number = length = 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in lines_of(path, encoding):
            if (length := length + len(line)) > MAX_ROW_LENGTH:
                raise row_error(path, number + 1, f"it is over the limit of 16 MB, or {_UNCLOSED}")
            yield line

    source, strict = lines(), above is not None
    number = sum(1 for _ in islice(csv.reader(source, delimiter=separator), above or 0))
    try:
        for cells in csv.reader(
            source, delimiter=separator, skipinitialspace=spaced, strict=strict
        ):
            number, length = number + 1, 0
            yield number, cells
    except csv.Error as error:
        raise row_error(path, number + 1, _UNCLOSED) from error
