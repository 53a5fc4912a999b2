"""The webhooks that are still to be delivered, for all servers that share the journal.

A message enters in the transaction that moves a cursor past its cause, and leaves once a receiver
has taken it. So a crash may repeat one, and cannot lose it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from layerknn.journal import recorder
from layerknn.journal.database import Connection, put, setting
from layerknn.journal.journal import Journal
from layerknn.journal.recorder import Recorded
from layerknn.journal.schema import NEVER_QUEUED

# Further answers wait behind the cursor, where they take no room.
MOST_WAITING, _PAGE = 1_000, 200
# The last change of an item that has its message, that item, and the alerts' beginnings and ends.
_CHANGE, _ITEM, _TURNS = "announced_change", "announced_item", "announced_alerts"
# In place of an item's number.
_ALERTS, _EVERY_ITEM = 0, 2**62
_UNANNOUNCED = "FROM items WHERE changed >= ? AND (changed, number) > (?, ?)"
# The messages about one item, and those about alerts, go out in their order.
_NEXT = (
    "SELECT key, body, attempts FROM outbox AS own WHERE due <= ? AND NOT EXISTS "
    "(SELECT 1 FROM outbox WHERE number = own.number AND position < own.position) "
    f"ORDER BY number <> {_ALERTS}, attempts, position, number LIMIT 1"
)


@dataclass(frozen=True)
class Delivery:
    """One message. Its `key` and its `body` are the same in all `attempts`."""

    key: str
    body: str
    attempts: int


def begin(journal: Journal) -> None:
    """Announces what happens from now on, unless an earlier server has begun."""
    with journal.database.writing() as connection:
        if not connection.settings(_CHANGE):
            put(connection, _CHANGE, setting(connection, "last_change"))
            put(connection, _ITEM, _EVERY_ITEM)
            put(connection, _TURNS, 0)


def add_answers(journal: Journal, worded: Callable[[str, Recorded, str | None], str]) -> bool:
    """Adds messages for some items whose answers have changed, and tells whether there were any.

    `worded` makes the body from the key, the record, and the input's text if the journal has it.
    """
    with journal.database.reading() as connection:
        if not _unannounced(connection, 1) or _count(connection) >= MOST_WAITING:
            return False
    with journal.database.writing() as connection:
        changes = _unannounced(connection, _PAGE)
        # A late label about an input that was never queued is no news to whoever has sent it.
        news = {number: change for change, number, late in changes if late != NEVER_QUEUED}
        for number, record in recorder.read(journal, connection, news).items():
            query = "SELECT source FROM samples WHERE number = ? AND is_file = 0"
            (text,) = connection.execute(query, [number]).fetchone() or [None]
            key = _key(connection, number, news[number])
            _add(connection, key, number, news[number], worded(key, record, text))
        if changes:
            put(connection, _CHANGE, changes[-1][0])
            put(connection, _ITEM, changes[-1][1])
    return True


def alert_turns(journal: Journal) -> int:
    """How often an alert has begun or ended. It is odd during one."""
    with journal.database.reading() as connection:
        return setting(connection, _TURNS)


def turn_alert(journal: Journal, turns: int, worded: Callable[[str], str]) -> None:
    """Adds the message of the next turn, unless another server has since `turns` was read.

    Read that before the status. An older status then never takes back what a newer one has said.
    """
    with journal.database.writing() as connection:
        if setting(connection, _TURNS) == turns:
            key = _key(connection, _ALERTS, turns + 1)
            _add(connection, key, _ALERTS, turns + 1, worded(key))
            put(connection, _TURNS, turns + 1)


def claim(journal: Journal, seconds: float) -> Delivery | None:
    """The next message that is due. No other server gets it for so many `seconds`."""
    with journal.database.reading() as connection:
        if not connection.execute(_NEXT, [connection.now()]).fetchone():
            return None
    with journal.database.writing(durable=False) as connection:
        if not (found := connection.execute(_NEXT, [now := connection.now()]).fetchone()):
            return None
        connection.execute("UPDATE outbox SET due = ? WHERE key = ?", (now + seconds, found[0]))
    return Delivery(*found)


def finish(journal: Journal, key: str) -> None:
    with journal.database.writing(durable=False) as connection:
        connection.execute("DELETE FROM outbox WHERE key = ?", [key])


def postpone(journal: Journal, key: str, seconds: float) -> None:
    with journal.database.writing(durable=False) as connection:
        query = "UPDATE outbox SET attempts = attempts + 1, due = ? WHERE key = ?"
        connection.execute(query, (connection.now() + seconds, key))


def waiting(journal: Journal) -> int:
    """How many messages there are."""
    with journal.database.reading() as connection:
        return _count(connection)


def _count(connection: Connection) -> int:
    return connection.execute("SELECT count(*) FROM outbox").fetchone()[0]


def _unannounced(connection: Connection, most: int) -> list[tuple[int, int, int]]:
    cursor = connection.settings(_CHANGE, _ITEM)
    return connection.execute(
        f"SELECT changed, number, late {_UNANNOUNCED} ORDER BY changed, number LIMIT ?",
        (cursor[_CHANGE], cursor[_CHANGE], cursor[_ITEM], most),
    ).fetchall()


def _key(connection: Connection, number: int, position: int) -> str:
    return f"{setting(connection, 'identity')[:12]}-{number}-{position}"


def _add(connection: Connection, key: str, number: int, position: int, body: str) -> None:
    connection.execute(
        "INSERT INTO outbox (key, number, position, body, attempts, due) VALUES (?, ?, ?, ?, 0, 0)",
        (key, number, position, body),
    )
