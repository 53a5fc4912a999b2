"""Approximate search: the tasks that probe each query's nearest cells."""

import threading
from collections.abc import Sequence

import numpy as np

from layerknn.search.kernels import nearest
from layerknn.search.kernels.cell_search import probe
from layerknn.search.kernels.cells import CELL_ROWS, Cells
from layerknn.search.kernels.workers import Workers

LEAST_ROWS = 4096
"""A shorter slab is searched exactly."""


def search(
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
        probe(cells, queries[layer][block], shares[layer], found, workers.stop)
        with lock:
            nearest.merge(best, found, slab.position, slab.position + slab.rows)

    tasks = []
    for layer, cells in indexes:
        per_query = 20 * cells.slab.width + 16 * cells.slab.rows // CELL_ROWS + 56 * k + 2200
        # The more queries a task has, the fewer times a cell is read.
        most = min(2048, -(-count * len(indexes) // workers.threads))
        blocks = -(-count // max(1, min(most, working_bytes // workers.threads // per_query)))
        ends = np.linspace(0, count, blocks + 1).astype(int)
        tasks += [(layer, cells, slice(*ends[i : i + 2])) for i in range(blocks)]
    for _ in workers.map(perform, tasks, ahead=4):
        pass
