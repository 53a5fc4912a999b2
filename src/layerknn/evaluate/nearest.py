"""Rival scores from the nearest training rows in the last layer before the output."""

from collections.abc import Iterator

import numpy as np

from layerknn.core.progress import progress
from layerknn.repository import Repository

DELTA_K = 25
# They compare every input with every row, so a larger repository is sampled.
MOST_ROWS = 100_000
_MOST_VALUES = 2**26
_BLOCK = 2**22
_LEAST_SQUARE = 1e-12


def trust(rows: Repository, layer: str, queries: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """The distance to the predicted class over that to any other (Jiang and others, 2018).

    This is the reciprocal of their trust score, so it rises with doubt.
    """
    positions = _sample(rows, layer)
    positions = positions[np.argsort(rows.labels[positions], kind="stable")]
    classes, starts = np.unique(rows.labels[positions], return_index=True)
    points = rows._vectors(layer, positions)
    origin = points.mean(axis=0, dtype=np.float64).astype(np.float32)
    points -= origin
    unit = np.abs(points).max() or 1
    ratios = np.empty(len(queries))
    near = ((queries - origin) / unit).clip(-1e12, 1e12)
    for block, squares in _squared_distances(near, points / unit):
        nearest = np.minimum.reduceat(squares, starts, axis=1).clip(_LEAST_SQUARE)
        own = classes == prediction[block, None]
        predicted, other = (nearest.min(axis=1, where=x, initial=1e30) for x in (own, ~own))
        ratios[block] = np.sqrt(predicted, dtype=np.float64) / np.sqrt(other)
    return ratios


def delta_knn(rows: Repository, layer: str, output: str, queries: np.ndarray) -> np.ndarray:
    """How much nearer the rows that the model gets wrong are than the others (Heng and Soh, 2025).

    It is the difference of the mean log squared distances of unit vectors to the nearest 25 of
    each kind, and 0 if one kind is missing. The layer `output` holds the model's scores.
    """
    positions = _sample(rows, layer)
    blocks = np.array_split(positions, 1 + len(positions) * rows._widths[output] // _BLOCK)
    said = np.concatenate([predicted(rows._vectors(output, block)) for block in blocks])
    right = said == rows.labels[positions]
    doubt = np.zeros(len(queries))
    if right.all() or not right.any():
        return doubt
    for sign, chosen in (1, right), (-1, ~right):
        points, k = _unit(rows._vectors(layer, positions[chosen])), min(DELTA_K, chosen.sum())
        for block, squares in _squared_distances(_unit(queries), points):
            squares.partition(k - 1, axis=1)
            doubt[block] += sign * np.log(squares[:, :k].clip(_LEAST_SQUARE)).mean(axis=1)
    return doubt


def predicted(scores: np.ndarray) -> np.ndarray:
    """The class that a layer of logits or probabilities stands for."""
    if scores.shape[1] > 1:
        return scores.argmax(axis=1)
    return scores[:, 0] > (0.5 if 0 <= scores.min() <= scores.max() <= 1 else 0)


def _sample(rows: Repository, layer: str) -> np.ndarray:
    most = min(MOST_ROWS, max(100, _MOST_VALUES // rows._widths[layer]))
    return np.sort(np.random.default_rng(0).permutation(len(rows))[:most])


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("nw,nw->n", vectors, vectors, dtype=np.float64))
    return vectors / lengths.clip(1e-35).astype(np.float32)[:, None]


def _squared_distances(
    queries: np.ndarray, points: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    def extended(vectors: np.ndarray, order: int, factor: int) -> np.ndarray:
        ends = [np.square(vectors).sum(axis=1), np.ones(len(vectors))][::order]
        return np.column_stack([factor * vectors, *ends]).astype(np.float32)

    # |q − p|² = (−2q, |q|², 1) · (p, 1, |p|²), which is one matrix product.
    left, right = extended(queries, 1, -2), extended(points, -1, 1)
    step = max(1, _BLOCK // len(points))
    with progress("Searching for the rivals", len(queries)) as bar:
        for start in range(0, len(queries), step):
            block = slice(start, start + step)
            yield block, left[block] @ right.T
            bar.update(len(left[block]))
