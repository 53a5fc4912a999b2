"""The copy of a whole journal to another file or database, table by table."""

from typing import Any

from layerknn.core.errors import Error
from layerknn.journal import database, sqlite
from layerknn.journal.database import MIXED, MOVED, Connection
from layerknn.journal.journal import Journal

_COUNTERS = ("last_record", "last_change")


def copy(source: Journal, target: Journal, retire: bool) -> None:
    """Copies all of one moment or nothing, with the identity by which a run knows its journal.

    With `retire`, writers wait meanwhile and are refused afterwards, so nothing is left behind.
    The `target` may then also be the retired journal that the `source` was copied from.
    """
    if not source.exists():
        raise Error(f"There is no journal {source.path}, so there is nothing to copy.")
    with source.database.reading() as old:
        known = old.settings(MOVED, "identity", *_COUNTERS)
        # A retired journal lacks all that its copy has taken since, so it must not take over again.
        if not (is_retry := known.get(MOVED) == str(target.path)):
            (database.refuse_moved if retire else database.warn_if_moved)(old, source.path)
    with target.database.reading() as new:
        if not (goes_back := retire and _is_origin(new, source, known)):
            _check_empty(new, target)
    if not goes_back and known["identity"] == target.identity():
        raise Error(f"{target.path} is this journal, or a copy of it. Name a new one.")
    view = source.database.writing(moved=is_retry) if retire else source.database.reading()
    # The source commits first. So no crash leaves two journals in use, and copying again mends it.
    with target.database.writing(moved=goes_back) as new, view as old:
        if not (goes_back and _is_origin(new, source, known)):
            _check_empty(new, target)
        for table, columns in sqlite.tables().items():
            new.execute(f"DELETE FROM {table}")
            names, places = ", ".join(columns), ("?" if x else MIXED for x in columns.values())
            new.executemany(
                f"INSERT INTO {table} ({names}) VALUES ({', '.join(places)})",
                old.stream(f"SELECT {names} FROM {table}"),
            )
        new.execute("DELETE FROM settings WHERE name = ?", [MOVED])
        new.used()  # A server has then taken every row, or has said why not.
        if retire:
            database.put(old, MOVED, str(target.path))


def _is_origin(connection: Connection, copy: Journal, known: dict[str, Any]) -> bool:
    """Whether this journal has moved to the `copy`, whose settings are `known`, and has no more."""
    own = connection.settings(MOVED, "identity", *_COUNTERS)
    is_same = own.get(MOVED) == str(copy.path) and own["identity"] == known["identity"]
    # After a crash between the two commits of a copy back, each of them names the other.
    return is_same and all(own[name] <= known[name] for name in _COUNTERS)


def _check_empty(connection: Connection, journal: Journal) -> None:
    tables = (x for x in sqlite.tables() if x != "settings")
    results = [connection.execute(f"SELECT 1 FROM {x} LIMIT 1") for x in tables]
    if any(x.fetchall() for x in results) or database.setting(connection, "last_record"):
        raise Error(
            f"The journal {journal.path} is not empty, so nothing was copied. Name a new file, or "
            "a new schema with ?schema=NAME at the end of the URL."
        )
