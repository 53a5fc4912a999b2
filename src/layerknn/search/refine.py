"""The second pass of every search: from lower bounds to the exact nearest rows.

Rows with the least bounds go first and set a threshold close to the final one. Every other row
that could still beat it passes through the finer codes, and only then is its vector read.
"""

from typing import NamedTuple

import numpy as np

from layerknn.search import points, products, simd
from layerknn.search.arrays import TILE, read_only
from layerknn.search.codes import bound
from layerknn.search.compiled import helper, kernel
from layerknn.search.keys import POSITION
from layerknn.search.metrics import COSINE, EUCLIDEAN
from layerknn.search.nearest import distance, keep, key
from layerknn.search.slabs import Slab

_DONE = 0x7FFFFFFF
_BATCH = 256
_NOMINEES = 4
# How many candidates ahead their codes are fetched from memory.
_AHEAD = 8
_NO_CODES = read_only(np.zeros((0, 0), np.uint8)), read_only(np.zeros((0, 0, 3), np.float32))
_NO_LEVELS = read_only(np.zeros(1, np.int64)), *_NO_CODES, *_NO_CODES


class Pairs(NamedTuple):
    """Some queries against the rows of a slab.

    Attributes:
        queries: float32 (queries, d).
        starts: The first row of each of the slab's arrays, and then the number of rows.
        addresses: Where each of those arrays is in memory.
        position: The position of the slab's first row in the repository.
        unit: The length in which `points` measures.
        edges: Where each finer level starts in a row of `codes`, and then the row's width.
        codes: The rows' finer codes side by side, coarsest first. `query_codes` is alike.
        terms: Their terms, (rows, levels, 3). `query_terms` is alike.
    """

    metric: int
    queries: np.ndarray
    starts: np.ndarray
    addresses: np.ndarray
    position: int
    unit: float
    edges: np.ndarray
    codes: np.ndarray
    terms: np.ndarray
    query_codes: np.ndarray
    query_terms: np.ndarray

    @staticmethod
    def of(
        metric: int, queries: np.ndarray, slab: Slab, *levels: np.ndarray, unit: float = 1.0
    ) -> "Pairs":
        """`levels` are the fields from `edges` on, if there are finer codes."""
        block = np.ascontiguousarray(queries, np.float32).reshape(len(queries), slab.width)
        vectors = read_only(block), slab.starts, slab.addresses, slab.position, unit
        return Pairs(metric, *vectors, *(levels or _NO_LEVELS))


def refine(
    pairs: Pairs,
    first: int,
    bounds: np.ndarray,
    minima: np.ndarray,
    heaps: np.ndarray,
    stop: np.ndarray,
) -> None:
    """Improves `heaps`, (queries, k), with the rows from `first` on that `bounds` covers."""
    # A coarse bound ranks rows poorly, so it nominates more, and finer codes choose among them.
    nominees = heaps.shape[1] * (_NOMINEES if len(pairs.edges) > 1 else 1)
    seeds = heaps[:, :1].repeat(nominees, axis=1)
    least, best = np.empty((1, nominees), np.int64), np.empty((1, heaps.shape[1]), np.int64)
    keys, owners = np.empty((2, max(nominees, _BATCH + TILE)), np.int64)
    _refine(pairs, first, bounds, minima, heaps, stop, (seeds, least, best), keys, owners)


@kernel
def _refine(
    pairs: Pairs,
    first: int,
    bounds: np.ndarray,
    minima: np.ndarray,
    heaps: np.ndarray,
    stop: np.ndarray,
    room: tuple[np.ndarray, ...],
    keys: np.ndarray,
    owners: np.ndarray,
) -> None:
    tiles, count = minima.shape
    _seed(pairs, first, bounds, minima, heaps, stop, room, keys, owners)
    waiting, end = np.int64(0), pairs.position + pairs.starts[-1]
    for tile in range(tiles):
        start = pairs.position + first + tile * TILE
        real = (1 << min(end - start, TILE)) - 1
        for query in range(count):
            worst = heaps[query, 0]
            if (np.int64(minima[tile, query]) << 32 | start) >= worst:
                continue
            address = np.int64(bounds.ctypes.data) + (tile * count + query) * TILE * 4
            mask = simd.at_most(address, worst >> 32) & real
            while mask:
                lane = simd.lowest_bit(mask)
                mask &= mask - 1
                keys[waiting] = np.int64(bounds[tile, query, lane]) << 32 | start + lane
                owners[waiting] = query
                waiting += 1
            if waiting >= _BATCH:
                if stop[0]:
                    return
                _settle(pairs, keys, owners, waiting, heaps, room[2])
                waiting = np.int64(0)
    _settle(pairs, keys, owners, waiting, heaps, room[2])


