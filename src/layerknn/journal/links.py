"""The reviewers' personal links. The journal has only hashes, from which no link can be made."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from layerknn.journal.journal import Journal

REVIEWER, LEAD = "reviewer", "lead"
_COLUMNS = "name, role, made, revoked"


@dataclass(frozen=True)
class Link:
    """One person's access to the review app.

    Attributes:
        name: What their answers are stored under.
        role: "reviewer" or "lead".
        made, revoked: When. `revoked` is None while the link works.
    """

    name: str
    role: str
    made: datetime
    revoked: datetime | None


def add(journal: Journal, name: str, role: str, cookie_hash: str, key_hash: str) -> None:
    """Stores a link, in place of any that this name had."""
    with journal.database.writing() as connection:
        connection.execute("DELETE FROM links WHERE name = ?", [name])
        connection.execute(
            "INSERT INTO links (name, role, made, cookie_hash, key_hash) VALUES (?, ?, ?, ?, ?)",
            (name, role, connection.now(), cookie_hash, key_hash),
        )


def revoke(journal: Journal, name: str) -> None:
    with journal.database.writing() as connection:
        query = "UPDATE links SET revoked = coalesce(revoked, ?) WHERE name = ?"
        connection.execute(query, (connection.now(), name))


def every(journal: Journal) -> list[Link]:
    with journal.database.reading() as connection:
        rows = connection.execute(f"SELECT {_COLUMNS} FROM links ORDER BY name")
        return [_link(*row) for row in rows]


def find(journal: Journal, cookie_hash: str, key_hash: str | None) -> Link | None:
    """The link with these hashes, even if it is revoked. Without a key, the cookie's alone."""
    with journal.database.reading() as connection:
        found = connection.execute(
            f"SELECT {_COLUMNS} FROM links WHERE cookie_hash = ? "
            "AND key_hash = coalesce(?, key_hash)",
            (cookie_hash, key_hash),
        ).fetchone()
    return found and _link(*found)


def _link(name: str, role: str, made: float, revoked: Any) -> Link:
    ended = revoked and datetime.fromtimestamp(revoked, UTC)
    return Link(name, role, datetime.fromtimestamp(made, UTC), ended)
