"""A build: streams training data into a new repository, and resumes where it was interrupted."""

import hashlib
import json
import pickle
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Either, Error, Option, warn
from layerknn.core.files import sync_folder, writing_to
from layerknn.core.outputs import Activations
from layerknn.core.parts import parts_of
from layerknn.core.progress import progress
from layerknn.core.tasks import task_of
from layerknn.data.batches import Batch
from layerknn.data.files import Files, InputFiles
from layerknn.data.previews import Previewer
from layerknn.data.settings import Settings
from layerknn.data.side_data import (
    NO_SIDE_SOURCE,
    SeparatedBatches,
    SideData,
    SideSource,
    StrippedBatches,
    without,
)
from layerknn.data.streams import Data
from layerknn.detector.examples import Examples, examples_of
from layerknn.models import schema, specs
from layerknn.models.classifier import Classifier
from layerknn.models.networks.capturer import check_room
from layerknn.models.options import BuildOptions
from layerknn.models.plan import BuildPlan
from layerknn.models.second import ASK, SecondModel
from layerknn.monitor.pipeline import labels_of, texts_of
from layerknn.repository import Repository
from layerknn.search import cluster
from layerknn.store import folder as folders
from layerknn.store import shards
from layerknn.store.manifest import (
    CLASSIFIER,
    FEATURE_NAMES,
    PREVIEWS,
    RECIPE,
    SECOND_MODEL,
    SHARD_ROWS,
    Shard,
)
from layerknn.store.shards import Rows, ShardWriter
from layerknn.store.transaction import Transaction

DIGEST = "data_digest"
# How many inputs an unfinished build has stored. Until format 3, that was its number of rows.
INPUTS = "inputs_done"
# The search keeps one byte per value beside the four of the vectors.
DISK_OVERHEAD = 1.25
# Checkpoints start this often and thin out, so that a long build does not end in many small shards.
CHECKPOINT_SECONDS = 5.0
LONGEST_CHECKPOINT_SECONDS = 600.0

Each = Callable[[Activations, np.ndarray, np.ndarray], None]
T = TypeVar("T")
PARTITION_BYTES = 2**26
"""The most inputs and activations in one task."""
MERGED_BYTES = 2**30


class LabelledBatch(NamedTuple):
    """A batch on its way into the store. `first` is the position of its first sample."""

    batch: Batch
    labels: np.ndarray
    ids: Any
    previews: Sequence[bytes]
    first: int


def planned(
    model: Any,
    data: Any,
    options: BuildOptions,
    side_source: SideSource = NO_SIDE_SOURCE,
    second: SecondModel | None = None,
) -> tuple[BuildPlan, Callable[[], SideData | None]]:
    """The plan of a run whose features lack the columns of side data, and what gives that.

    Those of a stream are known only once it has been stored.
    """
    plan, side_data = _planned(model, data, options, side_source, second)
    if second:
        task_of(plan.classifier.classes).refuse(ASK)
    return plan, side_data


def _planned(
    model: Any,
    data: Any,
    options: BuildOptions,
    side_source: SideSource,
    second: SecondModel | None,
) -> tuple[BuildPlan, Callable[[], SideData | None]]:
    if second:
        options = replace(options, second_model=second._name)
        side_source = (
            replace(side_source, replies=second._column) if second._column else side_source
        )
    if side_source is NO_SIDE_SOURCE:
        return BuildPlan(model, data, options), lambda: None
    features = getattr(model, "feature_names_in_", ())
    if isinstance(data, Files):
        aside = side_source.aside(features)
        plan = BuildPlan(model, InputFiles(**vars(data), aside=aside), options)
        side_data = side_source.of_files(plan.data.given.samples)
        return plan, lambda: side_data
    stream = Data(data, options.batch_size, None, options.task, specs.answer_columns(model))
    separated = SeparatedBatches(stream, side_source, features)
    if (whole := separated.data.whole) is not None:
        whole = without(whole, side_source.aside(features))
        return BuildPlan(model, whole, options), lambda: separated.known
    stripped = StrippedBatches(separated)
    return BuildPlan(model, stripped, options), lambda: stripped.side_data


