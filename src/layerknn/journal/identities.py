"""Which records an id stands for.

An input without an id of its own shows its position as its id. That means another input in every
call, so such an input is known by its record number alone.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.core.classes import whole
from layerknn.journal import schema
from layerknn.journal.database import LISTED, LISTED_MIXED, Connection, listed, setting

# A statement takes only so many parameters.
_KEYS_AT_ONCE = 400
_Key = tuple[str, bytes | None]


@dataclass(frozen=True)
class Identity:
    """A record or an item, and its id.

    Attributes:
        own: Whether the id is the input's own. None if it may be a position: format 1 and the
            answers from a report do not say.
    """

    number: int
    id: int | str
    verdict: bytes
    own: bool | None

    @property
    def stored(self) -> np.void:
        """Its verdict, in the journal's classes."""
        return np.frombuffer(self.verdict, schema.VERDICT)[0]


def by_id(connection: Connection, ids: Iterable[int | str]) -> list[Identity]:
    """Those that show one of these ids, oldest first. An integer is the same as its digits."""
    texts = list(map(str, ids))
    return _found(connection, "id", [*texts, *(x for x in map(as_number, texts) if x is not None)])


def by_bare_id(connection: Connection, ids: Iterable[str]) -> dict[int | str, list[Identity]]:
    """Those that may have ids which have been through a spreadsheet, under their `bare` form."""
    found = defaultdict(list)
    for one in by_id(connection, {x for typed in ids for x in (typed, bare(typed))}):
        found[bare(one.id)].append(one)
    return found


def by_number(connection: Connection, numbers: Iterable[int]) -> list[Identity]:
    """Those of `numbers` that exist, oldest first."""
    return _found(connection, "number", numbers)


def as_number(name: int | str) -> int | None:
    """The integer that is spelt exactly so, if there is one."""
    number = name if isinstance(name, int) else int(name) if name.isdecimal() else whole(name)
    fits = number is not None and str(number) == str(name) and abs(number) < 2**63
    return number if fits else None


def bare(name: int | str) -> int | str:
    """An id without what a spreadsheet does to a number, such as 007 to 7 or 7 to 7.0."""
    match = re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0)?", text := str(name).strip())
    return int(match[1]) if match else text


def numbered(
    connection: Connection,
    ids: Sequence[int | str],
    contents: Sequence[bytes | None],
    first: int,
) -> list[int]:
    """Each input's record number: that of its first record, or else the next from `first` on.

    `contents` has a digest for each input with an id of its own.
    """
    keys = [(str(name), content) for name, content in zip(ids, contents, strict=True)]
    known = _named(connection, [key for key in keys if key[1]])
    numbers, new = [], []
    for key in keys:
        if key in known:
            numbers.append(known[key])
            continue
        if key[1]:
            known[key] = first
            new.append((first, *key))
        numbers.append(first)
        first += 1
    if new:
        connection.executemany("INSERT INTO named (number, id, content) VALUES (?, ?, ?)", new)
    return numbers


def _named(connection: Connection, keys: Sequence[_Key]) -> dict[_Key, int]:
    """The records that have these ids and contents."""
    results = [
        connection.execute(
            "SELECT id, content, number "
            f"FROM (VALUES {', '.join(['(?, ?)'] * len(part))}) AS given "
            "CROSS JOIN named ON id = column1 AND content = column2",
            [value for key in part for value in key],
        )
        for part in (keys[at : at + _KEYS_AT_ONCE] for at in range(0, len(keys), _KEYS_AT_ONCE))
    ]
    return {(name, content): number for rows in results for name, content, number in rows}


def _found(connection: Connection, column: str, values: Iterable[int | str]) -> list[Identity]:
    among = LISTED_MIXED if column == "id" else LISTED
    query = " UNION ".join(
        f"SELECT number, t.id, verdict, content IS NOT NULL FROM {table} AS t "
        f"LEFT JOIN named USING (number) WHERE t.{column} IN {among}"
        for table in ("records", "items")
    )
    rows = connection.execute(f"{query} ORDER BY 1", [listed(values)] * 2).fetchall()
    return of_rows(connection, rows)


def of_rows(connection: Connection, rows: Iterable[Sequence[Any]]) -> list[Identity]:
    """Each row begins with a number, its id and its verdict, and whether it is in `named`."""
    last_old = setting(connection, "last_of_format_1")

    def own(number: int, name: int | str, blob: bytes, named: bool) -> bool | None:
        if named or isinstance(name, str):
            return True
        verdict = np.frombuffer(blob, schema.VERDICT)[0]
        if not verdict["detector"]:
            return None
        if number > last_old:
            return False
        return None if name == number - verdict["call"] else True

    return [Identity(row[0], row[1], row[2], own(*row[:4])) for row in rows]
