"""Runs the search on one state of a repository, and keeps its indexes between searches."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.progress import progress
from layerknn.search import cpu, metrics, nearest
from layerknn.search.runs import Run
from layerknn.search.workers import Workers
from layerknn.store import derived
from layerknn.store.snapshot import Snapshot


class Engine:
    """Searches `state`. It takes over those indexes of an `earlier` engine that still hold."""

    def __init__(self, state: Snapshot, earlier: "Engine | None" = None) -> None:
        self.state = state
        self.metric = metrics.checked(state.manifest.metric)
        self.runs = {
            (run.key, int(state.starts[run.shards.start])): [
                Run(
                    layer,
                    [state.shards[shard].layers[number] for shard in run.shards],
                    int(state.starts[run.shards.start]),
                    partial(derived.load, state.folder, f"{run.key}.layer{number}"),
                )
                for number, layer in enumerate(state.manifest.layers)
            ]
            for run in state.runs
        }
        known = earlier._indexes.copy() if earlier else {}
        self._indexes: dict[tuple[str, int], list[cpu.Index]] = {
            key: indexes for key, indexes in known.items() if key in self.runs
        }

    def indexes(self, workers: Workers) -> list[list[cpu.Index]]:
        """The index of every run and layer. The first call loads or derives them."""
        self.state.check_sizes()
        missing = [
            key
            for key in self.runs
            if key not in self._indexes
            or not all(derived.intact(index.arrays) for index in self._indexes[key])
        ]
        if missing:
            widths = sum(self.state.manifest.layers.values())
            with progress(
                "Indexing", sum(self.runs[key][0].rows for key in missing), "rows"
            ) as bar:
                for key in missing:
                    indexes = []
                    for run in self.runs[key]:
                        indexes.append(cpu.index(run, self.metric, workers))
                        bar.update(run.rows * run.width // widths)
                    self._indexes[key] = indexes
        return [self._indexes[key] for key in self.runs]

    def prepare(self) -> None:
        with Workers(None) as workers:
            self.indexes(workers)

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
        self, queries: list[np.ndarray], k: int, threads: int | None, device: Any = None
    ) -> np.ndarray:
        """The sorted keys of the exact neighbours, of shape (n, layers, k)."""
        with Workers(threads) as workers:
            # The name "cpu" means our kernels; torch.device("cpu") runs the GPU's code on the CPU.
            if device not in (None, "cpu"):
                from layerknn.search import gpu

                self.state.check_sizes()
                return gpu.search(
                    [*self.runs.values()], queries, k, self.metric, gpu.checked(device)
                )
            return cpu.search(self.indexes(workers), queries, k, workers)

    def unpack(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and distances of a finished search."""
        for run, unfilled in zip(
            next(iter(self.runs.values())), (keys[:, :, -1] >= nearest.EMPTY).T, strict=True
        ):
            if unfilled.any():
                raise run.damaged()
        return nearest.unpack(np.ascontiguousarray(keys))
