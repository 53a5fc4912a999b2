"""The approximate index of one slab: its rows, clustered by k-means on their byte codes.

Every metric clusters by the L1 distance between codes (of unit vectors, for cosine). That is fast,
and being integer arithmetic, it gives a query the same cells in any batch.

The search within the cells that a query chose is exact. A cell is read once for all its queries.
"""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from layerknn.search.kernels import simd
from layerknn.search.kernels.codes import (
    Coded,
    Level,
    all_bounds,
    encode,
    panel_bounds,
    panels,
    scan,
)
from layerknn.search.kernels.compilation import helper, kernel
from layerknn.search.kernels.metrics import COSINE, L1_METRICS, METRICS
from layerknn.search.kernels.nearest import Pairs, keep, key, measure, measured, merge
from layerknn.search.kernels.slabs import TILE, Slab, read_only
from layerknn.search.kernels.workers import Workers
from layerknn.store.derived import Arrays, Layout, Pieces, layout_of

# Change the name whenever the meaning of the derived arrays changes.
NAME = "cells2"
# Any other metric is searched exactly.
PROBED_METRICS = ("braycurtis", "manhattan", "euclidean", "cosine")
LEAST_ROWS = 4096
"""A shorter slab is searched exactly."""
_CELL_ROWS = 128
_ROUNDS = 6
_TRAINING_BYTES = 2**26
_PIECE_VALUES = 2**20
_TILES = 16
_SHORTLIST = 3
"""The rows per neighbour that are listed in one turn."""


