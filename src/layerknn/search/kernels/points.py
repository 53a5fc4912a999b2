"""Integer codes whose dot products bound the Euclidean and the cosine distance from below.

A vector becomes a *point*: it is scaled to unit length for cosine, since 1 − cos = |a − b|² / 2 for
such vectors, and the slab's centre is taken off. Projecting points on orthonormal directions only
shortens their distances. A code c, times its own scale, lies within a known slack of its point, so

    |a − b| ≥ √(square(a) + square(b) − 2 scale(a) scale(b) c(a)·c(b)) − slack(a) − slack(b)

where the square is |scale · c|². Square, scale and slack are a vector's three *terms*. The dot
product is exact, and the terms allow for the float32 rounding of everything else.
"""

from dataclasses import dataclass

import numpy as np

from layerknn.search.kernels.arrays import aligned, read_only
from layerknn.search.kernels.compiled import helper, kernel
from layerknn.search.kernels.simd import SHRINK

# No code is much longer than this, so that no dot product overflows 32 bits.
_LENGTH = 30_000
STORED_MOST = 63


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
    ) -> tuple[np.ndarray, np.ndarray]:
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

    def as_bytes(self, stored: bool) -> tuple[np.ndarray, np.ndarray]:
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
