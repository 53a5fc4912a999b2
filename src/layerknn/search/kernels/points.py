"""Integer codes whose dot products bound the Euclidean and the cosine distance from below.

A vector becomes a *point*: it is scaled to unit length for cosine, since 1 − cos = |a − b|² / 2 for
such vectors, and the slab's centre is taken off. Projecting points on orthonormal directions only
shortens their distances. A code c, times its own scale, lies within a known slack of its point, so

    |a − b| ≥ √(square(a) + square(b) − 2 scale(a) scale(b) c(a)·c(b)) − slack(a) − slack(b)

where the square is |scale · c|². Square, scale and slack are a vector's three *terms*. The dot
product is exact, and the terms allow for the float32 rounding of everything else.

A panel holds four bytes of each of `TILE` rows in turn, then the next four of each. They are two
16-bit values, or four of `Points.as_bytes`.
"""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from layerknn.search.kernels.codes import Coded
from layerknn.search.kernels.compilation import helper, kernel
from layerknn.search.kernels.simd import (
    BITS,
    BOUNDS,
    F32,
    I8,
    I16,
    I32,
    I64,
    SHRINK,
    Emitter,
    call,
    intrinsic_of,
)
from layerknn.search.kernels.slabs import TILE, aligned, read_only

# No code is much longer than this, so that no dot product overflows 32 bits.
_LENGTH = 30_000
STORED_MOST = 63
BYTES = 2**32
"""Added to the bits of a unit, it says that the codes are bytes."""


@dataclass(frozen=True)
class Points:
    """Some points, as float32 `directions` of unit length and their `lengths` in a slab's unit.

    `margin` is a slack that every point has.
    """

    directions: np.ndarray
    lengths: np.ndarray
    margin: float

    @staticmethod
    def of(vectors: np.ndarray, centre: np.ndarray, unit: float, cosine: bool) -> "Points":
        directions, lengths = np.empty(vectors.shape, np.float32), np.empty(len(vectors))
        _centre(read_only(vectors), read_only(centre), cosine, directions, lengths)
        # For cosine, the rounding of 1 − cos itself. Otherwise, that of squares which underflow.
        margin = ((len(centre) + 8) * 2.0**-50) ** 0.5 if cosine else 1e-17
        return Points(directions, lengths / unit, margin)

    def coded(
        self,
        kind: type[np.integer],
        multiple: int,
        basis: np.ndarray | None = None,
        most: int | None = None,
    ) -> Coded:
        """The codes, as bytes filled up to a `multiple`, and the terms, float32 (n, 3).

        With a `basis`, they are those of the points' projections on its rows. No value of a code
        lies beyond ±`most`.
        """
        values, error = self.directions, 2.0**-20
        if basis is not None:
            # In any order of summation, each value is within this many roundings of the truth.
            values = self.directions @ basis.T
            error += len(basis) ** 0.5 * (basis.shape[1] + 4) * 2.0**-23
        size = -(-values.shape[1] * np.dtype(kind).itemsize // multiple) * multiple
        codes, terms = (
            aligned((len(values), size), np.uint8),
            np.empty((len(values), 3), np.float32),
        )
        steps, most = np.full(len(values), _LENGTH, np.float32), most or np.iinfo(kind).max
        if most < _LENGTH:
            steps = most / np.maximum(np.abs(values).max(axis=1), most / steps)
        _round(values, self.lengths, steps, error, self.margin, codes.view(kind), terms)
        return read_only(codes), read_only(terms)

    def as_bytes(self, stored: bool) -> Coded:
        """Codes of one byte a value, and their terms, for stored rows or else for queries.

        Processors multiply a byte without a sign by one with a sign, and some overflow unless the
        first is below 128. So a row's values have seven bits, and are raised by 64. A query's last
        four bytes hold what that adds to a dot product, and a row's are 0.
        """
        codes, terms = self.coded(np.int8, 4, most=STORED_MOST if stored else None)
        whole = aligned((len(codes), codes.shape[1] + 4), np.uint8)
        np.add(codes, 64 * stored, out=whole[:, :-4])
        whole.view(np.int32)[:, -1] = 0 if stored else 64 * codes.view(np.int8).sum(axis=1)
        return read_only(whole), terms


@helper
def bound(product: int, a: np.ndarray, b: np.ndarray, unit: float, cosine: bool) -> float:
    """The lower bound on a distance, from the dot product of two codes and their terms."""
    square = np.float64(a[0]) + b[0] - 2 * np.float64(a[1]) * b[1] * product
    length = np.sqrt(square if square > 0 else 0.0) - a[2] - b[2]
    length = length if length > 0 else 0.0
    return length * length / 2 if cosine else length * unit


@kernel
def _centre(
    vectors: np.ndarray,
    centre: np.ndarray,
    cosine: bool,
    directions: np.ndarray,
    lengths: np.ndarray,
) -> None:
    width = len(centre)
    for i in range(len(vectors)):
        square = 0.0
        for j in range(width if cosine else 0):
            square += np.float64(vectors[i, j]) * vectors[i, j]
        scale = 1 / np.sqrt(square) if square else 1.0
        square = 0.0
        for j in range(width):
            value = vectors[i, j] * scale - centre[j]
            square += value * value
        lengths[i] = np.sqrt(square)
        shrink = 1 / lengths[i] if square else 0.0
        for j in range(width):
            directions[i, j] = (vectors[i, j] * scale - centre[j]) * shrink


@kernel
def _round(
    values: np.ndarray,
    lengths: np.ndarray,
    steps: np.ndarray,
    error: float,
    margin: float,
    codes: np.ndarray,
    terms: np.ndarray,
) -> None:
    """Codes `values`, which are within `error` of the truth, in so many `steps` per unit."""
    width = values.shape[1]
    for i in range(len(values)):
        per_step = steps[i]
        square, moved = np.int32(0), np.float32(0)
        for j in range(width):
            value = values[i, j] * per_step
            point = np.rint(value)
            whole = np.int32(point)
            codes[i, j] = whole
            square = np.int32(square + whole * whole)
            moved += (value - point) * (value - point)
        for j in range(width, codes.shape[1]):
            codes[i, j] = 0
        length = lengths[i]
        scale = length / per_step
        slack = np.sqrt(moved * (1 + (width + 4) * 2.0**-23)) * scale + error * length + margin
        # A point whose square would overflow is bounded by 0.
        usable = length < 1e15
        terms[i, 0] = scale * scale * square * SHRINK if usable else 0.0
        terms[i, 1] = scale if usable else 0.0
        terms[i, 2] = slack * (1 + 2.0**-20) if usable else np.inf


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
    """The bound on |a − b|, for one query and `TILE` rows."""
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