class Cells:
    """The cells of one slab. Each fills whole tiles.

    Attributes:
        arrays: `centres` and `centre_terms` are the cells' panels. `first` is each cell's first
            tile, and `rows` has the slab's row in each place of a tile, or −1. Bray-Curtis and
            Manhattan add those rows' `panels` and `panel_terms`; the others, a factor per row in
            `scales`.
    """

    def __init__(self, slab: Slab, metric: str, workers: Workers) -> None:
        self.slab = slab
        self.metric = metric
        self.coded = metric in L1_METRICS
        self.arrays = arrays = slab.derived(NAME, lambda: self._recipe(workers))
        self._level = Level(arrays["group"], arrays["offset"], arrays["span"], arrays["step"][0])

    def prepared(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors` as they are compared: of unit length for cosine."""
        if self.metric != "cosine":
            return vectors
        return (vectors * _inverse_norms(vectors)[:, None]).astype(np.float32)

    def encode(self, prepared: np.ndarray) -> Coded:
        return encode(self._level, prepared, self._level.width(8), self.metric == "braycurtis")

    def visitors(self, queries: Coded, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The queries that have each cell in their nearest `share`, and where each cell's start."""
        cells, centres = len(self.arrays["first"]) - 1, self.arrays["centres"]
        keys = panel_bounds(_estimating(queries), centres, self.arrays["centre_terms"])
        # A cell's number takes the place of its distance's last bits.
        number = (1 << cells.bit_length()) - 1
        keys &= ~number
        keys |= np.arange(keys.shape[1], dtype=np.int32) & number
        count = int(np.ceil(share * cells))
        keys[:, :cells].partition(count - 1, axis=1)
        chosen = (keys[:, :count] & number).astype(np.uint16).ravel()
        starts = np.append(0, np.bincount(chosen, minlength=cells).cumsum())
        return chosen.argsort(kind="stable") // count, starts

    def _recipe(self, workers: Workers) -> tuple[Layout, Pieces]:
        slab = self.slab
        sample = self.prepared(slab.sample(512))
        level = self._level = Level.learn(sample, np.arange(slab.width, dtype=np.int32))
        centres = self._centres(workers)

        def assign(rows: slice) -> np.ndarray:
            return _closest(centres, self._encoded(rows))

        found = np.concatenate(list(workers.map(assign, self._pieces())))
        used, cell, sizes = np.unique(found, return_inverse=True, return_counts=True)
        first = np.cumsum([0, *-(-sizes // TILE)])
        padding = np.repeat(TILE * first[:-1] - (np.cumsum(sizes) - sizes), sizes)
        rows = np.full((first[-1], TILE), -1, np.int32)
        rows.flat[np.arange(slab.rows) + padding] = np.argsort(cell, kind="stable")
        small = {"group": level.group, "offset": level.offset, "span": level.span}
        small |= {"step": np.array([level.step]), "first": first, "rows": rows}
        kept = panels(*_estimating((centres[0][used], centres[1][used])))
        small |= dict(zip(("centres", "centre_terms"), kept, strict=True))
        layout = layout_of(small)
        if not self.coded:
            layout["scales"] = "f4", (slab.rows,)
            return layout, chain([small], workers.map(self._scales, self._pieces()))
        layout["panels"] = "u1", (len(rows), TILE * level.width(8))
        layout["panel_terms"] = "f4", (len(rows), 3, TILE)
        groups = np.array_split(rows, min(len(rows), -(-rows.size * slab.width // _PIECE_VALUES)))
        return layout, chain([small], workers.map(self._panels, groups))

    def _centres(self, workers: Workers) -> Coded:
        """A few rounds of Lloyd's algorithm on a seeded sample."""
        slab, random = self.slab, np.random.default_rng(0)
        count = min(-(-slab.rows // 2), max(_TRAINING_BYTES // slab.width, TILE))
        chosen = np.sort(random.choice(slab.rows, count, replace=False))
        groups = np.array_split(
            chosen, min(count, -(-count * max(slab.width, 512) // _PIECE_VALUES))
        )
        parts = list(workers.map(self._encoded, groups))
        codes, terms = map(np.concatenate, zip(*parts, strict=True))
        seeds = random.choice(count, min(count, -(-slab.rows // _CELL_ROWS)), replace=False)
        centres = codes[seeds], terms[seeds]
        for left in range(_ROUNDS, 0, -1):
            cell = np.concatenate(list(workers.map(partial(_closest, centres), parts)))
            sizes = np.bincount(cell, minlength=len(seeds))
            means = np.rint(_sums(codes, cell, len(seeds)) / np.maximum(sizes, 1)[:, None])
            mean_terms = np.zeros((len(seeds), 3), np.float32)
            mean_terms[:, 2] = np.bincount(cell, terms[:, 2], len(seeds)) / np.maximum(sizes, 1)
            if left > 2:
                # Centres with few rows move beside crowded ones, to split them: every visitor of a
                # large cell pays for all of its rows.
                crowded = np.flatnonzero(sizes[cell] >= sizes.mean())
                small = np.flatnonzero(sizes < sizes.mean() / 2)
                members = random.choice(crowded, len(small))
                means[small] = np.rint(0.85 * means[cell[members]] + 0.15 * codes[members])
                mean_terms[small], sizes[small] = mean_terms[cell[members]], 1
            centres = means[sizes > 0].astype(np.uint8), mean_terms[sizes > 0]
        return centres

    def _pieces(self) -> Iterator[slice]:
        return self.slab.pieces(_PIECE_VALUES * min(self.slab.width, 512) // 512)

    def _encoded(self, rows: slice | np.ndarray) -> Coded:
        slab = self.slab
        vectors = slab.read(rows) if isinstance(rows, slice) else slab.take(rows)
        return self.encode(self.prepared(slab.sound(vectors)))

    def _panels(self, rows: np.ndarray) -> Arrays:
        codes, terms = self._encoded(np.maximum(rows.ravel(), 0))
        return dict(zip(("panels", "panel_terms"), panels(codes, terms), strict=True))

    def _scales(self, rows: slice) -> Arrays:
        vectors = self.slab.read(rows)
        scales = _inverse_norms(vectors) if self.metric == "cosine" else np.ones(len(vectors))
        with np.errstate(over="ignore"):
            return {"scales": scales.astype(np.float32)}


def _closest(centres: Coded, vectors: Coded) -> np.ndarray:
    return all_bounds(_estimating(vectors), _estimating(centres)).argmin(axis=1)


def _estimating(vectors: Coded) -> Coded:
    """With no allowance for rounding, the bounds of `codes` become estimates."""
    return vectors[0], vectors[1] * np.array([0, 0, 1], np.float32)


def _inverse_norms(vectors: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1))
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)


@kernel
def _sums(codes: np.ndarray, cell: np.ndarray, cells: int) -> np.ndarray:
    sums = np.zeros((cells, codes.shape[1]), np.int32)
    for i in range(len(codes)):
        total = sums[cell[i]]
        for j in range(codes.shape[1]):
            total[j] += codes[i, j]
    return sums


def probe(
    indexes: Sequence[tuple[int, Cells]],
    queries: Sequence[np.ndarray],
    shares: Sequence[float],
    heaps: np.ndarray,
    workers: Workers,
    working_bytes: int,
) -> None:
    """Improves `heaps`, (layers, n, k), from pairs of a layer's number and one slab's cells."""
    count, k = heaps.shape[1:]
    lock = threading.Lock()

    def perform(task: tuple[int, Cells, slice]) -> None:
        layer, cells, block = task
        slab, best = cells.slab, heaps[layer, block]
        with lock:
            found = best.copy()
        _probe(cells, queries[layer][block], shares[layer], found, workers.stop)
        with lock:
            merge(best, found, slab.position, slab.position + slab.rows)

    tasks = []
    for layer, cells in indexes:
        per_query = 20 * cells.slab.width + 16 * cells.slab.rows // _CELL_ROWS + 56 * k + 2200
        # The more queries a task has, the fewer times a cell is read.
        most = min(2048, -(-count * len(indexes) // workers.threads))
        blocks = -(-count // max(1, min(most, working_bytes // workers.threads // per_query)))
        ends = np.linspace(0, count, blocks + 1).astype(int)
        tasks += [(layer, cells, slice(*ends[i : i + 2])) for i in range(blocks)]
    for _ in workers.map(perform, tasks, ahead=4):
        pass


def _probe(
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
