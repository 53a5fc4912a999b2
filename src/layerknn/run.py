"""A run: a folder of rows, its detector and its journal, with all that needs no model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Error, some, warn
from layerknn.core.wording import command, counted
from layerknn.detector.detector import Detector
from layerknn.journal import retention, reviewing
from layerknn.journal.journal import Journal
from layerknn.learning import backfill, erase, learn, undo
from layerknn.learning.learn import LearnResult
from layerknn.repository import Repository
from layerknn.search import options
from layerknn.search.options import SearchOptions
from layerknn.status import build
from layerknn.status.result import Status
from layerknn.store import attachments, folder, manifest

if TYPE_CHECKING:
    import pandas as pd

_ATTEMPTS = 5
_Stamp = tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class RunState:
    """The rows and the detector of one commit, and the journal that goes with them.

    Each call of a run reads its state once, so another thread may put a newer one in its place.

    Attributes:
        stamps: Those of the manifest and of the detector's file when they were read.
        damage: Why the detector's file could not be read, if it could not.
    """

    repository: Repository
    detector: Detector | None
    journal: Journal
    stamps: tuple[_Stamp, _Stamp]
    damage: Error | None = None

    @classmethod
    def read(cls, path: Path, journal: Any, earlier: "RunState | None" = None) -> Self:
        """The state as it is now. It takes over those parts of an `earlier` one that still hold."""
        for _ in range(_ATTEMPTS):
            attachments.current(path, attachments.DETECTOR)
            stamps, detector, damage = _stamps(path), None, None
            same = earlier and earlier.repository._snapshot.manifest == manifest.read(path)
            repository = earlier.repository if earlier and same else Repository.open(path)
            try:
                detector = Detector.load(file) if (file := repository._detector_file) else None
            except Error as error:  # Fitting again is the remedy, and needs an open run.
                damage = error
            if stamps == _stamps(path):
                kept = Journal.of(repository, journal)
                if earlier and earlier.journal.is_like(kept):
                    kept = earlier.journal
                return cls(repository, detector, kept, stamps, damage)
        raise Error(f"Another writer keeps changing {path}. Try again when it has finished.")

    @property
    def fitted(self) -> Detector:
        """The detector, for a step that needs one."""
        if self.detector is None:
            step = f"First run: {command('fit', self.repository.path)} HELDOUT_DATA"
            missing = "There is no detector yet. ", Either("Run fit on held-out data first.", step)
            raise Error(*([self.damage] if self.damage else missing))
        return self.detector

    def options(self, given: SearchOptions) -> SearchOptions:
        """The options of a search. Its mode is the detector's, unless `given` says otherwise."""
        if "ids" in given:
            raise ArgumentError(
                "Only a build takes ids=. Here, give the ids in a dictionary with the inputs: "
                '{"x": inputs, "id": ids}.'
            )
        options.check(given)
        approximate = bool(self.detector and self.detector._scorer.origin.approximate)
        return {"approximate": approximate, **given}


