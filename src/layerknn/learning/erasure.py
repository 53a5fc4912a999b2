"""Erases inputs from a journal and from every copy of them in a run and in its pool.

The copies go first, so that after a crash the journal still says what is left to erase.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core.errors import ArgumentError, Either, some, warn
from layerknn.data.previews import Original
from layerknn.detector.examples import examples_of
from layerknn.journal import erasure, identities, pool
from layerknn.journal.erasure import Trace
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import one_each
from layerknn.learning import heldout
from layerknn.learning.cursor import KEY, LearnCursor, advance, blocks
from layerknn.learning.learn import DETECTOR_COPY, EDIT_FILE, Removed, stored_detector
from layerknn.learning.pool.inputs import PoolInputs
from layerknn.repository import Repository
from layerknn.status import steering
from layerknn.store import attachments, folder, manifest
from layerknn.store.transaction import Transaction

# Another batch size changes the last digits of a vector.
_SAME_VECTOR = 1e-3


def erase(
    repository: Repository, journal: Journal, given: Sequence[int | str], by_id: bool
) -> Removed:
    """Erases the inputs with these ids or record numbers, or finishes an earlier attempt.

    Ids are also looked up in the run's own journal. If `journal` lies in another run, the rows that
    this has learnt from the inputs go as well.
    """
    journal.refuse_retired()
    own = Journal.of(repository)
    # The journal that this one was copied from has the same records, and no rows of its own.
    retired = own.is_retired() and own.identity() == journal.identity(create=False)
    has_two = own.exists() and not retired and _resolved(own) != _resolved(journal)
    journals = [journal, own] if by_id and has_two else [journal]
    if by_id:
        found = [erasure.traces(x, erasure.numbers_of(x, given)) for x in journals]
    else:
        numbers = [x for x in map(identities.as_number, given) if x is not None]
        # The user has chosen these records, whatever else has their ids.
        found = [[replace(x, id=None) for x in erasure.traces(journal, numbers)]]
    met = {x.id if by_id else str(x.number) for traces in found for x in traces}
    home = _home(journal, repository)
    pools = [Pooled.of(repository.path, journals[-1], given, by_id)]
    pools += [] if home is None else [Pooled.of(home.path, journal, given, by_id)]
    met = met.union(*(x.names for x in pools))
    resumed = any(map(erasure.unfinished, journals))
    absent = [] if resumed else [x for x in given if str(x) not in met]
    lack = f"The journal has no {'input with the id' if by_id else 'record'} {some(absent)}."
    if by_id and (trained := _names(absent) & _names(examples_of(repository).ids.tolist())):
        raise ArgumentError(
            f"{lack} The training data has {some(sorted(trained))}. Nothing was erased. If you "
            "mean those rows, use repository.remove."
        )
    if retired:
        old = erasure.numbers_of(own, given) if by_id else numbers
        erasure.delete(own, old, _names(x.id for x in found[0]))
        erasure.finish(own)
    for pooled in pools:
        pooled.erase()
    rows = sum(_from_run(repository, x, y) for x, y in zip(journals, found, strict=True))
    if home is not None:
        rows += _from_run(home, Journal.of(home, journal.path), [])
    for one in journals:
        erasure.finish(one)
    if absent and not (met or rows):
        raise ArgumentError(lack, " Nothing was erased.")
    if absent and met:
        warn(lack)
    return Removed(sum(map(len, found)), rows + sum(len(x.ids) for x in pools))


def _from_run(repository: Repository, journal: Journal, traces: list[Trace]) -> int:
    """Removes the inputs' rows, which it counts, and then their records."""
    # Under the writers' lock, no `learn` can store these inputs between the two steps.
    with repository._transaction() as change:
        repository._check_current()
        change.erasing = True  # So that files which an earlier attempt left go as well.
        with journal.snapshot():
            cursor = LearnCursor.of(repository, journal.identity(create=False))
            copies = _copies(repository, cursor, traces)
            rows = _learnt(repository, journal, cursor, traces) + copies
            _from_held_out(repository, traces, copies)
            if rows:
                examples_of(repository).remove(change, np.array(rows))
                _keep_guarantees(change, repository)
            if copies:
                repository._forget_samples(change)
        change.checkpoint()
        if not change.metadata.get(KEY, {}).get("undo"):
            for name in (EDIT_FILE, DETECTOR_COPY):
                (repository.path / name).unlink(missing_ok=True)
        if traces:
            left = examples_of(Repository(change.base)).ids.tolist()
            names = _names([*copies, *(x.id for x in traces)]) - _names(left)
            erasure.delete(journal, [x.number for x in traces], names)
    if rows:
        repository._prepare()
    return len(rows)


