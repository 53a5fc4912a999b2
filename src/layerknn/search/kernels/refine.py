"""The second pass of every search: from lower bounds to the exact nearest rows.

Rows with the least bounds go first and set a threshold close to the final one. Every other row
that could still beat it passes through the finer codes, and only then is its vector read.
"""

from typing import NamedTuple

import numpy as np

from layerknn.search.kernels import dot_simd, exact, points, simd
from layerknn.search.kernels.arrays import TILE, read_only
from layerknn.search.kernels.codes import bound
from layerknn.search.kernels.compiled import helper, kernel
from layerknn.search.kernels.keys import EMPTY, POSITION
from layerknn.search.kernels.leaders import LEADERS, PLACE, Coarse, mark_all
from layerknn.search.kernels.metrics import COSINE, EUCLIDEAN
from layerknn.search.kernels.nearest import keep, key
from layerknn.search.kernels.slabs import Slab

_BATCH = 256
# The tiles whose leaders are compared at once, and a bit for the first leader of each.
_STRIP = TILE // LEADERS
_FIRSTS = sum(1 << place for place in range(0, TILE, LEADERS))
_NOMINEES = 2
# How many candidates ahead their codes are fetched from memory.
_AHEAD = 12
_BURST = 48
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
    coarse: Coarse,
    first: int,
    leaders: np.ndarray,
    heaps: np.ndarray,
    stop: np.ndarray,
) -> None:
    """Improves `heaps`, (queries, k), with the rows of `coarse`, which start at the row `first`."""
    # A coarse bound ranks rows poorly, so it nominates more, and finer codes choose among them.
    nominees = heaps.shape[1] * (_NOMINEES if len(pairs.edges) > 1 else 1)
    size = (len(coarse.panels) + _STRIP) * TILE + 2 * _BATCH
    keys, owners = np.empty((2, size), np.int64)
    values, floors = np.empty(size, np.int32), np.empty(len(heaps), np.int64)
    room = _Room(pairs.position + first, keys, owners, values, floors)
    _refine(pairs, coarse, leaders, heaps, stop, nominees, room)


class _Room(NamedTuple):
    """What one call works with.

    Attributes:
        origin: The position of the first row.
        keys, owners: Each candidate's bound as a key, and its query.
        values: Marks that are looked through.
        floors: For each query, the mark up to which its rows are settled.
    """

    origin: int
    keys: np.ndarray
    owners: np.ndarray
    values: np.ndarray
    floors: np.ndarray


@kernel
def _refine(
    pairs: Pairs,
    coarse: Coarse,
    leaders: np.ndarray,
    heaps: np.ndarray,
    stop: np.ndarray,
    nominees: int,
    room: _Room,
) -> None:
    tiles, count, zero = len(coarse.panels), len(heaps), np.int64(0)
    for query in range(count):
        if stop[0]:
            return
        # A query's most promising rows go first, and bring its threshold close to the final one.
        limit = _cutoff(leaders[query], tiles * LEADERS, nominees, heaps[query, 0] >> 32 | PLACE)
        room.floors[query], end = -1, zero
        for strip in range(0, tiles, _STRIP):
            end = _list(pairs, coarse, leaders, query, strip, limit, room, end)
        end, room.floors[query] = _least_first(room, end, nominees, limit)
        end = _tighten(pairs, room, zero, end, heaps)
        _least_first(room, end, heaps.shape[1], np.int64(EMPTY >> 32))
        measured(pairs, room.keys, room.owners, end, heaps)
    # All queries take one strip of rows before the next, and so find its codes in the cache.
    tightened = end = zero
    for strip in range(0, tiles, _STRIP):
        for query in range(count):
            _fetch(_leaders_at(leaders, query + _AHEAD, strip), np.int64(4 * TILE))
            limit = heaps[query, 0] - (room.origin + strip * TILE) - 1 >> 32 | PLACE
            end = _list(pairs, coarse, leaders, query, strip, limit, room, end)
            last = query == count - 1 and strip + _STRIP >= tiles
            if end - tightened >= _BATCH or last:
                if stop[0]:
                    return
                tightened = end = _tighten(pairs, room, tightened, end, heaps)
                if end >= _BATCH // 4 or last:
                    measured(pairs, room.keys, room.owners, end, heaps)
                    tightened = end = zero


