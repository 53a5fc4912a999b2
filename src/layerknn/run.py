"""A run: a folder of rows, its detector and its journal, with all that needs no model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Error, muted, warn
from layerknn.core.wording import command
from layerknn.data.labels import read_corrections
from layerknn.data.records import Reading
from layerknn.detector.detector import Detector
from layerknn.detector.examples import examples_of
from layerknn.detector.summary import summary_facts, summary_sentences
from layerknn.journal import address, items, outcomes, sheets
from layerknn.journal.journal import FILE, Journal, copy_whole
from layerknn.journal.payloads import plain_id
from layerknn.journal.queue import Applied, Queue
from layerknn.learning import class_changes, erasure
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.learn import LearnResult, Removed, undo
from layerknn.learning.pool import inputs, rounds
from layerknn.learning.pool.standing import Standing
from layerknn.repository import Repository
from layerknn.search import options
from layerknn.search.options import SearchOptions
from layerknn.status import build
from layerknn.status.result import Status
from layerknn.status.steering import Steering, forerunners
from layerknn.store import attachments, folder, manifest, snapshot

if TYPE_CHECKING:
    import pandas as pd

_ATTEMPTS = 5
FilePath = str | os.PathLike[str]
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
                state = cls(repository, detector, kept, stamps, damage)
                if detector and earlier and "steering" in vars(earlier):
                    state.steering.take_over(earlier.steering)
                return state
        raise Error(f"Another writer keeps changing {path}. Try again when it has finished.")

    @property
    def fitted(self) -> Detector:
        """The detector, for a step that needs one."""
        if self.detector is None:
            raise Error(self.damage or no_detector(self.repository.path))
        return self.detector

    @cached_property
    def classes(self) -> Classes:
        """The classes. If neither names nor a model count them, the detector or the labels do."""
        repository, classes = self.repository, self.repository._classes
        if repository.class_names or repository._recipe:
            return classes
        if self.detector:
            return replace(classes, count=self.detector._scorer.classes.count)
        return replace(classes, count=int(repository.labels.max(initial=0)) + 1)

    @cached_property
    def steering(self) -> Steering:
        """What holds the detector to its budgets."""
        return Steering(self.journal, self.fitted, forerunners(self.repository, self.fitted))

    @property
    def void(self) -> bool:
        """Whether the rows have changed since the detector was proved."""
        return self.detector is not None and self.detector._is_void(self.repository._origin)

    def status(self, since: Any = None, segment: Any = None) -> Status:
        """The status of the journal at one moment."""
        repository, journal, detector = self.repository, self.journal, self.fitted
        with journal.snapshot():
            learnt = LearnCursor.of(repository, journal.identity(create=False)).change
            return build.of_journal(repository, detector, journal, learnt, since, segment)

    def pool(self) -> Standing:
        """Where the labelling of the run's pool stands, for a step that needs one."""
        return Standing.required(self.repository, self.journal)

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

    Every method first takes up what other processes have committed. Those that change something
    return the run, unless they say otherwise. Threads may share a run.

    Attributes:
        last_learn: What the latest `learn` of this object did, or None before that. Print it to
            read it.
        last_removal: The `records` and `rows` that its latest `erase` or `undo_learn` removed.
    """

    def __init__(self, path: Any, journal: Any = None) -> None:
        self.last_learn: LearnResult | None = None
        self.last_removal: Removed | None = None
        self._state = RunState.read(checks.absolute(path, "folder"), journal)
        if self._state.damage:
            warn(self._state.damage)

    @classmethod
    def open(cls, path: FilePath, *, journal: FilePath | None = None) -> Self:
        """Opens the run folder `path`, without its model.

        Args:
            journal: A file or a postgresql:// URL. By default it is journal.sqlite in the folder.
        """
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
        return self._current().void

    def refresh(self) -> Self:
        """Takes up the folder's latest rows and detector, or says why it cannot."""
        self._latest()
        return self

    def queue(self) -> "pd.DataFrame":
        """The recorded inputs that wait for review, indexed by record number.

        The columns are `id`, `time`, the input (`text`, `path` or a table's own columns), and three
        suggested classes: `prediction`, `second_opinion` and `alternative`. Nothing shows which are
        spot checks.
        Classes are spelt as `review` reads them: as indices, or as the model's own numbers. Tags
        are lists of names, and entities are lists of `(start, end, type)`.
        """
        state = self._current()
        return items.for_people(Queue(state.journal).listing(), state.repository._classes)

    def review(self, records: Any, labels: Any, *, reviewer: str = "") -> Self:
        """Stores the true labels of queued inputs, all or none. Returns the run.

        Args:
            records: Record numbers from the index of `queue`. An earlier answer is replaced.
            labels: A class for each, or `UNKNOWN`. None or NaN leaves the item open. Tags and
                entities may have any form that `build` takes, and an empty list means none.
            reviewer: The name that the answers are stored under.
        """
        state = self._current()
        if answers := sheets.by_record(records, labels, state.journal):
            Queue(state.journal).review(answers, str(reviewer))
        return self

    def sheet(self, path: FilePath | None = None, limit: int | None = None) -> "pd.DataFrame":
        """The first `limit` items of the queue with an empty `label`, for people to fill in.

        It is written to `path`, unless that file has answers that have not been applied yet.

        The columns are `record`, `id`, `time`, any `segment`, the input, the three suggestions of
        `queue`, `label` and `check`, and `problem` if an input could not be judged. A text is cut
        after 30,000 characters. Columns without names are `x0`, `x1` and so on, if there are at
        most 1,000. One that has the name of a column of ours gets `input_` before it.
        """
        state = self._current()
        journal = state.journal
        most = None if limit is None else checks.whole_number(limit, "limit")
        with journal.snapshot():
            queue, identity = Queue(journal).listing(), journal.identity(create=False)
            edition = len(journal.all_renames())
        table = sheets.sheet(queue, most, identity, state.classes, edition)
        if path is not None:
            if (file := checks.absolute(path, "file")).exists():
                run = state.repository.path
                elsewhere = None if journal.path == run / FILE else journal.path
                apply = command("review", run, file, journal=elsewhere)
                sheets.protect(file, Either("review_file", apply), set(queue.own.index))
            sheets.write(table, file, state.classes)
        return table

    def review_file(
        self,
        path: FilePath,
        *,
        reviewer: str = "",
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Applied:
        """Stores the answers in a filled-in `sheet` or in a report's export, all or none.

        Letter case does not matter. A label that is no class, or a number among names, is refused
        with its row. If all labels are numbers, they are class indices. A file without record
        numbers holds late labels, as for `outcomes_file`.

        A row of a report's export belongs to the record with the same id, prediction and
        confidence. If that id is a position or fits several records, its text or its `check` has to
        agree as well.

        Args:
            path: The file.
            reviewer: Who filled it in.
            encoding, sheet: As for `Files`.

        Returns:
            The numbers of answers that were `new`, `changed`, `repeated` or `not_queued`, and of
            rows that were `unanswered`. Print it to read it.
        """
        state, file = self._current(), _existing(path)
        renames = state.journal.all_renames()
        answers, blank = sheets.read(file, state.repository._classes, encoding, sheet, renames)
        texts = state.repository._keeps_previews
        applied = sheets.store(state.journal, file, answers, str(reviewer), texts)
        return replace(applied, unanswered=blank)

    def outcomes(
        self, ids: Any = None, labels: Any = None, *, records: Any = None, segment: Any = None
    ) -> Self:
        """Stores true labels that arrived by themselves, all or none, and closes their items.

        They may be about any recorded inputs, such as the complaints alone. So their errors count
        as errors found, but they prove a budget kept only as far as they cover the inputs.
        Returns the run.

        Args:
            ids: The inputs' own ids. A position, or an id that several records have, is refused.
            labels: As for `review`. None or NaN is left out. An earlier answer is replaced.
            records: The record numbers from `assess`, in place of `ids`.
            segment: That of all inputs or of each, where segments use the same ids.
        """
        journal = self._current().journal
        rows = outcomes.given(ids, labels, records, segment, journal.classes)
        outcomes.store(journal, rows, journal.classes)
        return self

    def outcomes_file(
        self,
        path: FilePath,
        *,
        id_column: str | None = None,
        label_column: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> Applied:
        """Stores the labels in a table, as `outcomes` does.

        A row whose id or class is unknown is refused by its number, and then nothing is stored.

        Args:
            path: A table with labels, with ids or the column `record`, and perhaps with `segment`.
            id_column, label_column, encoding, sheet: As for `Files`.

        Returns:
            The counts, as from `review_file`.
        """
        state = self._current()
        given: dict[str, Any] = {"id_column": id_column, "label_column": label_column}
        reading = Reading(state.repository._settings, encoding=encoding, sheet=sheet, **given)
        column = state.detector._policy.asked.segment_column if state.detector else None
        rows = outcomes.read(_existing(path), reading, column, state.journal.classes)
        return outcomes.store(state.journal, rows, state.repository._classes)

    def reviews(self) -> "pd.DataFrame":
        """The answered inputs with their `label`, its `reviewer` and when it was `answered`.

        Tags are lists of names, and entities are lists of `(start, end, type)`.
        """
        state = self._current()
        answered = Queue(state.journal).listing(answered=True)
        return items.for_people(answered, state.repository._classes)

    def write_reviews(self, path: FilePath) -> Self:
        """Writes the answered inputs to `path`, as a table that `layerknn build` can read.

        Texts are whole, and a table's inputs have their own columns. A column of ours with the same
        name gets `review_` before it. The file has the ids if they are the inputs' own and differ.
        """
        state, file = self._current(), checks.absolute(path, "file")
        reviews, nested = (
            Queue(state.journal).listing(answered=True),
            file.suffix.lower() == ".jsonl",
        )
        sheets.write(sheets.training_table(reviews, state.classes, nested), file)
        return self

    def learn(self, **search: Unpack[SearchOptions]) -> Self:
        """Makes a row and a lesson of every answer, and of the held-out data that `fit` kept.

        It is all or nothing. The new thresholds are estimates, and the account holds them to the
        budgets, so go on recording and reviewing. `last_learn` then tells what it did. Returns the
        run.

        Record 12 becomes the row `-12`, or `"review-12"` where ids are texts. An answer of
        `UNKNOWN` makes a row that is evidence against every class. If an answer has changed, its
        row is relabelled, and if it was withdrawn or is disputed, its row is removed. The first
        `learn` after a `fit` also stores up to 4,000 held-out samples, with ids below −10¹⁵ or that
        begin with `"heldout-"`. You can still `fit` on that data again, but not `calibrate`.
        """
        state = self._latest()
        self.last_learn = rounds.learn(
            _writable(state), state.journal, state.options(search), self._ask_about()
        )
        return self.refresh()

    def labels(self) -> "pd.DataFrame":
        """The labels of the pool that `Monitor.from_unlabelled` was given, indexed by id.

        Each has its `label`, `label_name`, `by` ("person" or "layerknn") and `error_probability`.
        Until the labels are proved, only people's are there, and `attrs["proven"]` is false.
        """
        return self._latest().pool().labels()

    def write_labels(self, path: FilePath) -> Self:
        """Writes `labels` with their inputs to `path`, as a table that `layerknn build` reads."""
        state = self._latest()
        sheets.write(state.pool().file(state.journal), checks.absolute(path, "file"))
        return self

    def undo_learn(self) -> Self:
        """Brings back the rows and the detector from before the last `learn`. Answers stay."""
        state = self._latest()
        self.last_removal = undo(_writable(state), state.journal)
        return self.refresh()

    def add_classes(self, names: Sequence[str | int]) -> Self:
        """Appends the classes `names`, which the model lacks, all or none. Returns the run.

        Reviewers can answer with them at once, and `learn` stores those answers. No verdict changes
        until then.

        A name is refused if it is empty, means `UNKNOWN`, or differs from another only in case or
        spacing. Until `learn` or `fit`, the class has the probability 0 and is in no prediction
        set, except that under `coverage_by_class` it is in every set. If a model that answers by
        name names an added class, that counts as no preference among its own, and the neighbours
        decide.
        """
        class_changes.add(_writable(self._latest()), names)
        return self.refresh()

    def rename_classes(self, names: Mapping[Any, str | int]) -> Self:
        """Renames classes in the rows, the detector and the journal, all or none. Returns the run.

        Classes that then share a name become one, and later ones move up to close the gap. A merge
        cannot be undone. If the call is cut short, the same call finishes it.

        A plain rename changes no index, probability or threshold. In a merge, the model's
        probabilities add up, the overall threshold stays, and the merged class has the stricter
        budgets and the larger prediction sets of its parts. Classes that are called by numbers keep
        those. Only a swap that was complete is undone by repeating the call, so look at
        `class_names` first.

        Journals and sheets from before a rename are read correctly. Labelled data may use a former
        name unless a class has that name today, so correct such files after a swap. `review` takes
        only today's names.

        Args:
            names: From each class to its new name. All apply at once, so two classes may swap. A
                key may also be a class that only the journal has, from an earlier model.
        """
        state = self._latest()
        class_changes.rename(_writable(state), state.journal, names)
        return self.refresh()

    def erase(self, ids: Any = None, *, records: Any = None) -> Self:
        """Deletes inputs for good from the journal and the rows.

        If it is cut short, the same call finishes it. `last_removal` then tells what has gone.

        Beside an input's records, it removes:

        - the rows that `learn` has made of it, here and in the run whose folder holds the journal;
        - a training row with its id and content, or the only one with the content of a reviewed
          input;
        - its vectors in the held-out sample that `fit` keeps, if the journal has this model's
          vectors of it;
        - its records in the run's own journal.sqlite, if another journal is in use.

        A row that has only the id, and may be the same input, is refused by name. The call fails if
        another program keeps reading the journal for 30 seconds. Where rows go, the thresholds stay
        but rest on the account, and the last `learn` can no longer be undone.

        Args:
            ids: The inputs' own ids. Every record with one of them goes.
            records: Record numbers, in place of `ids`.
        """
        if (ids is None) == (records is None):
            raise ArgumentError("Give the inputs' ids, or else records= with their record numbers.")
        given = np.atleast_1d(checks.as_array(records if ids is None else ids, "the ids")).tolist()
        self.last_removal = Removed(0, 0)
        if given:
            state = self._latest()
            names = list(map(plain_id, given))
            self.last_removal = erasure.erase(
                _writable(state), state.journal, names, records is None
            )
        return self.refresh()

    def limit_journal(self, size: int) -> Self:
        """Lets the journal take `size` bytes, for every process. The limit is 2 GB at first."""
        self._state.journal.set_limit(size)
        return self

    def copy_journal(self, target: FilePath, *, backup: bool = False) -> Self:
        """Copies the whole journal, and goes on with the copy. The old one then refuses writes.

        Args:
            target: A new file, a postgresql:// URL, or the journal that this one was copied from.
            backup: Whether the old journal stays in use instead.
        """
        state = self._current()
        new = Journal.of(state.repository, address.read(target))
        copy_whole(state.journal, new, retire=not backup)
        if not backup:
            self._state = replace(state, journal=new)
        return self

    def journal_info(self) -> dict[str, Any]:
        """The journal's `path`, `records`, `open` and `answered` items, `bytes` and `limit`.

        The `path` of a journal in PostgreSQL is its URL without the password.
        """
        journal = self._current().journal
        with journal.snapshot():
            counts, size = Queue(journal).counts(), journal.size()
        return {"path": str(journal.path), **size, "open": counts.open, "answered": counts.answered}

    def relabel_file(
        self,
        path: FilePath,
        *,
        id_column: str | None = None,
        label_column: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> dict[str, int]:
        """Corrects stored labels from a table of ids and labels, all or none.

        For entities, each row is a word with its tag, such as B-PER.
        Returns how many `rows` the table names, and how many of their labels have `changed`.

        Args:
            path: The table.
            id_column, label_column, encoding, sheet: As for `Files`.
        """
        repository = _writable(self._latest())
        given: dict[str, Any] = {"id_column": id_column, "label_column": label_column}
        reading = Reading(repository._settings, encoding=encoding, sheet=sheet, **given)
        ids, classes = repository.ids, repository._snapshot.row_classes
        stored = (rows := examples_of(repository, classes)).labels.tolist()
        found = read_corrections(_existing(path), reading, ids.tolist(), stored, classes)
        if changes := {row: label for row, label in found.items() if label != stored[row]}:
            with repository._transaction() as change:
                rows.relabel(change, ids[list(changes)], np.array(list(changes.values())))
        return {"rows": len(found), "changed": len(changes)}

    def info(self) -> dict[str, Any]:
        """The run's rows, layers, settings and detector, as `layerknn info --json` prints them.

        `samples` counts the stored inputs. For entities those are texts, and `rows` counts words.
        """
        state = self._latest()
        repository, detector, facts = state.repository, state.detector, None
        if state.damage:
            raise state.damage
        if detector:
            facts = {
                "method": detector.method,
                "k": detector.k,
                "output_kind": detector.output_kind,
                "approximate": detector._scorer.origin.approximate,
                **summary_facts(detector._scorer, detector._policy),
                "summary": summary_sentences(detector._scorer, detector._policy),
                "up_to_date": not state.void,
            }
        return {
            "path": str(repository.path),
            "task": repository._classes.task,
            "samples": len(examples_of(repository).ids),
            "rows": len(repository),
            "bytes": sum(shard.bytes for shard in repository._snapshot.manifest.shards),
            "metric": repository.metric,
            "layers": [{"name": x, "width": width} for x, width in repository._widths.items()],
            "class_names": repository._snapshot.manifest.class_names,
            "settings": asdict(repository._settings),
            "detector": facts,
        }

    @staticmethod
    def verify(path: FilePath) -> dict[str, Any]:
        """Reads every file of the run folder `path`, and returns its `info`.

        An `Error` names any file that is damaged. It takes a path, since opening a run would stop
        at the first damaged file.
        """
        snapshot.verify(checks.absolute(path, "folder"))
        with muted():
            return Run(path).info()

    def prepare(self) -> Self:
        """Saves all that a first search derives, so that a read-only copy answers at once."""
        state = self._latest()
        repository, k = state.repository, state.detector.k if state.detector else 1
        if not os.access(repository.path, os.W_OK):
            raise Error(f"Cannot write {repository.path}. Prepare it before you make it read-only.")
        if len(repository):
            repository._prepare()
            vectors = {layer: repository._vectors(layer, [0]) for layer in repository.layers}
            repository._search(vectors, min(k, len(repository)), state.options({}), evidence=True)
        return self

    def status(self, *, since: Any = None, segment: Any = None) -> Status:
        """Tells whether the recorded inputs have drifted, how many are wrong, and what to do.

        Args:
            since: Leaves out the inputs that arose before a `datetime`, a date such as
                `"2026-03-01"`, or a span such as `"7d"`.
            segment: Leaves out the inputs of all other segments. The `drift` is still the whole
                run's, since one customer always differs from the others.
        """
        return self._current().status(since, segment)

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

    def _ask_about(self) -> rounds.AskAbout | None:
        """What asks a second model about a pool's inputs. Only a `Monitor` can."""
        return None

    def _check_successor(self, old: RunState, new: RunState) -> None:
        """Refuses to lose the detector, since the earlier state is whole and still proved."""
        if old.detector and new.damage:
            raise new.damage
        # Another model or other classes make another run, which may well have no detector yet.
        if old.detector and not new.detector and old.journal.is_like(new.journal):
            raise Error(
                f"The detector in {old.repository.path} is gone. Restore it, or open the run "
                "again and fit it."
            )

    def _keep(self, detector: Detector, state: RunState, amending: bool) -> None:
        """Saves a detector that was made from `state`, and perhaps by `amending` its detector."""
        path = state.repository.path
        with folder.locked(path):
            state.repository._check_current()
            if amending and _stamps(path)[1] != state.stamps[1]:
                raise Error(f"Another writer has changed the detector in {path}. Repeat this step.")
            detector.save(path / attachments.DETECTOR)
            self._state = RunState.read(path, state.journal.path, state)


def no_detector(path: Path) -> Error:
    """Says that the run at `path` has no detector yet, and how it gets one."""
    if inputs.exist(path):
        return Error("There is no detector yet. Go on labelling the pool, which makes one.")
    step = f"First run: {command('fit', path)} HELDOUT_DATA"
    return Error("There is no detector yet. ", Either("Run fit on held-out data first.", step))


def checked_run(run: Any) -> Run:
    """`run`, if it is one."""
    if not isinstance(run, Run):
        raise ArgumentError(f"Expected a Run or a Monitor, not {type(run).__name__}.")
    return run


def _stamps(path: Path) -> tuple[_Stamp, _Stamp]:
    """These differ after every commit, which puts new files in place."""

    def stamp(file: Path) -> _Stamp:
        try:
            status = file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    rows, detector = _stamped(path)
    return stamp(rows), stamp(detector)


@lru_cache(maxsize=64)
def _stamped(path: Path) -> tuple[Path, Path]:
    """Joining and spelling out the paths takes as long as `stat` does."""
    return path / manifest.NAME, path / attachments.DETECTOR


def _writable(state: RunState) -> Repository:
    """A repository to change, since other threads go on reading that of `state`."""
    return Repository(state.repository._snapshot)


def _existing(path: FilePath) -> Path:
    if not Path(path).is_file():
        raise ArgumentError(f"There is no file {path}. Check the path.")
    return Path(path)
