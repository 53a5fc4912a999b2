"""The log of what people did with items, and the label that follows from it.

Each action has a key, so that sending it twice does no harm, and none is ever overwritten. An item
has one standing answer for each person, and a ruling takes the place of all before it. If those
answers differ, the item is disputed. Its label is then the one of them that is worst for the
budgets, which for an accepted input is always one that differs from the served answer.

`recount` alone writes what follows from the log. Labels are the stored integers here.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layerknn.journal import database, schema
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.payloads import Translation

# The kinds of action. The first two are one person's word, given without or with knowledge of
# another's. `PASS` skips an item that has an answer already.
BLIND, INFORMED, RULING, PASS = "blind", "informed", "ruling", "pass"
# Puts an item's question again. What was done with it before stays in the log, but does not count.
REOPENING = "reopening"


class Entry(NamedTuple):
    """What one action did with one item. A skip has no label."""

    action: int
    reviewer: str
    kind: str
    time: float
    label: int | None


def serial_of(connection: Connection, key: str) -> int | None:
    found = connection.execute("SELECT serial FROM actions WHERE key = ?", [key]).fetchone()
    return found and found[0]


def numbers_of(connection: Connection, action: int) -> list[int]:
    query = "SELECT number FROM decisions WHERE action = ? ORDER BY number"
    return [row[0] for row in connection.execute(query, [action])]


def entries(connection: Connection, numbers: Iterable[int]) -> dict[int, list[Entry]]:
    """What has been done with each item since any reopening and not undone, oldest first."""
    found = defaultdict(list)
    rows = connection.execute(
        "SELECT number, action, reviewer, kind, time, label FROM decisions "
        f"CROSS JOIN actions ON serial = action WHERE number IN {LISTED} AND undone = 0 "
        "ORDER BY number, action",
        [listed(numbers)],
    )
    for number, *entry in rows:
        found[number].append(Entry(*entry))
        if found[number][-1].kind == REOPENING:
            found[number].clear()
    return found


def latest(log: Sequence[Entry]) -> list[Entry]:
    """Each person's newest answer, oldest first."""
    return sorted({x.reviewer: x for x in log if x.label is not None}.values())


def standing(log: Sequence[Entry]) -> list[Entry]:
    """Those of the `latest` answers that no ruling has replaced."""
    ruled = max((x.action for x in log if x.kind == RULING and x.label is not None), default=0)
    return [x for x in latest(log) if x.action >= ruled]


def store(
    connection: Connection,
    translation: Translation,
    key: str,
    reviewer: str,
    kind: str,
    labels: Mapping[int, int | None],
) -> int:
    """Stores one action, and returns its serial number. The label None skips an item."""
    skipped = [x for x, label in labels.items() if label is None and kind != REOPENING]
    (action,) = connection.execute(
        "INSERT INTO actions (serial, key, reviewer, time, kind) "
        "VALUES ((SELECT coalesce(max(serial), 0) + 1 FROM actions), ?, ?, ?, ?) RETURNING serial",
        (key, reviewer, connection.now(), kind),
    ).fetchone()
    connection.executemany(
        "INSERT INTO decisions (number, action, label) VALUES (?, ?, ?)",
        ((x, action, y) for x, y in labels.items()),
    )
    connection.executemany(
        "INSERT INTO skipped (reviewer, number) VALUES (?, ?) ON CONFLICT DO NOTHING",
        ((reviewer, number) for number in skipped),
    )
    connection.execute(f"DELETE FROM leases WHERE number IN {LISTED}", [listed(labels)])
    recount(connection, translation, labels)
    return action


def withdraw(connection: Connection, translation: Translation, action: int) -> None:
    """Leaves each of the action's items as if it had not happened."""
    query = "UPDATE actions SET undone = 1 WHERE serial = ? AND undone = 0"
    if connection.execute(query, [action]).rowcount:
        connection.execute(
            "DELETE FROM skipped WHERE (reviewer, number) IN (SELECT reviewer, number "
            "FROM decisions JOIN actions ON serial = action WHERE action = ? AND label IS NULL)",
            [action],
        )
        recount(connection, translation, numbers_of(connection, action))


