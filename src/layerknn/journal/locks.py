"""Work that only one of all who share a journal is to do at a time, and when it last began.

A lock runs out by the database's clock, so a holder that has died or frozen does not keep it.
"""

from layerknn.journal.database import put
from layerknn.journal.journal import Journal

_BEGAN = "scheduled_learn"


def take(journal: Journal, name: str, holder: str, seconds: float) -> bool:
    """Whether `holder` now has the lock for that long. Taking it again renews it."""
    with journal.database.writing() as connection:
        now = connection.now()
        taken = connection.execute(
            "INSERT INTO locks (name, holder, until) VALUES (?, ?, ?) ON CONFLICT (name) "
            "DO UPDATE SET holder = excluded.holder, until = excluded.until "
            "WHERE locks.holder = excluded.holder OR locks.until <= ?",
            (name, holder, now + seconds, now),
        )
    return bool(taken.rowcount)


def release(journal: Journal, name: str, holder: str) -> None:
    with journal.database.writing() as connection:
        connection.execute("DELETE FROM locks WHERE name = ? AND holder = ?", (name, holder))


def seconds_since(journal: Journal) -> float | None:
    """How long ago a scheduled `learn` last began. None if there has been no schedule yet."""
    with journal.database.reading() as connection:
        began = connection.settings(_BEGAN).get(_BEGAN)
        return None if began is None else connection.now() - began


def mark(journal: Journal, seconds_ago: float = 0.0) -> None:
    with journal.database.writing(durable=False) as connection:
        put(connection, _BEGAN, connection.now() - seconds_ago)
