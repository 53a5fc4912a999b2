"""The index for Euclidean and cosine distance: lower bounds from a float32 matrix product.

Only the queries are centred, so the product reads the stored vectors as they are. With μ the
centre, u the unit vector along q − μ, and p = u·x,

    |q − x|² = (|q − μ|² + 2 (q − μ)·μ) + |x − μ|² − 2 |q − μ| p
    1 − cos(q, x) = (1 − μ·x / |x|) − |q − μ| p / |x|,   for q of unit length

Everything but p is float64. In any order of summation, p is within γ|x| of the truth, where
γ = n·2⁻²⁴ / (1 − n·2⁻²⁴) for n roundings. The bound takes that off, which is little even on data
like 1000 ± 0.1, since it is multiplied by |q − μ|.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from layerknn.search import simd
from layerknn.search.arrays import TILE
from layerknn.search.compiled import kernel
from layerknn.search.metrics import METRICS
from layerknn.search.refine import Pairs
from layerknn.search.slabs import Arrays, Layout, Slab
from layerknn.search.workers import Workers

# Change the name whenever the meaning of the derived arrays changes.
_NAME = "product1"


class Product:
    """The centre of one slab, and what each of its rows adds to a bound."""

    def __init__(self, slab: Slab, metric: str, workers: Workers) -> None:
        self.slab = slab
        self.cost = 5 * slab.width + 128
        self._metric = metric
        self._cosine = metric == "cosine"
        self.arrays = slab.derived(_NAME, lambda: self._recipe(workers))

    def bound(
        self,
        queries: np.ndarray,
        tiles: slice,
        bounds: np.ndarray,
        minima: np.ndarray,
        stop: np.ndarray,
    ) -> Pairs:
        """Fills `bounds` and `minima` for some tiles, and says how to refine them."""
        slab = self.slab
        directions, terms = np.empty(queries.shape, np.float32), np.empty((len(queries), 2))
        _query_terms(queries, self.arrays["centre"], self._cosine, directions, terms)
        # Small enough to stay in cache, and to end soon after Ctrl-C.
        values = min(2**20 * slab.width, 2**33) // max(len(queries), 64)
        with _BLAS.one_thread():
            for rows in slab.pieces(min(values, 2**24), tiles.start * TILE, tiles.stop * TILE):
                if stop[0]:
                    break
                products = directions @ slab.read(rows).T
                if products.shape[1] % TILE:
                    products = np.pad(products, ((0, 0), (0, -products.shape[1] % TILE)))
                own = slice(rows.start // TILE - tiles.start, None)
                row_terms = self.arrays["terms"][rows.start // TILE :]
                _bounds(products, terms, row_terms, self._cosine, bounds[own], minima[own])
        return Pairs.of(METRICS.index(self._metric), queries, slab)

    def _recipe(self, workers: Workers) -> tuple[Layout, Iterator[Arrays]]:
        slab = self.slab
        sample = slab.sample(255).astype(np.float64)
        if self._cosine:
            sample *= _inverse(np.linalg.norm(sample, axis=1))[:, None]
        centre = np.median(sample, axis=0)
        rounding = (slab.width + 4) * 2.0**-24
        gamma = rounding / (1 - rounding)
        underflow = slab.width * 2.0**-125

        def piece(rows: slice) -> Arrays:
            vectors = slab.sound(slab.read(rows)).astype(np.float64)
            norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
            if self._cosine:
                scale = _inverse(norms)
                constant = 1 - np.einsum("ij,j->i", vectors, centre) * scale
            else:
                scale = np.ones(len(vectors))
                vectors -= centre
                constant = np.einsum("ij,ij->i", vectors, vectors) * (1 - _rounding(slab.width))
            terms = np.column_stack([constant, scale, (gamma * norms + underflow) * scale])
            terms = np.vstack([terms, np.tile([np.inf, 0, 0], (-len(terms) % TILE, 1))])
            return {"terms": terms.reshape(-1, TILE, 3).transpose(0, 2, 1)}

        layout = {"centre": ("f8", (slab.width,)), "terms": ("f8", (slab.tiles, 3, TILE))}
        return layout, chain([{"centre": centre}], workers.map(piece, slab.pieces(2**20)))


def _inverse(norms: np.ndarray) -> np.ndarray:
    return np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)


@kernel
def _rounding(width: int) -> float:
    """Covers the relative error of a few float64 sums over `width` values."""
    return (width + 8) * 2.0**-50


@kernel
def _query_terms(
    queries: np.ndarray, centre: np.ndarray, cosine: bool, directions: np.ndarray, terms: np.ndarray
) -> None:
    """Writes each query's u, and its constant and its factor of p in the formulas above."""
    width = len(centre)
    centred, centre_norm = np.empty(width), np.sqrt(np.square(centre).sum())
    for i in range(len(queries)):
        square = along = 0.0
        scale = 1.0
        if cosine:
            for j in range(width):
                square += np.float64(queries[i, j]) ** 2
            scale, square = 1 / np.sqrt(square) if square else 0.0, 0.0
        for j in range(width):
            centred[j] = queries[i, j] * scale - centre[j]
            square += centred[j] ** 2
            along += centred[j] * centre[j]
        norm = np.sqrt(square)
        scale = 1 / norm if norm else 0.0
        for j in range(width):
            directions[i, j] = centred[j] * scale
        if cosine:
            terms[i] = -_rounding(width) * (2 + centre_norm), norm
        else:
            error = _rounding(width) * (square + 2 * norm * centre_norm)
            terms[i] = square + 2 * along - error, 2 * norm


@kernel
def _bounds(
    products: np.ndarray,
    terms: np.ndarray,
    row_terms: np.ndarray,
    cosine: bool,
    bounds: np.ndarray,
    minima: np.ndarray,
) -> None:
    count, rows = products.shape
    # A few queries at a time keep both the reads and the writes within the cache's ways.
    for first in range(0, count, 8):
        for tile in range(rows // TILE):
            for query in range(first, min(first + 8, count)):
                arguments = (
                    np.int64(products.ctypes.data) + (query * rows + tile * TILE) * 4,
                    np.int64(terms.ctypes.data) + query * 16,
                    np.int64(row_terms.ctypes.data) + tile * TILE * 24,
                    np.int64(bounds.ctypes.data) + (tile * count + query) * TILE * 4,
                )
                if cosine:
                    minima[tile, query] = simd.cosine_tile(*arguments)
                else:
                    minima[tile, query] = simd.euclidean_tile(*arguments)


class _Blas:
    """Holds BLAS to one thread while any of ours multiplies. The setting is the whole process's."""

    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._limit: Any = None
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit = self._controller.limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


_BLAS = _Blas()
if os.name == "posix":
    os.register_at_fork(after_in_child=_BLAS.reset)
