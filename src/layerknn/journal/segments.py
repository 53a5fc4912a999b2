"""The names of a journal's segments. A verdict holds a segment's number, or `NONE`."""

from collections.abc import Collection, Iterable

import numpy as np

from layerknn.core.errors import Error
from layerknn.data.side_data import MAX_SEGMENTS
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.journal import Journal
from layerknn.journal.schema import VERDICT

NONE = 0


def names(connection: Connection, numbers: set[int] | None = None) -> dict[int, str]:
    """The names of all segments or of these, by their numbers. That of `NONE` is empty."""
    query = "SELECT number, name FROM segments"
    if numbers is None:
        return {NONE: "", **dict(connection.execute(query))}
    query += f" WHERE number IN {LISTED}"
    named = connection.execute(query, [listed(numbers)]) if numbers - {NONE} else ()
    return {NONE: "", **dict(named)}


def numbers(connection: Connection, wanted: Iterable[str]) -> dict[str, int]:
    """The numbers of those of the `wanted` names that the journal has, and of the empty one."""
    query = f"SELECT name, number FROM segments WHERE name IN {LISTED}"
    named = set(wanted) - {""}
    return {"": NONE, **dict(connection.execute(query, [listed(named)]) if named else ())}


def check_room(journal: Journal, wanted: Collection[str]) -> None:
    """Refuses names that would take the journal past `MAX_SEGMENTS`, before any is recorded."""
    if any(wanted):
        with journal.database.reading() as connection:
            _check_count(_last(connection) + len({*wanted} - {*numbers(connection, wanted)}))


def enrolled(connection: Connection, segments: Collection[str]) -> np.ndarray:
    """The number of each of these inputs' segments, which a new one gets here."""
    distinct = dict.fromkeys(segments)
    known = numbers(connection, distinct)
    if new := [name for name in distinct if name not in known]:
        rows = list(enumerate(new, _last(connection) + 1))
        _check_count(rows[-1][0])
        connection.executemany("INSERT INTO segments (number, name) VALUES (?, ?)", rows)
        known |= {name: number for number, name in rows}
    return np.array([known[name] for name in segments], np.int32)


def drop_unused(connection: Connection) -> None:
    """Deletes the names that no record or item has any more, since one may name a person."""
    unused, start = names(connection).keys() - {NONE}, VERDICT.fields["segment"][1]  # type: ignore[index]
    for table in ("records", "items") if unused else ():
        rows = connection.execute(f"SELECT DISTINCT substr(verdict, {start + 1}, 4) FROM {table}")
        unused -= {int.from_bytes(row[0], "little") for row in rows}
    if unused:
        connection.execute(f"DELETE FROM segments WHERE number IN {LISTED}", [listed(unused)])


def _check_count(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise Error(
            f"The journal would then have {count:,} segments, and the limit is {MAX_SEGMENTS:,}. "
            "Give the small ones one name, or start another journal."
        )


def _last(connection: Connection) -> int:
    return connection.execute("SELECT coalesce(max(number), 0) FROM segments").fetchone()[0]
