"""Reads a table file as a header and a stream of rows, with every cell as the text that was typed.

DuckDB's sniffer sees only the header of a CSV file. Shown the rows of a broken file, it skips some
or reads each as one cell, where a strict read with the header's dialect names the broken row.
"""

import glob
import json
import re
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import duckdb
from python_calamine import CalamineError, CalamineWorkbook

from layerknn.cli.messages import warn
from layerknn.errors import Error, some

DELIMITED = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*DELIMITED, *WORKBOOKS, *JSON_LINES, ".parquet")
MOST_TITLE_ROWS = 100
MAX_ROW_BYTES = 2**24

# The null string never occurs, so an empty cell is "" and only a missing one is NULL.
_DIALECT = """header = false, skip = 0, quote = '"', escape = '"', comment = '', nullstr = chr(1)"""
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

# A row's number as a spreadsheet shows it, and its cells.
Row = tuple[int, Sequence[str]]


def loose(name: str) -> str:
    """`name` without the differences that people overlook: letter case, spaces and underscores."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded)


@dataclass(frozen=True)
class Table:
    """Iterates the rows that are not empty. It can be read any number of times."""

    path: Path
    header: Sequence[str]
    _rows: Callable[[], Iterable[Row]]

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self._rows() if any(map(str.strip, row[1])))

    def find(self, names: Iterable[str]) -> int | None:
        """The position of the column with the first of `names` that the table has."""
        for name in names:
            if self.header.count(name) == 1:
                return self.header.index(name)
            found = [i for i, column in enumerate(self.header) if loose(column) == loose(name)]
            if len(found) > 1:
                raise Error(f'{self.path} has {len(found)} columns "{name}". Rename the others.')
            if found:
                return found[0]
        return None

    def column(self, names: Sequence[str], remedy: str) -> int:
        """As `find`, for a column that has to be there."""
        if (found := self.find(names)) is None:
            raise Error(
                f'{self.path} has no column "{names[0]}". Its header has '
                f"{some(self.header, 12) or 'nothing'}. {remedy}"
            )
        return found

    def error(self, row: int, problem: str) -> Error:
        """The refusal of one row."""
        return _row_error(self.path, row, problem)


def database() -> duckdb.DuckDBPyConnection:
    """A connection that never fetches an extension, and leaves no file behind."""
    off = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    connection = duckdb.connect(config={**off, "threads": 1, "temp_directory": ""})
    return connection.execute("SET enable_progress_bar = false")


def literal(path: Path) -> str:
    """`path` for DuckDB, which would take a name with `*` or `[` for a pattern."""
    return glob.escape(str(path.absolute()))


@contextmanager
def open_table(
    path: Path, expected: Iterable[str], encoding: str | None = None, sheet: str | None = None
) -> Iterator[Table]:
    """The header is the first row with the most `expected` column names. Titles may be above it."""
    names, suffix = set(map(loose, expected)), path.suffix.lower()
    if suffix in DELIMITED:
        with tempfile.TemporaryDirectory() as folder:
            yield _delimited(path, names, encoding, Path(folder) / "rows")
    elif suffix in WORKBOOKS:
        yield _workbook(path, names, sheet)
    elif suffix in JSON_LINES:
        yield _json_lines(path, encoding)
    elif suffix == ".parquet":
        yield _parquet(path)
    else:
        raise Error(f"Cannot tell the format of {path}. A table ends in {some(SUFFIXES, 20)}.")


def _row_error(path: Path, row: int, problem: str) -> Error:
    return Error(f"{path}, row {row}: {problem}")


def _matches(cells: Iterable[str], names: set[str]) -> int:
    return len(names.intersection(map(loose, cells)))


def _header_position(path: Path, top: Sequence[Sequence[str]], names: set[str]) -> int:
    filled = [i for i, cells in enumerate(top) if any(map(str.strip, cells))]
    if not filled:
        raise Error(f"{path} is empty. It needs a header, and a row for each sample.")
    best = max(filled, key=lambda i: _matches(top[i], names))
    if best > filled[0]:
        warn(f"{path}: row {best + 1} is the header. Rows above it are left out.")
    return best


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with path.open("rb") as binary:
        codec = encoding or json.detect_encoding(binary.read(4))
    number = 0
    try:
        with path.open(encoding=codec, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                line.encode()  # Refuses the escapes here, where the line is known.
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise Error(
            f"{path}, row {number or 1}: this is not {codec} text. Save the file as UTF-8, or name "
            "its encoding, such as --encoding cp1252."
        ) from error


def _delimited(path: Path, names: set[str], encoding: str | None, copy: Path) -> Table:
    lines = _lines(path, encoding)
    top = list(islice(lines, MOST_TITLE_ROWS))
    above = _header_position(path, [re.split(r'[",;|\t]', line) for line in top], names)
    lines = chain(top[above:], lines)
    heading = next(lines)
    for _ in range(MOST_TITLE_ROWS):
        heading += next(lines, "") if heading.count('"') % 2 else ""
    copy.write_text(heading, "utf-8", newline="")
    source = f"(?, all_varchar = true, {_DIALECT})"
    [(separator,)] = _query(path, f"SELECT Delimiter FROM sniff_csv{source}", [literal(copy)])
    header = next(_query(path, f"FROM read_csv{source}", [literal(copy)]))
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
    # One more column takes a separator at the end of a row. A single column's commas are text.
    columns = {f"c{index}": "VARCHAR" for index in range(len(header) + 1)}
    arguments = [literal(copy), separator if len(header) > 1 else "\x1f", columns, MAX_ROW_BYTES]

    def rows() -> Iterator[Row]:
        line, number = 0, above + 1
        found = _query(path, sql, arguments, above + 1)
        for *cells, surplus in found:
            if cells[0] == _END:
                return
            while line in blank:
                line, number = line + 1, number + 1
            text = "".join(filter(None, cells))
            line, number = line + 1 + text.count("\n"), number + 1
            if surplus and surplus.strip():
                raise _row_error(path, number, _TOO_LONG)
            if cells[-1] is not None:
                yield number, [cell.removeprefix(" ") for cell in cells] if spaced else cells
            elif text.strip():
                raise _row_error(path, number, _TOO_SHORT if next(found, None) else _UNCLOSED)
        # An open quote swallows the rest of the file without an error, and the end mark with it.
        raise _row_error(path, number + 1, _UNCLOSED)

    return Table(path, [name.strip() for name in header], rows)


def _query(path: Path, sql: str, arguments: list[Any], above: int = 0) -> Iterator[tuple[Any, ...]]:
    try:
        with database() as connection:
            connection.execute(sql, arguments)
            while rows := connection.fetchmany(256):
                yield from rows
    except duckdb.Error as error:
        line = re.search(r"CSV Error on Line: (\d+)", str(error))
        cause = next((cause for sign, cause in _CAUSES.items() if sign in str(error)), None)
        if line and cause:
            raise _row_error(path, above + int(line[1]), cause) from error
        said = str(error).splitlines()[0]
        raise Error(f"Cannot read {path} ({said}). Check it, or save it again.") from error


def _parquet(path: Path) -> Table:
    source, arguments = "read_parquet(?, hive_partitioning = false)", [literal(path)]
    names = [column[0] for column in _query(path, f"DESCRIBE FROM {source}", arguments)]
    # pandas writes its row index under such a name.
    header = ["" if name.startswith("__index_level_") else name.strip() for name in names]
    sql = f"SELECT coalesce(CAST(COLUMNS(*) AS VARCHAR), '') FROM {source}"
    return Table(path, header, lambda: enumerate(_query(path, sql, arguments), 1))


def _workbook(path: Path, names: set[str], sheet: str | None) -> Table:
    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet not in (None, *book.sheet_names):
                raise Error(f'{path} has no sheet "{sheet}". It has {some(book.sheet_names, 12)}.')
            sheets = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in ([sheet] if sheet else book.sheet_names)
            }
    except CalamineError as error:
        raise Error(f"Cannot read {path} as a workbook ({error}). Save it again.") from error
    tops = {
        name: [list(map(_text, cells)) for cells in rows[:MOST_TITLE_ROWS]]
        for name, rows in sheets.items()
        if rows
    }
    scores = {name: max(_matches(cells, names) for cells in top) for name, top in tops.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise Error(f"{path} has the sheets {some(best, 12)}. Choose one with --sheet.")
    if len(tops) > 1:
        warn(f'{path}: only the sheet "{best[0]}" is read. See --sheet.')
    above = _header_position(path, tops[best[0]] if best else [], names)
    header, *rows = sheets[best[0]][above:]
    return Table(
        path,
        [_text(name).strip() for name in header],
        lambda: ((n, list(map(_text, cells))) for n, cells in enumerate(rows, above + 2)),
    )


def _json_lines(path: Path, encoding: str | None) -> Table:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(_lines(path, encoding), 1):
            try:
                record = json.loads(line.strip() or "{}", parse_int=str, parse_float=str)
                yield number, {key.strip(): value for key, value in record.items()}
            except (json.JSONDecodeError, AttributeError, RecursionError) as error:
                raise Error(
                    f"{path}, row {number}: it is not a JSON object "
                    f"({getattr(error, 'msg', 'another kind of value')}). Write one whole object "
                    'on each line, like {"text": "...", "label": "..."}.'
                ) from error

    header = list(dict.fromkeys(key for _, record in records() for key in record))
    if not header:
        raise Error(f"{path} is empty. It needs a JSON object for each sample.")
    return Table(
        path, header, lambda: ((n, [_text(row.get(key)) for key in header]) for n, row in records())
    )


def _text(cell: Any) -> str:
    """A typed cell as it is shown. A spreadsheet keeps 7 as 7.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)
