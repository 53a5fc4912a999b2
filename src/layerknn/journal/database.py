"""What the journal asks of a database, and the SQL that both kinds understand.

One writer at a time has the whole journal. So numbers commit in order, and what a writer has read
stays true until it commits. A reader sees one moment, and holds up nobody.

Statements are written for SQLite, in the part of its dialect that `postgres_connection` translates.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

from layerknn.core.errors import Either, Error, warn

PATIENCE_SECONDS = 30.0
# Stands for a list of any length, which is bound as one parameter by `listed`.
LISTED = (
    "(SELECT iif(type = 'text', replace(replace(value, char(1, 1), char(0)), char(1, 2), char(1)), "
    "value) FROM json_each(?))"
)
# The type of a column whose numbers and texts each come back as what they were, such as an id.
MIXED_TYPE = "/* mixed */"
# One parameter for such a column, and a list of them.
MIXED, LISTED_MIXED = f"{MIXED_TYPE} ?", f"{MIXED_TYPE} {LISTED}"
# The setting that says where a journal has been copied to, if it is no longer in use.
MOVED = "moved"
PUT = (
    f"INSERT INTO settings (name, value) VALUES (?, {MIXED}) "
    "ON CONFLICT (name) DO UPDATE SET value = excluded.value"
)

Parameters = Sequence[Any] | Mapping[str, Any]


class Fetched(Protocol):
    """The result of a statement. Only looking at it waits for a server, so look late."""

    @property
    def rowcount(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    """One transaction. A statement that fails ends it, and may say so only at a later one."""

    def execute(self, statement: str, parameters: Parameters = (), /) -> Fetched: ...

    def executemany(self, statement: str, rows: Iterable[Parameters], /) -> object: ...

    def stream(self, query: str) -> Iterable[Any]:
        """The rows of a result that may not fit into memory."""

    def settings(self, *names: str) -> dict[str, Any]:
        """Those of these settings that exist."""

    def now(self) -> float:
        """Seconds since 1970 by the database's clock, which all who share it agree on."""

    def used(self) -> int:
        """The bytes that hold something. It falls as soon as rows are deleted."""


class Database(Protocol):
    """Lends connections. A journal that does not exist reads as empty, and a write makes it."""

    def exists(self) -> bool: ...

    def reading(self) -> AbstractContextManager[Connection]:
        """One consistent view, which holds up no writer. A block within another shares its view."""

    def writing(
        self, durable: bool = True, moved: bool = False
    ) -> AbstractContextManager[Connection]:
        """Commits if the block succeeds. That outlasts a crash and, if `durable`, a power cut.

        A journal that has `moved` is refused, unless that is allowed here.
        """

    def scrub(self) -> bool:
        """Writes the tables anew, without what was deleted. False if a reader still needs that."""

    def close(self) -> None:
        """Closes the connections that nobody is using."""


def listed(values: Iterable[Any]) -> str:
    """The parameter for `LISTED`."""
    return json.dumps([without_nul(x) if isinstance(x, str) else int(x) for x in values])


def without_nul(text: str) -> str:
    """For SQLite's JSON and PostgreSQL's texts, which end at a NUL. The order of texts stays."""
    return text.replace("\1", "\1\2").replace("\0", "\1\1")


def with_nul(text: str) -> str:
    """What `without_nul` was given."""
    return text.replace("\1\1", "\0").replace("\1\2", "\1")


@cache
def replacing(table: str, key: str, *others: str) -> str:
    """The statement that inserts a row, in place of any with the same `key`."""
    return (
        f"INSERT INTO {table} ({key}, {', '.join(others)}) VALUES (?{', ?' * len(others)}) "
        f"ON CONFLICT ({key}) DO UPDATE SET {', '.join(f'{x} = excluded.{x}' for x in others)}"
    )


def setting(connection: Connection, name: str) -> Any:
    return connection.settings(name)[name]


def put(connection: Connection, name: str, value: Any) -> None:
    connection.execute(PUT, [name, value])


def count_on(connection: Connection, name: str, count: int) -> int:
    """Takes `count` numbers from a counter, and returns the first."""
    last = setting(connection, name)
    put(connection, name, last + count)
    return last + 1


def refuse_moved(connection: Connection, place: object) -> None:
    if note := _moved(connection, place):
        raise Error(*note)


def warn_if_moved(connection: Connection, place: object) -> None:
    if note := _moved(connection, place):
        warn(*note)


def _moved(connection: Connection, place: object) -> tuple[object, ...]:
    if not (target := connection.settings(MOVED).get(MOVED)):
        return ()
    start = f"The journal {place} has been copied to {target}, and takes nothing new."
    return start, " Name the copy with ", Either("journal=", "--journal"), "."


def locked(place: object) -> Error:
    return Error(f"The journal {place} is locked by another process. Try again later.")
