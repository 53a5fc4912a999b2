"""The index for Euclidean and cosine distance: dot products of integer codes (see `points`)."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from layerknn.search.kernels import blas, projection
from layerknn.search.kernels.arrays import TILE, read_only
from layerknn.search.kernels.codes import panels
from layerknn.search.kernels.dot_simd import BYTES
from layerknn.search.kernels.leaders import Coarse
from layerknn.search.kernels.metrics import METRICS
from layerknn.search.kernels.points import Points
from layerknn.search.kernels.refine import Pairs
from layerknn.search.kernels.slabs import Arrays, Layout, Slab
from layerknn.search.kernels.workers import Workers

# Change the name whenever the meaning of the derived arrays changes.
_NAME = "product3"
_FAR = (np.inf, 0, 0)


class Product:
    """The codes of one slab.

    Its leading principal components are scanned as 16-bit integers, and one byte for each of its
    dimensions checks the survivors. Where that does not pay, the dimensions themselves are scanned,
    as bytes if those are precise enough.
    """

    def __init__(self, slab: Slab, metric: str, workers: Workers) -> None:
        self.slab = slab
        self._metric = metric
        self._cosine = metric == "cosine"
        self.arrays = slab.derived(_NAME, lambda: self._recipe(workers))
        self._use(self.arrays)

    def _use(self, arrays: Arrays) -> None:
        self._centre, self._unit = arrays["centre"], float(arrays["unit"][0])
        self._unit_bits = 0 if self._cosine else int(np.float32(self._unit).view(np.int32))
        self.basis, self.narrow = arrays["basis"], bool(arrays["narrow"][0])
        self._width = -(-(len(self.basis) or self.slab.width) // 2) * 4
        if self.narrow:
            self._width = -(-self.slab.width // 4) * 4 + 4
            self._unit_bits += BYTES
        edges = [0, -(-self.slab.width // 64) * 64] if len(self.basis) else [0]
        self._edges = read_only(np.array(edges, np.int64))
        self.cost = self._width * len(edges) + 64

    def against(self, queries: np.ndarray) -> tuple[Coarse, Pairs]:
        """The codes to scan, and those that check the survivors."""
        arrays, (coarse, finer) = self.arrays, self._encode(queries, stored=False)
        levels = self._edges, arrays["codes"], arrays["terms"], *finer
        pairs = Pairs.of(METRICS.index(self._metric), queries, self.slab, *levels, unit=self._unit)
        return Coarse(arrays["panels"], arrays["panel_terms"], *coarse, self._unit_bits), pairs

    def _encode(
        self, vectors: np.ndarray, stored: bool
    ) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        """The codes and terms that are scanned, and those that check the survivors."""
        points = Points.of(vectors, self._centre, self._unit, self._cosine)
        if not len(self.basis):
            none = np.empty((len(vectors), 0), np.uint8), np.empty((len(vectors), 0, 3), np.float32)
            coarse = points.as_bytes(stored) if self.narrow else points.coded(np.int16, 4)
            return coarse, (read_only(none[0]), read_only(none[1]))
        codes, terms = points.coded(np.int8, 64)
        with blas.one_thread():
            return points.coded(np.int16, 4, self.basis), (codes, terms.reshape(-1, 1, 3))

    def _learn(self) -> Arrays:
        slab = self.slab
        projecting = projection.worthwhile(slab.rows, slab.width)
        sample = slab.sample(projection.SAMPLE_ROWS if projecting else 63)
        few = sample[:63].astype(np.float64)
        if self._cosine:
            few /= np.maximum(np.linalg.norm(few, axis=1, keepdims=True), 1e-300)
        # Medians ignore stray rows. The unit brings squares into the range of float32.
        centre = np.median(few, axis=0)
        usual = 1 if self._cosine else np.median(np.linalg.norm(few - centre, axis=1)) or 1
        unit = float(2.0 ** np.clip(np.round(np.log2(usual)), -120, 120))
        basis, narrow = np.empty((0, slab.width), np.float32), False
        if projecting:
            with blas.one_thread():
                points = Points.of(sample, centre, unit, self._cosine)
                basis, narrow = projection.choose(points, slab.rows)
        scalars = {"unit": np.array([unit]), "narrow": np.array([narrow])}
        return {"centre": centre, "basis": basis, **scalars}

    def _recipe(self, workers: Workers) -> tuple[Layout, Iterator[Arrays]]:
        slab, learnt = self.slab, workers.call(self._learn)
        self._use(learnt)
        layout = {name: (array.dtype.str, array.shape) for name, array in learnt.items()} | {
            "panels": ("u1", (slab.tiles, TILE * self._width)),
            "panel_terms": ("f4", (slab.tiles, 3, TILE)),
            "codes": ("u1", (slab.rows, int(self._edges[-1]))),
            "terms": ("f4", (slab.rows, len(self._edges) - 1, 3)),
        }

        def piece(rows: slice) -> Arrays:
            coarse, finer = self._encode(slab.sound(slab.read(rows)), stored=True)
            names = "panels", "panel_terms", "codes", "terms"
            return dict(zip(names, (*panels(*coarse, np.uint32, _FAR), *finer), strict=True))

        return layout, chain([learnt], workers.map(piece, slab.pieces(2**19)))
