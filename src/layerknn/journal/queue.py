"""The queue as a team works through it: who has which item in hand, and what they decide.

Open items and those drawn for a blind second answer are leased in separate tables, so that an
answered item never looks open to the status.
"""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import SystemRandom
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, some
from layerknn.core.wording import counted
from layerknn.journal import answers, database, items
from layerknn.journal.database import LISTED, MIXED, Connection, listed, replacing
from layerknn.journal.identities import Identity
from layerknn.journal.items import Item, Listing
from layerknn.journal.journal import Journal
from layerknn.journal.schema import CLOSED_LATE, IN_TURN, NEVER_QUEUED, NO_LABEL

LEASE_SECONDS = 300.0
# The name under which late labels stand in the history, beside the reviewers' answers.
LATE_AUTHOR = "late label"
# `similar` looks this many open items ahead of an item, and as many behind.
_CANDIDATES = 1_000
# An item that no colleague has taken by then needs no second answer any more. So somebody who
# joins a lone reviewer is not met by a year's worth.
SECOND_SECONDS = 7 * 24 * 3600
_FREE = "number NOT IN (SELECT number FROM leases WHERE holder != ? AND until > ?)"
_SECONDS_FOR_ME = "FROM seconds WHERE wanted = 1 AND until > :now" + "".join(
    f" AND NOT EXISTS (SELECT 1 FROM {x} WHERE {x}.number = seconds.number AND {x}.reviewer = :me)"
    for x in ("answers", "skipped", "informed")
)


@dataclass(frozen=True)
class Counts:
    """Items. `skipped_by_me` counts only those that are still open."""

    open: int
    answered: int
    answered_by_me: int
    skipped_by_me: int


@dataclass(frozen=True)
class Decision:
    """The items that a decision answered, and who had been first with those it came `late` for."""

    answered: list[int]
    late: dict[int, str]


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


