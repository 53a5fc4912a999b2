"""Turns queries into a table of their neighbours, wherever the options send the search.

That is the CPU, a device or a cluster. An approximate search first measures how many cells it has
to probe to find enough of the neighbours.
"""

import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from tqdm import tqdm

from layerknn.core import checks, progress
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import (
    WITHOUT_RIDGE,
    Measuring,
    NeighborTable,
    Origin,
    concatenate,
    picked,
)
from layerknn.search import cluster
from layerknn.search.engine import Engine
from layerknn.search.kernels.metrics import EMPTY
from layerknn.search.local_fit import LOCAL_FIT_NEIGHBOURS
from layerknn.search.options import EXACT, SearchOptions, check, on_device
from layerknn.store import derived
from layerknn.store.snapshot import Snapshot

SAMPLE_ROWS = 1024
TARGET_RECALL = 0.95
# Few rows have more of their own input than this among their nearest.
_SPARE = 8
# Past the last of these, probing is no faster than the exact search.
SHARES = np.append(np.geomspace(2 / 512, 0.3, 63), EXACT)
Find = Callable[[Sequence[np.ndarray], int, Sequence[float]], np.ndarray]
"""`find(queries, k, shares)` gives sorted keys, (n, layers, k). Layers of share 0 stay empty."""


def table(
    engine: Engine,
    vectors: Mapping[str, Any],
    k: int,
    options: SearchOptions,
    evidence: Measuring,
    own: np.ndarray | None = None,
) -> NeighborTable:
    """The `k` nearest rows of each input. A stored row, at `own`, is not its own neighbour."""
    check(options)
    state = engine.state
    k = checks.whole_number(k, "k", most=checks.MAX_K)
    if k > len(state):
        raise ArgumentError(
            f"k is {k}, but the repository has {len(state)} rows. Lower k or add rows."
        )
    queries = engine.queries(vectors)
    left_out = 0 if own is None else _largest_input(state)
    wanted = min(max(k, LOCAL_FIT_NEIGHBOURS) if evidence else k, len(state) - left_out)
    with progress.spent("neighbours"):
        if own is None:
            keys = _keys(engine, queries, wanted, options)
        else:
            keys = _keys_of_others(engine, queries, wanted, options, own, min(left_out, _SPARE))
        positions, distances = engine.unpack(keys)
    nearest, with_ridge = positions[:, :, :k], evidence != WITHOUT_RIDGE
    measured, threads = None, options.get("threads")
    if evidence:
        measured = engine.geometry.measure(queries, positions, own, with_ridge, threads)
    return NeighborTable(
        tuple(state.manifest.layers),
        picked(state.ids, nearest),
        state.labels[nearest],
        np.ascontiguousarray(distances[:, :, :k]),
        _origin=Origin(engine.metric, state.manifest.revision, bool(options.get("approximate"))),
        _classes=state.row_classes.by_index,
        _counts=state.counts,
        _evidence=measured,
    )


def leave_one_out(
    engine: Engine, positions: np.ndarray, k: int, options: SearchOptions, evidence: Measuring
) -> NeighborTable:
    """The table that each of these stored rows would get if its input were not stored."""
    state, widths = engine.state, engine.state.manifest.layers
    if checks.whole_number(k, "k") > (others := len(state) - _largest_input(state)):
        raise ArgumentError(f"k is {k}, but each row has {others} others. Lower k.")
    step = max(1, 2**26 // sum(widths.values()))
    tables = []
    for start in range(0, max(len(positions), 1), step):
        own = positions[start : start + step]
        vectors = {layer: state.vectors(layer, own) for layer in widths}
        tables.append(table(engine, vectors, k, options, evidence, own))
    return concatenate(tables)


def _largest_input(state: Snapshot) -> int:
    """The most rows that one input has."""
    return 1 if state.groups is None else int(np.diff(state.group_starts).max(initial=1))


def _keys_of_others(
    engine: Engine,
    queries: Sequence[np.ndarray],
    k: int,
    options: SearchOptions,
    own: np.ndarray,
    spare: int,
) -> np.ndarray:
    """As `_keys` for stored rows, without the rows of each one's input.

    It searches for `spare` more, and again for those that have too many of their own nearby.
    """
    keys = _keys(engine, queries, min(k + spare, len(engine.state)), options)
    positions, groups = engine.unpack(keys)[0], engine.state.groups
    # Among identical rows the row itself need not come first, or be there at all.
    mine = own[:, None, None]
    same = positions == mine if groups is None else groups[positions] == groups[mine]
    keys = np.take_along_axis(keys, np.argsort(same, axis=2, kind="stable")[:, :, :k], axis=2)
    if (short := ((~same).sum(axis=2) < k).any(axis=1)).any():
        again = [layer[short] for layer in queries]
        keys[short] = _keys_of_others(engine, again, k, options, own[short], 4 * spare)
    return keys


def _keys(
    engine: Engine, queries: Sequence[np.ndarray], k: int, options: SearchOptions
) -> np.ndarray:
    """The sorted keys of the neighbours, of shape (n, layers, k)."""
    if on_device(options):
        return engine.search_on(options["device"], queries, k)
    client, threads, memory = options.get("client"), options.get("threads"), options.get("memory")

    def find(queries: Sequence[np.ndarray], k: int, shares: Sequence[float]) -> np.ndarray:
        if client is not None:
            return cluster.search(client, engine.state, queries, k, shares, threads, memory)
        return engine.indexed.search(queries, k, engine.whole(shares), threads, memory)

    if options.get("approximate") and len(queries[0]):
        return _approximately(engine, find, queries, k)
    if client is None and memory is None:
        return engine.search(queries, k, threads)
    return find(queries, k, [EXACT] * len(queries))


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


def _approximately(engine: Engine, find: Find, queries: Sequence[np.ndarray], k: int) -> np.ndarray:
    """The keys of `find`. Where a query's cells hold fewer than `k` rows, its exact ones."""
    keys = find(queries, k, _shares(engine, find, depth(k)))
    short = keys[:, :, -1] >= EMPTY
    if short.any():
        rows = np.flatnonzero(short.any(axis=1))
        again = np.where(short.any(axis=0), EXACT, 0).tolist()
        exact = find([layer[rows] for layer in queries], k, again)
        keys[short] = exact[short[rows]]
    return keys


def _shares(engine: Engine, find: Find, k: int) -> list[float]:
    """The share of its cells that each layer probes. It is measured once for the stored vectors."""
    from layerknn.search.kernels import cells

    state, layers = engine.state, engine.state.manifest.layers
    short = all(slab.rows < cells.LEAST_ROWS for slab, *_ in engine.slabs)
    if short or len(state) < 8 * k or engine.metric not in cells.PROBED_METRICS:
        return [EXACT] * len(layers)

    @cache
    def recipe() -> tuple[derived.Layout, derived.Pieces]:
        rows = np.random.default_rng(1).choice(len(state), SAMPLE_ROWS, replace=False)
        sample = [slab.sound(state.vectors(slab.layer, rows)) for slab in engine.slabs[0]]
        chosen = choose_shares(find, sample, k)
        tqdm.write(_summary(list(layers), **chosen), file=sys.stderr)
        return {name: ("f8", (len(layers),)) for name in chosen}, [chosen]

    if k not in engine.chosen_shares:
        keys = [slab.key for slab in state.spans]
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
        f"Recall of the approximate search against the exact one, on {SAMPLE_ROWS:,} "
        f"stored rows: {', '.join(parts)}"
    )
