"""Tables that people type and save: CSV and TSV files, and Excel and OpenDocument workbooks.

A byte-order mark, UTF-16, a space after every separator and quoted line breaks make no difference.
A row with more or fewer cells than the header is refused, and so is an open quote. A formula counts
by its saved result, and an error such as #DIV/0! is an empty cell. Merged cells are filled in
.xlsx, .xlsm and .xls files.
"""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from layerknn.core.errors import Error, Option, some, warn
from layerknn.data.tables.table import (
    MAX_ROW_LENGTH,
    MOST_TITLE_ROWS,
    Needed,
    Number,
    Row,
    Table,
    Text,
    header_position,
    likely_header,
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
_JOINED = (
    "double quotes join lines that look like rows of their own. If they are, put quotes around "
    'each cell that has one, and write those inside it as "". If they are one text, save the '
    "table as a workbook, JSON Lines or Parquet."
)
# A sheet is read as a whole rectangle, at 32 bytes a cell. A large one has to be this full.
_SMALL_AREA, _LEAST_FILLED = 2**22, 0.01
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d{1,7})"[^>]*(?<!/)>')
# The row and the column of its first cell and of its last.
Area = tuple[tuple[int, int], tuple[int, int]]


def delimited(path: Path, needed: Needed, encoding: str | None, exact: bool = False) -> Table:
    """Opens a text file, with the separator under which a header has most `needed` columns.

    With `exact`, the line ends inside its cells stay as they are.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))

    def top(separator: str) -> list[list[str]]:
        rows = islice(_rows(path, encoding, separator), MOST_TITLE_ROWS)
        return [cells if "".join(cells).strip(f" {_SEPARATORS}") else [] for _, cells in rows]

    def merit(rows: list[list[str]]) -> tuple[int, ...]:
        rows = [[cell.strip(' "') for cell in cells] for cells in rows]
        if (best := likely_header(rows, needed)) is None:
            return ()
        named = matches(rows[best], needed)
        alike = sum(len(cells) == len(rows[best]) for cells in rows[best:])
        return named, -best if named else 0, len(rows[best]) > 1, alike

    separator, rows = max(((mark, top(mark)) for mark in _SEPARATORS), key=lambda x: merit(x[1]))
    above = header_position(path, [[cell.strip(' "') for cell in cells] for cells in rows], needed)
    spaced = len(rows[above]) > 1 and all(name.startswith(" ") for name in rows[above][1:])
    separator = separator if len(rows[above]) > 1 else _NO_SEPARATOR
    _, header = next(_rows(path, encoding, separator, spaced, above))

    def body() -> Iterator[Row]:
        last = above + 1
        for number, cells in islice(
            _rows(path, encoding, separator, spaced, above, exact), 1, None
        ):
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
        return without_empty(path, body(), keep_cells=len(header) == 1)

    table = Table(path, [name.strip() for name in header], samples, separator=separator)
    # In one column, a text with line breaks looks the same, unless each line is meant as a text.
    if len(header) > 1 or path.suffix.lower() == ".txt":
        _refuse_stray_quotes(table, separator)
    return table


def _rows(
    path: Path,
    encoding: str | None,
    separator: str,
    spaced: bool = False,
    above: int | None = None,
    exact: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Every row, whatever its quotes. With `above`, the rows after that many, read strictly."""
    number = length = 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in lines_of(path, encoding, exact):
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


