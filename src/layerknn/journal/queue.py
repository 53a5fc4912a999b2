"""The queue as a team works through it: who has which item, and what they decided.

What reviewers do is a log of actions. Each has a key, so that sending it twice does no harm, and an
item's label is that of the newest action that has not been undone.
"""

import sqlite3
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from layerknn.core.errors import ArgumentError, some
from layerknn.core.observation import Observation
from layerknn.core.wording import counted
from layerknn.data.previews import Original
from layerknn.journal import database, identities, import_answers, items, payloads
from layerknn.journal.database import LISTED, listed
from layerknn.journal.items import Item, Listing
from layerknn.journal.journal import Journal
from layerknn.journal.schema import NO_LABEL
from layerknn.journal.sheets import Answer

if TYPE_CHECKING:
    import pandas as pd

LEASE_SECONDS = 300.0
# `similar` looks this many open items ahead of an item, and as many behind.
CANDIDATES = 1_000
_FREE = "number NOT IN (SELECT number FROM leases WHERE holder != ? AND until > ?)"


@dataclass(frozen=True)
class Decision:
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


@dataclass(frozen=True)
class Applied:
    """What came of some answers. `print` gives it in sentences.

    Attributes:
        new, changed, repeated: Those that were new, replaced another, or were stored already.
        not_queued: Those about inputs that the queue did not have.
        unanswered: The rows of their file that had no label.
    """

    new: int = 0
    changed: int = 0
    repeated: int = 0
    not_queued: int = 0
    unanswered: int = 0

    def __str__(self) -> str:
        notes = {
            f"Replaced {counted(self.changed, 'earlier answer')}": self.changed,
            f"Kept {self.not_queued:,} about inputs that the queue did not have": self.not_queued,
            f"The journal already had {self.repeated:,} more": self.repeated,
            f"Left out {counted(self.unanswered, 'row')} without a label": self.unanswered,
        }
        details = [f"  {note}." for note, count in notes.items() if count]
        return "\n".join([f"Stored {counted(self.new + self.changed, 'answer')}.", *details])


