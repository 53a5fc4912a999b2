"""The search without an index, for a metric that has no bound: every row is measured."""

import numpy as np

from layerknn.search.kernels.arrays import read_only
from layerknn.search.kernels.codes import panels
from layerknn.search.kernels.leaders import Coarse
from layerknn.search.kernels.metrics import METRICS
from layerknn.search.kernels.refine import Pairs
from layerknn.search.kernels.slabs import Arrays, Slab


class Plain:
    """Gives every vector the same code, which bounds every distance by 0."""

    def __init__(self, slab: Slab, metric: str, _workers: object) -> None:
        self.slab, self.cost, self._metric = slab, 50 * slab.width, metric
        self.arrays: Arrays = {}
        self._panels = panels(*_blank(slab.rows))

    def against(self, queries: np.ndarray) -> tuple[Coarse, Pairs]:
        pairs = Pairs.of(METRICS.index(self._metric), queries, self.slab)
        return Coarse(*self._panels, *_blank(len(queries))), pairs


def _blank(count: int) -> tuple[np.ndarray, np.ndarray]:
    return read_only(np.zeros((count, 8), np.uint8)), read_only(np.ones((count, 3), np.float32))
