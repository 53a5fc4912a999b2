"""The search of one state of a repository, with the kernels or without.

Numba is imported only when a search needs it. Loading the kernels takes a moment, and compiling
them some seconds. So a tiny repository is searched in NumPy until that has cost as much as loading
would. Where the kernels are not compiled yet, any short search is, while another process compiles
them. A thread would hold up the answers.
"""

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core import checks, process
from layerknn.search.geometry import Geometry
from layerknn.search.kernels import direct, metrics
from layerknn.search.kernels.metrics import EMPTY, unpack
from layerknn.search.kernels.slabs import Slab, keeps_denormals
from layerknn.search.options import EXACT, Scope
from layerknn.store import derived
from layerknn.store.snapshot import Snapshot

if TYPE_CHECKING:
    from layerknn.search.indexed import Indexed

# A shorter search in NumPy gains less from threads than it takes to start them.
_THREADED_SECONDS = 0.5
TINY_VALUES = 2**18
_LOADING_SECONDS = 0.5
_COMPILING_SECONDS = 4.0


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
                    partial(derived.load, state.folder, f"{slab.key}.layer{number}", sources=files),
                )
                for number, layer in enumerate(state.manifest.layers)
            ]
            for slab, files in zip(state.spans, map(state.files, state.spans), strict=True)
        ]
        self._names = [(slab.key, int(state.starts[slab.shards.start])) for slab in state.spans]
        known, names = earlier.loaded.copy() if earlier else {}, set(self._names)
        self.loaded: dict[tuple[tuple[str, int], int, bool], Any] = {
            key: index for key, index in known.items() if key[0] in names
        }
        self._values = len(state) * sum(state.manifest.layers.values())
        self.chosen_shares: dict[int, list[float]] = {}

    def whole(self, shares: Sequence[float] | None = None) -> Scope:
        """Every row, by default searched exactly in every layer."""
        return Scope(range(len(self.slabs)), shares or [EXACT] * len(self.state.manifest.layers))

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.state)

    @cached_property
    def indexed(self) -> "Indexed":
        from layerknn.search.indexed import Indexed

        return Indexed(self.state, self.slabs, self._names, self.loaded)

    def prepare(self) -> None:
        """Derives the exact search's indexes, unless the repository is too small to gain by it."""
        if self._values > TINY_VALUES:
            self.indexed.prepare(self.whole())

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

    def search(self, queries: Sequence[np.ndarray], k: int, threads: int | None) -> np.ndarray:
        """The sorted keys of the nearest rows, of shape (n, layers, k), the quickest way."""
        widths = list(self.state.manifest.layers.values())
        seconds = direct.seconds(len(self.state), widths, len(queries[0]), k, self.metric)
        kernels = _kernels_of(self.metric)
        if not keeps_denormals() or kernels.wanted(self._values, seconds):
            return self.indexed.search(queries, k, self.whole(), threads, None)
        self.state.check_sizes()
        if seconds < _THREADED_SECONDS:
            keys = direct.search(self.slabs, queries, k, self.metric)
        else:
            keys = self._directly_by_layer(queries, k, threads)
        kernels.compile_meanwhile()
        return keys

    def _directly_by_layer(
        self, queries: Sequence[np.ndarray], k: int, threads: int | None
    ) -> np.ndarray:
        def search(layer: int) -> np.ndarray:
            slabs = [[slab[layer]] for slab in self.slabs]
            return direct.search(slabs, [queries[layer]], k, self.metric)

        with ThreadPoolExecutor(process.threads(threads), "layerknn") as pool:
            return np.concatenate(list(pool.map(search, range(len(queries)))), axis=1)

    def search_on(self, device: Any, queries: Sequence[np.ndarray], k: int) -> np.ndarray:
        """What an exact `search` of the whole gives, from a torch device."""
        from layerknn.search.kernels import gpu

        self.state.check_sizes()
        return gpu.search(self.slabs, queries, k, self.metric, gpu.checked(device))

    def unpack(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and distances of a finished search."""
        if (unfilled := keys[:, :, -1] >= EMPTY).any():
            raise self.slabs[0][unfilled.any(axis=0).argmax()].damaged()
        return unpack(np.ascontiguousarray(keys))


class Kernels:
    """The state of one metric's kernels in this process."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._in_use = self._missing = False
        self._spent = 0.0
        self._compiler: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def wanted(self, values: int, seconds: float) -> bool:
        """Whether to use them on `values` stored values, for what takes NumPy `seconds`."""
        with self._lock:
            self._spent += seconds
            if self._in_use or (values <= TINY_VALUES and self._spent < _LOADING_SECONDS):
                return self._in_use
            if seconds < _COMPILING_SECONDS and self._still_missing():
                return False
            if self._compiler is not None:
                self._compiler.wait()
            self._in_use = True
            return True

    def compile_meanwhile(self) -> None:
        """Starts the other process, if the kernels were found missing. It ends with this one."""
        with self._lock:
            if not self._missing or self._compiler is not None:
                return
            self._in_use = True
            # If no process can be started, the next search compiles them here.
            if not _is_python(sys.executable):
                return
            with suppress(OSError):
                self._compiler = subprocess.Popen(
                    [sys.executable, "-P", "-m", "layerknn.search.rehearsal", self._metric],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                self._in_use = False

    def stop(self) -> None:
        if self._compiler is not None:
            self._compiler.kill()
            self._compiler.wait()

    def _still_missing(self) -> bool:
        if self._compiler is not None:
            return self._compiler.poll() is None
        from layerknn.search import rehearsal

        self._missing = self._missing or not rehearsal.cached(self._metric)
        return self._missing


def _is_python(executable: str | None) -> bool:
    """False in a frozen application or a server that embeds Python: it would be started again."""
    return Path(executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")


_kernels: dict[str, Kernels] = {}


def _kernels_of(metric: str) -> Kernels:
    return _kernels.get(metric) or _kernels.setdefault(metric, Kernels(metric))


@atexit.register
def _stop() -> None:
    for state in list(_kernels.values()):
        state.stop()


if os.name == "posix":
    # The compiling process is the parent's.
    os.register_at_fork(after_in_child=_kernels.clear)
