"""When a scheduled `learn` last began, by the database's clock."""

from layerknn.journal.database import put
from layerknn.journal.journal import Journal

_BEGAN = "scheduled_learn"


def seconds_since(journal: Journal) -> float | None:
    """None if there has been no schedule yet."""
    with journal.database.reading() as connection:
        began = connection.settings(_BEGAN).get(_BEGAN)
        return None if began is None else connection.now() - began


def mark(journal: Journal, seconds_ago: float = 0.0) -> None:
    with journal.database.writing(durable=False) as connection:
        put(connection, _BEGAN, connection.now() - seconds_ago)
