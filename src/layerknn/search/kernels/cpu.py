"""Exact search on the CPU: cuts the work into tasks of bounded memory, and runs them on threads."""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layerknn.core.progress import progress
from layerknn.search.kernels import candidates, nearest
from layerknn.search.kernels.candidates import Coarse, refine
from layerknn.search.kernels.cascade import Cascade
from layerknn.search.kernels.codes import Coded, panels
from layerknn.search.kernels.metrics import EMPTY, METRICS
from layerknn.search.kernels.nearest import Pairs
from layerknn.search.kernels.product import Product
from layerknn.search.kernels.simd import QUERIES
from layerknn.search.kernels.slabs import TILE, Slab, read_only
from layerknn.search.kernels.workers import Workers
from layerknn.store.derived import Arrays


class Plain:
    """For a metric without a bound. Every vector gets the same code, so every row is measured."""

    def __init__(self, slab: Slab, metric: str, _workers: object) -> None:
        self.slab, self.cost, self._metric = slab, 50 * slab.width, metric
        self.arrays: Arrays = {}
        self._panels = panels(*_blank(slab.rows))

    def against(self, queries: np.ndarray) -> tuple[Coarse, Pairs]:
        pairs = Pairs.of(METRICS.index(self._metric), queries, self.slab)
        return Coarse(*self._panels, *_blank(len(queries))), pairs


def _blank(count: int) -> Coded:
    return read_only(np.zeros((count, 8), np.uint8)), read_only(np.ones((count, 3), np.float32))


Index = Cascade | Product | Plain
INDEXES: dict[str, type[Index]] = {
    "braycurtis": Cascade,
    "manhattan": Cascade,
    "euclidean": Product,
    "cosine": Product,
}
WORKING_BYTES = 2**29
"""What all threads together may use, whatever the number of queries."""
# Several seconds of work for one thread, in units of `Index.cost`.
_LONG = 10**12


def index(slab: Slab, metric: str, workers: Workers, like: Index | None = None) -> Index:
    """Loads or derives what the search needs for `slab`. `like` is of the layer's other rows."""
    if isinstance(like, Cascade):
        return Cascade(slab, metric, workers, like)
    return INDEXES.get(metric, Plain)(slab, metric, workers)


class _Task(NamedTuple):
    layer: int
    index_: Index
    queries: slice
    tiles: slice

    @property
    def pairs(self) -> int:
        rows = min(self.tiles.stop * TILE, self.index_.slab.rows) - self.tiles.start * TILE
        return rows * (self.queries.stop - self.queries.start)


def search(
    indexes: Sequence[Sequence[Index]], queries: Sequence[np.ndarray], k: int, workers: Workers
) -> np.ndarray:
    """The sorted keys (see `metrics`) of the `k` nearest rows, of shape (n, layers, k)."""
    heaps = np.full((len(queries), len(queries[0]), k), EMPTY)
    improve(indexes, queries, list(heaps), workers)
    return np.sort(heaps, axis=2).transpose(1, 0, 2)


def improve(
    indexes: Sequence[Sequence[Index]],
    queries: Sequence[np.ndarray],
    heaps: Sequence[np.ndarray],
    workers: Workers,
    rows: slice = slice(None),
    working_bytes: int = WORKING_BYTES,
) -> None:
    """Puts the keys of nearer rows into `heaps`.

    Args:
        indexes: For each slab, its index of each layer. A slab is finished for all queries before
            the next is read, so a repository that is larger than memory is read once.
        queries: For each layer, finite numbers with one entry per query.
        heaps: For each layer, what other rows gave, (n, k).
        rows: The rows to search of each slab. They start and stop between tiles.
    """
    count, k = heaps[0].shape
    lock = threading.Lock()

    def perform(task: _Task) -> int:
        slab, best = task.index_.slab, heaps[task.layer][task.queries]
        block = np.ascontiguousarray(queries[task.layer][task.queries], np.float32)
        block = read_only(block.reshape(len(best), slab.width))
        coarse, pairs = task.index_.against(block)
        panels = coarse.panels[task.tiles]
        coarse = Coarse(panels, coarse.panel_terms[task.tiles], *coarse[2:])
        # `refine` reads a little past the last tile. An odd number of lines spreads over the cache.
        marks = workers.scratch((len(best), 16 * (len(panels) * candidates.LEADERS // 16 + 3 | 1)))
        candidates.find(coarse, marks, workers.stop)
        first, stop = task.tiles.start * TILE, min(task.tiles.stop * TILE, slab.rows)
        with lock:
            found = best.copy()
        if not workers.stop[0]:
            refine(pairs, coarse, first, marks, found, workers.stop)
        with lock:
            nearest.merge(best, found, slab.position + first, slab.position + stop)
        return task.pairs * task.index_.cost

    total = count * sum(index.cost * _size(index, rows) for slab in indexes for index in slab)
    tasks = _tasks(indexes, count, k, total, workers.threads, rows, working_bytes)
    finished = 0
    with progress("Searching", count, "inputs", hidden=total < _LONG * workers.threads) as bar:
        for work in workers.map(perform, tasks, ahead=16):
            finished += work
            bar.update(finished * count // total - bar.n)


def _size(index: Index, rows: slice) -> int:
    return len(range(index.slab.rows)[rows])


def _tasks(
    indexes: Sequence[Sequence[Index]],
    count: int,
    k: int,
    total: int,
    threads: int,
    rows: slice,
    working_bytes: int,
) -> Iterator[_Task]:
    for slab in indexes if count else ():
        for layer, index in sorted(enumerate(slab), key=lambda entry: -entry[1].cost):
            size, first = _size(index, rows), (rows.start or 0) // TILE
            # No task should be much over one thread's share, or the others would wait for it.
            shares = math.ceil(count * index.cost * size * threads / total - 0.1)
            blocks = -(-count // _block_size(index, size, k, working_bytes // threads))
            blocks = max(blocks, min(shares, count // 32))
            for part in _split(-(-size // TILE), -(-shares // blocks), 1):
                tiles = slice(first + part.start, first + part.stop)
                for queries in _split(count, blocks, QUERIES):
                    yield _Task(layer, index, queries, tiles)


def _block_size(index: Index, rows: int, k: int, working_bytes: int) -> int:
    """The more queries share a task, the fewer times the rows' codes are read."""
    per_query = rows // 2 + 12 * index.slab.width + 32 * k + 256
    return max(1, min(512, working_bytes // per_query))


def _split(size: int, parts: int, multiple: int) -> list[slice]:
    """Up to `parts` slices of like size, at least one, cut at a `multiple` where they are large."""
    if parts <= 1:
        return [slice(0, size)]
    step = -(-size // parts)
    if step > multiple:
        step += -step % multiple
    return [slice(*ends) for ends in pairwise([*range(0, size, step), size])]