def reopen(connection: Connection, translation: Translation, numbers: Iterable[int]) -> None:
    """Opens answered items as if they were new."""
    store(connection, translation, uuid.uuid4().hex, "", REOPENING, dict.fromkeys(numbers))


def restore(connection: Connection, translation: Translation, numbers: Iterable[int]) -> list[int]:
    """Takes back the last reopening of those items that are still open, and returns them."""
    rows = connection.execute(
        "SELECT number, max(action) FROM decisions CROSS JOIN actions ON serial = action "
        f"CROSS JOIN items USING (number) WHERE number IN {LISTED} AND kind = ? "
        "AND items.label IS NULL GROUP BY number",
        (listed(numbers), REOPENING),
    ).fetchall()
    if restored := [row[0] for row in rows]:
        connection.executemany("DELETE FROM decisions WHERE number = ? AND action = ?", rows)
        recount(connection, translation, restored)
    return restored


def recount(connection: Connection, translation: Translation, numbers: Iterable[int]) -> None:
    """Brings these items, and their rows in `answers` and `seconds`, in line with the log."""
    numbers, change = list(numbers), database.count_on(connection, "last_change", 1)
    logs, chosen = entries(connection, numbers), [listed(numbers)]
    rows = connection.execute(
        "SELECT number, verdict, label, disputed, changed, id, source, cells FROM items "
        f"LEFT JOIN samples USING (number) LEFT JOIN cells USING (number) WHERE number IN {LISTED}",
        chosen,
    ).fetchall()
    items, answers, seconds = [], [], []
    for number, verdict, was, was_disputed, changed, *texts in rows:
        log, words = logs[number], schema.searchable(*texts)
        label, disputed = _outcome(connection, standing(log), verdict, translation)
        skips = sum(x.label is None and x.kind != PASS for x in log)
        changed = changed if (label, disputed) == (was, was_disputed) else change
        items.append((label, int(disputed), changed, skips, number))
        answers += [(x.action, number, x.reviewer, x.time, x.label, words) for x in latest(log)]
        seconds.append((int(len(latest(log)) == 1), number))
    connection.executemany(
        "UPDATE items SET label = ?, disputed = ?, changed = ?, skips = ? WHERE number = ?", items
    )
    connection.execute(f"DELETE FROM answers WHERE number IN {LISTED}", chosen)
    connection.executemany(
        "INSERT INTO answers (action, number, reviewer, time, label, words) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        answers,
    )
    connection.executemany("UPDATE seconds SET wanted = ? WHERE number = ?", seconds)


def _outcome(
    connection: Connection,
    answers: Sequence[Entry],
    packed: bytes,
    translation: Translation,
) -> tuple[int | None, bool]:
    """The label that counts, and whether it is disputed."""
    labels = [x.label for x in answers]
    if len(set(labels)) < 2:
        return (labels[0] if labels else None), False
    verdict, codes = translation.verdicts([packed])[0], translation.codes(labels)
    query = "SELECT arguments FROM guarantees WHERE detector = ?"
    (arguments,) = connection.execute(query, [int(verdict["detector"])]).fetchone() or ["{}"]
    watched = [x for budget, _ in json.loads(arguments).get("class_miss", ()) for x in budget]
    served, classes = np.full(len(codes), verdict["answer"]), translation.outward(watched).tolist()
    legend, wrong = translation.legend(codes, served), codes != served
    if verdict["accepted"]:
        harm = 2 * wrong + legend.misses(codes, served, classes)
    else:  # A budget for a class's misses is helped by each of its inputs that went to a person.
        harm = 2 * ~legend.has(codes, classes) + wrong
    return labels[int(harm.argmax())], len(set(codes.tolist())) > 1
