"""Begins a run from a pool of inputs without labels, and resumes where that was interrupted.

The run is finished last, so a folder that opens has its whole pool.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN, Classes, checked_names
from layerknn.core.errors import ArgumentError, Either, Error, warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.progress import progress
from layerknn.core.tasks import TASKS, task_of
from layerknn.core.wording import command
from layerknn.data.batches import Batch, batch_of
from layerknn.data.files import FileBatches, Files, InputFiles
from layerknn.data.previews import Original, content_digests, original_of
from layerknn.data.records import Intake
from layerknn.data.settings import Settings
from layerknn.data.streams import BATCH_SIZE, Data
from layerknn.journal import replies as kept_replies
from layerknn.journal.journal import Journal
from layerknn.journal.pool import reply_numbers
from layerknn.learning.pool import inputs, rounds
from layerknn.learning.pool.inputs import PoolInputs, Terms
from layerknn.models import intake
from layerknn.models.classifier import Classifier
from layerknn.models.options import BuildOptions
from layerknn.models.plan import BuildPlan
from layerknn.models.problems import Attempts
from layerknn.models.second import ASK, SecondModel
from layerknn.monitor.build import (
    DIGEST,
    checkpointed,
    continues,
    metadata_of,
    skipped,
    with_labels,
)
from layerknn.monitor.pipeline import Pipeline, one_line
from layerknn.monitor.replies import Inputs, ReplySource
from layerknn.repository import Repository
from layerknn.store import folder as folders
from layerknn.store import manifest
from layerknn.store.transaction import Transaction

LONGEST_CHECKPOINT_SECONDS = 20.0
_RUN = "run"
_NAME = Either("from_unlabelled", "layerknn label")


def begin_pool(
    model: Any,
    data: Any,
    path: Any,
    examples: Any,
    options: BuildOptions,
    terms: Terms,
    second: SecondModel | None,
) -> Classifier:
    """Stores the pool and any labelled `examples` in `path`, and queues the first round."""
    if options.task:
        checks.choice(options.task, "task", TASKS)
        task_of(Classes(0, task=options.task)).refuse(_NAME)
    if len(checked_names(options.class_names)) < 2:
        raise ArgumentError("class_names must name two classes or more.")
    if second and second._column:
        raise ArgumentError(
            f'For a pool, give a column of answers as the model: "column:{second._column}". ',
            ASK,
            " is for a model that is called.",
        )
    options = replace(options, second_model=second._name) if second else options
    if isinstance(data, Files):
        given: Any = replace(_UnlabelledFiles(**vars(data)), tolerant=True)
        plan = BuildPlan(model, given, options)
        pool, source = Data(plan.data.given.whole, ids=options.ids), _source_digest(data.path)
    else:
        pool, source = Data(data, options.batch_size, options.ids), ""
        given = _Unlabelled(pool) if pool.whole is None else _unknown(_planned_on(pool.whole))
        plan = BuildPlan(model, given, replace(options, ids=None))
    classifier = plan.classifier
    task_of(classifier.classes).refuse(_NAME)
    width = classifier.join([]).outputs.shape[1]
    terms = replace(terms, width=width, views=len(classifier.views), source=source)
    if second:
        first = classifier.layout.conform(plan._survey.first)
        shown = original_of(classifier.previewer, first, 0)
        _as_given([shown if options.previews else Original()], classifier)
    labelled = _examples(classifier, examples, options)
    run = Repository._begin(path, options.metric, classifier.classes.names, finished=False)
    metadata = metadata_of(classifier, options)
    try:
        with run._transaction() as change:
            change.metadata.update(metadata)
            for batch, labels, ids, previews, _ in labelled:
                change.append(classifier.layers(batch), labels, ids, previews)
            if not labelled:
                change.reserve(classifier.recipe.widths, [], None)
            # A stream that can be read only once has begun to be read for the plan.
            batches = pool.raw() if pool.repeatable else plan.batches
            _PoolBuild(classifier, options, terms, metadata).store(run.path, pool, batches)
            change.finish_build()
    except BaseException:
        # What was checkpointed stays for the next attempt. If nothing was, no folder is left.
        if not (inputs.exist(run.path) and manifest.read(run.path / inputs.FOLDER).rows):
            folders.discard(run.path / inputs.FOLDER)
            folders.discard(run.path)
        raise
    rounds.advance(run, Journal.of(run), {})
    return classifier


def pool_replies(
    second: SecondModel,
    loaded: Callable[[], Pipeline],
    pooled: PoolInputs,
    rows: np.ndarray,
    table: NeighborTable,
) -> np.ndarray:
    """A second model's replies about these inputs, as `rounds.AskAbout`."""
    state, classifier = (pipeline := loaded()).state, pipeline.classifier
    model = ReplySource(second, classifier, state.repository, state.journal)
    originals = [original for original, _ in pooled.originals(rows)]
    parts = (originals[x : x + BATCH_SIZE] for x in range(0, len(rows), BATCH_SIZE))
    batches, places = [_as_given(x, model.classifier) for x in parts], np.arange(len(rows))
    given = Inputs(batches, places, table)
    found = model.replies(given, np.ones(len(rows), bool))
    kept_replies.link(model.journal, reply_numbers(pooled.positions[rows]), given.contents(places))
    return found