class Queue:
    """Hands out the oldest call's items first, in random order, and skipped ones last.

    So the order says nothing about a verdict, and half a sorted file is still a fair sample.
    A `holder` is one seat, such as a browser tab, and a `reviewer` is a person's name. A decision
    is on disk when its method returns, and a `key` that was used before changes nothing.
    `second_share` of the items that `decide` answers are handed out again, to somebody else.
    """

    def __init__(self, journal: Journal, second_share: float = 0.0) -> None:
        self.journal, self._database, self.second_share = journal, journal.database, second_share

    def take(
        self,
        holder: str,
        reviewer: str,
        count: int = 1,
        seconds: float = LEASE_SECONDS,
        having: Sequence[int] = (),
    ) -> list[int]:
        """Leases up to `count` items, first those that `holder` has, and frees its others.

        It gets back those that it is `having` on its screen, unless they have gone to others.
        While open items are left, at most one of the hand awaits a second answer, so that those
        never hold up the queue.
        """
        if not self.journal.exists():
            return []
        with self._database.writing(durable=False) as connection:
            now = connection.now()
            connection.execute("DELETE FROM leases WHERE until <= ? AND holder != ?", (now, holder))
            _lease(connection, _among(connection, having, holder=holder), holder, seconds)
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
            _release(connection, holder)
            _lease(connection, [x for x in (*own, *new) if x in numbers], holder, seconds)
            connection.executemany(
                "UPDATE seconds SET holder = ?, reviewer = ?, held = ? WHERE number = ?",
                ((holder, reviewer, now + seconds, x) for x in (*kept, *drawn) if x in numbers),
            )
        return numbers

    def release(self, holder: str) -> None:
        if self.journal.exists():
            with self._database.writing(durable=False) as connection:
                _release(connection, holder)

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

    def review(self, labels: Mapping[int, Any], reviewer: str = "") -> Applied:
        """Gives all these items their checked labels, or none. An earlier answer is replaced."""
        with self._database.writing() as connection:
            return review(self.journal, connection, labels, reviewer)

    def decide(
        self,
        numbers: Iterable[int],
        label: Any,
        reviewer: str,
        key: str,
        bulk: bool = False,
        proposal: str = "",
    ) -> Decision:
        """Answers items that were handed out. Where somebody was first, it is a second answer.

        In `bulk`, as several numbers at once always are, spot checks are left out. `proposal` names
        a class that the run lacks. The caller checks a single `label`.
        """
        numbers = set(numbers)
        with self._database.writing() as connection:
            if (action := answers.serial_of(connection, key)) is None:
                query = f"SELECT number, spot_check, label FROM items WHERE number IN {LISTED}"
                rows = connection.execute(query, [listed(numbers)]).fetchall()
                together = bulk or len(numbers) > 1
                before = {number: was for number, spot, was in rows if not (spot and together)}
                query = f"SELECT 1 FROM informed WHERE number IN {LISTED} AND reviewer = ?"
                knows = connection.execute(query, (listed(before), reviewer)).fetchone()
                kind = answers.INFORMED if knows else answers.BLIND
                action = self._answer(connection, [*before], label, reviewer, key, kind, proposal)
                first = [number for number, was in before.items() if was is None]
                draw_seconds(connection, first, self.second_share)
            return Decision(answers.numbers_of(connection, action), _late(connection, action))

    def change(
        self,
        numbers: Iterable[int],
        label: Any,
        reviewer: str,
        key: str,
        ruling: bool = False,
        proposal: str = "",
    ) -> Decision:
        """Answers items anew, in sight of their answers. A `ruling` replaces all of those.

        Otherwise it replaces only the reviewer's own, and disputes another's. Among several items,
        a spot check is left out if it is open, or if the change would make its served answer right.
        """
        numbers = set(numbers)
        with self._database.writing() as connection:
            if (action := answers.serial_of(connection, key)) is None:
                rows = connection.execute(
                    "SELECT number, spot_check, label, verdict FROM items "
                    f"WHERE number IN {LISTED}",
                    [listed(numbers)],
                ).fetchall()
                translation = self.journal.translation(connection)
                codes = translation.verdicts(row[3] for row in rows)["answer"]
                served = translation.legend(codes).labels(codes)
                chosen = [
                    number
                    for (number, spot, was, _), given in zip(rows, served, strict=True)
                    if not (spot and len(numbers) > 1 and (was is None or given == label))
                ]
                kind = answers.RULING if ruling else answers.INFORMED
                action = self._answer(connection, chosen, label, reviewer, key, kind, proposal)
            return Decision(answers.numbers_of(connection, action), {})

    def skip(self, number: int, reviewer: str, key: str) -> None:
        """Leaves the item to the other reviewers."""
        with self._database.writing() as connection:
            translation = self.journal.translation(connection)
            if answers.serial_of(connection, key) is None:
                query = "SELECT number FROM items WHERE number = ?"
                labels = dict.fromkeys(row[0] for row in connection.execute(query, [number]))
                kind = answers.BLIND if _among(connection, labels) else answers.PASS
                answers.store(connection, translation, key, reviewer, kind, labels)

    def unskip(self, reviewer: str) -> None:
        """Lets `take` hand this reviewer the items that they skipped."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM skipped WHERE reviewer = ?", [reviewer])

    def undo(self, key: str, holder: str, seconds: float = LEASE_SECONDS) -> list[int]:
        """Withdraws an action, and leases to `holder` those of its items that are open again.

        If `learn` has stored them as rows, the next `learn` takes those out again.
        """
        with self._database.writing() as connection:
            if (action := answers.serial_of(connection, key)) is None:
                raise ArgumentError("The journal has no such decision, so there is none to undo.")
            answers.withdraw(connection, self.journal.translation(connection), action)
            numbers = answers.numbers_of(connection, action)
            _lease(connection, _among(connection, numbers, False, holder), holder, seconds)
        return numbers

    def author(self, key: str) -> str | None:
        """Whose action this is, if the journal has it."""
        with self._database.reading() as connection:
            query = "SELECT reviewer FROM actions WHERE key = ?"
            return (connection.execute(query, [key]).fetchone() or [None])[0]

    def counts(self, reviewer: str = "") -> Counts:
        with self._database.reading() as connection:
            total, still_open, mine, skipped = connection.execute(
                "SELECT (SELECT count(*) FROM items), "
                "(SELECT count(*) FROM items INDEXED BY open_items WHERE label IS NULL), "
                "(SELECT count(*) FROM answers WHERE reviewer = :me), "
                "(SELECT count(*) FROM skipped CROSS JOIN items USING (number) "
                " WHERE reviewer = :me AND label IS NULL)",
                {"me": reviewer},
            ).fetchone()
        return Counts(still_open, total - still_open, mine, skipped)

    def seconds_for(self, reviewer: str) -> int:
        """How many items await a second answer that this reviewer could give."""
        with self._database.reading() as connection:
            given = {"me": reviewer, "now": connection.now()}
            return connection.execute(f"SELECT count(*) {_SECONDS_FOR_ME}", given).fetchone()[0]

    def for_bulk(self, numbers: Iterable[int], holder: str | None = "") -> list[int]:
        """Those of `numbers` that are open, no spot check and with nobody else, in order.

        With None for the `holder`, it does not matter who has them.
        """
        with self._database.reading() as connection:
            return _among(connection, numbers, True, holder)

    def hold(
        self, numbers: Iterable[int], holder: str, seconds: float = LEASE_SECONDS
    ) -> list[int]:
        """As `for_bulk`, and leases them to `holder`."""
        with self._database.writing(durable=False) as connection:
            free = _among(connection, numbers, True, holder)
            _lease(connection, free, holder, seconds)
        return free

    def similar(self, number: int, count: int, holder: str = "") -> list[tuple[int, float]]:
        """The other items that are most like this one and may be answered in bulk.

        Each comes with the cosine similarity of their sketches, the highest first.
        """
        with self._database.reading() as connection:
            near = [number]
            for side, order in ((">", "ASC"), ("<", "DESC")):
                rows = connection.execute(
                    "SELECT number FROM items INDEXED BY open_items WHERE label IS NULL AND "
                    f"skips = 0 AND turn {side} (SELECT turn FROM items WHERE number = ?) "
                    f"AND spot_check = 0 AND {_FREE} ORDER BY turn {order} LIMIT ?",
                    (number, holder, connection.now(), _CANDIDATES),
                )
                near += [row[0] for row in rows]
            # Format 1 may have sketched another layer, so its items are compared apart.
            old = database.setting(connection, "last_of_format_1")
            near = [x for x in near if (x <= old) == (number <= old)]
            query = (
                f"SELECT number, sketch FROM observations WHERE number IN {LISTED} AND model = ?"
            )
            sketches = dict(
                connection.execute(f"{query} ORDER BY number", (listed(near), self.journal.model))
            )
        own = sketches.pop(number, b"")
        if not (sketches := {x: y for x, y in sketches.items() if len(y) == len(own)}):
            return []
        others = np.frombuffer(b"".join(sketches.values()), "<f2").reshape(len(sketches), -1)
        alike = others.astype(np.float32) @ np.frombuffer(own, "<f2").astype(np.float32)
        numbers = list(sketches)
        return [(numbers[x], float(alike[x])) for x in np.argsort(-alike, kind="stable")[:count]]

    def changes(self, since: int) -> tuple[list[tuple[int, Any, bool]], int]:
        """The items whose answer has changed after the change `since`, and the last change.

        Each has its number, its label or `NO_LABEL`, and whether it may become a row: it has this
        model's vectors. A disputed item has no label here, so that nothing is learnt from it.
        """
        with self._database.reading() as connection:
            rows = connection.execute(
                f"SELECT number, coalesce(CASE WHEN disputed = 0 THEN label END, {NO_LABEL}), "
                "model = ? "
                "FROM items LEFT JOIN observations USING (number) WHERE changed > ?",
                (self.journal.model, since),
            ).fetchall()
            labels = self.journal.translation(connection).labels([x[1] for x in rows]).tolist()
            last = database.setting(connection, "last_change")
        return sorted((x[0], y, bool(x[2])) for x, y in zip(rows, labels, strict=True)), last

    def last_action(self) -> str:
        """The key of the newest action, or nothing."""
        with self._database.reading() as connection:
            query = "SELECT key FROM actions ORDER BY serial DESC LIMIT 1"
            return (connection.execute(query).fetchone() or [""])[0]

    def _answer(
        self,
        connection: Connection,
        numbers: list[int],
        label: Any,
        reviewer: str,
        key: str,
        kind: str,
        proposal: str,
    ) -> int:
        """Gives these items one label, and returns the action's serial number."""
        translation = self.journal.translation(connection, writing=True)
        labels = translation.stored(dict.fromkeys(numbers, label))
        action = answers.store(connection, translation, key, reviewer, kind, labels)
        if proposal:
            query = "INSERT INTO proposals (number, action, name) VALUES (?, ?, ?)"
            connection.executemany(query, ((x, action, proposal) for x in numbers))
        return action


