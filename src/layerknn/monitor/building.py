"""Streams training data into a new repository, and resumes where a build was interrupted."""

import hashlib
import json
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.backends.cluster import building as remote
from layerknn.capturing import Capturer
from layerknn.capturing.batches import Batch, arrays_of
from layerknn.capturing.data import Data, peek
from layerknn.capturing.frameworks import adapt
from layerknn.errors import ArgumentError, Error
from layerknn.monitor.observing import labels_of
from layerknn.progress import progress
from layerknn.report.previewer import Previewer
from layerknn.rows import StoredRows
from layerknn.run import PREVIEWS, RECIPE, RunFolder
from layerknn.store import folder as folders
from layerknn.store.transaction import Transaction

DIGEST = "data_digest"
# The search keeps one byte per value beside the four of the vectors.
DISK_OVERHEAD = 1.25
# Checkpoints start this often and thin out, so that a long build does not end in many small shards.
CHECKPOINT_SECONDS = 5.0
LONGEST_CHECKPOINT_SECONDS = 600.0


@dataclass(frozen=True)
class Plan:
    """The arguments of `Monitor.build` that say what to store, and any further `metadata`."""

    layers: Iterable[str] | None
    pool: str
    metric: str
    class_names: Any
    previews: bool
    client: Any
    metadata: dict[str, Any] = field(default_factory=dict)


def build(model: Any, data: Data, path: Any, plan: Plan) -> tuple[RunFolder, Capturer]:
    """A finished run folder in `path`, and what captures further inputs for it."""
    first, batches = peek(data)
    capturer = Capturer.plan(adapt(model), first, plan.layers, plan.pool).signed()
    names = _class_names(capturer, plan.class_names)
    data.check_labels(capturer.recipe.classes)
    rows = StoredRows.create(path, plan.metric, names, finished=False)
    metadata = {**plan.metadata, PREVIEWS: bool(plan.previews)}
    _fill(rows, capturer, data, batches, data.estimate(first), metadata, plan.client)
    rows.prepare(plan.client)
    return RunFolder(rows), capturer


def _class_names(capturer: Capturer, given: Any) -> list[str] | None:
    """The user's names, or else the model's own. Refuses a model that is no classifier."""
    output, classes = capturer.recipe.output, capturer.recipe.classes
    if output.width != np.prod(output.shape):
        raise ArgumentError(
            f"The model returns an array of shape {output.shape} per sample, not one score per "
            "class. Pass the classifier with its head."
        )
    if given is None:
        own = capturer.model.class_names()
        return own if own and len(own) == classes else None
    names = checks.class_names(given)
    if len(names) != classes:
        raise ArgumentError(
            f"The model has {classes} classes, but class_names has {len(names)} names. "
            "Give one per class, in the model's order."
        )
    return names


def _fill(
    rows: StoredRows,
    capturer: Capturer,
    data: Data,
    batches: Iterator[Batch],
    total: int | None,
    metadata: dict[str, Any],
    client: Any = None,
) -> None:
    """Finishes the unfinished `rows` with `batches`, which is `data` being read.

    After a failure, what was checkpointed stays for the next attempt. If nothing was, no folder is
    left behind.
    """
    # Until the lock is held, the folder may be another process's build.
    started_here = False
    try:
        with rows.transaction() as change:
            started_here = not len(rows)
            digest, batches = _resume(rows, change, capturer, data, batches, metadata)
            done = len(rows) if change.metadata else 0
            if total:
                free = shutil.disk_usage(rows.path).free
                free += change.base.manifest.rows * capturer.recipe.bytes_per_sample
                capturer.check_room(total, free, f"free in {rows.path}", DISK_OVERHEAD)
            change.metadata.update(metadata, **{RECIPE: _as_stored(capturer)})
            if client is None:
                _append(change, capturer, batches, digest, done, total)
            else:
                samples = _samples(change, capturer, batches, done)
                remote.append(client, change, capturer, samples, total and total - done)
            change.metadata.pop(DIGEST, None)
            change.finish_build()
    except BaseException:
        if started_here and not len(rows):
            folders.discard(rows.path)
        raise


def _resume(
    rows: StoredRows,
    change: Transaction,
    capturer: Capturer,
    data: Data,
    batches: Iterator[Batch],
    metadata: dict[str, Any],
) -> tuple[Any, Iterator[Batch]]:
    """Skips the batches that are stored, or starts over if they or the model are not the same."""
    digest, stored = hashlib.sha256(), len(rows)
    if not stored:
        return digest, batches
    changed = "model, layers, pooling or previews"
    same_previews = change.metadata.get(PREVIEWS) == metadata.get(PREVIEWS)
    if same_previews and change.metadata.get(RECIPE) == _as_stored(capturer):
        seen = 0
        with progress("Resuming", stored) as bar:
            while seen < stored and (batch := next(batches, None)) is not None:
                _digest(digest, batch, labels_of(batch, capturer.recipe.classes, seen))
                seen += len(batch)
                bar.update(len(batch))
        if digest.hexdigest() == change.metadata.get(DIGEST):
            return digest, batches
        if not data.repeatable:
            raise Error(
                f"The unfinished build in {rows.path} began with other data. Pass the same "
                "batches in the same order to resume it, or delete the folder to start over."
            )
        changed, batches = "data or batch size", iter(data)
    warnings.warn(
        f"The unfinished build in {rows.path} had other {changed}, so it starts over.",
        stacklevel=5,
    )
    change.clear()
    change.metadata.clear()
    return hashlib.sha256(), batches


def _append(
    change: Transaction,
    capturer: Capturer,
    batches: Iterator[Batch],
    digest: Any,
    done: int,
    total: int | None,
) -> None:
    preview = Previewer(capturer.model.native) if change.metadata.get(PREVIEWS) else None
    start = checkpointed = time.monotonic()
    with progress("Building", total and total - done) as bar:
        for batch, activations in capturer.stream(batches, bar):
            labels = labels_of(batch, capturer.recipe.classes, done)
            change.append(activations, labels, batch.ids, preview(batch) if preview else None)
            _digest(digest, batch, labels)
            change.metadata[DIGEST] = digest.hexdigest()
            done += len(batch)
            now = time.monotonic()
            interval = min(max(CHECKPOINT_SECONDS, (now - start) / 5), LONGEST_CHECKPOINT_SECONDS)
            if now - checkpointed >= interval:
                change.checkpoint()
                checkpointed = time.monotonic()


def _samples(
    change: Transaction, capturer: Capturer, batches: Iterator[Batch], done: int
) -> Iterator[remote.Samples]:
    preview = Previewer(capturer.model.native) if change.metadata.get(PREVIEWS) else None
    for batch in batches:
        labels = labels_of(batch, capturer.recipe.classes, done)
        previews = preview(batch) if preview else [b""] * len(batch)
        yield remote.Samples(batch.inputs, labels, batch.ids, previews, done)
        done += len(batch)


def _digest(digest: Any, batch: Batch, labels: np.ndarray) -> None:
    ids = [] if batch.ids is None else [checks.row_ids(batch.ids, len(batch))]
    for array in (*arrays_of(batch.inputs), labels, *ids):
        digest.update(checks.as_array(array, "the inputs").tobytes())


def _as_stored(capturer: Capturer) -> Any:
    return json.loads(json.dumps(capturer.recipe.to_json()))
