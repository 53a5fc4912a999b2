"""A Gaussian for each class of stored rows, with one covariance, and one Gaussian of them all.

Vectors are centred on the rows' mean and scaled to unit length first.
"""

import hashlib
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.progress import progress
from layerknn.search import slots
from layerknn.store import derived
from layerknn.store.snapshot import Snapshot

# A wider layer is hashed down to this many values: each input costs their square.
MAX_WIDTH = 1_024
# More rows would hardly move the estimates. Large classes are thinned out to stay near this.
MOST_ROWS = 50_000
SHRINKAGE = 0.1
_MOST_MEANS = 2**24
_BLOCK_VALUES = 2**22
_KIND = "gaussians1"


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that the Gaussians are fitted on. None of them is labelled `UNKNOWN`.

    Attributes:
        positions: In ascending order.
        members: Each one's index in `classes`.
        classes, counts: The labels that occur, and how often.
    """

    positions: np.ndarray
    members: np.ndarray
    classes: np.ndarray
    counts: np.ndarray


def sample(labels: np.ndarray) -> Sample:
    """Every row of a known class, or as many of each large class as `MOST_ROWS` allows."""
    known = np.flatnonzero(labels != UNKNOWN)
    if len(known) > MOST_ROWS:
        known = np.random.default_rng(0).permutation(known)
        known = known[np.argsort(labels[known], kind="stable")]
        ranks = np.arange(len(known)) - np.searchsorted(labels[known], labels[known])
        known = np.sort(known[ranks < max(8, np.partition(ranks, MOST_ROWS)[MOST_ROWS])])
    classes, members, counts = np.unique(labels[known], return_inverse=True, return_counts=True)
    return Sample(known, members, classes, counts)


@dataclass(frozen=True, eq=False)
class Gaussians:
    """Those of one layer, on axes along which both covariances are diagonal.

    Attributes:
        origin: The rows' mean, (width,).
        centre: The mean of their unit vectors.
        whitening: Makes the covariance within classes the identity.
        means: Each class's whitened mean.
        variances: Those of all rows together along the whitened axes.
    """

    rows: Sample
    origin: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    def measure(self, vectors: np.ndarray, own: np.ndarray | None) -> dict[str, np.ndarray]:
        """Squared Mahalanobis distances to the nearest classes, and to all rows together.

        A stored row, whose position is in `own`, gets those of Gaussians fitted without it.
        """
        points = (_unit(vectors, self.origin, len(self.centre)) - self.centre) @ self.whitening
        squares = np.square(points)
        distances = squares.sum(axis=1)[:, None] - 2 * points @ self.means.T
        distances += np.einsum("cw,cw->c", self.means, self.means)
        background = (squares / self.variances).sum(axis=1)
        if own is not None:
            inside = np.isin(own, self.rows.positions)
            members = self.rows.members[np.searchsorted(self.rows.positions, own[inside])]
            distances[inside], background[inside] = self._left_out(
                points[inside], members, distances[inside], background[inside]
            )
        classes, nearest = slots.best(-distances, self.rows.classes, distances.clip(0))
        return {
            "gaussian_classes": classes,
            "gaussian_distances": nearest,
            "background": background.astype(np.float32),
        }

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


def of_every_layer(state: Snapshot) -> list[Gaussians]:
    """They are kept with the folder's derived data until its rows change."""
    rows, layers = sample(state.labels), state.manifest.layers
    key = derived.revision_key(state.manifest.revision)
    found = []
    with progress("Fitting Gaussians", len(layers), "layers") as bar:
        for number, layer in enumerate(layers):
            recipe = partial(_recipe, state, layer, rows)
            arrays = derived.load(state.folder, f"{key}.layer{number}", _KIND, recipe)
            # Copies, so that no mapping holds a file which the next writer deletes.
            found.append(Gaussians(rows, **{name: x.copy() for name, x in arrays.items()}))
            bar.update()
    return found


def _recipe(state: Snapshot, layer: str, rows: Sample) -> tuple[derived.Layout, derived.Pieces]:
    arrays = fit(state, layer, rows)
    return {name: (x.dtype.str, x.shape) for name, x in arrays.items()}, [arrays]


def fit(state: Snapshot, layer: str, rows: Sample) -> dict[str, np.ndarray]:
    """The arrays of one layer's `Gaussians`."""
    from scipy import linalg, sparse

    width, count, classes = state.manifest.layers[layer], len(rows.positions), len(rows.classes)
    narrow = min(width, MAX_WIDTH, max(16, _MOST_MEANS // max(classes, 1)))
    step = max(1, _BLOCK_VALUES // width)
    blocks = [slice(start, start + step) for start in range(0, count, step)]
    total = np.zeros(width)
    for block in blocks:
        total += state.vectors(layer, rows.positions[block]).sum(axis=0, dtype=np.float64)
    origin = (total / max(count, 1)).astype(np.float32)

    sums, scatter = np.zeros((classes, narrow)), np.zeros((narrow, narrow))
    for block in blocks:
        points = _unit(state.vectors(layer, rows.positions[block]), origin, narrow)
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


def _unit(vectors: np.ndarray, origin: np.ndarray, narrow: int) -> np.ndarray:
    """The float64 directions from `origin`, hashed down to `narrow` values."""
    points = np.subtract(vectors, origin, dtype=np.float64)
    if narrow < (width := len(origin)):
        points *= _signs(width)
        for start in range(narrow, width, narrow):
            points[:, : min(narrow, width - start)] += points[:, start : start + narrow]
        points = points[:, :narrow]
    lengths = np.sqrt(np.einsum("nw,nw->n", points, points))
    return points / np.where(lengths > 0, lengths, 1)[:, None]


@cache
def _signs(width: int) -> np.ndarray:
    """Random signs that, unlike a generator's, are the same in every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(b"signs").digest(width), np.int8) >> 7 | 1
