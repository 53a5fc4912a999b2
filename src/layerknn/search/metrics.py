"""The four distances, as plain float64 NumPy. The kernels must agree with these definitions."""

from typing import Any

import numpy as np

from layerknn.errors import ArgumentError, some

METRICS = ("braycurtis", "manhattan", "euclidean", "cosine")
BRAYCURTIS, MANHATTAN, EUCLIDEAN, COSINE = range(4)


def checked(metric: Any) -> str:
    """`metric`, if it is one."""
    if not isinstance(metric, str) or metric not in METRICS:
        raise ArgumentError(f"There is no metric {metric!r}. Choose from {some(METRICS)}.")
    return metric


def distances(metric: str, query: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """From one vector to each of `rows`, rounded to float32."""
    a, b = query.astype(np.float64), rows.astype(np.float64)
    if metric == "euclidean":
        result = np.sqrt(np.square(a - b).sum(axis=1))
    elif metric == "cosine":
        norms = np.sqrt((a * a).sum() * (b * b).sum(axis=1))
        result = np.clip(1 - (a * b).sum(axis=1) / np.where(norms > 0, norms, 1), 0, 2)
    else:
        result = np.abs(a - b).sum(axis=1)
        if metric == "braycurtis":
            norms = np.abs(a).sum() + np.abs(b).sum(axis=1)
            result /= np.where(norms > 0, norms, 1)
    return result.astype(np.float32)


def brute_force(
    metric: str, queries: np.ndarray, rows: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The positions and distances of each query's `k` nearest rows. Ties go to the earlier row."""
    matrix = np.array([distances(metric, query, rows) for query in queries]).reshape(-1, len(rows))
    positions = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return positions, np.take_along_axis(matrix, positions, axis=1).astype(np.float32)
