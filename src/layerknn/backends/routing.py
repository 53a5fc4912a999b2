"""Sends a search where its options say: the CPU, a device or a cluster, exact or approximate."""

from collections.abc import Sequence

import numpy as np

from layerknn import checks
from layerknn.backends import recall
from layerknn.backends.cluster import searching
from layerknn.backends.engine import Engine
from layerknn.backends.options import SearchOptions, on_device
from layerknn.search.approximate import EXACT


def search(
    engine: Engine, queries: Sequence[np.ndarray], k: int, options: SearchOptions
) -> np.ndarray:
    """The sorted keys of the neighbours, of shape (n, layers, k)."""
    if on_device(options):
        return engine.search_on(options["device"], queries, k)
    client, threads, memory = options.get("client"), options.get("threads"), options.get("memory")

    def find(queries: Sequence[np.ndarray], k: int, shares: Sequence[float]) -> np.ndarray:
        if client is not None:
            return searching.search(client, engine.state, queries, k, shares, threads, memory)
        # Where less is free, the system drops mapped pages by itself.
        budget = memory or checks.machine_memory()
        return engine.search(queries, k, engine.whole(shares), threads, budget)

    if options.get("approximate") and len(queries[0]):
        return recall.search(engine, find, queries, k)
    return find(queries, k, [EXACT] * len(queries))