def review(
    journal: Journal, connection: Connection, labels: Mapping[int, Any], reviewer: str
) -> Applied:
    """As `Queue.review`, within a transaction."""
    rows = connection.execute(
        f"SELECT number, CASE WHEN disputed = 0 THEN label ELSE {NO_LABEL} END FROM items "
        f"WHERE number IN {LISTED}",
        [listed(labels)],
    )
    standing = dict(rows)
    if absent := [number for number in labels if number not in standing]:
        raise ArgumentError(
            f"The queue has never had the records {some(absent)}, or they were erased. Give "
            "record numbers from the queue's index, not ids or positions. For inputs that were "
            "not queued, use outcomes. No answer was stored."
        )
    translation = journal.translation(connection, writing=True)
    news = {x: label for x, label in translation.stored(labels).items() if standing[x] != label}
    if news:
        answers.store(connection, translation, uuid.uuid4().hex, reviewer, answers.RULING, news)
    changed = sum(standing[number] is not None for number in news)
    return Applied(len(news) - changed, changed, len(labels) - len(news))


def as_late(connection: Connection, found: Identity) -> bool:
    """Marks an input whose label does not come in the queue's order. True if it was no item yet."""
    query = "UPDATE items SET late = ? WHERE number = ? AND label IS NULL AND late = ?"
    connection.execute(query, (CLOSED_LATE, found.number, IN_TURN))
    added = connection.execute(
        "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn, late) "
        f"VALUES (?, {MIXED}, ?, x'', 0, ?, ?) ON CONFLICT DO NOTHING",
        (found.number, found.id, found.verdict, found.number, NEVER_QUEUED),
    )
    return bool(added.rowcount)


