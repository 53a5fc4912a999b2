"""The heaps that keep each query's nearest rows as keys (see `keys`)."""

import numpy as np

from layerknn.search.kernels.compiled import helper, kernel
from layerknn.search.kernels.keys import POSITION


@helper
def key(value: float, position: int) -> np.int64:
    return np.int64(np.float32(value).view(np.uint32) & 0x7FFFFFFF) << 32 | position


@helper
def keep(heaps: np.ndarray, query: int, new: int | np.int64) -> None:
    """Puts `new` in place of the worst key of a query's max-heap, if it is better."""
    if new >= heaps[query, 0]:
        return
    size, at = heaps.shape[1], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size:
            child += heaps[query, child + 1] > heaps[query, child]
        if heaps[query, child] <= new:
            break
        heaps[query, at] = heaps[query, child]
        at = child
    heaps[query, at] = new


@kernel
def merge(heaps: np.ndarray, found: np.ndarray, first: int, stop: int) -> None:
    """Adds to `heaps` those keys of `found` whose positions are in [first, stop)."""
    for query in range(len(heaps)):
        for place in range(found.shape[1]):
            if first <= found[query, place] & POSITION < stop:
                keep(heaps, query, found[query, place])