def build_run(plan: BuildPlan, path: Any, each: Each | None = None) -> Repository:
    """A finished run folder in `path`.

    `each` is called with every batch's activations, outputs and labels in stored order. Such a
    build starts over where another would resume.
    """
    options, names = plan.options, plan.classifier.classes.names
    if options.client is not None:
        task_of(plan.classifier.classes).refuse(Option("client"))
    repository = Repository._begin(path, options.metric, names, finished=False)
    _fill(repository, plan, each)
    repository._prepare(options.client)
    return repository


def reopen(repository: Repository, given: schema.GivenAgain) -> Classifier:
    """The classifier that a run was built with. Another model, encoder or view is refused."""
    if (recipe := repository._recipe) is None:
        raise Error(
            f"{repository.path} was filled from arrays, so it does not say how to capture a "
            "model. ",
            Either(
                "Use lk.Repository.open, or make it with lk.Monitor.build.",
                "Make a run with layerknn build.",
            ),
        )
    remembered = schema.Remembered(
        repository.path,
        recipe,
        repository._metadata.get(CLASSIFIER),
        repository._metadata,
        repository._snapshot.model_classes.names,
        repository._feature_names,
        repository._classes,
    )
    return schema.restore(remembered, given)


def _fill(repository: Repository, plan: BuildPlan, each: Each | None) -> None:
    """Finishes the unfinished `repository`.

    After a failure, what was checkpointed stays for the next attempt. If nothing was, no folder is
    left behind.
    """
    classifier, total, options = plan.classifier, plan.total, plan.options
    metadata = metadata_of(classifier, options)
    # Until the lock is held, the folder may be another process's build.
    started_here = False
    try:
        with repository._transaction() as change:
            started_here = not len(repository)
            if each and len(repository):
                change.clear()
                change.metadata.clear()
            digest, batches = _resume(repository, change, plan, metadata)
            resumed = change.metadata and len(repository)
            done = change.metadata.get(INPUTS, len(repository)) if resumed else 0
            if total:
                free = shutil.disk_usage(repository.path).free
                free += change.base.manifest.rows * classifier.recipe.bytes_per_sample
                check_room(
                    classifier.recipe, total, free, f"free in {repository.path}", DISK_OVERHEAD
                )
            change.metadata.update(metadata)
            labelled = with_labels(classifier, batches, done, options.previews)
            left = total and total - done
            if options.client is None:
                examples = examples_of(repository, classifier.classes)
                _append(change, examples, classifier, labelled, digest, left, each)
            else:
                _append_on_cluster(options.client, change, classifier, labelled, left)
            plan.finish()
            change.metadata.pop(DIGEST, None)
            change.metadata.pop(INPUTS, None)
            change.finish_build()
    except BaseException:
        if started_here and not len(repository):
            folders.discard(repository.path)
        raise


def metadata_of(classifier: Classifier, options: BuildOptions) -> dict[str, Any]:
    """The manifest's entries that say how the rows are made."""
    layout, settings = classifier.layout, classifier.settings
    entries = {
        FEATURE_NAMES: settings.feature_columns if layout.form == "plain" else layout.columns,
        CLASSIFIER: schema.to_json(classifier),
        RECIPE: classifier.model.recipe.to_json(),
        **({} if settings == Settings() else settings.to_metadata()),
    }
    present = {key: entry for key, entry in entries.items() if entry}
    second = {SECOND_MODEL: options.second_model} if options.second_model else {}
    return json.loads(json.dumps({**present, PREVIEWS: bool(options.previews), **second}))


def _resume(
    repository: Repository, change: Transaction, plan: BuildPlan, metadata: dict[str, Any]
) -> tuple[Any, Iterator[Batch]]:
    """Skips the batches that are stored, or starts over if they or the model are not the same."""
    classifier, batches, before = plan.classifier, plan.batches, change.metadata
    digest, stored = hashlib.sha256(), before.get(INPUTS, len(repository))
    if not len(repository) or not before:
        return digest, batches
    changed = "model, preprocessing, layers, pooling or previews"
    if continues(classifier, before, metadata, repository.path):
        for batch, first in skipped(batches, stored):
            _digest(digest, batch, labels_of(batch, classifier, first))
        if digest.hexdigest() == before.get(DIGEST):
            return digest, batches
        if not plan.data.repeatable:
            raise Error(
                f"The unfinished build in {repository.path} began with other data. Pass the same "
                "batches in the same order to resume it, or delete the folder to start over."
            )
        changed, batches = "data or batch size", plan.again()
    warn(f"The unfinished build in {repository.path} had other {changed}, so it starts over.")
    change.clear()
    change.metadata.clear()
    return hashlib.sha256(), batches


