"""Excel and OpenDocument workbooks."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from layerknn.core.errors import Error, some, warn
from layerknn.data.tables.table import (
    MOST_TITLE_ROWS,
    Needed,
    Number,
    Row,
    Table,
    header_position,
    matches,
    without_empty,
)

# The row and the column of its first cell and of its last.
Area = tuple[tuple[int, int], tuple[int, int]]


def read(path: Path, needed: Needed, sheet: str | None) -> Table:
    """`sheet`, or else the only one with the needed columns."""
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
