"""Captures and searches data in blocks: small enough for memory, large enough to search fast."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.activations import Activations
from layerknn.backends.options import SearchOptions
from layerknn.capturing import Capturer
from layerknn.capturing.batches import Batch
from layerknn.capturing.data import Data
from layerknn.errors import ArgumentError
from layerknn.observation import Observation
from layerknn.progress import progress
from layerknn.report.previewer import Preview
from layerknn.run import RunFolder
from layerknn.table import NeighborTable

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
    """

    k: int
    search: SearchOptions
    read: Callable[[NeighborTable, np.ndarray], Observation]
    labels: bool | None = False
    preview: Callable[[Batch], Sequence[Preview]] | None = None
    layers: Collection[str] = ()


def observe(
    folder: RunFolder, capturer: Capturer, data: Data, wanted: Wanted
) -> Iterator[Observation]:
    """At least one block, even for no data."""
    check_model(folder, capturer)
    labelled, classes = wanted.labels, capturer.recipe.classes
    if labelled is not False:
        data.check_labels(classes)
    most = min(BLOCK_ROWS, max(1, BLOCK_BYTES // capturer.recipe.bytes_per_sample))
    parts: list[Activations] = []
    labels: list[np.ndarray] = []
    ids: list[np.ndarray] = []
    previews: list[Any] = []

    def block() -> Observation:
        activations = capturer.join(parts)
        table = folder.rows.search(activations, wanted.k, wanted.search)
        found = replace(
            wanted.read(table, activations.outputs),
            ids=_joined(ids),
            labels=_joined(labels) if labelled else None,
            vectors={layer: activations[layer] for layer in wanted.layers},
            previews=np.fromiter(previews, object) if wanted.preview else None,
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
            if wanted.preview:
                previews += wanted.preview(batch)
            if labelled is None:
                labelled = batch.labels is not None
            if labelled:
                labels.append(labels_of(batch, classes, seen))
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


def check_model(folder: RunFolder, capturer: Capturer) -> None:
    """Refuses another model than the one that the folder was built with."""
    model, recipe = capturer.model, capturer.recipe
    if model.framework != recipe.framework:
        raise ArgumentError(
            f"{folder.path} was built with a {recipe.framework} model, and this is a "
            f"{model.framework} model. Pass that one, or build again with this one."
        )
    if model.fingerprint() != recipe.fingerprint:
        raise ArgumentError(
            f"The model has other weights than {folder.path} was built with. Load the "
            "same weights in the same precision, or build again with this model."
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
        raise ArgumentError(f"In the batch that starts at sample {first}: ", error) from None


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if arrays else np.empty(0, np.int64)
