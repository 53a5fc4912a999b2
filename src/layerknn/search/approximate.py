"""Approximate search: how many cells each layer needs, and the tasks that probe them."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from layerknn.search import nearest
from layerknn.search.cells import CELL_ROWS, Cells
from layerknn.search.probe import probe
from layerknn.search.workers import Workers

LEAST_ROWS = 4096
"""A shorter run is searched exactly."""
SAMPLE_ROWS = 1024
TARGET_RECALL = 0.95
EXACT = 1.0
# Past the last of these, probing is no faster than the exact search.
SHARES = np.append(np.geomspace(2 / 512, 0.3, 63), EXACT)

Find = Callable[[Sequence[np.ndarray], int, Sequence[float]], np.ndarray]
"""`find(queries, k, shares)` gives sorted keys, (n, layers, k). Layers of share 0 stay empty."""


def search(
    indexes: Sequence[tuple[int, Cells]],
    queries: Sequence[np.ndarray],
    shares: Sequence[float],
    heaps: np.ndarray,
    workers: Workers,
    working_bytes: int,
) -> None:
    """Improves `heaps`, (layers, n, k), from pairs of a layer's number and one run's cells."""
    count, k = heaps.shape[1:]
    lock = threading.Lock()

    def perform(task: tuple[int, Cells, slice]) -> None:
        layer, cells, block = task
        run, best = cells.run, heaps[layer, block]
        with lock:
            found = best.copy()
        probe(cells, queries[layer][block], shares[layer], found, workers.stop)
        with lock:
            nearest.merge(best, found, run.position, run.position + run.rows)

    tasks = []
    for layer, cells in indexes:
        per_query = 20 * cells.run.width + 16 * cells.run.rows // CELL_ROWS + 56 * k + 2200
        # The more queries a task has, the fewer times a cell is read.
        most = min(2048, -(-count * len(indexes) // workers.threads))
        blocks = -(-count // max(1, min(most, working_bytes // workers.threads // per_query)))
        ends = np.linspace(0, count, blocks + 1).astype(int)
        tasks += [(layer, cells, slice(*ends[i : i + 2])) for i in range(blocks)]
    for _ in workers.map(perform, tasks, ahead=4):
        pass


def depth(k: int) -> int:
    """The number of neighbours that the shares for `k` are chosen on. Like values share one."""
    return 21 << ((k - 1) // 21).bit_length()


def choose_shares(find: Find, sample: Sequence[np.ndarray], k: int) -> dict[str, np.ndarray]:
    """Each layer's least `shares` that reach the target, by bisection, and their `recalls`.

    `sample` holds stored rows. Their nearest neighbours are themselves and perhaps their augmented
    copies, which are too easy to find. So recall is measured on the k that follow the first k.
    """
    exact = find(sample, 2 * k, [EXACT] * len(sample))
    low, high = np.zeros(len(sample), int), np.full(len(sample), len(SHARES) - 1)
    recalls = np.ones(len(sample))
    while (low < high).any():
        middle = (low + high) // 2
        found = find(sample, 2 * k, np.where(low < high, SHARES[middle], 0).tolist())
        each = 2 * recall(found, exact) - recall(found, exact[:, :, :k])
        mean, error = each.mean(axis=0), each.std(axis=0) / np.sqrt(len(each))
        enough = (low < high) & (mean - error >= TARGET_RECALL)
        recalls[enough], high[enough] = mean[enough], middle[enough]
        low = np.where(enough, low, np.minimum(middle + 1, high))
    return {"shares": SHARES[high], "recalls": recalls}


def recall(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The share of the sorted keys `exact` that are among the keys `found`, (n, layers)."""
    return (found <= exact[:, :, -1:]).sum(axis=2) / exact.shape[2]


def filled(
    find: Find, queries: Sequence[np.ndarray], k: int, shares: Sequence[float]
) -> np.ndarray:
    """The keys of `find`. Where a query's cells hold fewer than `k` rows, its exact ones."""
    keys = find(queries, k, shares)
    short = keys[:, :, -1] >= nearest.EMPTY
    if short.any():
        rows = np.flatnonzero(short.any(axis=1))
        again = np.where(short.any(axis=0), EXACT, 0).tolist()
        exact = find([layer[rows] for layer in queries], k, again)
        keys[short] = exact[short[rows]]
    return keys
