"""Which open items resemble one another, by the sketches of their vectors."""

import numpy as np

from layerknn.journal import database, leases
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal

# The search looks this many open items ahead of an item, and as many behind.
CANDIDATES = 1_000


def nearest(journal: Journal, number: int, count: int, holder: str) -> list[tuple[int, float]]:
    """What `Queue.similar` gives."""
    with journal.database.reading() as connection:
        near = [number]
        for side, order in ((">", "ASC"), ("<", "DESC")):
            rows = connection.execute(
                "SELECT number FROM items INDEXED BY open_items WHERE label IS NULL AND "
                f"skips = 0 AND turn {side} (SELECT turn FROM items WHERE number = ?) "
                f"AND spot_check = 0 AND {leases.FREE} ORDER BY turn {order} LIMIT ?",
                (number, holder, connection.now(), CANDIDATES),
            )
            near += [row[0] for row in rows]
        # Format 1 may have sketched another layer, so its items are compared apart.
        old = database.setting(connection, "last_of_format_1")
        near = [x for x in near if (x <= old) == (number <= old)]
        query = f"SELECT number, sketch FROM observations WHERE number IN {LISTED} AND model = ?"
        sketches = dict(
            connection.execute(f"{query} ORDER BY number", (listed(near), journal.model))
        )
    own = sketches.pop(number, b"")
    if not (sketches := {x: y for x, y in sketches.items() if len(y) == len(own)}):
        return []
    others = np.frombuffer(b"".join(sketches.values()), "<f2").reshape(len(sketches), -1)
    alike = others.astype(np.float32) @ np.frombuffer(own, "<f2").astype(np.float32)
    numbers = list(sketches)
    return [(numbers[x], float(alike[x])) for x in np.argsort(-alike, kind="stable")[:count]]
