"""Named locks, for work that only one of all who share a journal is to do at a time.

A lock runs out by the database's clock, so a holder that has died or frozen does not keep it.
"""

from layerknn.journal.journal import Journal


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
