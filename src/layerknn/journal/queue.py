"""The queue as a team works through it: who has which item, and what they decided."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerknn.core.errors import ArgumentError, some
from layerknn.core.observation import Observation
from layerknn.core.wording import counted
from layerknn.data.previews import Original
from layerknn.journal import (
    actions,
    database,
    decisions,
    identities,
    import_answers,
    items,
    leases,
    payloads,
    similarity,
)
from layerknn.journal.database import LISTED, Connection, listed
from layerknn.journal.decisions import Choice, Decision
from layerknn.journal.items import Item, Listing
from layerknn.journal.journal import Journal
from layerknn.journal.schema import NEVER_QUEUED, NO_LABEL
from layerknn.journal.sheets import Answer

if TYPE_CHECKING:
    import pandas as pd

LEASE_SECONDS = 300.0
# The name under which late labels stand in the history, beside the reviewers' answers.
LATE_AUTHOR = "late label"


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
        late: For an input that was never queued and has a late label, the change that gave it.
    """

    number: int
    id: int | str
    only: bool
    positional: bool
    digest: bytes | None
    text: str | None
    late: int | None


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
        """
        if not self.journal.exists():
            return []
        with self._database.writing(durable=False) as connection:
            return leases.hand(connection, holder, reviewer, count, seconds, having)

    def release(self, holder: str) -> None:
        if self.journal.exists():
            with self._database.writing(durable=False) as connection:
                leases.release(connection, holder)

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

    def review(self, labels: Mapping[int, Any], reviewer: str = "") -> Applied:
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
        choice = Choice(set(numbers), label, reviewer, key, proposal)
        with self._database.writing() as connection:
            translation = self.journal.translation(connection, writing=True)
            return decisions.answer(connection, translation, choice, bulk, self.second_share)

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
        choice = Choice(set(numbers), label, reviewer, key, proposal)
        with self._database.writing() as connection:
            translation = self.journal.translation(connection, writing=True)
            return decisions.change(connection, translation, choice, ruling)

    def skip(self, number: int, reviewer: str, key: str) -> None:
        """Leaves the item to the other reviewers."""
        with self._database.writing() as connection:
            decisions.skip(connection, self.journal.translation(connection), number, reviewer, key)

    def unskip(self, reviewer: str) -> None:
        """Lets `take` hand this reviewer the items that they skipped."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM skipped WHERE reviewer = ?", [reviewer])

    def undo(self, key: str, holder: str, seconds: float = LEASE_SECONDS) -> list[int]:
        """Withdraws an action, and leases to `holder` those of its items that are open again.

        If `learn` has stored them as rows, the next `learn` takes those out again.
        """
        with self._database.writing() as connection:
            if (action := actions.serial_of(connection, key)) is None:
                raise ArgumentError("The journal has no such decision, so there is none to undo.")
            actions.withdraw(connection, self.journal.translation(connection), action)
            numbers = actions.numbers_of(connection, action)
            leases.lease(
                connection, leases.among(connection, numbers, False, holder), holder, seconds
            )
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
            return leases.seconds_for(connection, reviewer)

    def for_bulk(self, numbers: Iterable[int], holder: str | None = "") -> list[int]:
        """Those of `numbers` that are open, no spot check and with nobody else, in order.

        With None for the `holder`, it does not matter who has them.
        """
        with self._database.reading() as connection:
            return leases.among(connection, numbers, True, holder)

    def hold(
        self, numbers: Iterable[int], holder: str, seconds: float = LEASE_SECONDS
    ) -> list[int]:
        """As `for_bulk`, and leases them to `holder`."""
        with self._database.writing(durable=False) as connection:
            free = leases.among(connection, numbers, True, holder)
            leases.lease(connection, free, holder, seconds)
        return free

    def similar(self, number: int, count: int, holder: str = "") -> list[tuple[int, float]]:
        """The other items that are most like this one and may be answered in bulk.

        Each comes with its cosine similarity, the highest first.
        """
        return similarity.nearest(self.journal, number, count, holder)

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

    def has_action(self, key: str) -> bool:
        return self.author(key) is not None

    def last_action(self) -> str:
        """The key of the newest action, or nothing."""
        with self._database.reading() as connection:
            query = "SELECT key FROM actions ORDER BY serial DESC LIMIT 1"
            return (connection.execute(query).fetchone() or [""])[0]

    def unseen(self, stored: Iterable[int]) -> list[Unseen]:
        """The reviewed inputs of an earlier model or of a report, or whose vectors made room.

        Those that are `stored` as rows need no vectors any more, and those that could not be
        judged would only fail again.
        """
        journal = self.journal
        with self._database.reading() as connection:
            found = connection.execute(
                "SELECT number, digest, CASE WHEN is_file = 0 THEN source END, "
                f"CASE WHEN late = {NEVER_QUEUED} AND EXISTS (SELECT 1 FROM answers "
                "WHERE answers.number = items.number AND reviewer = ?) THEN changed END "
                "FROM items LEFT JOIN observations USING (number) LEFT JOIN samples USING (number) "
                "WHERE label IS NOT NULL AND coalesce(model, '') NOT IN (?, ?) "
                f"AND problem = '' AND number NOT IN {LISTED} ORDER BY number",
                (LATE_AUTHOR, journal.model, journal.model + payloads.TRAINED, listed(stored)),
            ).fetchall()
            if not found:
                return []
            query = "SELECT id FROM items GROUP BY id HAVING count(*) > 1"
            shared = {row[0] for row in connection.execute(query)}
            known = identities.by_number(connection, (row[0] for row in found))
        return [
            Unseen(x.number, x.id, x.id not in shared, x.own is False, *row[1:])
            for x, row in zip(known, found, strict=True)
        ]

    def renew(
        self, rows: Mapping[int, int], observation: Observation, originals: Mapping[int, Original]
    ) -> None:
        """Keeps this model's view of some items, and has the next `learn` read their answers.

        `rows` gives each item's position in `observation`, and `originals` the input there.
        """
        trained = payloads.are_stored(observation.table).tolist()
        with self._database.writing() as connection:
            translation, encoded = self.journal.translation(connection, True), self.journal.encoded
            if (texts := observation.texts) is not None:
                rows = {x: row for x, row in rows.items() if translation.fits(x, texts[row])}
            if not rows:
                return
            blobs = payloads.observed(observation, list(rows.values()), encoded, translation)
            change = database.count_on(connection, "last_change", 1)
            for (number, row), observed in zip(rows.items(), blobs, strict=True):
                query = "UPDATE items SET changed = ? WHERE number = ?"
                if connection.execute(query, (change, number)).rowcount:
                    model = self.journal.model + payloads.TRAINED * trained[row]
                    payloads.keep_observed(connection, number, model, observed)
                    if originals:
                        payloads.keep_sample(connection, number, originals[row])

    def _review(self, connection: Connection, labels: Mapping[int, Any], reviewer: str) -> Applied:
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
        translation = self.journal.translation(connection, writing=True)
        numbers = list(labels)
        given = translation.encoded(
            numbers, translation.checked(numbers, [*labels.values()])
        ).tolist()
        news = {x: label for x, label in zip(labels, given, strict=True) if standing[x] != label}
        if news:
            actions.store(connection, translation, uuid.uuid4().hex, reviewer, actions.RULING, news)
        changed = sum(standing[number] is not None for number in news)
        return Applied(len(news) - changed, changed, len(labels) - len(news))
