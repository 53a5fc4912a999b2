"""Small searches of made-up rows, which compile the kernels or load them from their cache."""

import sys

import numpy as np

from layerknn.search.kernels import cpu
from layerknn.search.kernels.cells import Cells, probe
from layerknn.search.kernels.compilation import NotCached, without_compiling
from layerknn.search.kernels.metrics import EMPTY
from layerknn.search.kernels.slabs import Slab, read_only
from layerknn.search.kernels.workers import Inline, Workers

# Enough rows and values for every step of an index to be taken.
_FULL = (4096, 128)


def cached(metric: str) -> bool:
    """Whether the exact search's kernels are compiled. If so, they are now loaded."""
    try:
        with without_compiling():
            _exact(_slab(8, 4), metric, Inline())
    except NotCached:
        return False
    return True


def rehearse(metric: str, approximately: bool) -> None:
    """Compiles what the exact search needs, and perhaps the approximate one."""
    slab = _slab(*_FULL)
    with Workers(1) as workers:
        _exact(slab, metric, workers)
        if approximately:
            cells, heaps = [(0, Cells(slab, metric, workers))], np.full((1, 1, 2), EMPTY)
            probe(cells, [slab.parts[0][:1]], [0.1], heaps, workers, cpu.WORKING_BYTES)


def _slab(rows: int, width: int) -> Slab:
    vectors = np.random.default_rng(0).random((rows, 4), np.float32)
    return Slab.of("", read_only(vectors.repeat(width // 4, axis=1)))


def _exact(slab: Slab, metric: str, workers: Workers) -> None:
    cpu.search([[cpu.index(slab, metric, workers)]], [slab.parts[0][:1]], 2, workers)


if __name__ == "__main__":
    rehearse(sys.argv[1], approximately=False)
