"""Keeps the journal under its size limit.

What goes is the oldest records, and the samples and vectors of reviews that `learn` has read. No
open item and no reviewer's answer ever does: when those fill the journal, it refuses new records.
"""

import sqlite3
from pathlib import Path
from typing import Any

from layerknn.core import checks
from layerknn.core.errors import Either, Error
from layerknn.journal import database, payloads, schema
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal

# A record takes 100 to 200 bytes, so most of the limit is left for the queue.
BYTES_PER_RECORD = 1_000
LEAST_LIMIT = 10**6
_STEP = 64


def limit(connection: sqlite3.Connection) -> int:
    return database.setting(connection, "limit") or schema.DEFAULT_LIMIT


def set_limit(journal: Journal, size: Any) -> None:
    """For every process that uses the journal. The file stops growing, but does not shrink."""
    size = checks.whole_number(size, "The journal's limit in bytes", LEAST_LIMIT, 2**62)
    with journal.database.writing() as connection:
        database.put(connection, "limit", size)


def used(connection: sqlite3.Connection) -> int:
    """The bytes of the file that hold something."""
    pages, free, size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def make_room(connection: sqlite3.Connection, path: Path, size: int, newest: int) -> None:
    """For about `size` bytes of records up to the number `newest`, or else refuses them."""
    most = limit(connection)
    if (oldest := newest - most // BYTES_PER_RECORD) > 0:
        connection.execute("DELETE FROM records WHERE number <= ?", [oldest])
    while used(connection) + size > most:
        if not _drop_learnt(connection):
            raise Error(
                f"The journal {path} has reached its limit of {most / 1e6:,.0f} MB. Review the "
                "queue and learn from it, or raise the limit with ",
                Either("monitor.limit_journal", "layerknn journal RUN --limit"),
                ".",
            )


def _drop_learnt(connection: sqlite3.Connection) -> bool:
    """Frees a few of the earliest reviews. False if none is left."""
    found = connection.execute(
        "SELECT number, changed FROM items CROSS JOIN observations USING (number) "
        "WHERE changed BETWEEN ? AND ? AND label IS NOT NULL ORDER BY changed, number LIMIT ?",
        [database.setting(connection, "dropped"), database.setting(connection, "learnt"), _STEP],
    ).fetchall()
    if found:
        numbers = listed(row[0] for row in found)
        for table in payloads.TABLES:
            connection.execute(f"DELETE FROM {table} WHERE number IN {LISTED}", [numbers])
        database.put(connection, "dropped", found[-1][1])
    return bool(found)
