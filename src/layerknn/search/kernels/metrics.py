"""The distances, as plain float64 NumPy, and the keys that order rows by them.

The kernels agree with these distances to the last bit.

A *key* is an int64: the bits of a float32 distance, then a row's position. Keys sort by distance
and then by row, which is the order of the result. The key of a lower bound is never above the key
of the distance, so a row is skipped when it is not below the worst key kept.

A new metric takes three steps:

- Add its name to the end of `METRICS`, and its definition to `distances`.
- Give `_Distance` in `nearest.py` a method of that name that computes the same bits.
- Add its distances from a zero vector to `test_zero_vectors_have_defined_distances`.

The library and the command line then take it, and the tests hold it to its definition and to
scikit-learn. Its search measures every row until `cpu.INDEXES` has a lower bound for it.
"""

from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, some

METRICS = ("braycurtis", "manhattan", "euclidean", "cosine")
L1_METRICS = ("braycurtis", "manhattan")
EUCLIDEAN, COSINE = METRICS.index("euclidean"), METRICS.index("cosine")
LANES = 16
POSITION = 2**32 - 1
EMPTY = 0x7F800000 << 32
"""The key of an infinite distance, which fills a heap until rows replace it."""


def checked(metric: Any) -> str:
    """`metric`, if it is one."""
    if not isinstance(metric, str) or metric not in METRICS:
        raise ArgumentError(f"There is no metric {metric!r}. Choose from {some(METRICS)}.")
    return metric


def distances(metric: str, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """From one vector to each of `rows`, or from each of as many to its own, rounded to float32."""
    a, b = _in_lanes(queries), _in_lanes(rows)
    if metric == "euclidean":
        result = np.sqrt(_total(np.square(a - b)))
    elif metric == "cosine":
        norms = np.sqrt(_total(a * a) * _total(b * b))
        result = np.clip(1 - _total(a * b) / np.where(norms > 0, norms, 1), 0, 2)
    else:
        result = _total(np.abs(a - b))
        if metric == "braycurtis":
            norms = _total(np.abs(a) + np.abs(b))
            result /= np.where(norms > 0, norms, 1)
    return result.astype(np.float32)


def _in_lanes(vectors: np.ndarray) -> np.ndarray:
    """As float64 of shape (n, steps, LANES), filled up with zeros."""
    vectors = np.atleast_2d(vectors)
    count, width = vectors.shape
    steps = -(-width // LANES)
    padded = np.zeros((count, steps * LANES))
    padded[:, :width] = vectors
    return padded.reshape(count, steps, LANES)


def _total(terms: np.ndarray) -> np.ndarray:
    """Sums down each lane, and then the lanes by halves. The kernels keep to the same order."""
    sums = terms.sum(axis=1)
    while (half := sums.shape[1] // 2) > 0:
        sums = sums[:, :half] + sums[:, half:]
    return sums[:, 0]


def brute_force(
    metric: str, queries: np.ndarray, rows: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The positions and distances of each query's `k` nearest rows. Ties go to the earlier row."""
    matrix = np.array([distances(metric, query, rows) for query in queries]).reshape(-1, len(rows))
    positions = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return positions, np.take_along_axis(matrix, positions, axis=1).astype(np.float32)


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the distances in `keys`."""
    return keys & POSITION, (keys >> 32).astype(np.int32).view(np.float32)


def pack(positions: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The keys of positions and their float32 distances."""
    return distances.view(np.int32).astype(np.int64) << 32 | positions
