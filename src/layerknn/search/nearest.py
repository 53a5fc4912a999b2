"""Exact distances, and the heaps that keep each query's nearest rows.

A *key* is an int64: the bits of a float32 distance, then a row's position. Keys sort by distance
and then by row, which is the order of the result. The key of a lower bound is never above the key
of the distance, so a row can be skipped when it is not below the worst key kept.
"""

import numpy as np

from layerknn.search import simd
from layerknn.search.compiled import inlined, kernel
from layerknn.search.metrics import BRAYCURTIS, EUCLIDEAN, MANHATTAN

_STRETCH = 512
POSITION = 2**32 - 1
EMPTY = 0x7F800000 << 32
"""The key of an infinite distance, which fills a heap until rows replace it."""


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the distances in `keys`."""
    return keys & POSITION, (keys >> 32).astype(np.int32).view(np.float32)


def pack(positions: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The keys of positions and their float32 distances."""
    return distances.view(np.int32).astype(np.int64) << 32 | positions


@inlined
def key(value: float, position: int) -> np.int64:
    return np.int64(np.float32(value).view(np.uint32) & 0x7FFFFFFF) << 32 | position


@inlined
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
        for new in found[query]:
            if first <= new & POSITION < stop:
                keep(heaps, query, new)


@kernel
def distance(metric: int, a: np.ndarray, b: np.ndarray, width: int, following: int = 0) -> float:
    """`metrics.distances` for one pair of float32 vectors, summed in float64.

    Meanwhile it fetches the vector at the address `following`, if one is given.
    """
    total = first = second = 0.0
    for start in range(0, width, _STRETCH):
        stretch = range(start, min(start + _STRETCH, width))
        if following:
            for j in range(stretch.start, stretch.stop, 16):
                simd.prefetch_far(following + 4 * j)
        if metric == BRAYCURTIS:
            for j in stretch:
                x, y = np.float64(a[j]), np.float64(b[j])
                total += abs(x - y)
                first += abs(x) + abs(y)
        elif metric == MANHATTAN:
            for j in stretch:
                total += abs(np.float64(a[j]) - np.float64(b[j]))
        elif metric == EUCLIDEAN:
            for j in stretch:
                x = np.float64(a[j]) - np.float64(b[j])
                total += x * x
        else:
            for j in stretch:
                x, y = np.float64(a[j]), np.float64(b[j])
                total += x * y
                first += x * x
                second += y * y
    if metric == BRAYCURTIS:
        return 0.0 if first == 0 else total / first
    if metric == MANHATTAN:
        return total
    if metric == EUCLIDEAN:
        return np.sqrt(total)
    if first == 0 or second == 0:
        return 1.0
    cosine = total / np.sqrt(first * second)
    return 0.0 if cosine > 1 else 2.0 if cosine < -1 else 1 - cosine