class Run:
    """A run folder, its detector and its journal. A `Monitor` is a run that also has its model.

    Every method first takes up what other processes have committed. Threads may share a run.

    Attributes:
        last_learn: What the latest `learn` of this object did, or None before that.
    """

    def __init__(self, path: Any, journal: Any = None) -> None:
        self.last_learn: LearnResult | None = None
        self._state = RunState.read(checks.absolute(path, "folder"), journal)
        if self._state.damage:
            warn(self._state.damage)

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], *, journal: str | os.PathLike[str] | None = None
    ) -> Self:
        """Opens a run folder. `journal` is by default journal.sqlite in that folder."""
        return cls(path, journal)

    @property
    def repository(self) -> Repository:
        """The training data's activations."""
        return self._current().repository

    @property
    def detector(self) -> Detector | None:
        """What `fit` made, or None before that."""
        return self._current().detector

    @property
    def void(self) -> bool:
        """Whether the rows have changed since the detector was proved, which voids that."""
        state = self._current()
        return state.detector is not None and state.detector._is_void(state.repository._origin)

    def refresh(self) -> Self:
        """Takes up the folder's latest rows and detector, or says why it cannot."""
        self._latest()
        return self

    def queue(self) -> "pd.DataFrame":
        """The recorded inputs that wait for review, indexed by record number.

        The columns are `id`, `time`, any `text` or `path`, and three suggested classes:
        `prediction`, `second_opinion` and `alternative`. Nothing shows which are spot checks.
        Classes are spelt as `review` reads them: as indices, or as the model's own numbers.
        """
        state = self._current()
        return reviewing.for_people(reviewing.open_items(state.journal), state.repository._classes)

    def review(self, records: Any, labels: Any, *, reviewer: str = "") -> Self:
        """Stores the true classes of queued inputs, all or none. Returns the run.

        Args:
            records: Record numbers from the index of `queue`. An earlier answer is replaced.
            labels: A class for each, or `UNKNOWN`. None or NaN leaves the item open.
        """
        state = self._current()
        if answers := _answers(records, labels, state.repository._classes):
            reviewing.review(state.journal, answers, str(reviewer))
        return self

    def reviews(self) -> "pd.DataFrame":
        """The answered inputs with their `label`, such as to train the next model on."""
        state = self._current()
        answered = reviewing.answered_items(state.journal)
        return reviewing.for_people(answered, state.repository._classes)

    def learn(self, **search: Unpack[SearchOptions]) -> Self:
        """Stores reviewed inputs as rows, fits again, and calibrates on recent spot checks.

        It is all or nothing. With too few spot checks, a warning says how many are missing.
        Held-out samples stand in for them, unless `status` shows drift or a broken budget: then
        nothing is accepted until a later `learn` has enough. `last_learn` then tells what it
        did. Returns the run.
        """
        state = self._latest()
        state.options(search)
        if unseen := backfill.unseen(state.journal):
            warn(
                f"{counted(len(unseen), 'reviewed input')} cannot be learnt from yet. This model "
                "has not seen the inputs that an earlier model recorded or that were answered in "
                "a report. Give them, with the same content or ids as then, to ",
                Either("learn(inputs)", "learn with --data"),
                ".",
            )
        self.last_learn = learn.learn(_writable(state), state.journal, search)
        return self.refresh()

    def undo_learn(self) -> Self:
        """Brings back the rows and the detector from before the last `learn`. Answers stay."""
        state = self._latest()
        undo.undo(_writable(state), state.journal)
        return self.refresh()

    def erase(self, ids: Any = None, *, records: Any = None) -> Self:
        """Deletes recorded inputs for good, by id or record number, also from the learnt rows."""
        if (ids is None) == (records is None):
            raise ArgumentError("Give the inputs' ids, or else records= with their record numbers.")
        given = np.atleast_1d(checks.as_array(records if ids is None else ids, "the ids")).tolist()
        if given:
            state = self._latest()
            numbers = erase.numbers_of(state.journal, given, "number" if ids is None else "id")
            erase.erase(_writable(state), state.journal, numbers)
        return self.refresh()

    def limit_journal(self, size: int) -> Self:
        """Sets the bytes that the journal may take, for every process. The default is 2 GB."""
        retention.set_limit(self._state.journal, size)
        return self

    def status(self, *, since: Any = None) -> Status:
        """Tells whether the recorded inputs have drifted, how many are wrong, and what to do.

        Args:
            since: Where to begin in the journal: a `datetime`, a date such as `"2026-03-01"`, or a
                span such as `"7d"`. By default, where a new detector last answered a change.
        """
        state = self._current()
        return build.of_journal(state.repository, state.fitted, state.journal, since)

    def __repr__(self) -> str:
        state = self._state
        return f"{type(self).__name__}({state.repository!r}, {state.detector or 'not fitted'})"

    def _latest(self) -> RunState:
        """The folder's state. While nothing has changed, this costs two calls of `stat`."""
        state = self._state
        if _stamps(path := state.repository.path) != state.stamps:
            new = RunState.read(path, state.journal.path, state)
            self._check_successor(state, new)
            self._state = state = new
        return state

    def _current(self) -> RunState:
        """As `_latest`, but a folder that cannot be read just now does not stop a server."""
        try:
            return self._latest()
        except (Error, OSError) as error:
            warn("The run has changed, but the earlier detector stays. ", error)
            return self._state

    def _check_successor(self, old: RunState, new: RunState) -> None:
        if old.detector and new.damage:
            raise new.damage

    def _keep(self, detector: Detector, state: RunState, amending: bool) -> None:
        """Saves a detector that was made from `state`, and perhaps by `amending` its detector."""
        path = state.repository.path
        with folder.locked(path):
            state.repository._check_current()
            if amending and _stamps(path)[1] != state.stamps[1]:
                raise Error(f"Another writer has changed the detector in {path}. Repeat this step.")
            detector.save(path / attachments.DETECTOR)
            self._state = RunState.read(path, state.journal.path, state)


def _stamps(path: Path) -> tuple[_Stamp, _Stamp]:
    """These differ after every commit, which puts new files in place."""

    def stamp(file: Path) -> _Stamp:
        try:
            status = file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    return stamp(path / manifest.NAME), stamp(path / attachments.DETECTOR)


def _writable(state: RunState) -> Repository:
    """A repository to change, since other threads go on reading that of `state`."""
    return Repository(state.repository._snapshot)


def _answers(records: Any, labels: Any, classes: Classes) -> dict[int, int]:
    """The class index for each record that has a label."""
    if hasattr(records, "columns"):
        raise ArgumentError("Give the record numbers, as queue.index, and not the whole table.")
    numbers = np.atleast_1d(checks.as_array(records, "the records"))
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise ArgumentError(
            f"Records must be numbers from the queue's index, not {some(numbers[:3].tolist())}."
        )
    # A column of a queue that was sorted differently still says which record each label is for.
    if hasattr(labels, "loc") and sorted(map(str, labels.index)) == sorted(map(str, numbers)):
        labels = labels.loc[numbers] if labels.index.is_unique else labels
    given = labels if isinstance(labels, list | tuple) else checks.as_array(labels, "the labels")
    given = list(given if isinstance(given, list | tuple) else np.atleast_1d(given).tolist())
    if len(given) != len(numbers):
        raise ArgumentError(
            f"There are {len(numbers)} records but {len(given)} labels. Give one each."
        )
    answers: dict[int, int] = {}
    answered = [place for place, label in enumerate(given) if not _is_blank(label)]
    indices = classes.indices([given[place] for place in answered], len(answered))
    for number, label in zip(numbers[answered].tolist(), indices.tolist(), strict=True):
        if answers.setdefault(number, label) != label:
            raise ArgumentError(f"Record {number} has two different labels. No answer was stored.")
    return answers


def _is_blank(label: Any) -> bool:
    return samples.is_gap(label) or (isinstance(label, str) and not label.strip())
