"""Building on a cluster. The caller reads the data; workers capture it and write the shards.

Every attempt at a task writes files with new names, and only those that a finished attempt reports
enter the manifest. So a task that runs twice leaves no row twice.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, Option
from layerknn.core.files import sync_folder, writing_to
from layerknn.core.progress import progress
from layerknn.data.batches import Batch
from layerknn.models.classifier import Classifier
from layerknn.search import cluster
from layerknn.store import shards
from layerknn.store.manifest import SHARD_ROWS, Shard
from layerknn.store.shards import MappedShard, Rows, ShardWriter
from layerknn.store.transaction import Transaction

T = TypeVar("T")

PARTITION_BYTES = 2**26
"""The most inputs and activations in one task."""
MERGED_BYTES = 2**30


class Samples(NamedTuple):
    """A batch on its way to a worker. `first` is the position of its first sample."""

    batch: Batch
    labels: np.ndarray
    ids: Any
    previews: Sequence[bytes]
    first: int


def append(
    client: Any,
    change: Transaction,
    classifier: Classifier,
    batches: Iterable[Samples],
    total: int | None,
) -> None:
    """Adds the activations of `batches`, about `total` samples, to `change` in their order."""
    slots, folder = len(cluster.worker_threads(client)), change.base.folder
    widths = {layer.name: layer.width for layer in classifier.recipe.layers}

    def reserved(batch: Samples) -> Samples:
        labels, ids = change.reserve(widths, batch.labels, batch.ids)
        given = classifier.layout.conform(batch.batch)
        # A slice of a tensor would travel with all of its storage.
        inputs, originals = samples.copied((given.inputs, given.originals))
        return batch._replace(batch=Batch(inputs, originals=originals), labels=labels, ids=ids)

    def size(batch: Samples) -> tuple[int, int]:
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
            for shard in future.result():
                change.adopt(shard)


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


def _capture(folder: Path, classifier: Classifier, partition: list[Samples]) -> list[Shard]:
    if cluster.visible_manifest(folder).finished:
        raise Error(f"A worker sees another repository in {folder}. Use storage that all share.")

    def rows(batch: Samples) -> Rows:
        activations = classifier.layers(batch.batch)
        layers = [checks.vectors(x, name, batch.first) for name, x in activations.items()]
        return Rows(layers, batch.labels, batch.ids, batch.previews)

    return _write(folder, [x.width for x in classifier.recipe.layers], map(rows, partition))


def _merge(folder: Path, widths: list[int], group: list[Shard]) -> list[Shard]:
    """Joins small shards. Tasks have to be small, but a search wants few files."""
    if len(group) == 1:
        return group
    cluster.visible_manifest(folder)

    def pieces() -> Iterator[Rows]:
        for shard in group:
            mapped = MappedShard(folder, shard, widths)
            mapped.verify()
            yield from mapped.pieces(np.arange(shard.rows))

    return _write(folder, widths, pieces())


def _write(folder: Path, widths: list[int], pieces: Iterable[Rows]) -> list[Shard]:
    with writing_to(folder):
        writers = [ShardWriter(folder, widths)]
        for rows in pieces:
            for start in range(0, len(rows.labels), SHARD_ROWS):
                part = rows[start : start + SHARD_ROWS]
                if writers[-1].rows + len(part.labels) > SHARD_ROWS:
                    writers.append(ShardWriter(folder, widths))
                writers[-1].append(part)
        closed = [writer.close() for writer in writers]
        sync_folder(folder / shards.FOLDER)
    return closed