def _resolved(journal: Journal) -> object:
    return journal.path.resolve() if isinstance(journal.path, Path) else journal.path


def _home(journal: Journal, repository: Repository) -> Repository | None:
    """The other run in whose folder the journal lies."""
    if not isinstance(journal.path, Path):
        return None
    folder = journal.path.resolve().parent
    is_other = folder != repository.path.resolve() and (folder / manifest.NAME).exists()
    return Repository.open(folder) if is_other else None


def _learnt(
    repository: Repository, journal: Journal, cursor: LearnCursor, traces: list[Trace]
) -> list[Any]:
    """The rows that `learn` made of these records, or of any that were erased before."""
    ids = examples_of(repository).ids
    stored = cursor.numbers(ids).tolist()
    numbers = {*erasure.erased(journal, stored), *({x.number for x in traces} & {*stored})}
    if numbers:
        cursor.checked(journal)
    return cursor.row_ids(sorted(numbers), ids).tolist()


def _copies(repository: Repository, cursor: LearnCursor, traces: list[Trace]) -> list[Any]:
    """The other rows that hold these inputs: training data, or rows from another journal.

    A row is one if it has an input's id and content, or if it alone has the content of a reviewed
    input. Content that several training rows share, such as "Thanks!", belongs to none of them.
    """
    ids = examples_of(repository).ids
    ids = ids[~cursor.owns(ids)]
    by_name = {str(x): x for x in ids.tolist()}
    traces = [x for x in traces if x.answered or x.id in by_name]
    alike, learnt = _alike(repository, ids, traces), _of_other_journals(repository, ids)
    found = set()
    for trace in traces:
        same, row = alike.get(trace.number, set()), by_name.get(trace.id or "")
        if row in same:
            found.add(row)
        elif row is not None and _may_be(trace, row, compared=trace.number in alike):
            raise ArgumentError(
                f"The training data also has a row with the id {some([row])}, and its content does "
                "not show that it is the same input. Nothing was erased. If it is, first remove it "
                f"with repository.remove. If not, erase the record {trace.number} with ",
                Either("records=", "--records"),
                ".",
            )
        if trace.answered:
            trained = same - learnt
            found |= (same & learnt) | (trained if len(trained) == 1 else set())
    return sorted(found)


def _may_be(trace: Trace, row: Any, compared: bool) -> bool:
    """Whether a row with the input's id may hold it, although their content is not the same.

    Two files often count their ids from the same start, and an integer may be a row's position.
    But a text may have been edited before a later model was trained on it.
    """
    is_unchecked_review = trace.answered and not compared
    return is_unchecked_review or (trace.earlier and bool(_names([row])))


def _alike(repository: Repository, ids: np.ndarray, traces: list[Trace]) -> dict[int, set[Any]]:
    """Those of the rows `ids` that show each record's input, or else its vectors.

    A record of which the journal has neither is left out.
    """
    examples, measured = examples_of(repository), {}
    originals = {
        x.number: Original(x.preview, x.text) for x in traces if repository._keeps_previews
    }
    found = examples.showing(ids, originals) if originals else {}
    for trace in traces:
        if trace.number not in found and trace.vectors:
            measured[trace.number], found[trace.number] = trace.vectors, set()
    for block in blocks(ids.tolist(), repository) if measured else ():
        stored = {layer: one_each(x) for layer, x in examples.content(block).vectors.items()}
        for number, vectors in measured.items():
            found[number].update(block[x] for x in np.flatnonzero(_equal(stored, vectors)))
    return found


