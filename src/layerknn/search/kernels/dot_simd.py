"""Vector code for the dot products of `points`. The intrinsics take raw addresses.

A panel holds four bytes of each of `TILE` rows in turn, then the next four of each. They are two
16-bit values, or four of `Points.as_bytes`.
"""

from llvmlite import ir
from numba.core import cgutils

from layerknn.search.kernels.arrays import TILE
from layerknn.search.kernels.instructions import I8, I16, I32, I64, call
from layerknn.search.kernels.simd import BITS, BOUNDS, F32, Emitter, intrinsic_of

BYTES = 2**32
"""Added to the bits of a unit, it says that the codes are bytes."""


def tile_bounds(
    emitter: Emitter, count: int, unit_bits: ir.Value, *arguments: ir.Value
) -> list[ir.Value]:
    """`Emitter.tile_bounds` for these codes. The float32 unit is 0 for the cosine distance."""
    builder = emitter.builder
    panel, row_terms, codes, terms, width, ahead = arguments
    unit = builder.bitcast(builder.trunc(unit_bits, I32), F32)
    cosine = builder.fcmp_ordered("==", unit, F32(0))
    queries = [emitter.at(codes, width, index) for index in range(count)]
    slots, bounds = emitter.zeros(BITS, count), []
    with builder.if_else(builder.icmp_signed(">=", unit_bits, I64(BYTES))) as branches:
        for branch, narrow in zip(branches, (True, False), strict=True):
            with branch:
                found = _panel(emitter, narrow, panel, queries, width, ahead)
                for slot, products in zip(slots, found, strict=True):
                    builder.store(products, slot)
    for index, slot in enumerate(slots):
        lengths = _lengths(emitter, builder.load(slot), row_terms, emitter.at(terms, index, 12))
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
    emitter: Emitter,
    narrow: bool,
    panel: ir.Value,
    queries: list[ir.Value],
    width: ir.Value,
    ahead: ir.Value,
) -> list[ir.Value]:
    """Each query's dot products with `TILE` rows. It fetches from `ahead` meanwhile."""
    builder, isa, size = emitter.builder, emitter.isa, emitter.isa.size
    vectors, vector = min(isa.vectors, 4 * TILE // size), ir.VectorType(I32, size // 4)

    def add(total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        if narrow:
            return isa.add_byte_products(builder, total, a, b)
        halves = (builder.bitcast(x, ir.VectorType(I16, size // 2)) for x in (a, b))
        return builder.add(total, isa.products(builder, *halves))

    parts: list[list[ir.Value]] = [[] for _ in queries]
    for first in range(0, 4 * TILE, size * vectors):
        totals = [emitter.zeros(vector, vectors) for _ in queries]
        with cgutils.for_range(builder, builder.lshr(width, I64(2))) as loop:
            if first == 0:
                emitter.fetch_panel(ahead, loop.index, 4 * TILE, len(queries))
            start = emitter.at(emitter.at(panel, loop.index, 4 * TILE), first)
            rows = [emitter.load(emitter.at(start, v, size), vector) for v in range(vectors)]
            for query, slots in zip(queries, totals, strict=True):
                word = emitter.splat(emitter.load(emitter.at(query, loop.index, 4), I32), size // 4)
                for row, slot in zip(rows, slots, strict=True):
                    builder.store(add(builder.load(slot), row, word), slot)
        for part, slots in zip(parts, totals, strict=True):
            part += [builder.load(slot) for slot in slots]
    products = [emitter.join(part) for part in parts]
    if not narrow:
        return products
    excess = (emitter.load(emitter.at(builder.add(query, width), -4), I32) for query in queries)
    return [builder.sub(x, emitter.splat(y, TILE)) for x, y in zip(products, excess, strict=True)]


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