def draw_seconds(connection: Connection, numbers: Iterable[int], share: float) -> None:
    """Gives each of these items, which have just got their first answer, that chance of a second.

    The draw knows nothing about an item, so it tells nothing about spot checks.
    """
    now, random = connection.now(), SystemRandom()
    if drawn := [(x, now + SECOND_SECONDS) for x in numbers if random.random() < share]:
        connection.execute("DELETE FROM seconds WHERE until <= ?", [now])
        query = "INSERT INTO seconds (number, until) VALUES (?, ?) ON CONFLICT DO NOTHING"
        connection.executemany(query, drawn)


def _lease(connection: Connection, numbers: list[int], holder: str, seconds: float) -> None:
    rows = [(number, holder, connection.now() + seconds) for number in numbers]
    connection.executemany(replacing("leases", "number", "holder", "until"), rows)


def _release(connection: Connection, holder: str) -> None:
    connection.execute("DELETE FROM leases WHERE holder = ?", [holder])
    query = "UPDATE seconds SET holder = '', held = 0 WHERE wanted = 1 AND holder = ?"
    connection.execute(query, [holder])


def _among(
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
        query, values = f"{query} AND {_FREE}", (*values, holder, connection.now())
    return [row[0] for row in connection.execute(f"{query} ORDER BY number", values)]


def _late(connection: Connection, action: int) -> dict[int, str]:
    """Who had answered the action's items before, unless it was the second answer asked for."""
    rows = connection.execute(
        "SELECT own.number, other.reviewer FROM answers AS own "
        "CROSS JOIN answers AS other ON other.number = own.number AND other.action < own.action "
        "WHERE own.action = ? AND NOT EXISTS (SELECT 1 FROM seconds "
        "WHERE seconds.number = own.number AND seconds.reviewer = own.reviewer) "
        "ORDER BY other.action DESC",
        [action],
    )
    return dict(rows)