@helper
def _seed(
    pairs: Pairs,
    first: int,
    bounds: np.ndarray,
    minima: np.ndarray,
    heaps: np.ndarray,
    stop: np.ndarray,
    room: tuple[np.ndarray, ...],
    keys: np.ndarray,
    owners: np.ndarray,
) -> None:
    """Settles the most promising rows of each query: those with the least bounds."""
    (tiles, count), (seeds, least, best) = minima.shape, room
    origin, end = pairs.position + first, pairs.position + pairs.starts[-1]
    for tile in range(tiles):
        for query in range(count):
            seed = np.int64(minima[tile, query]) << 32 | origin + tile * TILE
            if seed < seeds[query, 0]:
                keep(seeds, query, seed)
    for query in range(count):
        if stop[0]:
            return
        # The least bounds lie in the tiles with the least minima, perhaps many in one tile.
        limit = min(seeds[query, 0] + TILE, heaps[query, 0])
        for place in range(least.size):
            least[0, place], owners[place] = limit, query
        for place in range(least.size):
            seed = seeds[query, place]
            if seed < heaps[query, 0] and seed < least[0, 0]:
                start = seed & POSITION
                tile = (start - origin) // TILE
                address = np.int64(bounds.ctypes.data) + (tile * count + query) * TILE * 4
                mask = simd.at_most(address, least[0, 0] >> 32) & (1 << min(end - start, TILE)) - 1
                while mask:
                    lane = simd.lowest_bit(mask)
                    mask &= mask - 1
                    keep(
                        least, np.int64(0), np.int64(bounds[tile, query, lane]) << 32 | start + lane
                    )
        found = np.int64(0)
        for place in range(least.size):
            keys[found] = least[0, place]
            found += least[0, place] < limit
        for place in range(found):
            row = (keys[place] & POSITION) - origin
            bounds[row // TILE, query, row % TILE] = _DONE
        _settle(pairs, keys, owners, found, heaps, best)


@helper
def _least_first(keys: np.ndarray, owners: np.ndarray, count: int, best: np.ndarray) -> None:
    """Moves the k least of `count` candidates to the front, through the heap `best`, (1, k)."""
    for index in range(best.size):
        best[0, index] = _DONE << 32
    for index in range(count):
        keep(best, np.int64(0), keys[index])
    front = 0
    for index in range(count):
        if keys[index] <= best[0, 0]:
            keys[front], keys[index] = keys[index], keys[front]
            owners[front], owners[index] = owners[index], owners[front]
            front += 1


@helper
def _settle(
    pairs: Pairs,
    keys: np.ndarray,
    owners: np.ndarray,
    count: int,
    heaps: np.ndarray,
    best: np.ndarray,
) -> None:
    """Takes `count` candidates through the finer codes, and measures the rest, likeliest first."""
    for level in range(len(pairs.edges) - 1):
        count = _tighten(pairs, level, keys, owners, count, heaps)
    if count > best.size:
        _least_first(keys, owners, count, best)
    measured(pairs, keys, owners, count, heaps)


@helper
def _fetch(address: int, size: int) -> None:
    """Asks for the start of a row. The hardware fetches the rest of a long one by itself."""
    for offset in range(0, min(size, 1024), 64):
        simd.prefetch(address + offset)


@helper
def _tighten(
    pairs: Pairs, level: int, keys: np.ndarray, owners: np.ndarray, count: int, heaps: np.ndarray
) -> int:
    """Bounds `count` candidates at a finer level. Moves the survivors to the front."""
    stride, width = pairs.edges[-1], pairs.edges[level + 1] - pairs.edges[level]
    rows = np.int64(pairs.codes.ctypes.data) + pairs.edges[level]
    queries = np.int64(pairs.query_codes.ctypes.data) + pairs.edges[level]
    row_terms = np.int64(pairs.terms.ctypes.data) + 12 * level
    query_terms = np.int64(pairs.query_terms.ctypes.data) + 12 * level
    terms_stride, kept = 12 * (len(pairs.edges) - 1), 0
    for index in range(-_AHEAD, count):
        if index + _AHEAD < count:
            row = (keys[index + _AHEAD] & POSITION) - pairs.position
            _fetch(rows + row * stride, width)
            simd.prefetch(row_terms + row * terms_stride)
        if index >= 0:
            position, query = keys[index] & POSITION, owners[index]
            row = position - pairs.position
            a, b = rows + row * stride, queries + query * stride
            own = simd.floats_at(row_terms + row * terms_stride)
            other = simd.floats_at(query_terms + query * terms_stride)
            if pairs.metric < EUCLIDEAN:
                value = bound(simd.absolute_differences(a, b, width), own, other)
            else:
                product = np.int32(products.of_bytes(a, b, width))
                value = points.bound(product, own, other, pairs.unit, pairs.metric == COSINE)
            keys[kept], owners[kept] = key(value, position), query
            kept += keys[kept] < heaps[query, 0]
    return kept


@kernel
def measure(
    pairs: Pairs, keys: np.ndarray, owners: np.ndarray, count: int, heaps: np.ndarray
) -> None:
    """`measured` for callers in Python."""
    measured(pairs, keys, owners, count, heaps)


@helper
def measured(
    pairs: Pairs, keys: np.ndarray, owners: np.ndarray, count: int, heaps: np.ndarray
) -> None:
    """Takes the exact distance of those of `count` candidates that can still win."""
    width, starts, addresses = pairs.queries.shape[1], pairs.starts, pairs.addresses
    queries = np.int64(pairs.queries.ctypes.data)
    waiting, vector = -1, 0
    # Each candidate is measured when the next is known, which is fetched meanwhile.
    for index in range(count + 1):
        following = vector
        if index < count:
            if keys[index] >= heaps[owners[index], 0]:
                continue
            row, part = (keys[index] & POSITION) - pairs.position, 0
            while starts[part + 1] <= row:
                part += 1
            following = addresses[part] + (row - starts[part]) * width * 4
        if waiting >= 0:
            query = queries + owners[waiting] * width * 4
            bits = distance(pairs.metric, query, vector, width, following)
            keep(heaps, owners[waiting], bits << 32 | keys[waiting] & POSITION)
        waiting, vector = index, following
