"""Sends a search where its options say: the CPU, a device or a cluster, exact or approximate."""

from collections.abc import Sequence

import numpy as np

from layerknn.search.engine import Engine
from layerknn.search.options import SearchOptions, on_device
from layerknn.search.scope import EXACT


def search(
    engine: Engine, queries: Sequence[np.ndarray], k: int, options: SearchOptions
) -> np.ndarray:
    """The sorted keys of the neighbours, of shape (n, layers, k)."""
    if on_device(options):
        return engine.search_on(options["device"], queries, k)
    client, threads, memory = options.get("client"), options.get("threads"), options.get("memory")

    def find(queries: Sequence[np.ndarray], k: int, shares: Sequence[float]) -> np.ndarray:
        if client is not None:
            from layerknn.search import cluster_search

            return cluster_search.search(client, engine.state, queries, k, shares, threads, memory)
        return engine.indexed.search(queries, k, engine.whole(shares), threads, memory)

    if options.get("approximate") and len(queries[0]):
        from layerknn.search import recall

        return recall.search(engine, find, queries, k)
    if client is None and memory is None:
        return engine.search(queries, k, threads)
    return find(queries, k, [EXACT] * len(queries))
