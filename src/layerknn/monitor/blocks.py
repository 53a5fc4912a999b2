"""Captures and searches data in blocks: small enough for memory, large enough to search fast."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from layerknn import checks
from layerknn.activations import Activations
from layerknn.capturing import Capturer
from layerknn.capturing.batches import Batch
from layerknn.capturing.data import Data
from layerknn.errors import ArgumentError
from layerknn.progress import progress
from layerknn.repository import Repository
from layerknn.table import NeighborTable, concatenate

BLOCK_ROWS = 4_096
BLOCK_BYTES = 2**27


class SearchOptions(TypedDict, total=False):
    """The keyword arguments of `Repository.search`."""

    threads: int | None
    device: str | None
    approximate: bool
    client: Any
    memory: int | None


@dataclass(frozen=True)
class Block:
    """Consecutive samples with their neighbours.

    Attributes:
        labels: Checked class indices, if they were asked for.
        ids: The data's own ids, or else the samples' positions in it.
        previews: An object array of each sample's preview, if they were asked for.
    """

    table: NeighborTable
    activations: Activations
    labels: np.ndarray | None
    ids: np.ndarray
    previews: np.ndarray | None = None


def searched(
    repository: Repository,
    capturer: Capturer,
    data: Data,
    k: int,
    options: SearchOptions,
    labelled: bool | None,
    preview: Callable[[Batch], list[bytes]] | None = None,
) -> Iterator[Block]:
    """At least one block, even for no data. With `labelled=None`, the first batch decides."""
    if labelled is not False:
        data.check_labels(capturer.recipe.classes)
    most = min(BLOCK_ROWS, max(1, BLOCK_BYTES // capturer.recipe.bytes_per_sample))
    parts: list[Activations] = []
    labels: list[np.ndarray] = []
    ids: list[np.ndarray] = []
    previews: list[bytes] = []

    def block() -> Block:
        activations = capturer.join(parts)
        found = Block(
            repository.search(activations, k, **options),
            activations,
            _joined(labels) if labelled else None,
            _joined(ids),
            np.array(previews, object) if preview else None,
        )
        for pending in (parts, labels, ids, previews):
            pending.clear()
        return found

    seen = given = 0
    with progress("Searching", data.total) as bar:
        for batch, activations in capturer.stream(data, bar):
            if bar.total is None and not seen:
                bar.total = data.estimate(batch)
            parts.append(activations)
            for layer, vectors in activations.items():
                checks.vectors(vectors, layer, seen)
            if preview:
                previews += preview(batch)
            if labelled is None:
                labelled = batch.labels is not None
            if labelled:
                labels.append(labels_of(batch, capturer.recipe.classes, seen))
            own = np.arange(seen, seen + len(batch)) if batch.ids is None else batch.ids
            ids.append(np.atleast_1d(checks.as_array(own, "the ids")))
            if len(ids[-1]) != len(batch):
                checks.row_ids(own, len(batch))
            seen += len(batch)
            if seen - given >= most:
                given = seen
                yield block()
        if parts or not seen:
            yield block()


def gathered(blocks: Iterable[Block], layers: Collection[str] = ()) -> Block:
    """One block from all, which keeps the vectors of `layers` only."""
    kept = [
        replace(
            b, activations=Activations({x: b.activations[x] for x in layers}, b.activations.outputs)
        )
        for b in blocks
    ]
    if len(kept) == 1:
        return kept[0]
    activations = Activations(
        {layer: _joined([block.activations[layer] for block in kept]) for layer in layers},
        _joined([block.activations.outputs for block in kept]),
    )
    labels = [block.labels for block in kept if block.labels is not None]
    previews = [block.previews for block in kept if block.previews is not None]
    return Block(
        concatenate([block.table for block in kept]),
        activations,
        _joined(labels) if labels else None,
        _joined([block.ids for block in kept]),
        _joined(previews) if previews else None,
    )


def labels_of(batch: Batch, classes: int, first: int) -> np.ndarray:
    """The batch's class indices. `first` is the position of its first sample, for errors."""
    if batch.labels is None:
        raise ArgumentError(
            "The data has no labels. Give an (inputs, labels) pair, batches of such pairs, or "
            'dictionaries with a "labels" key.'
        )
    try:
        return checks.class_labels(batch.labels, len(batch), classes)
    except ArgumentError as error:
        if not first:
            raise
        raise ArgumentError(f"In the batch that starts at sample {first}: {error}") from None


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)
