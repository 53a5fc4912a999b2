"""Searches with the kernels within a memory budget, and keeps the indexes between searches."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from layerknn.core import process
from layerknn.core.progress import progress
from layerknn.search.kernels import cpu
from layerknn.search.kernels.cells import LEAST_ROWS, Cells, probe
from layerknn.search.kernels.metrics import EMPTY
from layerknn.search.kernels.slabs import TILE, Slab, keeps_denormals
from layerknn.search.kernels.workers import Inline, Workers
from layerknn.search.options import EXACT, Scope
from layerknn.store import derived, mapping
from layerknn.store.snapshot import Snapshot

# A stored value has four bytes, and its codes add up to about two.
_BYTES_PER_VALUE = 6
# Reading one page at random takes about as long as reading this many in order.
_SEEK_PAGES = 16
# Comparing this many values takes about as long as starting threads.
_BRIEF = 4 * 10**8
_machine_memory = cache(process.memory)


class Indexed:
    """Searches `slabs`, those of `state`. `loaded` holds indexes under their spans' `names`."""

    def __init__(
        self, state: Snapshot, slabs: list[list[Slab]], names: list[Any], loaded: dict[Any, Any]
    ) -> None:
        self.state, self.slabs, self.metric = state, slabs, state.manifest.metric
        self._names, self.loaded = names, loaded
        self._resident: frozenset[tuple[int, int]] = frozenset()

    def prepare(self, scope: Scope) -> dict[tuple[int, int], Any]:
        """The index of each slab and layer in `scope`."""
        with Workers(None) as workers:
            return self._load(scope, workers)

    def search(
        self,
        queries: Sequence[np.ndarray],
        k: int,
        scope: Scope,
        threads: int | None,
        memory: int | None,
        together: int = 1,
    ) -> np.ndarray:
        """The sorted keys of the nearest rows in `scope`, of shape (n, layers, k).

        A quarter of `memory` is for work arrays. If everything that was searched so far fits in the
        rest, it stays mapped. Otherwise the rows stream through half of it. Searches that run
        `together` share those amounts.
        """
        heaps = np.full((len(queries), len(queries[0]), k), EMPTY)
        # Where less is free, the system drops mapped pages by itself.
        memory = memory or _machine_memory()
        with self._workers(scope, len(queries[0]), k, threads) as workers:
            working_bytes = min(cpu.WORKING_BYTES, memory // 4 // together)
            step = partial(self._step, queries, heaps, workers, working_bytes)
            before, self._resident = self._resident, self._resident.union(scope)
            values = sum(self._values(*place) for place in self._resident)
            if values * _BYTES_PER_VALUE <= memory * 3 // 4:
                step(scope)
            else:
                self._resident = frozenset()
                for slab, layer in before:
                    self._release(slab, layer)
                for window in self._windows(scope, heaps[0].size, memory // 2 // together):
                    step(window)
        heaps.sort(axis=2)
        return heaps.transpose(1, 0, 2)

    def _workers(self, scope: Scope, count: int, k: int, threads: int | None) -> Workers:
        work = 0
        for r, x in scope:
            slab = self.slabs[r][x]
            work += count * (slab.rows + 200 * k) * (slab.width + 64)
            if work > _BRIEF or (self._names[r], x, self._probed(scope, r, x)) not in self.loaded:
                return Workers(threads)
        return Inline() if keeps_denormals() else Workers(threads)

    def _step(
        self,
        queries: Sequence[np.ndarray],
        heaps: np.ndarray,
        workers: Workers,
        working_bytes: int,
        scope: Scope,
    ) -> None:
        indexes = self._load(scope, workers)
        cells = [(x, index) for (_, x), index in indexes.items() if isinstance(index, Cells)]
        if cells:
            probe(cells, queries, scope.shares, heaps, workers, working_bytes)
        # Short slabs are exact in every layer, and long ones perhaps in some.
        by_slab: dict[int, dict[int, cpu.Index]] = {}
        for (slab, layer), index in indexes.items():
            if not isinstance(index, Cells):
                by_slab.setdefault(slab, {})[layer] = index
        exact: dict[tuple[int, ...], list[list[cpu.Index]]] = {}
        for by_layer in by_slab.values():
            exact.setdefault(tuple(by_layer), []).append(list(by_layer.values()))
        for layers, slabs in exact.items():
            vectors, own = [queries[x] for x in layers], [heaps[x] for x in layers]
            cpu.improve(slabs, vectors, own, workers, scope.rows or slice(None), working_bytes)

    def _windows(self, scope: Scope, neighbours: int, size: int) -> Iterator[Scope]:
        """Cuts `scope` into parts of `size` bytes of one layer, and releases each after its turn.

        Cells are scattered over their slab, so a layer that is probed is not cut.
        """
        layers = np.flatnonzero(scope.shares).tolist()
        spans = {r: range(self.slabs[r][0].rows)[scope.rows or slice(None)] for r in scope.slabs}
        seen = 0
        with progress("Searching", sum(map(len, spans.values())), "rows") as bar:
            for number, rows in spans.items():
                seen += len(rows)
                for layer in layers:
                    slab = self.slabs[number][layer]
                    step = TILE * max(1, size // (TILE * slab.width * _BYTES_PER_VALUE))
                    step = len(rows) if self._probed(scope, number, layer) else step
                    # Codes rule out all but about twice the rows that enter a heap.
                    share_read = 2 * neighbours / seen * max(1, 1024 / slab.width)
                    sparse = self.metric in cpu.INDEXES and share_read * _SEEK_PAGES < 1
                    mapping.read_ahead(slab.parts, not sparse)
                    for start in rows[::step]:
                        window = slice(start, min(start + step, rows.stop))
                        yield replace(scope.only(number, layer), rows=window)
                        self._release(number, layer)
                    mapping.read_ahead(slab.parts, True)
                bar.update(len(rows))

    def _probed(self, scope: Scope, slab: int, layer: int) -> bool:
        return scope.shares[layer] < EXACT and self.slabs[slab][0].rows >= LEAST_ROWS

    def _load(self, scope: Scope, workers: Workers) -> dict[tuple[int, int], Any]:
        """The index of each slab and layer in `scope`. The first call loads or derives them."""
        self.state.check_sizes()
        keys = {(r, x): (self._names[r], x, self._probed(scope, r, x)) for r, x in scope}
        missing = [
            place
            for place, key in keys.items()
            if key not in self.loaded or not derived.intact(self.loaded[key].arrays)
        ]

        def load(place: tuple[int, int]) -> int:
            slab, layer = place
            like = self.loaded.get((self._names[slab - 1], layer, False)) if slab else None
            like = like if like and derived.intact(like.arrays) else None
            make: Any = Cells if keys[place][2] else partial(cpu.index, like=like)
            self.loaded[keys[place]] = make(self.slabs[slab][layer], self.metric, workers)
            self._release(slab, layer)
            return self._values(slab, layer)

        if missing:
            total = sum(self._values(*place) for place in missing)
            # Planning a layer and writing its file take one thread, so two layers go side by side.
            pool = ThreadPoolExecutor(min(workers.threads, 2), "layerknn")
            try:
                with progress("Indexing", total, "values", hidden=len(missing) == 1) as bar:
                    bar.unit_scale = True
                    for _, places in groupby(missing, key=itemgetter(0)):
                        for size in pool.map(load, places):
                            bar.update(size)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        return {place: self.loaded[key] for place, key in keys.items()}

    def _values(self, slab: int, layer: int) -> int:
        return self.slabs[slab][layer].rows * self.slabs[slab][layer].width

    def _release(self, slab: int, layer: int) -> None:
        mapping.release(self.slabs[slab][layer].parts)
        for probed in (False, True):
            if index := self.loaded.get((self._names[slab], layer, probed)):
                mapping.release(index.arrays.values())
