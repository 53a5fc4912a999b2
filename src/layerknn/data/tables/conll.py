"""CoNLL files: a word on each line, perhaps with its tag, and a blank line after each text.

The words are in the first column, and the tags in the last that has any. If the first column
numbers the words, they are in the second, with the first tags after them. Comments and -DOCSTART-
are passed over. A file without one of `SUFFIXES` is read so if it looks like one.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from layerknn.core.errors import Error
from layerknn.core.spans import is_tag
from layerknn.core.wording import counted, loose
from layerknn.data.tables.table import lines_of, row_error

SUFFIXES = (".conll", ".conll02", ".conll03", ".iob", ".iob2", ".bio", ".bioes")
_LINES = 2_000
_HEADERS = ("word", "words", "token", "tokens")


@dataclass(frozen=True)
class Columns:
    """How many columns a file has, and which hold the words and any tags.

    Attributes:
        prefixed: Whether the tags have letters like B-, so that a bare one is a slip.
        is_plain: Whether the content alone shows that this is such a file.
    """

    width: int
    word: int
    tag: int | None
    prefixed: bool
    is_plain: bool

    @classmethod
    def of(cls, path: Path, encoding: str | None) -> Self:
        """As the first lines show them."""
        top = list(islice(_lines(path, encoding), _LINES))
        rows = [fields for _, fields in top if fields and not fields[0].startswith("#")]
        rows = rows or [fields for _, fields in top if fields]
        if not rows:
            raise Error(f"{path} is empty. It needs a word on each line.")
        width = Counter(map(len, rows)).most_common(1)[0][0]
        columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
        word = int(width > 1 and all(x.isdecimal() for x in columns[0][1:]) and "1" in columns[0])
        tags = [x for x in range(word + 1, width) if 2 * sum(map(is_tag, columns[x])) >= len(rows)]
        # CoNLL-2003 has its chunks before the entities. Files that number their words have nested
        # entities after them.
        tag = tags[0 if word else -1] if tags else None
        prefixed = tag is not None and any(is_tag(x) and x != "O" for x in columns[tag])
        has_breaks = any(not fields for _, fields in top) and loose(rows[0][0]) != "text"
        is_plain = has_breaks and (tag is not None or all(len(row) == 1 for row in rows))
        return cls(width, word, tag, prefixed, is_plain)

    def is_comment(self, fields: list[str]) -> bool:
        """A word may begin with # too, as a hashtag does."""
        if not fields[0].startswith("#"):
            return False
        if len(fields) != self.width or self.word:
            return fields[0] == "#" or len(fields) > 1
        return fields[0] == "#" and not (self.tag is None or is_tag(fields[self.tag]))


def texts(
    path: Path, encoding: str | None, columns: Columns
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each text's first line number, its words and its tags."""
    words: list[str] = []
    tags: list[str] = []
    first = 0
    for number, fields in _lines(path, encoding):
        if not fields:
            if words:
                yield first, words, tags
            words, tags = [], []
        elif words or not columns.is_comment(fields):
            tag = _tag(path, number, fields, columns)
            if not first and loose(fields[columns.word]) in _HEADERS and not is_tag(tag or "O"):
                continue
            if tag and columns.prefixed and not is_tag(tag):
                raise row_error(path, number, f"{tag!r:.40} is no tag like O or B-PER. Correct it.")
            first = first if words else number
            words.append(fields[columns.word])
            tags.append(tag)
    if words:
        yield first, words, tags


def _tag(path: Path, number: int, fields: list[str], columns: Columns) -> str:
    if len(fields) != columns.width:
        raise row_error(
            path,
            number,
            f"it has {counted(len(fields), 'column')}, and the other lines {columns.width}. "
            "Complete it, or put tabs between the columns if its word has a space.",
        )
    return "" if columns.tag is None else fields[columns.tag]


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each line's fields. Only tabs and plain spaces part them, since others may be words."""
    for number, line in enumerate(lines_of(path, encoding), 1):
        line = line.rstrip(" \t\r\n")
        if not line.strip() or line.startswith("-DOCSTART-"):
            yield number, []
        elif "\t" in line:
            yield number, [field.strip(" ") for field in re.split("\t+", line)]
        else:
            yield number, re.split(" +", line.lstrip(" "))
