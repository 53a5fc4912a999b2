"""CSV and TSV files.

DuckDB's sniffer sees only the header of a CSV file. Shown the rows of a broken file, it skips some
or reads each as one cell, where a strict read with the header's dialect names the broken row.
"""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from layerknn.cli.tables.duck import literal, query
from layerknn.cli.tables.lines import lines_of
from layerknn.cli.tables.quotes import watching_quotes
from layerknn.cli.tables.table import (
    MOST_TITLE_ROWS,
    Needed,
    Row,
    Table,
    header_position,
    matches,
    row_error,
    without_empty,
)
from layerknn.errors import Error

MAX_ROW_BYTES = 2**24

# The null string never occurs, so an empty cell is "" and only a missing one is NULL.
_DIALECT = """header = false, skip = 0, quote = '"', escape = '"', comment = '', nullstr = chr(1)"""
_NO_SEPARATOR = "\x1f"
_OPEN_CELL = re.compile(r'(?:^|[,;|\t]) ?"(?:[^"]|"")*+\Z')
_BARE_COMMA = re.compile(r'(?<!"),(?!")')
_END = "\x02"
_TOO_LONG = "it has more cells than the header. Put double quotes around a cell with a separator."
_TOO_SHORT = "it has fewer cells than the header. Complete it, delete it, or quote its line break."
_UNCLOSED = (
    "it has a double quote that is not closed, or text after a closing one. Put double quotes "
    'around the whole cell, and write those inside it as "".'
)
_CAUSES = {
    "Expected Number of Columns": _TOO_LONG,
    "unterminated quote": _UNCLOSED,
    "Maximum line size": f"it is over the limit of {MAX_ROW_BYTES >> 20} MB. Shorten it.",
}


def read(path: Path, needed: Needed, encoding: str | None, copy: Path) -> Table:
    """`copy` is a file to work in, which must last as long as the table."""
    lines = lines_of(path, encoding)
    top = [_whole_row(line, lines) for line in islice(lines, MOST_TITLE_ROWS)]
    above = header_position(path, list(map(_possible_cells, top)), needed)
    heading, lines = top[above], chain(io.StringIO("".join(top[above + 1 :])), lines)
    if _is_open(heading):
        raise row_error(path, above + 1, _UNCLOSED)
    # The sniffer favours commas, which are also the punctuation of names such as "Weight, kg".
    separator, header = max(
        (_split(path, heading, shown, copy) for shown in (_BARE_COMMA.sub(" ", heading), heading)),
        key=lambda split: matches(split[1], needed),
    )
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])

    # DuckDB takes UTF-8 with one kind of line end, and skips blank lines without counting them.
    blank = set()
    with copy.open("w", encoding="utf-8", newline="") as file:
        for position, line in enumerate(lines):
            file.write(line)
            if line == "\n":
                blank.add(position)
        file.write(f"\n{_END}\n")
    sql = f"""FROM read_csv(?, delim = ?, columns = ?, max_line_size = ?, auto_detect = false,
        strict_mode = true, null_padding = true, parallel = false, {_DIALECT})"""
    # One more column takes a separator at the end of a row.
    columns = {f"c{index}": "VARCHAR" for index in range(len(header) + 1)}
    arguments = [literal(copy), separator, columns, MAX_ROW_BYTES]

    def rows() -> Iterator[Row]:
        line, number = 0, above + 1
        found = _records(path, sql, arguments, above + 1)
        for *cells, surplus in found:
            if cells[0] == _END:
                return
            while line in blank:
                line, number = line + 1, number + 1
                yield number, []
            text = "".join(filter(None, cells))
            line, number = line + 1 + text.count("\n"), number + 1
            if surplus and surplus.strip():
                raise row_error(path, number, _TOO_LONG)
            if cells[-1] is not None:
                yield number, [cell.removeprefix(" ") for cell in cells] if spaced else cells
            elif text.strip():
                raise row_error(path, number, _TOO_SHORT if next(found, None) else _UNCLOSED)
            else:
                yield number, []
        # An open quote swallows the rest of the file without an error, and the end mark with it.
        raise row_error(path, number + 1, _UNCLOSED)

    def samples() -> Iterator[Row]:
        # In a single column, "" is how a program writes an empty cell.
        kept = without_empty(path, rows(), keep_cells=len(header) == 1)
        return watching_quotes(path, kept, separator)

    return Table(path, [name.strip() for name in header], samples)


def _is_open(row: str) -> bool:
    return row.count('"') % 2 == 1 and bool(_OPEN_CELL.search(row))


def _whole_row(row: str, lines: Iterator[str]) -> str:
    """A line, with those that its quoted line breaks join to it."""
    for _ in range(MOST_TITLE_ROWS):
        if not _is_open(row):
            break
        row += next(lines, "")
    return row


def _possible_cells(line: str) -> list[str]:
    """The cells of a line under each separator, before the file's own is known."""
    if not line.strip('",;|\t \n'):
        return []
    return [cell.strip().strip('"') for mark in '",;|\t' for cell in line.split(mark)]


def _split(path: Path, heading: str, shown: str, copy: Path) -> tuple[str, Sequence[str]]:
    """The separator that DuckDB finds in `shown`, and the names that it makes of `heading`."""
    source = f"(?, all_varchar = true, {_DIALECT}"
    copy.write_text(shown, "utf-8", newline="")
    [(separator,)] = query(path, f"SELECT Delimiter FROM sniff_csv{source})", [literal(copy)])
    copy.write_text(heading, "utf-8", newline="")
    header = next(query(path, f"FROM read_csv{source}, delim = ?)", [literal(copy), separator]))
    # A single column's commas are text.
    return separator if len(header) > 1 else _NO_SEPARATOR, header


def _records(path: Path, sql: str, arguments: list[Any], above: int) -> Iterator[tuple[Any, ...]]:
    try:
        yield from query(path, sql, arguments)
    except Error as error:
        said = str(error.__cause__)
        line = re.search(r"CSV Error on Line: (\d+)", said)
        cause = next((cause for sign, cause in _CAUSES.items() if sign in said), None)
        if line and cause:
            raise row_error(path, above + int(line[1]), cause) from error
        raise
