"""The two passes of an exact search, from the bounds of all pairs to the few that are measured.

The first bounds every pair, and keeps the least few of each tile. A *mark* is the bits of a float32
bound, whose last five give way to the row's place in its tile. A tile's four *leaders* are the
least marks of its even and of its odd rows, and then the second least of each. They name nearly all
rows that can win. Writing and reading the other marks would take as long as computing them, so a
tile is scanned again in the rare case that they matter.

In the second pass, rows with the least bounds go first and set a threshold close to the final one.
Every other row that could still beat it passes through the finer codes, and only then is its vector
read.
"""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from layerknn.search.kernels import points, simd
from layerknn.search.kernels.codes import addresses, bound
from layerknn.search.kernels.compilation import helper, kernel
from layerknn.search.kernels.metrics import COSINE, EMPTY, EUCLIDEAN, POSITION
from layerknn.search.kernels.nearest import Pairs, key, measured
from layerknn.search.kernels.simd import BITS, I64, QUERIES, Emitter, call, intrinsic_of, shuffle
from layerknn.search.kernels.slabs import TILE, Slab
from layerknn.search.kernels.workers import Workers
from layerknn.store.derived import Arrays, Layout, Pieces, layout_of

LEADERS = 4
PLACE = TILE - 1
DIFFERENCES = -1
_BATCH = 256
# The tiles whose leaders are compared at once, and a bit for the first leader of each.
_STRIP = TILE // LEADERS
_FIRSTS = sum(1 << place for place in range(0, TILE, LEADERS))
_NOMINEES = 2
# How many candidates ahead their codes are fetched from memory.
_AHEAD = 12


class Coarse(NamedTuple):
    """The codes that are scanned.

    Attributes:
        panels, panel_terms: The rows', tile by tile.
        codes, terms: The queries'.
        unit: `DIFFERENCES` for those of `codes`. For those of `points`, the bits of the float32
            unit, or 0 for the cosine distance, and `points.BYTES` if they are bytes.
    """

    panels: np.ndarray
    panel_terms: np.ndarray
    codes: np.ndarray
    terms: np.ndarray
    unit: int = DIFFERENCES


def index_recipe(
    slab: Slab,
    learnt: Arrays,
    width: int,
    edges: np.ndarray,
    encode: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    workers: Workers,
) -> tuple[Layout, Pieces]:
    """What an index keeps of `slab`: the arrays that it has `learnt`, and those of `encode`.

    That gives some rows' part of `Coarse`, whose codes have `width` bytes, and then of `Pairs`.
    """
    coded = {
        "panels": ("u1", (slab.tiles, TILE * width)),
        "panel_terms": ("f4", (slab.tiles, 3, TILE)),
        "codes": ("u1", (slab.rows, int(edges[-1]))),
        "terms": ("f4", (slab.rows, len(edges) - 1, 3)),
    }

    def piece(rows: slice) -> Arrays:
        return dict(zip(coded, encode(slab.sound(slab.read(rows))), strict=True))

    return {**layout_of(learnt), **coded}, chain([learnt], workers.map(piece, slab.pieces(2**19)))


def write_marks(emitter: Emitter, count: int, whole: bool, *arguments: ir.Value) -> None:
    """Writes the leaders of `count` queries against a panel, or the `whole` of their marks."""
    builder = emitter.builder
    unit, target, stride, *inputs = arguments

    def write(bounds: list[ir.Value]) -> None:
        places, rest = BITS(list(range(TILE))), BITS([~PLACE] * TILE)
        marks = [builder.or_(builder.and_(builder.bitcast(x, BITS), rest), places) for x in bounds]
        for index, own in enumerate(marks if whole else _leaders(emitter, marks)):
            address = emitter.at(target, stride, index)
            emitter.prefetch(emitter.at(address, 64), locality=2)
            emitter.store(address, own)

    with builder.if_else(builder.icmp_signed("==", unit, I64(DIFFERENCES))) as (plain, multiplied):
        with plain:
            write(emitter.tile_bounds(count, *inputs))
        with multiplied:
            write(points.tile_bounds(emitter, count, unit, *inputs))


def _leaders(emitter: Emitter, marks: list[ir.Value]) -> list[ir.Value]:
    """A tournament that keeps each winner's runner-up. The queries share their instructions."""
    builder, count = emitter.builder, len(marks)

    def halves(values: ir.Value) -> list[ir.Value]:
        size = values.type.count // count // 2
        lanes = [2 * size * query + lane for query in range(count) for lane in range(size)]
        return [shuffle(builder, values, [x + start for x in lanes]) for start in (0, size)]

    def choose(end: str, a: ir.Value, b: ir.Value) -> ir.Value:
        return call(builder, f"llvm.s{end}.v{a.type.count}i32", a.type, a, b)

    first, second = emitter.join(marks), None
    while first.type.count > 2 * count:
        rivals = halves(first)
        first, beaten = choose("min", *rivals), choose("max", *rivals)
        second = beaten if second is None else choose("min", beaten, choose("min", *halves(second)))
    lanes = [[2 * query + x for x in (0, 1, 2 * count, 2 * count + 1)] for query in range(count)]
    return [shuffle(builder, first, own, second) for own in lanes]


_lead_four = intrinsic_of(9, lambda e, *arguments: write_marks(e, QUERIES, False, *arguments))
_lead_one = intrinsic_of(9, lambda e, *arguments: write_marks(e, 1, False, *arguments))
_mark_all = intrinsic_of(9, lambda e, *arguments: write_marks(e, 1, True, *arguments))


@kernel
def find(coarse: Coarse, leaders: np.ndarray, stop: np.ndarray) -> None:
    """Fills each query's row of `leaders` with the `LEADERS` marks of one tile after another."""
    panels, panel_terms, codes, terms, unit = coarse
    count, stride = len(leaders), np.int64(leaders.shape[1] * 4)
    for tile in range(len(panels)):
        if stop[0]:
            return
        query = np.int64(0)
        while query < count:
            target = np.int64(leaders.ctypes.data) + query * stride + tile * LEADERS * 4
            inputs = addresses(panels, panel_terms, codes, terms, tile, query)
            if query + QUERIES <= count:
                _lead_four(unit, target, stride, *inputs)
                query += QUERIES
            else:
                _lead_one(unit, target, stride, *inputs)
                query += 1


@helper
def _mark_tile(coarse: Coarse, tile: int, query: int, target: int) -> None:
    """Writes all of a tile's marks at the address `target`. They equal those of `find`."""
    panels, panel_terms, codes, terms, unit = coarse
    panel, rows, code, own, width, _ = addresses(panels, panel_terms, codes, terms, tile, query)
    _mark_all(unit, target, 0, panel, rows, code, own, width, panel + 1024)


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
        _mark_tile(coarse, tile, query, marks)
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
                product = np.int32(points.of_bytes(a, b, width))
                value = points.bound(product, own, other, pairs.unit, pairs.metric == COSINE)
            keys[kept], owners[kept] = key(value, position), query
            kept += keys[kept] < heaps[query, 0]
    return kept
