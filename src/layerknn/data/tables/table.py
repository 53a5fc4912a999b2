"""What all formats share: a header, numbered rows, the names of columns, and a file's lines."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from layerknn.core.errors import Error, some, warn
from layerknn.core.wording import loose

MOST_TITLE_ROWS = 100

# The columns that a command needs, each as the loose names that it may have.
Needed = Sequence[set[str]]
# A row's number as a spreadsheet shows it, and its cells.
Row = tuple[int, Sequence[str]]
MAX_ROW_LENGTH = 2**24


class Number(str):
    """A cell that the file stores as a number. Its point is a decimal point in any language."""


@dataclass(frozen=True)
class Table:
    """Iterates its rows. It can be read any number of times.

    Attributes:
        words: The positions of columns that the file declares to hold strings, even of digits.
        numbers: The positions of those that it declares to hold numbers.
        index: The positions of columns that name the rows, and so are no features.
    """

    path: Path
    header: Sequence[str]
    _rows: Callable[[], Iterable[Row]]
    words: Collection[int] = ()
    numbers: Collection[int] = ()
    index: Collection[int] = ()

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
        return row_error(self.path, row, problem)


def row_error(path: Path, row: int, problem: str) -> Error:
    """The refusal of one row of a file."""
    return Error(f"{path}, row {row}: {problem}")


def matches(cells: Iterable[str], needed: Needed) -> int:
    """How many of the `needed` columns a row names."""
    found = set(map(loose, cells))
    return sum(not found.isdisjoint(names) for names in needed)


def header_position(path: Path, top: Sequence[Sequence[str]], needed: Needed) -> int:
    """The first row with the most needed columns, so no later one displaces a complete header."""
    filled = [i for i, cells in enumerate(top) if any(map(str.strip, cells))]
    if not filled:
        raise Error(f"{path} is empty. It needs a header, and a row for each sample.")
    best = max(filled, key=lambda i: matches(top[i], needed))
    if best > filled[0]:
        warn(f"{path}: row {best + 1} is the header. Rows above it are left out.")
    return best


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


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    """The decoded lines, with every line end as a line feed."""
    with path.open("rb") as binary:
        codec = encoding or json.detect_encoding(binary.read(4))
    number = 0
    try:
        with path.open(encoding=codec, errors="surrogateescape") as file:
            while line := file.readline(MAX_ROW_LENGTH + 1):
                number += 1
                if len(line) > MAX_ROW_LENGTH:
                    raise row_error(path, number, "it is over the limit of 16 MB. Shorten it.")
                line.encode()  # Refuses the escapes here, where the line is known.
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise Error(
            f"{path}, row {number or 1}: this is not {codec} text. Save the file as UTF-8, or name "
            "its encoding, such as --encoding cp1252."
        ) from error
