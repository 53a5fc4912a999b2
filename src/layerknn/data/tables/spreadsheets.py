"""Tables that people type and save: CSV and TSV files, and Excel and OpenDocument workbooks."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from layerknn.core.errors import Error, some, warn
from layerknn.data.tables.table import (
    MAX_ROW_LENGTH,
    MOST_TITLE_ROWS,
    Needed,
    Number,
    Row,
    Table,
    header_position,
    lines_of,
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
_MOST_REMEMBERED = 100_000
_LONGEST_LABEL = 200
# The row and the column of its first cell and of its last.
Area = tuple[tuple[int, int], tuple[int, int]]


def delimited(path: Path, needed: Needed, encoding: str | None) -> Table:
    """Opens a text file, with the separator under which a header has most `needed` columns."""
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
        return _watching_quotes(path, kept, separator)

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


def _watching_quotes(path: Path, rows: Iterator[Row], separator: str) -> Iterator[Row]:
    """Passes `rows` on, and then warns of those whose lines each look like a row.

    Lines of prose look like rows of one column, or of two with a comma. In such a `.csv` file, what
    would be their labels must also occur in that column.
    """
    is_csv = path.suffix.lower() == ".csv"
    suspects: dict[int, set[tuple[int, str]]] = {}
    labels_seen: set[tuple[int, str]] = set()
    for number, cells in rows:
        by_labels = is_csv and separator == "," and len(cells) == 2
        if by_labels and len(labels_seen) < _MOST_REMEMBERED:
            labels_seen.update(
                (i, x.strip()) for i, x in enumerate(cells) if len(x) <= _LONGEST_LABEL
            )
        text = separator.join(cells)
        if "\n" in text and not (is_csv and len(cells) == 1):
            lines = [line.split(separator) for line in text.split("\n") if line]
            if len(lines) > 1 and all(len(line) == len(cells) for line in lines):
                other = int("\n" in cells[0])
                suspects[number] = {(other, line[other].strip()) for line in lines if by_labels}
        yield number, cells
    if merged := [number for number, labels in suspects.items() if labels <= labels_seen]:
        warn(
            f"{path}, row {some(merged)}: double quotes join lines that look like rows of their "
            'own. If they are, put quotes around each such cell, and write those inside it as "".'
        )


def workbook(path: Path, needed: Needed, sheet: str | None) -> Table:
    """Opens `sheet`, or else the only one with the needed columns."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet not in (None, *book.sheet_names):
                raise Error(f'{path} has no sheet "{sheet}". It has {some(book.sheet_names, 12)}.')
            # A hidden column holds the choices of a list, as in the workbooks that layerknn writes.
            shown = [
                x.name
                for x in book.sheets_metadata
                if x.visible == SheetVisibleEnum.Visible or book.get_sheet_by_name(x.name).width > 1
            ]
            sheets, merged = {}, {}
            for name in [sheet] if sheet else shown or book.sheet_names:
                found = book.get_sheet_by_name(name)
                sheets[name] = found.to_python(skip_empty_area=False)
                merged[name] = found.merged_cell_ranges or []
    except CalamineError as error:
        raise Error(f"Cannot read {path} as a workbook ({error}). Save it again.") from error
    tops = {
        name: [list(map(_text, cells)) for cells in rows[:MOST_TITLE_ROWS]]
        for name, rows in sheets.items()
        if rows
    }
    scores = {name: max(matches(cells, needed) for cells in top) for name, top in tops.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise Error(f"{path} has the sheets {some(best, 12)}. Choose one with --sheet.")
    if len(tops) > 1:
        warn(f'{path}: only the sheet "{best[0]}" is read. See --sheet.')
    above = header_position(path, tops[best[0]] if best else [], needed)
    _fill(sheets[best[0]], (area for area in merged[best[0]] if area[0][0] > above))
    header, *body = sheets[best[0]][above:]

    def numbered() -> Iterator[Row]:
        return ((number, list(map(_text, cells))) for number, cells in enumerate(body, above + 2))

    names = [_text(name).strip() for name in header]
    return Table(path, names, lambda: without_empty(path, numbered()))


def _fill(rows: list[list[Any]], merged: Iterable[Area]) -> None:
    """Gives a merged cell's value to each of its rows that is not empty. Only the first has it."""
    for (top, column), (bottom, _) in merged:
        for cells in rows[top + 1 : bottom + 1]:
            if column < len(cells) and any(cell != "" for cell in cells):
                cells[column] = rows[top][column]


def _text(cell: Any) -> str:
    """A cell's value, without its number format. A spreadsheet keeps 7 as 7.0."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else Number(cell)
    return "" if cell is None else str(cell)
