"""What all formats share: a header, numbered rows, the names of columns, and a file's lines."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from layerknn.core.errors import Error, Option, some, warn
from layerknn.core.wording import loose

DELIMITED = (".csv", ".tsv", ".txt")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MOST_TITLE_ROWS = 100

# The columns that a command needs, each as the loose names that it may have.
Needed = Sequence[set[str]]
# A row's number as a spreadsheet shows it, and its cells.
Row = tuple[int, Sequence[str]]
MAX_ROW_LENGTH = 2**24
# Neither a word with a number in it, nor a date.
NUMERAL = re.compile(r"(?!\d+([.,])\d\d?\1)[+−-]?[.,]?\d[\d.,'\s]*(?:[eE][+−-]?\d+)?")


class Number(str):
    """A cell that the file stores as a number. Its point is a decimal point in any language."""


class Text(str):
    """A cell that the file stores as a text, whatever it looks like."""

    def strip(self, chars: str | None = None) -> "Text":
        return Text(super().strip(chars))


@dataclass(frozen=True)
class Table:
    """Iterates its rows. It can be read any number of times.

    Attributes:
        types: The type that the file declares for the column at each position, as in a `Schema`.
        index: The positions of columns that name the rows, and so are no features.
        separator: That of a text file.
    """

    path: Path
    header: Sequence[str]
    _rows: Callable[[], Iterable[Row]]
    types: Mapping[int, str] = field(default_factory=dict)
    index: Collection[int] = ()
    separator: str | None = None

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows())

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

    def column(self, names: Sequence[str], *remedy: object) -> int:
        """As `find`, for a column that has to be there."""
        if (found := self.find(names)) is None:
            raise Error(
                f'{self.path} has no column "{names[0]}". Its header has '
                f"{some(self.header, 12) or 'nothing'}. ",
                *remedy,
            )
        return found

    def error(self, row: int, *problem: object) -> Error:
        """The refusal of one row."""
        return row_error(self.path, row, *problem)


def row_error(path: Path, row: int, *problem: object) -> Error:
    """The refusal of one row of a file."""
    return Error(f"{path}, row {row}: ", *problem)


def matches(cells: Iterable[str], needed: Needed) -> int:
    """How many of the `needed` columns a row names."""
    found = set(map(loose, cells))
    return sum(not found.isdisjoint(names) for names in needed)


def likely_header(top: Sequence[Sequence[str]], needed: Needed) -> int | None:
    """The first row with the most needed columns, so no later one displaces a complete header.

    Where no row has any, it is the first that is no title. A title leaves most columns unnamed.
    """
    filled = {i: {j for j, x in enumerate(cells) if x.strip()} for i, cells in enumerate(top)}
    filled = {i: columns for i, columns in filled.items() if columns}
    best = max(filled, key=lambda i: matches(top[i], needed), default=None)
    if best is None or matches(top[best], needed):
        return best
    counts = Counter(column for columns in filled.values() for column in columns)
    used = sorted(column for column, count in counts.items() if 2 * count >= len(filled))
    for i, columns in filled.items():
        # pandas leaves the first column, its index, unnamed.
        if 2 * len(columns.intersection(used)) > len(used) or columns == set(used[1:]):
            return best if _is_data(top[i]) else i
    return best


def header_position(path: Path, top: Sequence[Sequence[str]], needed: Needed) -> int:
    """As `likely_header`, for a table that has to have one."""
    if (best := likely_header(top, needed)) is None:
        raise Error(f"{path} is empty. It needs a header, and a row for each sample.")
    if not matches(top[best], needed) and _is_data(top[best]):
        raise row_error(
            path,
            best + 1,
            "it holds numbers, so the file seems to have no header. Add a row with the columns' "
            "names. If these are their names, list them with ",
            Option("feature_columns"),
            ".",
        )
    if any(cell.strip() for cells in top[:best] for cell in cells):
        warn(f"{path}: row {best + 1} is the header. Rows above it are left out.")
    return best


def _is_data(cells: Sequence[str]) -> bool:
    """Names may be years beside words, or the positions that pandas writes."""
    names = [cell.strip() for cell in cells if cell.strip()]
    numbers = list(filter(NUMERAL.fullmatch, names))
    if names == list(map(str, range(len(names)))):
        return False
    return numbers == names or not all(map(str.isdecimal, numbers))


def without_empty(path: Path, rows: Iterable[Row], keep_cells: bool = False) -> Iterator[Row]:
    """Leaves out the empty rows of a spreadsheet, and says which: they may be lost samples.

    With `keep_cells`, a row is empty only if it has no cells at all.
    """
    empty = []
    for number, cells in rows:
        if (keep_cells and cells) or any(map(str.strip, cells)):
            yield number, cells
        else:
            empty.append(number)
    if empty:
        warn(f"{path}: left out the empty row {some(empty)}.")


def lines_of(path: Path, encoding: str | None, exact: bool = False) -> Iterator[str]:
    """The decoded lines, with every line end as a line feed.

    Where the first line ends in a bare line feed, a carriage return is part of a text, and stays.
    With `exact`, all line ends stay, since offsets may count them.
    """
    with path.open("rb") as binary:
        codec = encoding or json.detect_encoding(binary.read(4))
    number = 0
    try:
        with path.open(encoding=codec, errors="surrogateescape", newline="") as file:
            newline = None if "\r" in file.readline(MAX_ROW_LENGTH) and not exact else ""
        with path.open(encoding=codec, errors="surrogateescape", newline=newline) as file:
            while line := file.readline(MAX_ROW_LENGTH + 1):
                number += 1
                if len(line) > MAX_ROW_LENGTH:
                    raise row_error(path, number, "it is over the limit of 16 MB. Shorten it.")
                line.encode()  # Refuses the escapes here, where the line is known.
                yield line if exact and number > 1 else line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise Error(
            f"{path}, row {number or 1}: this is not {codec} text. Save the file as UTF-8, or name "
            "its encoding, such as ",
            Option("encoding", "cp1252"),
            ".",
        ) from error
