"""The first pass of an exact search: it bounds every pair, and keeps the least few of each tile.

A *mark* is the bits of a float32 bound, whose last five give way to the row's place in its tile.
A tile's four *leaders* are the least marks of its even and of its odd rows, and then the second
least of each. They name nearly all rows that can win. Writing and reading the other marks would
take as long as computing them, so a tile is scanned again in the rare case that they matter.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from layerknn.search.kernels import dot_simd
from layerknn.search.kernels.arrays import TILE
from layerknn.search.kernels.compiled import helper, kernel
from layerknn.search.kernels.instructions import I64, call, shuffle
from layerknn.search.kernels.scan import addresses
from layerknn.search.kernels.simd import BITS, QUERIES, Emitter, intrinsic_of

LEADERS = 4
PLACE = TILE - 1
DIFFERENCES = -1


class Coarse(NamedTuple):
    """The codes that are scanned.

    Attributes:
        panels, panel_terms: The rows', tile by tile.
        codes, terms: The queries'.
        unit: `DIFFERENCES` for those of `codes`. For those of `points`, the bits of the float32
            unit, or 0 for the cosine distance, and `products.BYTES` if they are bytes.
    """

    panels: np.ndarray
    panel_terms: np.ndarray
    codes: np.ndarray
    terms: np.ndarray
    unit: int = DIFFERENCES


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
            write(dot_simd.tile_bounds(emitter, count, unit, *inputs))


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
def mark_all(coarse: Coarse, tile: int, query: int, target: int) -> None:
    """Writes all of a tile's marks at the address `target`. They equal those of `find`."""
    panels, panel_terms, codes, terms, unit = coarse
    panel, rows, code, own, width, _ = addresses(panels, panel_terms, codes, terms, tile, query)
    _mark_all(unit, target, 0, panel, rows, code, own, width, panel + 1024)
