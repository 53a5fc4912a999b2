"""Who has which item in hand: the open ones, and those drawn for a blind second answer.

The two are leased in separate tables, so that an answered item never looks open to the status.
"""

from collections.abc import Iterable, Sequence
from random import SystemRandom

from layerknn.journal.database import LISTED, Connection, listed

# An item that no colleague has taken by then needs no second answer any more. So somebody who
# joins a lone reviewer is not met by a year's worth.
SECOND_SECONDS = 7 * 24 * 3600
FREE = "number NOT IN (SELECT number FROM leases WHERE holder != ? AND until > ?)"
_SECONDS_FOR_ME = "FROM seconds WHERE wanted = 1 AND until > :now" + "".join(
    f" AND NOT EXISTS (SELECT 1 FROM {x} WHERE {x}.number = seconds.number AND {x}.reviewer = :me)"
    for x in ("answers", "skipped", "informed")
)


def hand(
    connection: Connection,
    holder: str,
    reviewer: str,
    count: int,
    seconds: float,
    having: Sequence[int] = (),
) -> list[int]:
    """Leases up to `count` items to `holder`, and frees its others.

    Those that it has, or is `having` without a lease, come first. While open items are left, at
    most one of the hand awaits a second answer, so that those never hold up the queue.
    """
    now = connection.now()
    connection.execute("DELETE FROM leases WHERE until <= ? AND holder != ?", (now, holder))
    lease(connection, among(connection, having, holder=holder), holder, seconds)
    given = {"me": reviewer, "holder": holder, "now": now, "count": count}
    mine = connection.execute(
        "SELECT number FROM leases CROSS JOIN items USING (number) "
        "WHERE holder = :holder AND label IS NULL ORDER BY skips, turn",
        given,
    )
    free = connection.execute(
        "SELECT number FROM items INDEXED BY open_items WHERE label IS NULL "
        "AND number NOT IN (SELECT number FROM leases) AND NOT (skips > 0 AND EXISTS "
        "(SELECT 1 FROM skipped WHERE reviewer = :me AND skipped.number = items.number)) "
        "ORDER BY skips, turn LIMIT :count",
        given,
    )
    query = f"SELECT number {_SECONDS_FOR_ME} AND {{}} ORDER BY until LIMIT :count"
    held = connection.execute(query.format("holder = :holder"), given)
    waiting = connection.execute(query.format("holder != :holder AND held <= :now"), given)
    own, new, kept, drawn = ([row[0] for row in x] for x in (mine, free, held, waiting))
    early = 0 if kept else 1
    numbers = [*own, *kept, *drawn[:early], *new, *drawn[early:]]
    numbers = sorted(numbers, key=lambda number: number not in having)[:count]
    release(connection, holder)
    lease(connection, [x for x in (*own, *new) if x in numbers], holder, seconds)
    connection.executemany(
        "UPDATE seconds SET holder = ?, reviewer = ?, held = ? WHERE number = ?",
        ((holder, reviewer, now + seconds, x) for x in (*kept, *drawn) if x in numbers),
    )
    return numbers


def lease(connection: Connection, numbers: list[int], holder: str, seconds: float) -> None:
    connection.executemany(
        "INSERT INTO leases (number, holder, until) VALUES (?, ?, ?) ON CONFLICT (number) "
        "DO UPDATE SET holder = excluded.holder, until = excluded.until",
        [(number, holder, connection.now() + seconds) for number in numbers],
    )


def release(connection: Connection, holder: str) -> None:
    connection.execute("DELETE FROM leases WHERE holder = ?", [holder])
    query = "UPDATE seconds SET holder = '', held = 0 WHERE wanted = 1 AND holder = ?"
    connection.execute(query, [holder])


def among(
    connection: Connection,
    numbers: Iterable[int],
    bulk: bool = False,
    holder: str | None = None,
) -> list[int]:
    """Those that are open: in `bulk` without spot checks, and for a `holder` with nobody else."""
    query = f"SELECT number FROM items NOT INDEXED WHERE number IN {LISTED} AND label IS NULL"
    query += " AND spot_check = 0" if bulk else ""
    values: tuple[object, ...] = (listed(numbers),)
    if holder is not None:
        query, values = f"{query} AND {FREE}", (*values, holder, connection.now())
    return [row[0] for row in connection.execute(f"{query} ORDER BY number", values)]


def draw_seconds(connection: Connection, numbers: Iterable[int], share: float) -> None:
    """Gives each of these items, which have just got their first answer, that chance of a second.

    The draw knows nothing about an item, so it tells nothing about spot checks.
    """
    now, random = connection.now(), SystemRandom()
    if drawn := [(x, now + SECOND_SECONDS) for x in numbers if random.random() < share]:
        connection.execute("DELETE FROM seconds WHERE until <= ?", [now])
        query = "INSERT INTO seconds (number, until) VALUES (?, ?) ON CONFLICT DO NOTHING"
        connection.executemany(query, drawn)


def seconds_for(connection: Connection, reviewer: str) -> int:
    """How many items await a second answer that this reviewer could give."""
    given = {"me": reviewer, "now": connection.now()}
    return connection.execute(f"SELECT count(*) {_SECONDS_FOR_ME}", given).fetchone()[0]