def skipped(batches: Iterator[Batch], stored: int) -> Iterator[tuple[Batch, int]]:
    """Takes the batches of so many `stored` inputs, each with the position of its first."""
    count = 0
    with progress("Resuming", stored) as bar:
        while count < stored and (batch := next(batches, None)) is not None:
            yield batch, count
            count += len(batch)
            bar.update(len(batch))


def continues(
    classifier: Classifier, before: dict[str, Any], metadata: dict[str, Any], folder: Path
) -> bool:
    """Whether what was stored under the metadata `before` goes with what `classifier` gives."""
    # The model may have moved, and is known by its recipe.
    settings = replace(Settings.from_metadata(before, folder), model=classifier.settings.model)
    return (
        all(before.get(key) == metadata.get(key) for key in (PREVIEWS, FEATURE_NAMES))
        and settings == classifier.settings
        and classifier.model.continues(before.get(RECIPE))
        and schema.continues(classifier, before.get(CLASSIFIER), metadata.get(CLASSIFIER))
    )


def with_labels(
    classifier: Classifier, batches: Iterator[Batch], done: int, previews: bool
) -> Iterator[LabelledBatch]:
    """The batches that follow `done` inputs, with their checked labels and any previews."""
    preview = Previewer(classifier.model.native) if previews else None
    for batch in batches:
        labels = labels_of(batch, classifier, done)
        made = preview(classifier.layout.conform(batch)) if preview else [b""] * len(batch)
        yield LabelledBatch(batch, labels, batch.ids, made, done)
        done += len(batch)


def checkpointed(change: Transaction, batches: Iterable[T], longest: float) -> Iterator[T]:
    """Checkpoints between the batches, at intervals that grow up to `longest` seconds."""
    start = last = time.monotonic()
    for batch in batches:
        yield batch
        now = time.monotonic()
        if now - last >= min(max(CHECKPOINT_SECONDS, (now - start) / 5), longest):
            change.checkpoint()
            last = time.monotonic()


def _append(
    change: Transaction,
    examples: Examples,
    classifier: Classifier,
    batches: Iterator[LabelledBatch],
    digest: Any,
    total: int | None,
    each: Each | None,
) -> None:
    named: list[np.ndarray] = []
    with progress("Building", total) as bar:
        paced = checkpointed(change, batches, LONGEST_CHECKPOINT_SECONDS)
        for batch, labels, ids, previews, first in paced:
            _digest(digest, batch, labels)
            activations = classifier(batch) if each else classifier.layers(batch)
            texts = texts_of(batch, classifier)
            vectors, parts = examples.split(activations, texts, any(previews))
            own = np.arange(first, first + len(batch)) if ids is None else ids
            named.append(checks.row_ids(own, len(batch)))
            examples.append(change, vectors, labels, named[-1], previews, parts)
            if each:
                assert isinstance(activations, Activations)
                each(activations, examples.outputs(activations, texts), labels)
            change.metadata.update({DIGEST: digest.hexdigest(), INPUTS: first + len(batch)})
            bar.update(len(batch))
    if named:  # The store checks the ids of rows, which may differ where those of inputs do not.
        checks.row_ids(np.concatenate(named))


def _digest(digest: Any, batch: Batch, labels: np.ndarray) -> None:
    ids = [] if batch.ids is None else [checks.row_ids(batch.ids, len(batch))]
    # The order of a set's members is no part of it.
    spelt = [repr(parts_of(label)) for label in labels] if labels.dtype == object else labels
    for part in samples.as_bytes((batch.inputs, spelt, *ids)):
        digest.update(part)


