"""The places of equal keys in an array, such as the inputs of each segment, day or call."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def edges_of(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins, and then their number."""
    changes = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    return np.concatenate([[0], changes, [len(keys)]]) if len(keys) else np.zeros(1, int)


def by_key(keys: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Each key with its positions, both in ascending order."""
    order = np.argsort(keys, kind="stable")
    edges = edges_of(keys[order])
    return zip(keys[order[edges[:-1]]].tolist(), np.split(order, edges)[1:-1], strict=True)