def _of_other_journals(repository: Repository, ids: np.ndarray) -> set[Any]:
    journals = repository._metadata.get(KEY, {}).get("journals", {}).values()
    return {x for entry in journals for x in ids[LearnCursor.read(entry).owns(ids)].tolist()}


def _from_held_out(repository: Repository, traces: list[Trace], rows: list[Any]) -> None:
    """Takes the inputs out of the sample that `fit` has kept, which has ids of rows or vectors."""
    if not traces or not (kept := heldout.load(repository)):
        return
    gone = np.isin(kept.ids, rows)
    if "ids" not in kept.arrays:
        stored = {
            x: one_each(kept.arrays[f"layer{place}"]) for place, x in enumerate(repository.layers)
        }
        for same in (_equal(stored, x.vectors) for x in traces if x.vectors):
            gone |= same & (same.sum() == 1)
    if gone.any():
        heldout.keep_only(repository, kept, ~gone)


def _keep_guarantees(change: Transaction, repository: Repository) -> None:
    """A change of the rows would void the detector. As after `learn`, the account holds it."""
    old = stored_detector(repository)
    if old and not old._is_void(repository._origin):
        origin = replace(old._scorer.origin, revision=change.staged().manifest.revision)
        new = old._with(origin=origin, estimated=True)
        change.attach(attachments.DETECTOR, new.save)
        steering.succeed(change, old, new)
    advance(change.metadata, undo=False)


def _equal(stored: dict[str, np.ndarray], one: dict[str, np.ndarray]) -> np.ndarray:
    """Which of the `stored` inputs have the vectors of this `one` at every layer."""
    close = [abs(stored[x] - y).max(axis=1) <= _SAME_VECTOR * abs(y).max() for x, y in one.items()]
    return np.all(close, axis=0)


def _names(ids: Iterable[Any]) -> set[str]:
    """Those of `ids` that cannot be positions."""
    return {x for x in ids if isinstance(x, str) and identities.as_number(x) is None}


@dataclass(frozen=True)
class Pooled:
    """Some inputs of the pool in the folder `run`, whether or not people were asked about them.

    Attributes:
        names: The ids or the record numbers by which they were found.
    """

    run: Path
    journal: Journal
    ids: Sequence[int | str] = ()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, run: Path, journal: Journal, given: Sequence[int | str], by_id: bool) -> Self:
        if (inputs := PoolInputs.of(run)) is None:
            return cls(run, journal)
        if by_id:
            wanted = set(map(str, given))
            ids = [x for x in inputs.store.ids.tolist() if str(x) in wanted]
            return cls(run, journal, ids, frozenset(map(str, ids)))
        asked = pool.questions(journal)
        asked = asked[np.isin(asked["number"], [identities.as_number(x) or 0 for x in given])]
        rows = inputs.rows_of(asked["position"])
        ids, numbers = inputs.store.ids[rows[rows >= 0]], asked["number"][rows >= 0]
        return cls(run, journal, ids.tolist(), frozenset(map(str, numbers.tolist())))

    def erase(self) -> None:
        """Also deletes any files that an earlier attempt left. Their items are the caller's."""
        if (inputs := PoolInputs.of(self.run)) is None:
            return
        with folder.locked(self.run), inputs.store._transaction() as change:
            change.erasing = True
            if self.ids:
                positions = inputs.positions[inputs.store._positions(self.ids)]
                with pool.writing(self.journal) as writing:
                    writing.forget(positions, inputs.size)
                change.remove(np.array(self.ids))
