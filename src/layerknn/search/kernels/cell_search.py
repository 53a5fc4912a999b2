"""Exact search within the cells that each query chose. A cell is read once for all its queries."""

import numpy as np

from layerknn.search.kernels import simd
from layerknn.search.kernels.arrays import TILE, read_only
from layerknn.search.kernels.cells import Cells
from layerknn.search.kernels.compiled import helper, kernel
from layerknn.search.kernels.metrics import COSINE, METRICS
from layerknn.search.kernels.nearest import keep, key
from layerknn.search.kernels.refine import Pairs, measure, measured
from layerknn.search.kernels.scan import scan

_TILES = 16
_SHORTLIST = 3
"""The rows per neighbour that are listed in one turn."""


def probe(
    cells: Cells, queries: np.ndarray, share: float, heaps: np.ndarray, stop: np.ndarray
) -> None:
    """Improves `heaps`, (queries, k), with the rows of each query's nearest `share` of cells."""
    pairs, arrays = Pairs.of(METRICS.index(cells.metric), queries, cells.slab), cells.arrays
    prepared = read_only(cells.prepared(pairs.queries))
    coded = cells.encode(prepared)
    tiles = arrays["first"], arrays["rows"], stop
    if not cells.coded:
        _by_squares(pairs, *cells.visitors(coded, share), *tiles, heaps, prepared, arrays["scales"])
        return
    # Rows are measured in the order of their bounds, so that few enter a heap only to leave it.
    # A query takes another turn if the last row of its shortlist could still have won.
    unsure, floors = np.arange(len(heaps)), np.full(len(heaps), -1)
    while len(unsure) and not stop[0]:
        own = coded[0][unsure], coded[1][unsure]
        size = _SHORTLIST * heaps.shape[1] * min(len(heaps) // len(unsure), 16)
        least = heaps[unsure, :1].repeat(size, axis=1)
        stored = arrays["panels"], arrays["panel_terms"]
        _by_codes(pairs.position, *cells.visitors(own, share), *tiles, least, floors, *own, *stored)
        least.sort(axis=1)
        measure(pairs, least.flatten(), unsure.repeat(size), least.size, heaps)
        more = least[:, -1] < heaps[unsure, 0]
        unsure, floors = unsure[more], least[more, -1]


@kernel
def _by_codes(
    position: int,
    visitors: np.ndarray,
    starts: np.ndarray,
    first: np.ndarray,
    rows: np.ndarray,
    stop: np.ndarray,
    least: np.ndarray,
    floors: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    panels: np.ndarray,
    panel_terms: np.ndarray,
) -> None:
    """Keeps the keys of each query's least bounds above its floor in the heaps `least`."""
    own_codes, own_terms = np.empty_like(codes), np.empty_like(terms)
    room = np.empty(_TILES * len(codes) * (TILE + 1), np.int32)
    for cell in range(len(first) - 1):
        asking = visitors[starts[cell] : starts[cell + 1]]
        count = len(asking)
        for i in range(count):
            _copy(codes[asking[i]], own_codes[i])
            _copy(terms[asking[i]], own_terms[i])
        for start in range(first[cell], first[cell + 1] if count else 0, _TILES):
            end = min(start + _TILES, first[cell + 1])
            size = (end - start) * count
            bounds = room[: size * TILE].reshape((end - start, count, TILE))
            minima = room[size * TILE : size * (TILE + 1)].reshape((end - start, count))
            stored = panels[start:end], panel_terms[start:end]
            scan(*stored, own_codes[:count], own_terms[:count], bounds, minima, stop)
            if stop[0]:
                return
            for i in range(count):
                query = asking[i]
                for tile in range(end - start):
                    worst = least[query, 0] >> 32
                    if minima[tile, i] > worst:
                        continue
                    address = np.int64(bounds.ctypes.data) + (tile * count + i) * TILE * 4
                    mask = simd.at_most(address, worst)
                    while mask:
                        lane = simd.lowest_bit(mask)
                        mask &= mask - 1
                        row = rows[start + tile, lane]
                        found = np.int64(bounds[tile, i, lane]) << 32 | position + row
                        if row >= 0 and found > floors[query]:
                            keep(least, query, found)


@kernel
def _by_squares(
    pairs: Pairs,
    visitors: np.ndarray,
    starts: np.ndarray,
    first: np.ndarray,
    rows: np.ndarray,
    stop: np.ndarray,
    heaps: np.ndarray,
    queries: np.ndarray,
    scales: np.ndarray,
) -> None:
    width = queries.shape[1]
    keys, owners = np.empty((2, 4 * TILE), np.int64)
    addresses = np.empty(TILE, np.int64)
    for cell in range(len(first) - 1):
        asking = visitors[starts[cell] : starts[cell + 1]]
        for tile in range(first[cell], first[cell + 1] if len(asking) else 0):
            if stop[0]:
                return
            own = rows[tile, : np.sum(rows[tile] >= 0)]
            for lane, row in enumerate(own):
                part = np.searchsorted(pairs.starts, row, side="right") - 1
                addresses[lane] = pairs.addresses[part] + (row - pairs.starts[part]) * width * 4
            for start in range(0, len(asking), 4):
                four, waiting = asking[start : start + 4], 0
                a, b = queries[four[0]], queries[four[1 % len(four)]]
                c, d = queries[four[2 % len(four)]], queries[four[3 % len(four)]]
                for lane, row in enumerate(own):
                    sums = _squares(simd.floats_at(addresses[lane]), scales[row], a, b, c, d)
                    for i, query in enumerate(four):
                        value = _bound(sums[i], width, pairs.metric == COSINE)
                        keys[waiting], owners[waiting] = key(value, pairs.position + row), query
                        waiting += keys[waiting] < heaps[query, 0]
                if waiting:
                    measured(pairs, keys, owners, waiting, heaps)


@helper
def _squares(
    row: np.ndarray, scale: float, a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray
) -> tuple[np.float32, ...]:
    """Σ(query − scale · row)² for four queries, in float32."""
    p = q = r = s = np.float32(0)
    for j in range(len(a)):
        x = row[j] * scale
        p += (a[j] - x) * (a[j] - x)
        q += (b[j] - x) * (b[j] - x)
        r += (c[j] - x) * (c[j] - x)
        s += (d[j] - x) * (d[j] - x)
    return p, q, r, s


@helper
def _bound(squares: float, width: int, cosine: bool) -> float:
    """Takes rounding and underflow off a float32 sum. For unit vectors, 1 − cos = |a − b|² / 2."""
    if not squares < np.inf:
        return 0.0
    length = np.sqrt(max(squares * (1 - (width + 8) * 2.0**-23) - width * 2.0**-125, 0.0))
    return max(length - 2.0**-21, 0.0) ** 2 / 2 if cosine else length


@helper
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Numba's own slice assignment is several times slower."""
    for j in range(len(source)):
        target[j] = source[j]