@helper
def _list(
    pairs: Pairs,
    coarse: Coarse,
    leaders: np.ndarray,
    query: int,
    strip: int,
    limit: int,
    room: _Room,
    count: int,
) -> int:
    """Appends to `count` candidates the unsettled rows of a strip with marks up to `limit`."""
    marks = _leaders_at(leaders, query, strip)
    real = (1 << min(len(coarse.panels) - strip, _STRIP) * LEADERS) - 1
    mask, floor = simd.at_most(marks, limit) & real, room.floors[query]
    # Where a second leader can win, so may the rows behind it.
    crowded = (mask >> 2 | mask >> 3) & _FIRSTS
    mask &= ~(crowded * (2**LEADERS - 1))
    tile, again, end = strip, False, pairs.position + pairs.starts[-1]
    while True:
        mask &= ~simd.at_most(marks, floor)
        while mask:
            place = simd.lowest_bit(mask)
            mask &= mask - 1
            mark = np.int64(simd.integers_at(marks)[place])
            start = room.origin + (tile if again else tile + place // LEADERS) * TILE
            position = start + (mark & PLACE)
            room.keys[count], room.owners[count] = (mark & ~PLACE) << 32 | position, query
            count += position < end
        if not crowded:
            return count
        tile, again = strip + simd.lowest_bit(crowded) // LEADERS, True
        crowded &= crowded - 1
        marks = np.int64(room.values.ctypes.data)
        mark_all(coarse, tile, query, marks)
        mask = simd.at_most(marks, limit)


@helper
def _leaders_at(leaders: np.ndarray, query: int, strip: int) -> int:
    return np.int64(leaders.ctypes.data) + (query * leaders.shape[1] + strip * LEADERS) * 4


@helper
def _cutoff(values: np.ndarray, count: int, wanted: int, high: int) -> int:
    """A limit up to `high` that about the `wanted` least of `count` values keep, by bisection."""
    low, limit = 0, high
    while low < high:
        below, bar = np.int32(0), np.int32(limit)
        for index in range(count):
            below = np.int32(below + (values[index] <= bar))
        if below < wanted:
            low = limit + 1
        elif below <= wanted + wanted // 8:
            return limit
        else:
            high = limit
        limit = (low + high) // 2
    return high


@helper
def _least_first(room: _Room, count: int, wanted: int, high: int) -> tuple[int, int]:
    """Moves about the `wanted` least of one query's candidates to the front.

    Gives their number, and a limit up to `high` that parts their marks from the others'.
    """
    keys, front = room.keys, 0
    for index in range(count):
        room.values[index] = keys[index] >> 32 | keys[index] - room.origin & PLACE
    limit = _cutoff(room.values, count, wanted, high)
    for index in range(count):
        keys[front], keys[index] = keys[index], keys[front]
        front += room.values[index] <= limit
    return front, limit


@helper
def _tighten(pairs: Pairs, room: _Room, start: int, end: int, heaps: np.ndarray) -> int:
    """Takes the candidates from `start` to `end` through the finer codes. Gives their new end."""
    for level in range(len(pairs.edges) - 1):
        end = _tighten_at(pairs, level, room.keys, room.owners, start, end, heaps)
    return end


@helper
def _fetch(address: int, size: int) -> None:
    """Asks for the start of a row. The hardware fetches the rest of a long one by itself."""
    for offset in range(0, min(size, 2048), 64):
        simd.prefetch(address + offset)


@helper
def _tighten_at(
    pairs: Pairs,
    level: int,
    keys: np.ndarray,
    owners: np.ndarray,
    start: int,
    end: int,
    heaps: np.ndarray,
) -> int:
    stride, width = pairs.edges[-1], pairs.edges[level + 1] - pairs.edges[level]
    rows = np.int64(pairs.codes.ctypes.data) + pairs.edges[level]
    queries = np.int64(pairs.query_codes.ctypes.data) + pairs.edges[level]
    row_terms = np.int64(pairs.terms.ctypes.data) + 12 * level
    query_terms = np.int64(pairs.query_terms.ctypes.data) + 12 * level
    terms_stride, kept = 12 * (len(pairs.edges) - 1), start
    for index in range(start - _AHEAD, end):
        if index + _AHEAD < end:
            row = (keys[index + _AHEAD] & POSITION) - pairs.position
            _fetch(rows + row * stride, width)
            simd.prefetch(row_terms + row * terms_stride)
        if index >= start:
            position, query = keys[index] & POSITION, owners[index]
            row = position - pairs.position
            a, b = rows + row * stride, queries + query * stride
            own = simd.floats_at(row_terms + row * terms_stride)
            other = simd.floats_at(query_terms + query * terms_stride)
            if pairs.metric < EUCLIDEAN:
                value = bound(simd.absolute_differences(a, b, width), own, other)
            else:
                product = np.int32(dot_simd.of_bytes(a, b, width))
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
    """Takes the exact distance of those of `count` candidates that can still win.

    It overwrites `keys` and `owners`.
    """
    width, queries = pairs.queries.shape[1], np.int64(pairs.queries.ctypes.data)
    for start in range(0, count, _BURST):
        # Finding a row's page takes longer than reading it, unless many are looked for at once.
        end = start
        for index in range(start, min(start + _BURST, count)):
            keys[end], owners[end] = keys[index], owners[index]
            if keys[end] < heaps[owners[end], 0]:
                vector = _vector(pairs, keys[end])
                simd.prefetch(vector)
                simd.prefetch(vector + min(4 * width - 1, 4096))
                end += 1
        for index in range(start, end):
            candidate, owner = keys[index], owners[index]
            if candidate < heaps[owner, 0]:
                query, vector = queries + owner * width * 4, _vector(pairs, candidate)
                following = _vector(pairs, keys[min(index + 2, end - 1)])
                bits = exact.distance(pairs.metric, query, vector, width, following)
                keep(heaps, owner, bits << 32 | candidate & POSITION)


@helper
def _vector(pairs: Pairs, candidate: int) -> int:
    """The address of a candidate's row."""
    row, part = (candidate & POSITION) - pairs.position, 0
    while pairs.starts[part + 1] <= row:
        part += 1
    return pairs.addresses[part] + (row - pairs.starts[part]) * pairs.queries.shape[1] * 4