def _as_given(originals: list[Original], classifier: Classifier) -> Batch:
    """Stored inputs as a batch of texts, of files or of a table's rows."""
    first = originals[0]
    inputs: Any
    if first.cells and not first.is_file:
        inputs = pd.DataFrame([x.cells for x in originals])
        inputs = inputs.to_numpy() if classifier.layout.form == "plain" else inputs
    elif first.source is not None:
        inputs = [Path(x.source or "") if x.is_file else x.source for x in originals]
    else:
        raise ArgumentError(
            ASK,
            " needs a pool of texts, files or a table's rows, and their previews. Give it so, or "
            "leave the second model out.",
        )
    return batch_of(inputs)


def has_begun(path: Path, data: Files, class_names: Any, max_risk: float | None) -> bool:
    """Whether `path` holds the run of this pool. That of another is refused."""
    if not (path / manifest.NAME).exists() or not manifest.read(path).finished:
        return False
    run, found = Repository.open(path), inputs.PoolInputs.of(path)
    if found is None:
        raise Error(f"{path} holds a run that has no pool to label. Choose another folder.")
    began = run._snapshot.model_classes.names or ()
    for what, differs in {
        "other data": found.terms.source != _source_digest(data.path),
        "other classes": set(class_names) not in (set(began), set(run.class_names or ())),
        f"the budget {found.terms.max_risk:g}": max_risk not in (None, found.terms.max_risk),
    }.items():
        if differs:
            raise Error(
                f"The labelling in {path} began with {what}. Choose another folder, or go on with "
                f"that one: {command('review', path)}"
            )
    return True


def _source_digest(path: Any) -> str:
    """Of a file's content, or of the names and sizes of a folder's files."""
    if (place := Path(path).expanduser()).is_file():
        with place.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    shown = (x for x in place.rglob("*") if x.is_file() and not x.name.startswith("."))
    listed = sorted((x.relative_to(place).as_posix(), x.stat().st_size) for x in shown)
    return hashlib.sha256(ascii(listed).encode()).hexdigest()


