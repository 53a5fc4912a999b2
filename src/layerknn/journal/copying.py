"""The copy of a whole journal to another file or database, table by table."""

from layerknn.core.errors import Error
from layerknn.journal import database, sqlite
from layerknn.journal.database import MIXED, MOVED, Connection
from layerknn.journal.journal import Journal


def copy(source: Journal, target: Journal, retire: bool) -> None:
    """Copies all of one moment or nothing, with the identity by which a run knows its journal.

    With `retire`, writers wait meanwhile and are refused afterwards, so nothing is left behind.
    """
    if not source.exists():
        raise Error(f"There is no journal {source.path}, so there is nothing to copy.")
    with target.database.reading() as new:
        _check_empty(new, target)
    if source.identity() == target.identity():
        raise Error(f"{target.path} is this journal, or a copy of it. Name a new one.")
    view = source.database.writing(moved=True) if retire else source.database.reading()
    # The source commits first. So no crash leaves two journals in use, and copying again mends it.
    with target.database.writing() as new, view as old:
        _check_empty(new, target)
        new.execute("DELETE FROM settings")
        for table, columns in sqlite.tables().items():
            names, places = ", ".join(columns), ("?" if x else MIXED for x in columns.values())
            new.executemany(
                f"INSERT INTO {table} ({names}) VALUES ({', '.join(places)})",
                old.stream(f"SELECT {names} FROM {table}"),
            )
        new.execute("DELETE FROM settings WHERE name = ?", [MOVED])
        new.used()  # A server has then taken every row, or has said why not.
        if retire:
            database.put(old, MOVED, str(target.path))


def _check_empty(connection: Connection, journal: Journal) -> None:
    tables = (x for x in sqlite.tables() if x != "settings")
    results = [connection.execute(f"SELECT 1 FROM {x} LIMIT 1") for x in tables]
    if any(x.fetchall() for x in results) or database.setting(connection, "last_record"):
        raise Error(
            f"The journal {journal.path} is not empty, so nothing was copied. Name a new file, or "
            "a new schema with ?schema=NAME at the end of the URL."
        )
