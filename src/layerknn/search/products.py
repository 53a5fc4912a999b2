"""Vector code for the dot products of `points`. The intrinsics take raw addresses.

A panel holds two 16-bit values of each of `TILE` rows in turn, then the next two of each.
"""

from llvmlite import ir
from numba.core import cgutils

from layerknn.search.arrays import TILE
from layerknn.search.instructions import I8, I16, I32, I64, call
from layerknn.search.simd import BOUNDS, F32, Emitter, intrinsic_of


def tile_bounds(
    emitter: Emitter, count: int, unit_bits: ir.Value, *arguments: ir.Value
) -> list[ir.Value]:
    """`Emitter.tile_bounds` for these codes. The float32 unit is 0 for the cosine distance."""
    builder = emitter.builder
    panel, row_terms, codes, terms, width, ahead = arguments
    unit = builder.bitcast(builder.trunc(unit_bits, I32), F32)
    cosine = builder.fcmp_ordered("==", unit, F32(0))
    queries = [emitter.at(codes, width, index) for index in range(count)]
    bounds = []
    for index, products in enumerate(_panel(emitter, panel, queries, width, ahead)):
        lengths = _lengths(emitter, products, row_terms, emitter.at(terms, index, 12))
        halves = emitter.multiply(lengths, BOUNDS([0.5] * TILE))
        factors = builder.select(cosine, halves, emitter.splat(unit, TILE))
        bounds.append(emitter.multiply(lengths, factors))
    return bounds


def pair(emitter: Emitter, a: ir.Value, b: ir.Value, width: ir.Value) -> ir.Value:
    """The dot product of `width` signed bytes, a multiple of 64."""
    builder, lanes = emitter.builder, emitter.isa.size // 2
    totals = emitter.zeros(ir.VectorType(I32, lanes // 2), 64 // lanes)
    with cgutils.for_range_slice(builder, I64(0), width, I64(64)) as (start, _):
        for part, slot in enumerate(totals):
            places = (emitter.at(builder.add(x, start), part, lanes) for x in (a, b))
            narrow = (emitter.load(place, ir.VectorType(I8, lanes)) for place in places)
            x, y = (builder.sext(values, ir.VectorType(I16, lanes)) for values in narrow)
            builder.store(
                builder.add(builder.load(slot), emitter.isa.products(builder, x, y)), slot
            )
    sums = emitter.join([builder.load(slot) for slot in totals])
    return call(builder, "llvm.vector.reduce.add.v32i32", I32, sums)


def _panel(
    emitter: Emitter, panel: ir.Value, queries: list[ir.Value], width: ir.Value, ahead: ir.Value
) -> list[ir.Value]:
    """Each query's dot products with `TILE` rows. It fetches from `ahead` meanwhile."""
    builder, size = emitter.builder, emitter.isa.size
    vectors, vector = min(emitter.isa.vectors, 4 * TILE // size), ir.VectorType(I16, size // 2)
    parts: list[list[ir.Value]] = [[] for _ in queries]
    for first in range(0, 4 * TILE, size * vectors):
        totals = [emitter.zeros(ir.VectorType(I32, size // 4), vectors) for _ in queries]
        with cgutils.for_range(builder, builder.lshr(width, I64(2))) as loop:
            if first == 0:
                emitter.fetch_panel(ahead, loop.index, 4 * TILE, len(queries))
            start = emitter.at(emitter.at(panel, loop.index, 4 * TILE), first)
            rows = [emitter.load(emitter.at(start, v, size), vector) for v in range(vectors)]
            for query, slots in zip(queries, totals, strict=True):
                word = emitter.load(emitter.at(query, loop.index, 4), I32)
                spread = builder.bitcast(emitter.splat(word, size // 4), vector)
                for row, slot in zip(rows, slots, strict=True):
                    gained = emitter.isa.products(builder, row, spread)
                    builder.store(builder.add(builder.load(slot), gained), slot)
        for part, slots in zip(parts, totals, strict=True):
            part += [builder.load(slot) for slot in slots]
    return [emitter.join(part) for part in parts]


def _lengths(
    emitter: Emitter, products: ir.Value, row_terms: ir.Value, query_terms: ir.Value
) -> ir.Value:
    """The bound of `points` on |a − b|, for one query and `TILE` rows."""
    builder = emitter.builder
    square, scale, slack = (
        emitter.load(emitter.at(row_terms, i, 4 * TILE), BOUNDS) for i in range(3)
    )
    own = [emitter.load(emitter.at(query_terms, i, 4), F32) for i in range(3)]
    own = [emitter.splat(x, TILE) for x in (own[0], emitter.add(own[1], own[1]), own[2])]
    shared = emitter.multiply(emitter.multiply(builder.sitofp(products, BOUNDS), scale), own[1])
    squares = emitter.subtract(emitter.add(square, own[0]), shared)
    # The root of a negative number is NaN, which `positive` makes 0.
    roots = call(builder, f"llvm.sqrt.v{TILE}f32", BOUNDS, squares)
    return emitter.positive(emitter.subtract(roots, emitter.add(slack, own[2])))


of_bytes = intrinsic_of(3, pair)