def _refuse_stray_quotes(table: Table, separator: str) -> None:
    """Refuses a table in which every cell with line breaks looks like rows that quotes have joined.

    Lines of prose may have as many commas as a row. So most of them must also have an id, a label
    or a number where other rows do. One cell that is plainly a text shows that quotes are meant.
    """
    joined: dict[int, tuple[int, list[list[str]]]] = {}
    for number, cells in table:
        if "\n" in (text := separator.join(cells)):
            lines = [line.split(separator) for line in text.split("\n") if line.strip()]
            if len(lines) < 2 or any(len(line) != len(cells) for line in lines):
                return
            joined[number] = next(i for i, cell in enumerate(cells) if "\n" in cell), lines
    usual: set[tuple[int, str]] = set()
    for _, cells in table if joined else ():
        if len(usual) < _MOST_REMEMBERED:
            usual.update((i, _form(x)) for i, x in enumerate(cells) if len(x) <= _LONGEST_LABEL)

    def are_rows(broken: int, lines: list[list[str]]) -> bool:
        others = [i for i in range(len(table.header)) if i != broken]
        alike = (sum((i, _form(line[i])) in usual for line in lines) for i in others)
        return not others or 2 * max(alike) > len(lines)

    if joined and all(are_rows(*found) for found in joined.values()):
        raise table.error(min(joined), _JOINED)


def _form(cell: str) -> str:
    """The same for two ids or numbers of one kind."""
    return re.sub(r"\w+", lambda word: word[0] if word[0].isalpha() else "0", cell.strip())


def workbook(path: Path, needed: Needed, sheet: str | None) -> Table:
    """Opens `sheet`, or else the only one with the needed columns."""
    try:
        _refuse_far_cells(path)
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
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"Cannot read {path} as a workbook ({error}). Save it again.") from error
    tops = {
        name: [list(map(_text, cells)) for cells in rows[:MOST_TITLE_ROWS]]
        for name, rows in sheets.items()
        if rows
    }
    scores = {name: max(matches(cells, needed) for cells in top) for name, top in tops.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise Error(
            f"{path} has the sheets {some(best, 12)}. Choose one with ", Option("sheet"), "."
        )
    if len(tops) > 1:
        warn(f'{path}: only the sheet "{best[0]}" is read. See ', Option("sheet"), ".")
    above = header_position(path, tops[best[0]] if best else [], needed)
    _fill(sheets[best[0]], (area for area in merged[best[0]] if area[0][0] > above))
    header, *body = sheets[best[0]][above:]

    def numbered() -> Iterator[Row]:
        return ((number, list(map(_text, cells))) for number, cells in enumerate(body, above + 2))

    names = [_text(name).strip() for name in header]
    return Table(path, names, lambda: without_empty(path, numbered()))


def _refuse_far_cells(path: Path) -> None:
    """Refuses an .xlsx file in which a stray cell makes a sheet huge, before that takes memory."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for name in (x for x in archive.namelist() if re.search(r"worksheets/[^/]+\.xml$", x)):
            count, last, widest = 0, 0, b""
            with archive.open(name) as file:
                # The few cells that lie across two pieces are not counted.
                while piece := file.read(2**24):
                    cells = _FILLED_CELL.findall(piece)
                    count += len(cells)
                    last = max([last, *(int(row) for _, row in cells[-1:])])
                    widest = max({widest, *(x for x, _ in cells)}, key=lambda x: (len(x), x))
            width = sum((letter - 64) * 26**i for i, letter in enumerate(reversed(widest)))
            if last * width > max(_SMALL_AREA, count / _LEAST_FILLED):
                raise Error(
                    f"{path} has a sheet that reaches to row {last:,} and column "
                    f"{widest.decode()}, with only {count:,} filled cells. Delete the stray cells "
                    "outside the table."
                )


def _fill(rows: list[list[Any]], merged: Iterable[Area]) -> None:
    """Gives a merged cell's value to each of its rows that is not empty. Only the first has it."""
    for (top, column), (bottom, _) in merged:
        for cells in rows[top + 1 : bottom + 1]:
            if column < len(cells) and any(cell != "" for cell in cells):
                cells[column] = rows[top][column]


def _text(cell: Any) -> str:
    """A cell's value, without its number format. A spreadsheet keeps 7 as 7.0.

    People also type numbers and "NA" into cells of text, so only digits are a text on purpose.
    """
    if isinstance(cell, str) and cell.isdecimal():
        return Text(cell)
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else Number(cell)
    return "" if cell is None else str(cell)
