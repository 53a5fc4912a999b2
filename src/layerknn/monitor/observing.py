"""Captures and searches data in blocks: small enough for memory, large enough to search fast."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.activations import Activations
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.progress import progress
from layerknn.data.batches import Batch
from layerknn.data.previewer import Preview
from layerknn.data.streams import Data
from layerknn.models.classifier import Classifier
from layerknn.models.survey import NO_LABELS
from layerknn.run import RunFolder
from layerknn.search.options import SearchOptions

BLOCK_ROWS = 4_096
BLOCK_BYTES = 2**27


@dataclass(frozen=True)
class Wanted:
    """What to observe.

    Attributes:
        read: Checks and joins a table and the outputs of the same inputs.
        labels: Whether to read labels. With None, the first batch decides.
        preview: Makes a batch's previews.
        layers: Those whose vectors are kept.
        evidence: Whether the table carries the further evidence.
    """

    k: int
    search: SearchOptions
    read: Callable[[NeighborTable, np.ndarray], Observation]
    labels: bool | None = False
    preview: Callable[[Batch], Sequence[Preview]] | None = None
    layers: Collection[str] = ()
    evidence: bool = False


def observe(
    folder: RunFolder, classifier: Classifier, data: Data, wanted: Wanted
) -> Iterator[Observation]:
    """At least one block, even for no data."""
    layout = classifier.layout
    data = data.of_samples(layout.axes) if layout.axes else data
    classifier.check(folder.path, data.total or 0)
    labelled = wanted.labels
    if labelled is not False and data.whole is not None and data.whole.labels is not None:
        labels_of(data.whole, classifier, 0)
    most = min(BLOCK_ROWS, max(1, BLOCK_BYTES // classifier.recipe.bytes_per_sample))
    parts: list[Activations] = []
    labels: list[np.ndarray] = []
    ids: list[np.ndarray] = []
    previews: list[Any] = []

    def block() -> Observation:
        activations = classifier.join(parts)
        table = folder.rows.search(activations, wanted.k, wanted.search, wanted.evidence)
        found = replace(
            wanted.read(table, activations.outputs),
            ids=_joined(ids),
            labels=_joined(labels) if labelled else None,
            vectors={layer: activations[layer] for layer in wanted.layers},
            previews=np.fromiter(previews, object) if wanted.preview else None,
            views=activations.views,
        )
        for pending in (parts, labels, ids, previews):
            pending.clear()
        return found

    seen = given = 0
    with progress("Searching", data.total, hidden=data.total == 1) as bar:
        for batch, activations in classifier.stream(map(layout.conform, data.raw()), bar):
            if bar.total is None and not seen:
                bar.total = data.estimate(batch)
            parts.append(activations)
            for layer, vectors in activations.items():
                checks.vectors(vectors, layer, seen)
            if wanted.preview:
                previews += wanted.preview(batch)
            if labelled is None:
                labelled = batch.labels is not None
            if labelled:
                labels.append(labels_of(batch, classifier, seen))
            own = np.arange(seen, seen + len(batch)) if batch.ids is None else batch.ids
            ids.append(np.atleast_1d(checks.as_array(own, "the ids")))
            if len(ids[-1]) != len(batch):
                checks.row_ids(own, len(batch))
            seen += len(batch)
            if seen - given >= most:
                given = seen
                yield block()
                classifier.check(folder.path, 0)
        if parts or not seen:
            yield block()


def labels_of(batch: Batch, classifier: Classifier, first: int) -> np.ndarray:
    """The batch's class indices. `first` is the position of its first sample, for errors."""
    if batch.labels is None:
        raise ArgumentError(NO_LABELS)
    try:
        return classifier.classes.indices(batch.labels, len(batch))
    except ArgumentError as error:
        if not first:
            raise
        raise ArgumentError(f"In the batch that starts at sample {first}: ", error) from None


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)