@dataclass(frozen=True)
class _PoolBuild:
    """Takes a pool's inputs through the model. `metadata` says how, as the run's does."""

    classifier: Classifier
    options: BuildOptions
    terms: Terms
    metadata: dict[str, Any]

    def store(self, run: Path, pool: Data, batches: Iterator[Batch]) -> None:
        folder = run / inputs.FOLDER
        if inputs.exist(run):  # The crash came after the last of them.
            folders.unfinish(folder)
        store = Repository._begin(folder, self.options.metric, None, finished=False)
        with store._transaction() as change:
            digest, done = hashlib.sha256(), len(store)
            if done and not self._resumes(change, batches, digest, done):
                if not pool.repeatable:
                    raise Error(
                        f"The unfinished pool in {run} began with other data or another model. "
                        "Pass the same batches in the same order, or delete the folder."
                    )
                warn(f"The unfinished pool in {run} had other data or settings, so it starts over.")
                change.clear()
                digest, done, batches = hashlib.sha256(), 0, pool.raw()
            change.metadata.update({inputs.KEY: asdict(self.terms), _RUN: self.metadata})
            self._append(change, batches, digest, done, pool.total)
            change.finish_build()

    def _resumes(self, change: Transaction, batches: Iterator[Batch], digest: Any, n: int) -> bool:
        """Skips the `n` stored inputs, and tells whether they and the model are the same."""
        before = change.metadata
        if not continues(self.classifier, before[_RUN], self.metadata, change.base.folder):
            return False
        for batch, _ in skipped(batches, n):
            _digest(digest, batch)
        return digest.hexdigest() == before[DIGEST]

    def _append(
        self, change: Transaction, batches: Iterator[Batch], digest: Any, done: int, total: Any
    ) -> None:
        classifier, widths = self.classifier, self.classifier.recipe.widths
        attempts, previewer = Attempts(classifier, True), classifier.previewer
        features = self.metadata.get(manifest.FEATURE_NAMES, ())
        with progress("Encoding", total and total - done) as bar:
            for batch in checkpointed(change, batches, LONGEST_CHECKPOINT_SECONDS):
                _digest(digest, batch)
                for part, found in attempts(batch):
                    originals = [Original()] * len(part)
                    if self.options.previews:
                        originals = [
                            original_of(previewer, part, x, features) for x in range(len(part))
                        ]
                    if isinstance(found, str):
                        # The details may quote an input, which this run is perhaps not to keep.
                        found = one_line(
                            found if self.options.previews else found.partition(":")[0]
                        )
                    inputs.append(change, done, part.ids, found, originals, widths)
                    done += len(part)
                change.metadata[DIGEST] = digest.hexdigest()
                bar.update(len(batch))


def _digest(digest: Any, batch: Batch) -> None:
    ids = [] if batch.ids is None else [checks.row_ids(batch.ids, len(batch))]
    for part in (*content_digests(batch), *samples.as_bytes(tuple(ids))):
        digest.update(part)


def _examples(classifier: Classifier, given: Any, options: BuildOptions) -> list[Any]:
    """They are few, and are read first, so that a fault in them shows before the slow work."""
    if given is None:
        return []
    if isinstance(given, Files):
        given = intake.for_run(classifier, given, True, options.batch_size)
    batches = Data(given, options.batch_size).raw()
    return list(with_labels(classifier, batches, 0, options.previews))


def _unknown(batch: Batch) -> Batch:
    """A build plans on labelled data, and checks no model against this label."""
    return replace(batch, labels=np.full(len(batch), UNKNOWN))


def _planned_on(whole: Batch) -> Batch:
    """The inputs without those that are missing, which a build would refuse."""
    if not isinstance(whole.inputs, list):
        return whole
    present = np.flatnonzero([not samples.is_gap(x) for x in whole.inputs])
    return whole.take(present) if 0 < len(present) < len(whole) else whole


class _Unlabelled:
    """A stream's batches as a build plans on them."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self.num_samples = data.total if data.repeatable else None

    def __iter__(self) -> Iterator[Batch]:
        return map(_unknown, self._data.raw())


@dataclass(frozen=True)
class _UnlabelledBatches(FileBatches):
    """The readable samples of some files, as a build plans on them."""

    @property
    def whole(self) -> FileBatches:
        return replace(FileBatches(**vars(self)), meanings=None)

    def __iter__(self) -> Iterator[Batch]:
        return (_unknown(batch) for batch in self.whole if not batch.problem)


@dataclass(frozen=True)
class _UnlabelledFiles(InputFiles):
    def _read(
        self, settings: Settings, intake: Intake, labelled: bool | None, batch_size: int
    ) -> FileBatches:
        found = super()._read(settings, intake, False, batch_size)
        return replace(_UnlabelledBatches(**vars(found)), tolerant=True)
