"""The search without an index, for a metric that has no bound: every row is measured."""

import numpy as np

from layerknn.search.arrays import TILE
from layerknn.search.keys import EMPTY
from layerknn.search.metrics import METRICS
from layerknn.search.refine import Pairs
from layerknn.search.slabs import Arrays, Slab


class Plain:
    """Bounds every distance by 0."""

    def __init__(self, slab: Slab, metric: str, _workers: object) -> None:
        self.slab, self.cost, self._metric = slab, 50 * slab.width, metric
        self.arrays: Arrays = {}

    def bound(
        self, queries: np.ndarray, tiles: slice, bounds: np.ndarray, minima: np.ndarray, _: object
    ) -> Pairs:
        rows = np.arange(tiles.start * TILE, tiles.stop * TILE).reshape(-1, 1, TILE)
        bounds[:], minima[:] = np.where(rows < self.slab.rows, 0, EMPTY >> 32), 0
        return Pairs.of(METRICS.index(self._metric), queries, self.slab)
