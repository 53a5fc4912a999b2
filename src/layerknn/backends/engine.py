"""Runs the search on one state of a repository, and keeps its indexes between searches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from layerknn import checks
from layerknn.progress import progress
from layerknn.search import approximate, cpu, metrics, nearest
from layerknn.search.approximate import EXACT
from layerknn.search.cascade import Cascade
from layerknn.search.cells import Cells
from layerknn.search.simd import TILE
from layerknn.search.slabs import Slab
from layerknn.search.workers import Workers
from layerknn.store import derived, paging
from layerknn.store.snapshot import Snapshot

# A stored value has four bytes, and its codes add up to about two.
_BYTES_PER_VALUE = 6
# Reading one page at random takes about as long as reading this many in order.
_SEEK_PAGES = 16


@dataclass(frozen=True)
class Scope:
    """What a search covers: some `slabs` by number, the same `rows` of each, and the layers.

    `shares` has each layer's share of cells to probe: `EXACT`, or 0 to leave the layer out.
    """

    slabs: Sequence[int]
    shares: Sequence[float]
    rows: slice | None = None

    def only(self, slab: int, layer: int) -> Self:
        shares = [share * (number == layer) for number, share in enumerate(self.shares)]
        return replace(self, slabs=[slab], shares=shares)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """The slab and layer of everything that is searched."""
        return ((slab, layer) for slab in self.slabs for layer, x in enumerate(self.shares) if x)


class Engine:
    """Searches `state`. It takes over those indexes of an `earlier` engine that still hold."""

    def __init__(self, state: Snapshot, earlier: "Engine | None" = None) -> None:
        self.state = state
        self.metric = metrics.checked(state.manifest.metric)
        self.slabs = [
            [
                Slab(
                    layer,
                    [state.shards[shard].layers[number] for shard in slab.shards],
                    int(state.starts[slab.shards.start]),
                    partial(derived.load, state.folder, f"{slab.key}.layer{number}"),
                )
                for number, layer in enumerate(state.manifest.layers)
            ]
            for slab in state.spans
        ]
        self._names = [(slab.key, int(state.starts[slab.shards.start])) for slab in state.spans]
        known, names = earlier.loaded.copy() if earlier else {}, set(self._names)
        self.loaded: dict[tuple[tuple[str, int], int, bool], Any] = {
            key: index for key, index in known.items() if key[0] in names
        }
        self._resident: frozenset[tuple[int, int]] = frozenset()
        self.chosen_shares: dict[int, list[float]] = {}

    def whole(self, shares: Sequence[float] | None = None) -> Scope:
        """Every row, by default searched exactly in every layer."""
        return Scope(range(len(self.slabs)), shares or [EXACT] * len(self.state.manifest.layers))

    def prepare(self) -> None:
        with Workers(None) as workers:
            self.indexes(workers)

    def indexes(self, workers: Workers) -> list[list[cpu.Index]]:
        """The exact search's index of every slab and layer."""
        found = self._load(self.whole(), workers)
        return [[found[r, x] for x in range(len(slab))] for r, slab in enumerate(self.slabs)]

    def queries(self, activations: Any) -> list[np.ndarray]:
        """The user's activations in the order of the layers, checked but not copied."""
        arrays: Mapping[str, np.ndarray] = checks.layer_arrays(activations)
        widths = self.state.manifest.layers
        checks.same_layers(arrays, widths, "the query")
        for layer, width in widths.items():
            step = max(1, 2**18 // width)
            for start in range(0, len(arrays[layer]), step):
                checks.vectors(arrays[layer][start : start + step], layer, start)
        return [arrays[layer] for layer in widths]

    def search(
        self,
        queries: Sequence[np.ndarray],
        k: int,
        scope: Scope,
        threads: int | None,
        memory: int,
        together: int = 1,
    ) -> np.ndarray:
        """The sorted keys of the nearest rows in `scope`, of shape (n, layers, k).

        A quarter of `memory` is for work arrays. If everything that was searched so far fits in the
        rest, it stays mapped. Otherwise the rows stream through half of it. Searches that run
        `together` share those amounts.
        """
        self.state.check_sizes()
        heaps = np.full((len(queries), len(queries[0]), k), nearest.EMPTY)
        with Workers(threads) as workers:
            working_bytes = min(cpu.WORKING_BYTES, memory // 4 // together)
            step = partial(self._step, queries, heaps, workers, working_bytes)
            before, self._resident = self._resident, self._resident.union(scope)
            values = sum(self.slabs[r][x].rows * self.slabs[r][x].width for r, x in self._resident)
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

    def search_on(self, device: Any, queries: Sequence[np.ndarray], k: int) -> np.ndarray:
        """What an exact `search` of the whole gives, from a torch device."""
        from layerknn.search import gpu

        self.state.check_sizes()
        return gpu.search(self.slabs, queries, k, self.metric, gpu.checked(device))

    def unpack(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and distances of a finished search."""
        for slab, unfilled in zip(self.slabs[0], (keys[:, :, -1] >= nearest.EMPTY).T, strict=True):
            if unfilled.any():
                raise slab.damaged()
        return nearest.unpack(np.ascontiguousarray(keys))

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
        approximate.search(cells, queries, scope.shares, heaps, workers, working_bytes)
        # Short slabs are exact in every layer, and long ones perhaps in some.
        exact: dict[tuple[int, ...], list[list[cpu.Index]]] = {}
        for slab in scope.slabs:
            layers = tuple(
                x for _, x in replace(scope, slabs=[slab]) if not self._probed(scope, slab, x)
            )
            if layers:
                exact.setdefault(layers, []).append([indexes[slab, layer] for layer in layers])
        for layers, slabs in exact.items():
            own, vectors = heaps[list(layers)], [queries[layer] for layer in layers]
            rows, k = scope.rows or slice(None), heaps.shape[2]
            cpu.search(
                slabs, vectors, k, workers, rows=rows, heaps=own, working_bytes=working_bytes
            )
            heaps[list(layers)] = own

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
                    sparse = (
                        cpu.INDEXES.get(self.metric) is Cascade and share_read * _SEEK_PAGES < 1
                    )
                    paging.read_ahead(slab.parts, not sparse)
                    for start in rows[::step]:
                        window = slice(start, min(start + step, rows.stop))
                        yield replace(scope.only(number, layer), rows=window)
                        self._release(number, layer)
                    paging.read_ahead(slab.parts, True)
                bar.update(len(rows))

    def _probed(self, scope: Scope, slab: int, layer: int) -> bool:
        return scope.shares[layer] < EXACT and self.slabs[slab][0].rows >= approximate.LEAST_ROWS

    def _load(self, scope: Scope, workers: Workers) -> dict[tuple[int, int], Any]:
        """The index of each slab and layer in `scope`. The first call loads or derives them."""
        self.state.check_sizes()
        keys = {(r, x): (self._names[r], x, self._probed(scope, r, x)) for r, x in scope}
        missing = [
            place
            for place, key in keys.items()
            if key not in self.loaded or not derived.intact(self.loaded[key].arrays)
        ]
        if missing:
            sizes = [self.slabs[r][x].rows * self.slabs[r][x].width for r, x in missing]
            with progress("Indexing", sum(sizes), "values", hidden=len(missing) == 1) as bar:
                bar.unit_scale = True
                for (slab, layer), size in zip(missing, sizes, strict=True):
                    make = Cells if self._probed(scope, slab, layer) else cpu.index
                    index = make(self.slabs[slab][layer], self.metric, workers)
                    self.loaded[keys[slab, layer]] = index
                    self._release(slab, layer)
                    bar.update(size)
        return {place: self.loaded[key] for place, key in keys.items()}

    def _release(self, slab: int, layer: int) -> None:
        paging.release(self.slabs[slab][layer].parts)
        for probed in (False, True):
            if index := self.loaded.get((self._names[slab], layer, probed)):
                paging.release(index.arrays.values())
