"""Rebuilds an input from its neighbours, which tells how they lie to one another and to it."""

from collections.abc import Sequence

import numpy as np

from layerknn.search import slots
from layerknn.store.snapshot import Snapshot

NEIGHBOURS = 50
RIDGE = 0.05
_BLOCK_VALUES = 2**20


def measure(
    state: Snapshot,
    origins: Sequence[np.ndarray],
    vectors: Sequence[np.ndarray],
    neighbours: np.ndarray,
) -> dict[str, np.ndarray]:
    """Each class's weight in each layer's fit, and what the fit leaves unexplained."""
    neighbours = neighbours[:, :, :NEIGHBOURS]
    n, layers, k = neighbours.shape
    labels = state.labels[neighbours]
    totals, first = np.empty(labels.shape), np.empty(labels.shape, bool)
    residuals = np.empty((n, layers), np.float32)
    step = max(1, _BLOCK_VALUES // (k * max(4 * k * layers, *map(len, origins))))
    for start in range(0, n, step):
        rows, count = slice(start, start + step), min(step, n - start)
        cos = np.empty((count, layers, k + 1, k + 1))
        for number, (layer, origin) in enumerate(zip(state.manifest.layers, origins, strict=True)):
            near = state.vectors(layer, neighbours[rows, number].ravel())
            points = np.empty((count, k + 1, len(origin)), np.float32)
            np.subtract(vectors[number][rows], origin, out=points[:, 0])
            np.subtract(near.reshape(count, k, -1), origin, out=points[:, 1:])
            cos[:, number] = cosines(points)
        weights, unexplained = _fit(cos.reshape(-1, k + 1, k + 1))
        same = labels[rows, :, :, None] == labels[rows, :, None]
        totals[rows] = (same * weights.reshape(count, layers, 1, k)).sum(axis=3)
        first[rows] = same.argmax(axis=3) == np.arange(k)
        residuals[rows] = unexplained.reshape(count, layers)
    flat = (x.reshape(-1, k) for x in (np.where(first, totals, -np.inf), labels, totals))
    classes, shares = (x.reshape(n, layers, slots.SLOTS) for x in slots.best(*flat))
    return {"fit_classes": classes, "fit_weights": shares, "residuals": residuals}


def cosines(points: np.ndarray) -> np.ndarray:
    """Between all of each input's float32 points, (n, m, m). A zero vector's are 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        products = (points @ points.transpose(0, 2, 1)).astype(np.float64)
    squares = np.einsum("nii->ni", products)
    for row in np.flatnonzero(~((squares > 1e-30) & (squares < 1e36)).all(axis=1)):
        exact = points[row].astype(np.float64)  # Squares that float32 cannot hold.
        products[row] = exact @ exact.T
    lengths = np.sqrt(np.where(squares > 0, squares, 1))
    return products / lengths[:, :, None] / lengths[:, None]


def _fit(cos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gram = cos[:, 1:, 1:] - cos[:, :1, 1:] - cos[:, 1:, :1] + cos[:, :1, :1]
    k = gram.shape[1]
    ridge = RIDGE * np.einsum("nii->n", gram) / k + 1e-5
    weights = np.linalg.solve(gram + ridge[:, None, None] * np.eye(k), np.ones(k))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights, np.einsum("ni,nij,nj->n", weights, gram, weights).clip(0)
