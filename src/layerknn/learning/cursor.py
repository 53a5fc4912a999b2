"""How far a run has learnt from a journal, and the edits of its rows that take it further.

The cursor is kept in the manifest, so it commits together with the rows.

It is in the metadata's `learning`, under `journals` and the journal's identity. Beside that are
`count`, which goes up with each change; `detector`, the digest of the last one that `learn` made;
`undo`, whether that can be undone; and `measured`, the number of rows when the usual inputs were
last searched.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from itertools import islice
from typing import Any, Self

import numpy as np

from layerknn.core.errors import Error
from layerknn.detector.examples import examples_of
from layerknn.journal import erasure
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.journal.schema import NO_LABEL
from layerknn.journal.unseen import Unseen, read_unseen
from layerknn.repository import Repository
from layerknn.store.transaction import Transaction

KEY = "learning"
_SPAN = 10**12
_BLOCK_BYTES = 2**26
_BLOCK_ROWS = 4_096


@dataclass(frozen=True)
class LearnCursor:
    """One run's place in one journal.

    Attributes:
        slot: Tells this journal's rows from the training data's, and from another journal's.
        change: The journal's last change of an answer that has been learnt.
        action: The key of the last action by then, which an older copy of the journal lacks.
        with_checks: Whether the spot checks up to `change` became rows. Release 2 left them out.
    """

    slot: int
    change: int = 0
    action: str = ""
    with_checks: bool = False

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> Self:
        """Release 2 stored further fields, which nothing needs."""
        entry = {"with_checks": False, **entry}
        return cls(**{x.name: entry[x.name] for x in fields(cls)})

    @classmethod
    def of(cls, repository: Repository, identity: str) -> Self:
        journals = repository._metadata.get(KEY, {}).get("journals", {})
        if identity in journals:
            return cls.read(journals[identity])
        slot, taken = 0, {entry["slot"] for entry in journals.values()}
        while slot in taken or cls(slot).owns(examples_of(repository).ids).any():
            slot += 1
        return cls(slot)

    def checked(self, journal: Journal) -> str:
        """Refuses a journal whose record numbers may now mean other inputs. Gives its last key."""
        queue = Queue(journal)
        if self.action and queue.author(self.action) is None:
            raise Error(
                f"{journal.path} is an older copy than the one that this run has learnt from. "
                "Restore the run folder from the same backup, or begin a new journal."
            )
        return queue.last_action()

    def keep(self, metadata: dict[str, Any], identity: str) -> None:
        metadata.setdefault(KEY, {}).setdefault("journals", {})[identity] = asdict(self)

    def row_ids(self, numbers: Iterable[int], like: np.ndarray) -> np.ndarray:
        """These records' ids in the run: −12 beside integers, and "review-12" beside texts."""
        if like.dtype.kind == "i":
            return -np.fromiter(numbers, np.int64) - self.slot * _SPAN
        return np.array([f"{self._prefix}{number}" for number in numbers], str)

    def owns(self, ids: np.ndarray) -> np.ndarray:
        """Which of `ids` are of that form."""
        if ids.dtype.kind == "i":
            return (ids < -self.slot * _SPAN) & (ids > -(self.slot + 1) * _SPAN)
        return np.strings.startswith(ids, self._prefix)

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """The records of those of `ids` that are of that form."""
        return self.located(ids)[0]

    def located(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The `numbers`, and their positions in `ids`."""
        rows = np.flatnonzero(self.owns(ids))
        if ids.dtype.kind == "i":
            return -ids[rows] - self.slot * _SPAN, rows
        tails = [name.removeprefix(self._prefix) for name in ids[rows].tolist()]
        numbers = np.array([int(tail) for tail in tails if tail.isdecimal()], np.int64)
        return numbers, rows[[tail.isdecimal() for tail in tails]]

    @property
    def _prefix(self) -> str:
        return f"review{self.slot + 1 if self.slot else ''}-"


def advance(metadata: dict[str, Any], **entries: Any) -> None:
    """Counts a change, so that the manifest differs even if the rows do not."""
    state = metadata.setdefault(KEY, {})
    state.update(entries, count=state.get("count", 0) + 1)


@dataclass(frozen=True)
class Edit:
    """Changes of rows, by record number. The dictionaries hold the labels to give."""

    add: dict[int, Any] = field(default_factory=dict)
    relabel: dict[int, Any] = field(default_factory=dict)
    remove: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.add) + len(self.relabel) + len(self.remove)

    @classmethod
    def due(cls, repository: Repository, journal: Journal, cursor: LearnCursor) -> tuple[Self, int]:
        """What the answers since `cursor` ask for, and the journal's last change among them.

        Rows whose answers have not changed are left alone, so a user's own corrections stay. Those
        go whose inputs were erased through another run.
        """
        changed, last = Queue(journal).changes(cursor.change)
        stored = stored_labels(repository, cursor)
        if cursor.change and not cursor.with_checks:
            left_out = set(journal.spot_checks()["number"].tolist()) - stored.keys()
            changed = sorted(
                {*changed, *(x for x in Queue(journal).changes(0)[0] if x[0] in left_out)}
            )
        edit = cls(remove=erasure.erased(journal, stored))
        for number, label, storable in changed:
            if number not in stored:
                if label != NO_LABEL and storable:
                    edit.add[number] = label
            elif label == NO_LABEL:
                edit.remove.append(number)
            elif label != stored[number]:
                edit.relabel[number] = label
        return edit, last

    def inverse(self, before: Mapping[int, Any]) -> Self:
        """What takes this edit back, given the `stored_labels` before it."""
        added, relabelled = ({x: before[x] for x in part} for part in (self.remove, self.relabel))
        return type(self)(added, relabelled, list(self.add))

    def apply(
        self, change: Transaction, repository: Repository, journal: Journal, cursor: LearnCursor
    ) -> None:
        examples = examples_of(repository)
        ids = examples.ids
        if self.relabel:
            labels = np.array(list(self.relabel.values()))
            examples.relabel(change, cursor.row_ids(self.relabel, ids), labels)
        # A text without words has never had rows.
        if stored := set(self.remove).intersection(
            cursor.numbers(ids).tolist() if self.remove else ()
        ):
            examples.remove(change, cursor.row_ids(sorted(stored), ids))
        for block in blocks(self.add, repository):
            found, vectors = journal.vectors(block)
            if len(found) < len(block):
                raise Error(f"Some reviewed inputs have left {journal.path}, so nothing was done.")
            previews = journal.thumbnails(block) if repository._keeps_previews else None
            labels = np.array([self.add[number] for number in found.tolist()])
            names, parts = cursor.row_ids(found.tolist(), ids), journal.parts(found.tolist())
            examples.append(change, vectors, labels, names, previews, parts)


def stored_labels(repository: Repository, cursor: LearnCursor) -> dict[int, Any]:
    """The label of each record that is stored."""
    examples = examples_of(repository)
    numbers, places = cursor.located(examples.ids)
    labels = examples.labels_of(examples.ids[places]).tolist() if len(places) else []
    return dict(zip(numbers.tolist(), labels, strict=True))


def unseen(repository: Repository, journal: Journal) -> list[Unseen]:
    """The reviewed inputs that cannot become rows until the model is shown them."""
    cursor = LearnCursor.of(repository, journal.identity(create=False))
    return read_unseen(journal, cursor.numbers(examples_of(repository).ids).tolist())


def blocks(numbers: Iterable[int], repository: Repository) -> Iterator[list[int]]:
    """The numbers, so few at a time that their vectors fit in memory."""
    rows_each = max(len(repository) // max(len(examples_of(repository).ids), 1), 1)
    each = 4 * rows_each * sum(repository._widths.values())
    size = min(_BLOCK_ROWS, max(1, _BLOCK_BYTES // each))
    left = iter(numbers)
    while block := list(islice(left, size)):
        yield block
