"""Byte codes whose differences bound the L1 distance from below.

A `Level` sums groups of dimensions, each with a sign, since |Σ±(a − b)| ≤ Σ|a − b|. It rounds the
sums to a grid with one step for all groups. A group whose range needs more than 255 steps takes
several bytes that fill one after the other, so that a few huge dimensions do not coarsen the rest.
With the sums in steps,

    L1(a, b) ≥ Σ|code(a) − code(b)| + |excess(a) − excess(b)| − slack(a) − slack(b)

where the excess is how far a vector lies outside the grid, and the slack how far rounding moved it.
Dividing by weight(a) + weight(b) gives the metric: the L1 norms for Bray-Curtis, and the size of a
step for Manhattan. Slack, excess and weight are a vector's three *terms*.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from layerknn.search.kernels import simd
from layerknn.search.kernels.compilation import helper, kernel
from layerknn.search.kernels.simd import QUERIES, SHRINK
from layerknn.search.kernels.slabs import TILE, aligned, read_only

Coded = tuple[np.ndarray, np.ndarray]
"""The codes and terms of some vectors."""


@dataclass(frozen=True)
class Level:
    """One way of coding vectors.

    Attributes:
        group: The group g of each dimension, or ~g if the dimension is subtracted from it.
        offset: The value of each group's first grid point.
        span: The length of each group's grid, in steps: 255 per byte.
        step: The distance between grid points.
    """

    group: np.ndarray
    offset: np.ndarray
    span: np.ndarray
    step: float

    @classmethod
    def learn(cls, sample: np.ndarray, group: np.ndarray) -> Self:
        """Fits the grid to a sample of rows. A poor fit costs speed, never exactness."""
        sums, groups = sample, max(group.max(), ~group.min()) + 1
        if groups < len(group):
            sums = np.empty((len(sample), groups), np.float32)
            _sum_rows(read_only(sample), read_only(group), np.empty(4 * groups), sums)
        # The median of several extremes ignores stray rows.
        folds = np.array_split(sums, min(7, len(sums)))
        low = np.median([fold.min(axis=0) for fold in folds], axis=0).astype(np.float64)
        high = np.median([fold.max(axis=0) for fold in folds], axis=0).astype(np.float64)
        step = _step(high - low)
        span = 255 * np.maximum(np.ceil((high - low) / step / 255), 1)
        # A dimension's usual value, such as a ReLU's zero, goes on the grid and leaves no slack.
        usual = np.median(sums[: 2 * len(folds) + 1], axis=0).astype(np.float64)
        offset = usual - step * np.round((usual - (low + high) / 2) / step + span / 2)
        return cls(read_only(group), read_only(offset), read_only(span), step)

    @cached_property
    def wide(self) -> np.ndarray:
        """The groups that take several bytes."""
        return np.flatnonzero(self.span > 255)

    def width(self, multiple: int) -> int:
        """The bytes of one code, rounded up to a `multiple`."""
        return -(-int(self.span.sum()) // (255 * multiple)) * multiple


def _step(ranges: np.ndarray) -> float:
    """Weighs precision against bytes: half the step is worth a fifth more of them."""
    if not ranges.any():
        return 1.0
    steps = ranges.max() / 254 * 2.0 ** (-np.arange(48) / 4)
    sizes = np.array([np.maximum(np.ceil(ranges / step / 255), 1).sum() for step in steps])
    costs = np.where(sizes <= 2 * len(ranges), (sizes + 16) * steps**0.25, np.inf)
    return float(steps[costs.argmin()])


def encode(level: Level, rows: np.ndarray, width: int, braycurtis: bool) -> Coded:
    """The codes, uint8 (n, width), and the terms, float32 (n, 3), of float32 `rows`."""
    codes, terms = np.empty((len(rows), width), np.uint8), np.empty((len(rows), 3), np.float32)
    grid = level.group, level.offset, level.span, level.step, level.wide
    room = np.empty(4 * len(level.offset)), np.empty(len(level.offset))
    _encode(read_only(rows), *grid, braycurtis, *room, codes, terms)
    return read_only(codes), read_only(terms)


def panels(
    codes: np.ndarray,
    terms: np.ndarray,
    word: type[np.integer] = np.uint64,
    far: tuple[float, ...] = (-np.inf, 0, 1),
) -> tuple[np.ndarray, np.ndarray]:
    """Codes and terms in the scan's layout. Rows that fill the last tile get the terms `far`."""
    if missing := -len(codes) % TILE:
        codes = np.vstack([codes, np.zeros((missing, codes.shape[1]), np.uint8)])
        terms = np.vstack([terms, np.full((missing, 3), far, np.float32)])
    words = codes.view(word).reshape(len(codes) // TILE, TILE, -1).transpose(0, 2, 1)
    terms = terms.reshape(-1, TILE, 3).transpose(0, 2, 1)
    return read_only(words.copy().view(np.uint8).reshape(len(words), -1)), read_only(terms.copy())


@helper
def bound(differences: int, a: np.ndarray, b: np.ndarray) -> np.float32:
    """The lower bound on a distance, from Σ|code(a) − code(b)| and the two vectors' terms."""
    steps = differences * SHRINK + abs(np.float64(a[1]) - b[1]) - a[0] - b[0]
    value = steps / (np.float64(a[2]) + b[2])
    return np.float32(value if value > 0 else 0.0)


@helper
def _sum_groups(rows: np.ndarray, first: int, group: np.ndarray, fours: np.ndarray) -> None:
    """The sums of four rows side by side, which keeps the additions from waiting for each other."""
    last = len(rows) - 1
    a, b, c, d = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
    for j in range(len(fours)):
        fours[j] = 0
    for j in range(len(group)):
        flip = group[j] >> 31
        at, sign = np.int64(np.uint32(group[j] ^ flip)) * 4, np.float64(flip | 1)
        w, x = fours[at] + rows[a, j] * sign, fours[at + 1] + rows[b, j] * sign
        y, z = fours[at + 2] + rows[c, j] * sign, fours[at + 3] + rows[d, j] * sign
        fours[at], fours[at + 1], fours[at + 2], fours[at + 3] = w, x, y, z


@kernel
def _sum_rows(rows: np.ndarray, group: np.ndarray, fours: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(rows)):
        if i % 4 == 0:
            _sum_groups(rows, i, group, fours)
        for j in range(sums.shape[1]):
            sums[i, j] = fours[4 * j + i % 4]


@kernel
def _encode(
    rows: np.ndarray,
    group: np.ndarray,
    offset: np.ndarray,
    span: np.ndarray,
    step: float,
    wide: np.ndarray,
    braycurtis: bool,
    fours: np.ndarray,
    sums: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
) -> None:
    groups, dimensions, per_step = len(offset), len(group), 1 / step
    for i in range(len(rows)):
        norm = 0.0
        for j in range(dimensions):
            norm += abs(np.float64(rows[i, j]))
        if groups == dimensions:
            for j in range(dimensions):
                sums[j] = rows[i, j]
        else:
            if i % 4 == 0:
                _sum_groups(rows, i, group, fours)
            for j in range(groups):
                sums[j] = fours[4 * j + i % 4]
        slack = excess = 0.0
        for j in range(groups):
            value = (sums[j] - offset[j]) * per_step
            inside = value if value > 0 else 0.0
            inside = inside if inside < span[j] else span[j]
            point = np.rint(inside)
            excess += abs(value - inside)
            slack += abs(inside - point)
            sums[j] = point
            codes[i, j] = np.int32(point if point < 255 else 255.0)
        column = groups
        for large in wide:
            for filled in range(255, int(span[large]), 255):
                codes[i, column] = min(max(int(sums[large]) - filled, 0), 255)
                column += 1
        for j in range(column, codes.shape[1]):
            codes[i, j] = 0
        norm *= per_step
        excess = min(excess, 1e30)
        # The second and third parts cover the rounding of a bound, and of the sums above.
        terms[i, 0] = (slack + 2**-18 * (slack + excess)) + 2**-50 * dimensions * (norm + 255)
        terms[i, 1] = excess
        terms[i, 2] = max(norm if braycurtis else per_step / 2, 1e-37) * (1 + 2**-20)


@kernel
def scan(
    row_panels: np.ndarray,
    row_terms: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    minima: np.ndarray,
    stop: np.ndarray,
) -> None:
    """Fills `bounds`, (tiles, queries, TILE), and each tile's `minima`, with float32 bits."""
    count = len(codes)
    for tile in range(len(row_panels)):
        if stop[0]:
            return
        query = np.int64(0)
        while query < count:
            inputs = addresses(row_panels, row_terms, codes, terms, tile, query)
            own = np.int64(bounds.ctypes.data) + (tile * count + query) * TILE * 4
            least = np.int64(minima.ctypes.data) + (tile * count + query) * 4
            if query + QUERIES <= count:
                simd.tile_of_four(own, least, *inputs)
                query += QUERIES
            else:
                simd.tile_of_one(own, least, *inputs)
                query += 1


@helper
def addresses(
    row_panels: np.ndarray,
    row_terms: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    tile: int,
    query: int,
) -> tuple[np.int64, ...]:
    """The arguments of `Emitter.tile_bounds`."""
    width = codes.shape[1]
    panel = np.int64(row_panels.ctypes.data) + tile * TILE * width
    return (
        panel,
        np.int64(row_terms.ctypes.data) + tile * TILE * 12,
        np.int64(codes.ctypes.data) + query * width,
        np.int64(terms.ctypes.data) + query * 12,
        np.int64(width),
        # The first four groups of queries each fetch a quarter of a later panel.
        panel + max(TILE * width, 8192) + 8 * min(query // QUERIES, 3) * width,
    )


def all_bounds(queries: Coded, rows: Coded) -> np.ndarray:
    """The (queries, rows) matrix of bounds between two small sets of codes and terms."""
    bounds = panel_bounds(queries, *panels(*rows)).view(np.float32)
    return np.ascontiguousarray(bounds[:, : len(rows[0])])


def panel_bounds(queries: Coded, row_panels: np.ndarray, row_terms: np.ndarray) -> np.ndarray:
    """The same for rows in panels, as float32 bits, with a column for each place of a tile."""
    bounds = aligned((len(row_panels), len(queries[0]), TILE), np.int32)
    minima = np.empty(bounds.shape[:2], np.int32)
    scan(row_panels, row_terms, *map(read_only, queries), bounds, minima, np.zeros(1, np.bool_))
    return bounds.transpose(1, 0, 2).reshape(len(queries[0]), -1)
