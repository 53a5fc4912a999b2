"""Gaussians of one layer's rows: one for each class, with one covariance, and one of all rows.

The covariance has `SHRINKAGE` times the mean variance added to its diagonal.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from layerknn.core.progress import progress
from layerknn.search.directions import (
    FITTING_VALUES,
    MAX_WIDTH,
    FittingRows,
    directions_of,
    fitting_rows,
    kept,
    mean_of,
)
from layerknn.store.snapshot import Snapshot

SHRINKAGE = 0.1
_MOST_MEANS = 2**24


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The Gaussians of one layer, on axes along which both covariances are diagonal.

    Attributes:
        origin: The rows' mean, (width,).
        centre: The mean of their unit vectors.
        whitening: Makes the covariance within classes the identity.
        means: Each class's whitened mean.
        variances: Those of all rows together along the whitened axes.
    """

    rows: FittingRows
    origin: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @cached_property
    def _squared_means(self) -> np.ndarray:
        return np.vecdot(self.means, self.means)

    def distances(self, vectors: np.ndarray, own: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Squared Mahalanobis distances to each class, and to all rows together.

        A stored row, whose position is in `own`, gets those of Gaussians fitted without it.
        """
        points = (
            directions_of(vectors, self.origin, len(self.centre)) - self.centre
        ) @ self.whitening
        distances = np.vecdot(points, points)[:, None] - 2 * (points @ self.means.T)
        distances += self._squared_means
        background = np.vecdot(points, points / self.variances)
        if own is not None:
            inside = np.isin(own, self.rows.positions)
            members = self.rows.members[np.searchsorted(self.rows.positions, own[inside])]
            distances[inside], background[inside] = self._left_out(
                points[inside], members, distances[inside], background[inside]
            )
        return distances, background

    def _left_out(
        self, points: np.ndarray, members: np.ndarray, distances: np.ndarray, background: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes each row out of its class's mean and, by Sherman-Morrison, of the covariances."""
        total, sizes = len(self.rows.positions), self.rows.counts[members]
        own = np.arange(len(points)), members
        growth = sizes / np.maximum(sizes - 1, 1)
        offsets = points - self.means[members]
        products = (offsets * points).sum(axis=1)[:, None] - offsets @ self.means.T
        gain = growth / np.maximum(total - growth * distances[own], 1e-9)
        distances = distances + gain[:, None] * np.square(products)
        distances[own] = np.where(sizes > 1, growth**2 * distances[own], np.inf)
        grown = total / max(total - 1, 1)
        return distances, grown**2 * background / np.maximum(1 - grown * background / total, 1e-9)


def gaussians_by_layer(state: Snapshot) -> list[Gaussians]:
    """Each layer's Gaussians, which are kept with the folder's derived data until rows change."""
    rows, layers = fitting_rows(state.labels), state.manifest.layers
    found = []
    with progress("Fitting Gaussians", len(layers), "layers") as bar:
        for number, layer in enumerate(layers):
            arrays = kept(state, number, "gaussians1", partial(fit_gaussians, state, layer, rows))
            found.append(Gaussians(rows, **arrays))
            bar.update()
    return found


def fit_gaussians(state: Snapshot, layer: str, rows: FittingRows) -> dict[str, np.ndarray]:
    """The arrays of one layer's `Gaussians`."""
    from scipy import linalg, sparse

    width, count, classes = state.manifest.layers[layer], len(rows.positions), len(rows.classes)
    narrow = min(width, MAX_WIDTH, max(16, _MOST_MEANS // max(classes, 1)))
    step = max(1, FITTING_VALUES // width)
    blocks = [slice(start, start + step) for start in range(0, count, step)]
    origin = mean_of(state, layer, rows.positions)

    sums, scatter = np.zeros((classes, narrow)), np.zeros((narrow, narrow))
    for block in blocks:
        points = directions_of(state.vectors(layer, rows.positions[block]), origin, narrow)
        entries = np.ones(len(points)), rows.members[block], np.arange(len(points) + 1)
        sums += sparse.csc_array(entries, shape=(classes, len(points))) @ points
        scatter += points.T @ points
    count = max(count, 1)
    centre = sums.sum(axis=0) / count
    means = sums / rows.counts[:, None] - centre
    between = means.T * rows.counts @ means / count
    within = scatter / count - np.outer(centre, centre) - between
    # The constant serves dead layers, and classes whose rows are all alike.
    within[np.diag_indices(narrow)] += (SHRINKAGE * np.trace(within) + 1e-4) / narrow
    spread, whitening = linalg.eigh(between, within)
    return {
        "origin": origin,
        "centre": centre,
        "whitening": whitening,
        "means": means @ whitening,
        "variances": 1 + spread.clip(0),
    }
