"""Sends a search where its options say: the CPU, a device or a cluster, exact or approximate."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from tqdm import tqdm

from layerknn import checks
from layerknn.engine import Engine
from layerknn.errors import ArgumentError
from layerknn.search import approximate, cells
from layerknn.search.approximate import EXACT, Find
from layerknn.search.runs import Arrays, Layout
from layerknn.store import derived

LEAST_MEMORY = 2**24


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `Repository.search`."""

    threads: int | None = None
    device: Any = None
    approximate: bool = False
    client: Any = None
    memory: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.approximate, bool | np.bool_):
            raise ArgumentError(f"approximate must be True or False, not {self.approximate!r}.")
        if self.threads is not None:
            checks.whole_number(self.threads, "threads")
        if self.memory is not None:
            checks.whole_number(self.memory, "memory, in bytes,", LEAST_MEMORY)
        if self.on_device and (self.approximate or self.client is not None or self.memory):
            raise ArgumentError(
                "A device searches exactly, on this machine and in tiles of its own size. Leave "
                "out either device, or approximate, client and memory."
            )

    @property
    def on_device(self) -> bool:
        # The name "cpu" means our kernels; torch.device("cpu") runs the GPU's code on the CPU.
        return self.device not in (None, "cpu")


def search(engine: Engine, queries: Sequence[np.ndarray], k: int, options: Options) -> np.ndarray:
    """The sorted keys of the neighbours, of shape (n, layers, k)."""
    if options.on_device:
        return engine.search_on(options.device, queries, k)
    find = partial(_find, engine, options)
    if options.approximate and len(queries[0]):
        return approximate.filled(find, queries, k, _shares(engine, find, approximate.depth(k)))
    return find(queries, k, [EXACT] * len(queries))


def _find(
    engine: Engine, options: Options, queries: Sequence[np.ndarray], k: int, shares: Sequence[float]
) -> np.ndarray:
    if options.client is None:
        # Where less is free, the system drops mapped pages by itself.
        memory = options.memory or checks.machine_memory()
        return engine.search(queries, k, engine.whole(shares), options.threads, memory)
    from layerknn.cluster import searching

    return searching.search(
        options.client, engine.state, queries, k, shares, options.threads, options.memory
    )


def _shares(engine: Engine, find: Find, k: int) -> list[float]:
    """The share of its cells that each layer probes. It is measured once for the stored vectors."""
    state, layers = engine.state, engine.state.manifest.layers
    if len(state) < 8 * k or all(run.rows < approximate.LEAST_ROWS for run, *_ in engine.runs):
        return [EXACT] * len(layers)

    @cache
    def recipe() -> tuple[Layout, list[Arrays]]:
        rows = np.random.default_rng(1).choice(len(state), approximate.SAMPLE_ROWS, replace=False)
        sample = [run.sound(state.vectors(run.layer, rows)) for run in engine.runs[0]]
        chosen = approximate.choose_shares(find, sample, k)
        tqdm.write(_summary(list(layers), **chosen), file=sys.stderr)
        return {name: ("f8", (len(layers),)) for name in chosen}, [chosen]

    if k not in engine.chosen_shares:
        keys = [run.key for run in state.runs]
        subject = f"{keys[-1]}.{hashlib.sha256(''.join(keys).encode()).hexdigest()[:16]}"
        arrays = derived.load(state.folder, subject, f"{cells.NAME}-k{k}", recipe, costly=True)
        engine.chosen_shares[k] = arrays["shares"].tolist()
    return engine.chosen_shares[k]


def _summary(layers: list[str], shares: np.ndarray, recalls: np.ndarray) -> str:
    parts = [
        f"{layer} {recall:.3f} ({f'{share:.1%} of the cells' if share < EXACT else 'exact'})"
        for layer, share, recall in zip(layers, shares, recalls, strict=True)
    ]
    return (
        f"Recall of the approximate search against the exact one, on {approximate.SAMPLE_ROWS:,} "
        f"stored rows: {', '.join(parts)}"
    )