def _append_on_cluster(
    client: Any,
    change: Transaction,
    classifier: Classifier,
    batches: Iterable[LabelledBatch],
    total: int | None,
) -> None:
    """Adds the activations of `batches`, about `total` samples, to `change` in their order.

    This process reads the data, and workers capture it and write the shards. Every attempt at a
    task writes files with new names, and only those that a finished attempt reports enter the
    manifest. So a task that runs twice leaves no row twice.
    """
    slots, folder = len(cluster.worker_threads(client)), change.base.folder
    widths = classifier.recipe.widths

    def reserved(batch: LabelledBatch) -> LabelledBatch:
        labels, ids = change.reserve(widths, batch.labels, batch.ids)
        given = classifier.layout.conform(batch.batch).copied()
        return batch._replace(batch=given, labels=labels, ids=ids)

    def size(batch: LabelledBatch) -> tuple[int, int]:
        rows, inputs = len(batch.labels), samples.size((batch.batch.inputs, batch.batch.originals))
        return rows, inputs + rows * classifier.recipe.bytes_per_sample

    most = min(SHARD_ROWS, total // (2 * slots)) if total else SHARD_ROWS // 16
    with cluster.submitting(client) as submit:
        shared = submit(pickle.loads, _pickled(classifier))
        pending: deque[Any] = deque()
        written: list[Shard] = []
        with progress("Building", total) as bar:

            def collect(left: int) -> None:
                while len(pending) > left:
                    for shard in pending.popleft().result():
                        written.append(shard)
                        bar.update(shard.rows)

            for partition in _grouped(map(reserved, batches), size, most, PARTITION_BYTES):
                pending.append(submit(_capture, folder, shared, partition))
                collect(2 * slots)
            collect(0)
        groups = _grouped(written, lambda s: (s.rows, s.bytes), SHARD_ROWS, MERGED_BYTES)
        for future in [submit(_merge, folder, [*widths.values()], group) for group in groups]:
            change.adopt(future.result())


def _pickled(classifier: Classifier) -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(classifier)
    except (pickle.PicklingError, AttributeError, RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"The model cannot be sent to the workers: {error}. Build without ",
            Option("client"),
            ".",
        ) from error


def _grouped(
    items: Iterable[T], size: Callable[[T], tuple[int, int]], rows: int, bytes_: int
) -> Iterator[list[T]]:
    """Consecutive items, at least one and at most `rows` and `bytes_` at a time."""
    group: list[T] = []
    total = np.zeros(2, np.int64)
    for item in items:
        if group and (total + size(item) > (rows, bytes_)).any():
            yield group
            group, total[:] = [], 0
        group.append(item)
        total += size(item)
    if group:
        yield group


def _capture(folder: Path, classifier: Classifier, partition: list[LabelledBatch]) -> list[Shard]:
    if cluster.visible_manifest(folder).finished:
        raise Error(f"A worker sees another repository in {folder}. Use storage that all share.")

    def rows(batch: LabelledBatch) -> Rows:
        activations = classifier.layers(batch.batch)
        layers = [checks.vectors(x, name, batch.first) for name, x in activations.items()]
        return Rows(layers, batch.labels, batch.ids, batch.previews)

    widths = list(classifier.recipe.widths.values())
    with writing_to(folder):
        writers = [ShardWriter(folder, widths)]
        for piece in map(rows, partition):
            for start in range(0, len(piece.labels), SHARD_ROWS):
                part = piece[start : start + SHARD_ROWS]
                if writers[-1].rows + len(part.labels) > SHARD_ROWS:
                    writers.append(ShardWriter(folder, widths))
                writers[-1].append(part)
        closed = [writer.close() for writer in writers]
        sync_folder(folder / shards.FOLDER)
    return closed


def _merge(folder: Path, widths: list[int], group: list[Shard]) -> Shard:
    """Joins small shards. Tasks have to be small, but a search wants few files."""
    if len(group) == 1:
        return group[0]
    cluster.visible_manifest(folder)
    with writing_to(folder):
        shard = shards.merged(folder, widths, group)
        sync_folder(folder / shards.FOLDER)
    return shard
