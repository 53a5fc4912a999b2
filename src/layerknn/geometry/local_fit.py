"""Rebuilds an input from its neighbours, which tells how they lie to one another and to it."""

import numpy as np

from layerknn.geometry import slots
from layerknn.store.snapshot import Snapshot

NEIGHBOURS = 50
RIDGE = 0.05
_BLOCK_VALUES = 2**20


def measure(
    state: Snapshot, layer: str, origin: np.ndarray, vectors: np.ndarray, neighbours: np.ndarray
) -> dict[str, np.ndarray]:
    """Each class's weight in the fit, and what the fit leaves unexplained."""
    neighbours = neighbours[:, :NEIGHBOURS]
    n, k = neighbours.shape
    weights, residuals = np.empty((n, k)), np.empty(n, np.float32)
    step = max(1, _BLOCK_VALUES // (k * max(k, len(origin))))
    for start in range(0, n, step):
        rows = slice(start, start + step)
        points = state.vectors(layer, neighbours[rows].ravel()).reshape(-1, k, len(origin))
        points = np.concatenate([vectors[rows, None], points], axis=1)
        points -= origin
        weights[rows], residuals[rows] = _fit(cosines(points))
    labels = state.labels[neighbours]
    same = labels[:, :, None] == labels[:, None]
    totals = (same * weights[:, None]).sum(axis=2)
    merit = np.where(same.argmax(axis=2) == np.arange(k), totals, -np.inf)
    classes, shares = slots.best(merit, labels, totals)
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
