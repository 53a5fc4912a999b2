"""The queue as a team works through it: who has which item, and what they decided."""

import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from layerknn.core.errors import ArgumentError
from layerknn.journal import decisions, items
from layerknn.journal.database import LISTED, listed
from layerknn.journal.items import Item
from layerknn.journal.journal import Journal

LEASE_SECONDS = 300.0
# `similar` looks this many open items ahead of an item, and as many behind.
CANDIDATES = 1_000
_FREE = "number NOT IN (SELECT number FROM leases WHERE holder != ? AND until > ?)"


@dataclass(frozen=True)
class Outcome:
    """The items that a decision answered, and who gave which answer to those it came late for."""

    answered: list[int]
    taken: dict[int, tuple[str, int]]


@dataclass(frozen=True)
class Counts:
    """Items. `skipped_by_me` counts only those that are still open."""

    open: int
    answered: int
    answered_by_me: int
    skipped_by_me: int


class Queue:
    """Hands out the oldest call's items first, in random order, and skipped ones last.

    So the order says nothing about a verdict, and half a sorted file is still a fair sample.
    A `holder` is one seat, such as a browser tab, and a `reviewer` is a person's name. A decision
    is on disk when its method returns, and a `key` that was used before changes nothing.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal, self._database = journal, journal.database

    def take(
        self, holder: str, reviewer: str, count: int = 1, seconds: float = LEASE_SECONDS
    ) -> list[int]:
        """Leases up to `count` open items, first those that `holder` has, and frees its others."""
        if not self.journal.path.exists():
            return []
        with self._database.writing(durable=False) as connection:
            now = time.time()
            connection.execute("DELETE FROM leases WHERE until <= ? AND holder != ?", (now, holder))
            numbers = _numbers(
                connection,
                "SELECT number FROM leases CROSS JOIN items USING (number) "
                "WHERE holder = ? AND label IS NULL ORDER BY skips, turn LIMIT ?",
                (holder, count),
            )
            numbers += _numbers(
                connection,
                "SELECT number FROM items INDEXED BY open_items WHERE label IS NULL "
                "AND number NOT IN (SELECT number FROM leases) AND NOT (skips AND EXISTS "
                "(SELECT 1 FROM skipped WHERE reviewer = ? AND skipped.number = items.number)) "
                "ORDER BY skips, turn LIMIT ?",
                (reviewer, count - len(numbers)),
            )
            connection.execute("DELETE FROM leases WHERE holder = ?", [holder])
            _lease(connection, numbers, holder, seconds)
        return numbers

    def release(self, holder: str) -> None:
        if self.journal.path.exists():
            with self._database.writing(durable=False) as connection:
                connection.execute("DELETE FROM leases WHERE holder = ?", [holder])

    def items(self, numbers: Iterable[int], evidence: bool = True) -> list[Item]:
        """Open or answered ones, in the order given. Numbers that are no item are left out."""
        with self._database.reading() as connection:
            return items.read(self.journal, connection, numbers, evidence)

    def decide(
        self, numbers: Iterable[int], label: int, reviewer: str, key: str, bulk: bool = False
    ) -> Outcome:
        """Answers those of the items that are open. In `bulk`, spot checks stay open.

        Several numbers at once always count as bulk. The caller checks `label`.
        """
        numbers = list(dict.fromkeys(numbers))
        with self._database.writing() as connection:
            translation = self.journal.translation(connection, writing=True)
            if (action := decisions.serial_of(connection, key)) is None:
                answered = _open(connection, numbers, bulk or len(numbers) > 1)
                labels = dict.fromkeys(answered, int(translation.inward(label)))
                decisions.store(connection, key, reviewer, labels)
            else:
                answered = decisions.numbers_of(connection, action)
            taken = {
                number: (found[0], int(translation.outward(found[1])))
                for number in set(numbers) - set(answered)
                if (found := decisions.standing(connection, number))
            }
        return Outcome(answered, taken)

    def skip(self, number: int, reviewer: str, key: str) -> None:
        """Leaves the item to the other reviewers."""
        with self._database.writing() as connection:
            if decisions.serial_of(connection, key) is None:
                labels = dict.fromkeys(_open(connection, [number], bulk=False))
                decisions.store(connection, key, reviewer, labels)

    def unskip(self, reviewer: str) -> None:
        """Lets `take` hand this reviewer the items that they skipped."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM skipped WHERE reviewer = ?", [reviewer])

    def undo(self, key: str, holder: str, seconds: float = LEASE_SECONDS) -> list[int]:
        """Withdraws a decision or a skip, and leases to `holder` the items that it returns.

        If `learn` has stored them as rows, the next `learn` takes those out again.
        """
        with self._database.writing() as connection:
            if (action := decisions.serial_of(connection, key)) is None:
                raise ArgumentError("The journal has no such decision, so there is none to undo.")
            decisions.withdraw(connection, action)
            numbers = decisions.numbers_of(connection, action)
            _lease(connection, _open(connection, numbers, False, holder), holder, seconds)
        return numbers

    def counts(self, reviewer: str = "") -> Counts:
        with self._database.reading() as connection:
            total, still_open, mine, skipped = connection.execute(
                "SELECT (SELECT count(*) FROM items), "
                "(SELECT count(*) FROM items INDEXED BY open_items WHERE label IS NULL), "
                "(SELECT count(*) FROM actions CROSS JOIN decisions ON serial = action "
                " WHERE reviewer = :me AND NOT undone AND label IS NOT NULL), "
                "(SELECT count(*) FROM skipped CROSS JOIN items USING (number) "
                " WHERE reviewer = :me AND label IS NULL)",
                {"me": reviewer},
            ).fetchone()
        return Counts(still_open, total - still_open, mine, skipped)

    def for_bulk(self, numbers: Iterable[int], holder: str = "") -> list[int]:
        """Those of `numbers` that are open, no spot check and with nobody else, in order."""
        with self._database.reading() as connection:
            return _open(connection, numbers, True, holder)

    def hold(
        self, numbers: Iterable[int], holder: str, seconds: float = LEASE_SECONDS
    ) -> list[int]:
        """As `for_bulk`, and leases them to `holder`."""
        with self._database.writing(durable=False) as connection:
            free = _open(connection, numbers, True, holder)
            _lease(connection, free, holder, seconds)
        return free

    def similar(self, number: int, count: int, holder: str = "") -> list[tuple[int, float]]:
        """The other items that are most like this one and may be answered in bulk.

        Each comes with its cosine similarity, the highest first.
        """
        with self._database.reading() as connection:
            near = [number]
            for side, order in ((">", "ASC"), ("<", "DESC")):
                near += _numbers(
                    connection,
                    "SELECT number FROM items INDEXED BY open_items WHERE label IS NULL AND "
                    f"skips = 0 AND turn {side} (SELECT turn FROM items WHERE number = ?) "
                    f"AND NOT spot_check AND {_FREE} ORDER BY turn {order} LIMIT ?",
                    (number, holder, time.time(), CANDIDATES),
                )
            query = (
                f"SELECT number, sketch FROM observations WHERE number IN {LISTED} AND model = ?"
            )
            sketches = dict(connection.execute(query, (listed(near), self.journal.model)))
        if (own := sketches.pop(number, None)) is None or not sketches:
            return []
        others = np.frombuffer(b"".join(sketches.values()), "<f2").reshape(len(sketches), -1)
        alike = others.astype(np.float32) @ np.frombuffer(own, "<f2").astype(np.float32)
        numbers = list(sketches)
        return [(numbers[x], float(alike[x])) for x in np.argsort(-alike, kind="stable")[:count]]


def _numbers(connection: sqlite3.Connection, query: str, values: tuple[object, ...]) -> list[int]:
    return [row[0] for row in connection.execute(query, values)]


def _open(
    connection: sqlite3.Connection, numbers: Iterable[int], bulk: bool, holder: str | None = None
) -> list[int]:
    """With a `holder`, only those that nobody else has."""
    query = f"SELECT number FROM items NOT INDEXED WHERE number IN {LISTED} AND label IS NULL"
    query += " AND NOT spot_check" if bulk else ""
    values: tuple[object, ...] = (listed(numbers),)
    if holder is not None:
        query, values = f"{query} AND {_FREE}", (*values, holder, time.time())
    return _numbers(connection, f"{query} ORDER BY number", values)


def _lease(connection: sqlite3.Connection, numbers: list[int], holder: str, seconds: float) -> None:
    until = time.time() + seconds
    rows = ((number, holder, until) for number in numbers)
    connection.executemany("INSERT OR REPLACE INTO leases VALUES (?, ?, ?)", rows)
