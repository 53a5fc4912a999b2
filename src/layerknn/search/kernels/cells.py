"""The approximate index of one slab: its rows, clustered by k-means on their byte codes.

Every metric clusters by the L1 distance between codes (of unit vectors, for cosine). That is fast,
and being integer arithmetic, it gives a query the same cells in any batch.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np

from layerknn.search.kernels.arrays import TILE
from layerknn.search.kernels.codes import Level, encode, panels
from layerknn.search.kernels.compiled import kernel
from layerknn.search.kernels.scan import all_bounds, panel_bounds
from layerknn.search.kernels.slabs import Arrays, Layout, Slab
from layerknn.search.kernels.workers import Workers

# Change the name whenever the meaning of the derived arrays changes.
NAME = "cells2"
# Any other metric is searched exactly.
METRICS = ("braycurtis", "manhattan", "euclidean", "cosine")
CELL_ROWS = 128
_ROUNDS = 6
_TRAINING_BYTES = 2**26
_PIECE_VALUES = 2**20

Coded = tuple[np.ndarray, np.ndarray]
"""The codes and terms of some vectors, as `encode` gives them."""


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
        self.coded = metric in ("braycurtis", "manhattan")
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

    def _recipe(self, workers: Workers) -> tuple[Layout, Iterator[Arrays]]:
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
        layout = {name: (array.dtype.str, array.shape) for name, array in small.items()}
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
        seeds = random.choice(count, min(count, -(-slab.rows // CELL_ROWS)), replace=False)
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
