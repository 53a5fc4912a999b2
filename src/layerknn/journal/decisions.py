"""Stores what reviewers decide. Each action has a key, so that sending it twice does no harm."""

import sqlite3
import time
from collections.abc import Mapping

from layerknn.journal import database
from layerknn.journal.database import LISTED, listed


def serial_of(connection: sqlite3.Connection, key: str) -> int | None:
    found = connection.execute("SELECT serial FROM actions WHERE key = ?", [key]).fetchone()
    return found and found[0]


def numbers_of(connection: sqlite3.Connection, action: int) -> list[int]:
    query = "SELECT number FROM decisions WHERE action = ? ORDER BY number"
    return [row[0] for row in connection.execute(query, [action])]


def store(
    connection: sqlite3.Connection, key: str, reviewer: str, labels: Mapping[int, int | None]
) -> None:
    """One action. It gives items labels in the journal's classes, or with None skips them."""
    action = connection.execute(
        "INSERT INTO actions (key, reviewer, time) VALUES (?, ?, ?)", (key, reviewer, time.time())
    ).lastrowid
    connection.executemany(
        "INSERT INTO decisions VALUES (?, ?, ?)", ((x, action, y) for x, y in labels.items())
    )
    change = database.count_on(connection, "last_change", 1)
    for number, label in labels.items():
        if label is None:
            connection.execute("UPDATE items SET skips = skips + 1 WHERE number = ?", [number])
            connection.execute("INSERT OR IGNORE INTO skipped VALUES (?, ?)", (reviewer, number))
        else:
            query = "UPDATE items SET label = ?, changed = ? WHERE number = ?"
            connection.execute(query, (label, change, number))
    connection.execute(f"DELETE FROM leases WHERE number IN {LISTED}", [listed(labels)])


def withdraw(connection: sqlite3.Connection, action: int) -> None:
    """Each of the action's items gets the newest answer that is left, or is open again."""
    query = "UPDATE actions SET undone = 1 WHERE serial = ? AND NOT undone"
    if not connection.execute(query, [action]).rowcount:
        return
    change = database.count_on(connection, "last_change", 1)
    rows = connection.execute(
        "SELECT number, label, reviewer FROM decisions JOIN actions ON serial = action "
        "WHERE action = ?",
        [action],
    )
    for number, label, reviewer in rows.fetchall():
        if label is None:
            connection.execute("UPDATE items SET skips = skips - 1 WHERE number = ?", [number])
            query = "DELETE FROM skipped WHERE reviewer = ? AND number = ?"
            connection.execute(query, (reviewer, number))
        else:
            earlier = standing(connection, number)
            query = "UPDATE items SET label = ?, changed = ? WHERE number = ?"
            connection.execute(query, (earlier and earlier[1], change, number))


def standing(connection: sqlite3.Connection, number: int) -> tuple[str, int] | None:
    """Who gave the item's answer, and what it is."""
    return connection.execute(
        "SELECT reviewer, label FROM decisions JOIN actions ON serial = action "
        "WHERE number = ? AND label IS NOT NULL AND NOT undone ORDER BY action DESC LIMIT 1",
        [number],
    ).fetchone()
