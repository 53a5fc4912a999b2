"""Streams training data into a new repository, and resumes where a build was interrupted."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.activations import Activations
from layerknn.core.errors import ArgumentError, Either, Error, Option, warn
from layerknn.core.progress import progress
from layerknn.data.batches import Batch
from layerknn.data.previewer import Previewer
from layerknn.data.streams import Data
from layerknn.models import storing
from layerknn.models.classifier import Classifier
from layerknn.models.networks.capturer import check_room
from layerknn.models.planning import Planning, Wishes
from layerknn.monitor import cluster_build
from layerknn.monitor.pipeline import labels_of
from layerknn.repository import CLASSIFIER, FEATURE_NAMES, PREVIEWS, RECIPE, Repository
from layerknn.store import folder as folders
from layerknn.store.transaction import Transaction

DIGEST = "data_digest"
# The search keeps one byte per value beside the four of the vectors.
DISK_OVERHEAD = 1.25
# Checkpoints start this often and thin out, so that a long build does not end in many small shards.
CHECKPOINT_SECONDS = 5.0
LONGEST_CHECKPOINT_SECONDS = 600.0


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `Monitor.build` that say what to store, and any further `metadata`.

    Attributes:
        each: Is called with every batch in stored order, its activations and its class indices.
            Such a build starts over where another would resume.
        unseen: Whether the model was trained on other data than this.
        device: For a pretrained encoder. By default, that of a torch model.
    """

    layers: Iterable[str] | None
    pool: str
    metric: str
    class_names: Any
    previews: bool
    client: Any
    metadata: dict[str, Any] = field(default_factory=dict)
    encoder: Any = None
    views: Any = None
    each: Callable[[Batch, Activations, np.ndarray], None] | None = None
    output: str | int | None = None
    unseen: bool = False
    device: Any = None


def build(model: Any, data: Data, path: Any, plan: BuildOptions) -> tuple[Repository, Classifier]:
    """A finished run folder in `path`, and what captures further inputs for it."""
    if plan.each and plan.client:
        raise ArgumentError("This build needs every output here. Leave out ", Option("client"), ".")
    planning = Planning(model, data, Wishes(*(getattr(plan, x.name) for x in fields(Wishes))))
    rows = Repository._begin(path, plan.metric, planning.classifier.classes.names, finished=False)
    _fill(rows, planning, data, plan)
    rows._prepare(plan.client)
    return rows, planning.classifier


def reopen(
    folder: Repository, model: Any, encoder: Any = None, views: Any = None, device: Any = None
) -> Classifier:
    """The classifier that `folder` was built with. Another model, encoder or view is refused."""
    if (recipe := folder._recipe) is None:
        raise Error(
            f"{folder.path} was filled from arrays, so it does not say how to capture a model. ",
            Either(
                "Use lk.Repository.open, or make it with lk.Monitor.build.",
                "Make a run with layerknn build.",
            ),
        )
    stored = folder._metadata.get(CLASSIFIER), folder.class_names, folder._feature_names
    return storing.restore(model, recipe, *stored, folder.path, encoder, views, device)


def _fill(rows: Repository, planning: Planning, data: Data, plan: BuildOptions) -> None:
    """Finishes the unfinished `rows`.

    After a failure, what was checkpointed stays for the next attempt. If nothing was, no folder is
    left behind.
    """
    classifier, total = planning.classifier, planning.total
    metadata = _metadata(classifier, plan)
    # Until the lock is held, the folder may be another process's build.
    started_here = False
    try:
        with rows._transaction() as change:
            started_here = not len(rows)
            if plan.each and len(rows):
                change.clear()
                change.metadata.clear()
            digest, batches = _resume(rows, change, planning, data, metadata)
            done = len(rows) if change.metadata else 0
            if total:
                free = shutil.disk_usage(rows.path).free
                free += change.base.manifest.rows * classifier.recipe.bytes_per_sample
                check_room(classifier.recipe, total, free, f"free in {rows.path}", DISK_OVERHEAD)
            change.metadata.update(metadata)
            labelled = _labelled(classifier, batches, done, plan.previews)
            if plan.client is None:
                _append(change, classifier, labelled, digest, total and total - done, plan)
            else:
                cluster_build.append(
                    plan.client, change, classifier, labelled, total and total - done
                )
            planning.finish()
            change.metadata.pop(DIGEST, None)
            change.finish_build()
    except BaseException:
        if started_here and not len(rows):
            folders.discard(rows.path)
        raise