@dataclass(frozen=True)
class Unseen:
    """A reviewed input of which the journal has no vectors of this model.

    Attributes:
        only: Whether no other item has its id.
        positional: Whether that id is known to be a mere position.
    """

    number: int
    id: int | str
    only: bool
    positional: bool
    digest: bytes | None
    text: str | None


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

    def listing(self, answered: bool = False) -> Listing:
        """The open items in their order, or the answered ones by age, with their `label`."""
        with self._database.reading() as connection:
            if answered:
                self.journal.check_answers()
            return items.listing(self.journal, connection, answered)

    def frame(self, answered: bool = False) -> "pd.DataFrame":
        """The `listing` as one table."""
        return self.listing(answered).frame()

    def review(self, labels: Mapping[int, int], reviewer: str = "") -> Applied:
        """Gives all these items their checked labels, or none. An earlier answer is replaced."""
        with self._database.writing() as connection:
            return self._review(connection, labels, reviewer)

    def review_rows(
        self, path: Path, answers: Sequence[Answer], reviewer: str, texts: bool
    ) -> Applied:
        """As `review`, for a file's rows. `texts` says whether those of new inputs may be kept."""
        with self._database.writing() as connection:
            labels, added = import_answers.matched(self.journal, connection, path, answers, texts)
            return replace(self._review(connection, labels, reviewer), not_queued=added)

    def decide(
        self, numbers: Iterable[int], label: int, reviewer: str, key: str, bulk: bool = False
    ) -> Decision:
        """Answers those of the items that are open. In `bulk`, spot checks stay open.

        Several numbers at once always count as bulk. The caller checks `label`.
        """
        numbers = list(dict.fromkeys(numbers))
        with self._database.writing() as connection:
            translation = self.journal.translation(connection, writing=True)
            if (action := _serial_of(connection, key)) is None:
                answered = _open(connection, numbers, bulk or len(numbers) > 1)
                labels = dict.fromkeys(answered, int(translation.inward(label)))
                _store(connection, key, reviewer, labels)
            else:
                answered = _numbers_of(connection, action)
            taken = {
                number: (found[0], int(translation.outward(found[1])))
                for number in set(numbers) - set(answered)
                if (found := _standing(connection, number))
            }
        return Decision(answered, taken)

    def skip(self, number: int, reviewer: str, key: str) -> None:
        """Leaves the item to the other reviewers."""
        with self._database.writing() as connection:
            if _serial_of(connection, key) is None:
                labels = dict.fromkeys(_open(connection, [number], bulk=False))
                _store(connection, key, reviewer, labels)

    def unskip(self, reviewer: str) -> None:
        """Lets `take` hand this reviewer the items that they skipped."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM skipped WHERE reviewer = ?", [reviewer])

    def undo(self, key: str, holder: str, seconds: float = LEASE_SECONDS) -> list[int]:
        """Withdraws a decision or a skip, and leases to `holder` the items that it returns.

        If `learn` has stored them as rows, the next `learn` takes those out again.
        """
        with self._database.writing() as connection:
            if (action := _serial_of(connection, key)) is None:
                raise ArgumentError("The journal has no such decision, so there is none to undo.")
            _withdraw(connection, action)
            numbers = _numbers_of(connection, action)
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
            # Format 1 may have sketched another layer, so its items are compared apart.
            old = database.setting(connection, "last_of_format_1")
            near = [x for x in near if (x <= old) == (number <= old)]
            query = (
                f"SELECT number, sketch FROM observations WHERE number IN {LISTED} AND model = ?"
            )
            sketches = dict(connection.execute(query, (listed(near), self.journal.model)))
        own = sketches.pop(number, b"")
        if not (sketches := {x: y for x, y in sketches.items() if len(y) == len(own)}):
            return []
        others = np.frombuffer(b"".join(sketches.values()), "<f2").reshape(len(sketches), -1)
        alike = others.astype(np.float32) @ np.frombuffer(own, "<f2").astype(np.float32)
        numbers = list(sketches)
        return [(numbers[x], float(alike[x])) for x in np.argsort(-alike, kind="stable")[:count]]

    def changes(self, since: int) -> tuple[list[tuple[int, int, bool]], int]:
        """The items whose answer has changed after the change `since`, and the last change.

        Each has its number, its label or `NO_LABEL`, and whether it may become a row: it has this
        model's vectors, and is no spot check.
        """
        with self._database.reading() as connection:
            rows = connection.execute(
                f"SELECT number, coalesce(label, {NO_LABEL}), model IS ? AND NOT spot_check "
                "FROM items LEFT JOIN observations USING (number) WHERE changed > ?",
                (self.journal.model, since),
            ).fetchall()
            labels = self.journal.translation(connection).outward([x[1] for x in rows]).tolist()
            last = database.setting(connection, "last_change")
        return sorted((x[0], y, bool(x[2])) for x, y in zip(rows, labels, strict=True)), last

    def has_action(self, key: str) -> bool:
        with self._database.reading() as connection:
            return _serial_of(connection, key) is not None

    def last_action(self) -> str:
        """The key of the newest action, or nothing."""
        with self._database.reading() as connection:
            query = "SELECT key FROM actions ORDER BY serial DESC LIMIT 1"
            return (connection.execute(query).fetchone() or [""])[0]

    def unseen(self, stored: Iterable[int]) -> list[Unseen]:
        """The reviewed inputs of an earlier model or of a report, or whose vectors made room.

        Those that are `stored` as rows need no vectors any more, nor do this model's spot checks.
        Those that could not be judged would only fail again.
        """
        journal = self.journal
        with self._database.reading() as connection:
            found = connection.execute(
                "SELECT number, verdict, spot_check AND model IS NULL, digest, "
                "CASE WHEN NOT is_file THEN source END "
                "FROM items LEFT JOIN observations USING (number) LEFT JOIN samples USING (number) "
                "WHERE label IS NOT NULL AND coalesce(model, '') NOT IN (?, ?) "
                f"AND problem = '' AND number NOT IN {LISTED} ORDER BY number",
                (journal.model, journal.model + payloads.TRAINED, listed(stored)),
            ).fetchall()
            if not found:
                return []
            query = "SELECT id FROM items GROUP BY id HAVING count(*) > 1"
            shared = {row[0] for row in connection.execute(query)}
            known = identities.by_number(connection, (row[0] for row in found))
            judges = journal.translation(connection).verdicts(x[1] for x in found)["detector"]
            own = {x.number for x in journal.detectors() if x.model == journal.model}
        return [
            Unseen(x.number, x.id, x.id not in shared, x.own is False, digest, text)
            for x, (_, _, spot, digest, text), judge in zip(known, found, judges, strict=True)
            if not (spot and judge in own)
        ]

    def renew(
        self, rows: Mapping[int, int], observation: Observation, originals: Mapping[int, Original]
    ) -> None:
        """Keeps this model's view of some items, and has the next `learn` read their answers.

        `rows` gives each item's position in `observation`, and `originals` the input there.
        """
        blobs = payloads.observed(observation, list(rows.values()), self.journal.encoded)
        trained = payloads.are_stored(observation.table).tolist()
        with self._database.writing() as connection:
            change = database.count_on(connection, "last_change", 1)
            for (number, row), observed in zip(rows.items(), blobs, strict=True):
                query = "UPDATE items SET changed = ? WHERE number = ?"
                if connection.execute(query, (change, number)).rowcount:
                    model = self.journal.model + payloads.TRAINED * trained[row]
                    payloads.keep_observed(connection, number, model, observed)
                    if originals:
                        payloads.keep_sample(connection, number, originals[row])

    def _review(
        self, connection: sqlite3.Connection, labels: Mapping[int, int], reviewer: str
    ) -> Applied:
        query = f"SELECT number, label FROM items WHERE number IN {LISTED}"
        standing = dict(connection.execute(query, [listed(labels)]))
        if absent := [number for number in labels if number not in standing]:
            raise ArgumentError(
                f"The queue has never had the records {some(absent)}, or they were erased. Give "
                "record numbers from the queue's index, not ids or positions. No answer was stored."
            )
        translation = self.journal.translation(connection, writing=True)
        given = translation.inward(list(labels.values())).tolist()
        news = {x: label for x, label in zip(labels, given, strict=True) if standing[x] != label}
        if news:
            _store(connection, uuid.uuid4().hex, reviewer, news)
        changed = sum(standing[number] is not None for number in news)
        return Applied(len(news) - changed, changed, len(labels) - len(news))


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
    query = "INSERT OR REPLACE INTO leases (number, holder, until) VALUES (?, ?, ?)"
    connection.executemany(query, rows)


def _serial_of(connection: sqlite3.Connection, key: str) -> int | None:
    found = connection.execute("SELECT serial FROM actions WHERE key = ?", [key]).fetchone()
    return found and found[0]


def _numbers_of(connection: sqlite3.Connection, action: int) -> list[int]:
    query = "SELECT number FROM decisions WHERE action = ? ORDER BY number"
    return _numbers(connection, query, (action,))


def _store(
    connection: sqlite3.Connection, key: str, reviewer: str, labels: Mapping[int, int | None]
) -> None:
    """Stores one action. It gives items labels in the journal's classes, or None to skip them."""
    action = connection.execute(
        "INSERT INTO actions (key, reviewer, time) VALUES (?, ?, ?)", (key, reviewer, time.time())
    ).lastrowid
    connection.executemany(
        "INSERT INTO decisions (number, action, label) VALUES (?, ?, ?)",
        ((x, action, y) for x, y in labels.items()),
    )
    change = database.count_on(connection, "last_change", 1)
    for number, label in labels.items():
        if label is None:
            connection.execute("UPDATE items SET skips = skips + 1 WHERE number = ?", [number])
            query = "INSERT OR IGNORE INTO skipped (reviewer, number) VALUES (?, ?)"
            connection.execute(query, (reviewer, number))
        else:
            query = "UPDATE items SET label = ?, changed = ? WHERE number = ?"
            connection.execute(query, (label, change, number))
    connection.execute(f"DELETE FROM leases WHERE number IN {LISTED}", [listed(labels)])


def _withdraw(connection: sqlite3.Connection, action: int) -> None:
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
            earlier = _standing(connection, number)
            query = "UPDATE items SET label = ?, changed = ? WHERE number = ?"
            connection.execute(query, (earlier and earlier[1], change, number))


def _standing(connection: sqlite3.Connection, number: int) -> tuple[str, int] | None:
    """Who gave the item's answer, and what it is."""
    return connection.execute(
        "SELECT reviewer, label FROM decisions JOIN actions ON serial = action "
        "WHERE number = ? AND label IS NOT NULL AND NOT undone ORDER BY action DESC LIMIT 1",
        [number],
    ).fetchone()
