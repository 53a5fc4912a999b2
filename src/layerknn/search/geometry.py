"""How inputs lie among the stored rows, beyond their distances to the nearest ones.

These are the arrays that `search(..., evidence=True)` adds to a table, and `detector.evidence`
makes features of them. They come from the `local_fit`, the `gaussians` and the kernel `ridge`, and
have slots for only the best few classes. For all three, vectors are centred on the rows' mean and
scaled to unit length first.

Rows that may have several classes have no Gaussians, and the other two are measured for each tag.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from layerknn.core import process
from layerknn.core import progress as stopwatch
from layerknn.core.progress import progress
from layerknn.search.directions import mean_of
from layerknn.search.gaussians import Gaussians, gaussians_by_layer
from layerknn.search.local_fit import LOCAL_FIT_NEIGHBOURS, Rebuilt, local_fit
from layerknn.search.ridge import LayerRidge, ridges_by_layer, tagged_rows
from layerknn.store.snapshot import Snapshot

_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**23
SLOTS = 16
NO_CLASS = -1
# So many tags of an input are measured, and a neighbour's vote grows so fast with its cosine.
TAG_SLOTS, _VOTE_SHARPNESS = 32, 10
TAG_MEASURES = "tag_fit", "tag_votes", "tag_nearest", "tag_ridge"


class Geometry:
    """Measures inputs against one state of a repository."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state
        self._gaussians = gaussians_by_layer(state) if state.tags is None else []

    @cached_property
    def _origins(self) -> list[np.ndarray]:
        if self.state.tags is None:
            return [fitted.origin for fitted in self._gaussians]
        positions = tagged_rows(self.state).positions
        return [mean_of(self.state, layer, positions) for layer in self.state.manifest.layers]

    @cached_property
    def _ridges(self) -> list[LayerRidge]:
        return ridges_by_layer(self.state, self._origins)

    def measure(
        self,
        queries: Sequence[np.ndarray],
        neighbours: np.ndarray,
        own: np.ndarray | None = None,
        with_ridge: bool = True,
        threads: int | None = None,
    ) -> dict[str, np.ndarray]:
        """Arrays of shape (n, layers, ...).

        Args:
            queries: Each layer's checked activations.
            neighbours: The positions of the nearest rows, (n, layers, k).
            own: If the inputs are stored rows, their positions. Each is left out of the fits.
            with_ridge: False saves the kernel ridge, for a detector that does not read it.
            threads: The most that the local fit may use.
        """
        count, widths = len(neighbours), self.state.manifest.layers
        values = max(sum(widths.values()), len(widths) * len(self.state.counts))
        step = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // values))
        found: dict[str, np.ndarray] = {}
        # Once woken, the BLAS's threads spin for a while, on the cores that the model needs next.
        alone = process.one_blas_thread() if count <= step else nullcontext()
        with alone, progress("Measuring", count, hidden=count <= step) as bar:
            for start in range(0, max(count, 1), step):
                rows = slice(start, start + step)
                vectors = [
                    np.ascontiguousarray(x[rows], np.float32).reshape(-1, width)
                    for x, width in zip(queries, widths.values(), strict=True)
                ]
                near = neighbours[rows, :, :LOCAL_FIT_NEIGHBOURS]
                with stopwatch.spent("local fit"):
                    fit = local_fit(self.state, self._origins, vectors, near, threads)
                block = vectors, near, fit, None if own is None else own[rows]
                tagged = self.state.tags is not None
                parts = self._of_tags(*block) if tagged else self._of_classes(*block, with_ridge)
                if count <= step:
                    return parts
                for name, part in parts.items():
                    if name not in found:
                        found[name] = np.empty((count, *part.shape[1:]), part.dtype)
                    found[name][rows] = part
                bar.update(len(vectors[0]))
        return found

    def _of_classes(
        self,
        vectors: Sequence[np.ndarray],
        neighbours: np.ndarray,
        fit: Rebuilt,
        own: np.ndarray | None,
        with_ridge: bool,
    ) -> dict[str, np.ndarray]:
        with stopwatch.spent("local fit"):
            classes, weights = _by_class(self.state.labels[neighbours], fit.weights)
        parts = {"fit_classes": classes, "fit_weights": weights, "residuals": fit.residuals}
        with stopwatch.spent("Gaussians"):
            parts |= gaussian_evidence(self._gaussians, vectors, own)
        if with_ridge:
            with stopwatch.spent("kernel ridge"):
                parts |= self._ridge_scores(vectors, own)
        return parts

    def _of_tags(
        self,
        vectors: Sequence[np.ndarray],
        neighbours: np.ndarray,
        fit: Rebuilt,
        own: np.ndarray | None,
    ) -> dict[str, np.ndarray]:
        """The `TAG_MEASURES` of each input's best tags.

        They are the weight of a tag's rows in the local fit and in a vote, the cosine of the
        nearest one, and its score from the kernel ridge.
        """
        (weights, residuals, near), count = fit, self.state.classes.count
        votes = np.exp(_VOTE_SHARPNESS * near)
        votes /= votes.sum(axis=2, keepdims=True)
        shape, kept = (*residuals.shape, min(count, TAG_SLOTS)), []
        ridges = dict(enumerate(self._ridges, len(vectors) - len(self._ridges)))
        for layer, queries in enumerate(vectors):
            values = np.zeros((len(queries), count, len(TAG_MEASURES)))
            rows, ranks, tags = self.state.tags_at(neighbours[:, layer]).nonzero()
            np.add.at(values[:, :, 0], (rows, tags), weights[rows, layer, ranks])
            np.add.at(values[:, :, 1], (rows, tags), votes[rows, layer, ranks])
            np.maximum.at(values[:, :, 2], (rows, tags), near[rows, layer, ranks])
            if layer in ridges:
                with stopwatch.spent("kernel ridge"):
                    values[:, :, 3] = ridges[layer].scores(queries, own)
            kept.append(best_classes(values.sum(axis=2), np.arange(count), values, shape[2]))
        classes, values = (np.stack(x, axis=1) for x in zip(*kept, strict=True))
        measures = dict(zip(TAG_MEASURES, np.moveaxis(values, -1, 0), strict=True))
        return {"tag_classes": classes, **measures, "residuals": residuals}

    def _ridge_scores(
        self, vectors: Sequence[np.ndarray], own: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The best classes, each with two scores. A layer without a kernel ridge has no class.

        A ridge shrinks the scores of a class with few rows most, and the second score undoes that.
        """
        shape = len(vectors[0]), len(vectors), SLOTS
        classes, values = np.full(shape, NO_CLASS, np.int32), np.zeros((*shape, 2), np.float32)
        if ridges := self._ridges:
            rows, last = ridges[0].rows, slice(-len(ridges), None)
            both = np.empty((shape[0], len(ridges), len(rows.classes), 2))
            for number, (fitted, x) in enumerate(zip(ridges, vectors[last], strict=True)):
                both[:, number, :, 0] = fitted.scores(x, own)
            both[..., 1] = both[..., 0] * rows.rarities(own)[:, None]
            classes[:, last], values[:, last] = best_classes(both[..., 0], rows.classes, both)
        scores, raised = values[..., 0], values[..., 1]
        return {"ridge_classes": classes, "ridge_scores": scores, "ridge_raised": raised}


def _by_class(labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The classes whose neighbours weigh most together, and those totals, (n, layers, SLOTS)."""
    k = labels.shape[2]
    firsts = np.empty(labels.shape, np.int64)
    for start in range(0, len(labels), step := max(1, _BLOCK_VALUES // (labels.shape[1] * k * k))):
        some = labels[start : start + step].astype(np.int32)
        firsts[start : start + step] = (some[..., None] == some[:, :, None]).argmax(axis=3)
    # Each class's total goes to the place of its first neighbour.
    starts = np.arange(0, labels.size, k).reshape(*labels.shape[:2], 1)
    totals = np.bincount((firsts + starts).ravel(), weights.ravel(), labels.size)
    totals = totals.reshape(labels.shape)
    return best_classes(np.where(firsts == np.arange(k), totals, -np.inf), labels, totals)


def gaussian_evidence(
    gaussians: Sequence[Gaussians], vectors: Sequence[np.ndarray], own: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The distances to the nearest classes and to all rows, in layers with the same classes."""
    classes, shape = gaussians[0].rows.classes, (len(vectors[0]), len(vectors))
    distances, background = np.empty((*shape, len(classes))), np.empty(shape, np.float32)
    for layer, fitted in enumerate(gaussians):
        distances[:, layer], background[:, layer] = fitted.distances(vectors[layer], own)
    slots, nearest = best_classes(-distances, classes, np.maximum(distances, 0))
    return {"gaussian_classes": slots, "gaussian_distances": nearest, "background": background}


def best_classes(
    merit: np.ndarray, classes: np.ndarray, values: np.ndarray, most: int = SLOTS
) -> tuple[np.ndarray, ...]:
    """The classes and values with the highest `merit` along its last axis, best first.

    `merit` is (..., m), and −inf where there is nothing to keep. `classes` have that shape or are
    (m,), and `values` may have further axes. Both come back with `most` slots in place of the m. A
    slot that is left over has the class `NO_CLASS` and the value 0.
    """
    *shape, m = merit.shape
    n, kept, further = math.prod(shape), min(m, most), values.shape[merit.ndim :]
    rows = np.arange(n)[:, None]
    costs, starts = -merit.reshape(n, m), rows * m
    if m > most:
        order = costs.argpartition(most - 1)[:, :most]
        order = order[rows, costs.take(order + starts).argsort(kind="stable")]
    else:
        order = costs.argsort(kind="stable")
    places = order + starts
    slots = np.full((n, most), NO_CLASS, np.int32)
    contents = np.zeros((n, most, *further), np.float32)
    slots[:, :kept] = classes.take(order if classes.ndim == 1 else places)
    contents[:, :kept] = values.reshape(n * m, *further)[places]
    unused = ~np.isfinite(costs.take(places))
    slots[:, :kept][unused], contents[:, :kept][unused] = NO_CLASS, 0
    return slots.reshape(*shape, most), contents.reshape(*shape, most, *further)