def _metadata(classifier: Classifier, plan: BuildOptions) -> dict[str, Any]:
    layout = classifier.layout
    own = {
        FEATURE_NAMES: None if layout.form == "plain" else layout.columns,
        CLASSIFIER: storing.to_json(classifier),
        RECIPE: classifier.model.recipe.to_json(),
    }
    given = {**plan.metadata, PREVIEWS: bool(plan.previews)}
    return json.loads(json.dumps({**given, **{key: x for key, x in own.items() if x}}))


def _resume(
    rows: Repository, change: Transaction, planning: Planning, data: Data, metadata: dict[str, Any]
) -> tuple[Any, Iterator[Batch]]:
    """Skips the batches that are stored, or starts over if they or the model are not the same."""
    classifier, batches, before = planning.classifier, planning.batches, change.metadata
    digest, stored = hashlib.sha256(), len(rows)
    if not stored or not before:
        return digest, batches
    changed = "model, layers, pooling or previews"
    if (
        all(before.get(key) == metadata.get(key) for key in (PREVIEWS, FEATURE_NAMES))
        and classifier.model.continues(before.get(RECIPE))
        and storing.continues(classifier, before.get(CLASSIFIER), metadata.get(CLASSIFIER))
    ):
        seen = 0
        with progress("Resuming", stored) as bar:
            while seen < stored and (batch := next(batches, None)) is not None:
                _digest(digest, batch, labels_of(batch, classifier, seen))
                seen += len(batch)
                bar.update(len(batch))
        if digest.hexdigest() == before.get(DIGEST):
            return digest, batches
        if not data.repeatable:
            raise Error(
                f"The unfinished build in {rows.path} began with other data. Pass the same "
                "batches in the same order to resume it, or delete the folder to start over."
            )
        changed, batches = "data or batch size", planning.again()
    warn(f"The unfinished build in {rows.path} had other {changed}, so it starts over.")
    change.clear()
    change.metadata.clear()
    return hashlib.sha256(), batches


def _labelled(
    classifier: Classifier, batches: Iterator[Batch], done: int, previews: bool
) -> Iterator[cluster_build.Samples]:
    preview = Previewer(classifier.model.native) if previews else None
    for batch in batches:
        labels = labels_of(batch, classifier, done)
        made = preview(classifier.layout.conform(batch)) if preview else [b""] * len(batch)
        yield cluster_build.Samples(batch, labels, batch.ids, made, done)
        done += len(batch)


def _append(
    change: Transaction,
    classifier: Classifier,
    batches: Iterator[cluster_build.Samples],
    digest: Any,
    total: int | None,
    plan: BuildOptions,
) -> None:
    start = checkpointed = time.monotonic()
    with progress("Building", total) as bar:
        for batch, labels, ids, previews, _ in batches:
            _digest(digest, batch, labels)
            if plan.each:
                activations = classifier(batch)
                change.append(activations, labels, ids, previews)
                plan.each(batch, activations, labels)
            else:
                change.append(classifier.layers(batch), labels, ids, previews)
            change.metadata[DIGEST] = digest.hexdigest()
            bar.update(len(batch))
            now = time.monotonic()
            interval = min(max(CHECKPOINT_SECONDS, (now - start) / 5), LONGEST_CHECKPOINT_SECONDS)
            if now - checkpointed >= interval:
                change.checkpoint()
                checkpointed = time.monotonic()


def _digest(digest: Any, batch: Batch, labels: np.ndarray) -> None:
    ids = [] if batch.ids is None else [checks.row_ids(batch.ids, len(batch))]
    for part in samples.as_bytes((batch.inputs, labels, *ids)):
        digest.update(part)
