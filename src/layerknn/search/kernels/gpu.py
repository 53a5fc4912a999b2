"""Exact search on a torch device. Rows pass through it a tile at a time, so any number fits.

The device finds lower bounds in float32 or float64 and picks each query's few best candidates.
Those are measured by the CPU's own kernel, so the table is the same to the last bit. A query
whose candidates might not hold all of its neighbours, as with many ties, is given more.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, require
from layerknn.search.kernels.metrics import EMPTY, L1_METRICS, METRICS
from layerknn.search.kernels.nearest import Pairs, measure
from layerknn.search.kernels.slabs import Slab

torch = require("torch", "torch")

TILE_VALUES = 2**25
"""The most values in a tile of rows, a block of queries, or the bounds between them."""
# On ROCm, `cdist` gives wrong results for 2²⁴ outputs or more (pytorch/pytorch#188006).
_MOST_PAIRS = 2**24 - 1


def checked(device: Any) -> Any:
    """`device` as a torch device that works here."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise ArgumentError(
            f"Cannot search on device {device!r}: {cause}. Leave it out to search on the CPU."
        ) from error
    return torch.device(device)


def search(
    slabs: Sequence[Sequence[Slab]], queries: Sequence[np.ndarray], k: int, metric: str, device: Any
) -> np.ndarray:
    """What `cpu.search` returns, from the slabs of each span of rows."""
    heaps = np.full((len(queries), len(queries[0]), k), EMPTY)
    with torch.no_grad():
        for layers in slabs:
            for slab, vectors, best in zip(layers, queries, heaps, strict=True):
                step = max(1, TILE_VALUES // max(slab.width, slab.rows))
                step = min(step, _MOST_PAIRS // slab.rows)
                for start in range(0, len(vectors), step):
                    block = slice(start, start + step)
                    _search_block(
                        Pairs.of(METRICS.index(metric), vectors[block], slab),
                        slab,
                        best[block],
                        device,
                    )
    heaps.sort(axis=2)
    return heaps.transpose(1, 0, 2)


def _search_block(pairs: Pairs, slab: Slab, heaps: np.ndarray, device: Any) -> None:
    queries = torch.tensor(pairs.queries, device=device)
    tiles = (
        torch.tensor(slab.sound(slab.read(rows)), device=device)
        for rows in slab.pieces(TILE_VALUES)
    )
    bounds = torch.cat([_bounds(METRICS[pairs.metric], queries, tile) for tile in tiles], dim=1)
    positions = torch.arange(slab.position, slab.position + slab.rows, device=device)
    keys = bounds.view(torch.int32).long() << 32 | positions
    owners, done, count = np.arange(len(heaps)), 0, 2 * heaps.shape[1]
    while len(owners) and done < slab.rows:
        count = min(count, slab.rows)
        best = keys.topk(count, dim=1, largest=False).values[:, done:].cpu().numpy()
        measure(pairs, best.flatten(), owners.repeat(count - done), best.size, heaps)
        unsettled = best[:, -1] < heaps[owners, 0]
        keys, owners = keys[torch.from_numpy(unsettled).to(device)], owners[unsettled]
        done, count = count, 8 * count


def _bounds(metric: str, queries: Any, rows: Any) -> Any:
    """float32 values that are at most the rounded float64 distances, and never negative."""
    width = rows.shape[1]
    error = (width + 8) * 2.0**-50
    if metric in L1_METRICS:
        # A float32 sum of n values that are not negative is within n roundings of the truth.
        values = torch.cdist(queries, rows, p=1).double() * (1 - (width + 4) * 2.0**-24)
        if metric == "braycurtis":
            a, b = (x.abs().sum(dim=1, dtype=torch.float64) for x in (queries, rows))
            values /= (a[:, None] + b).clamp_min(1e-300)
    elif metric == "cosine":
        # float64 products are out of reach of autocast and TF32, which would void the bound.
        a, b = (torch.nn.functional.normalize(x.double(), eps=1e-300) for x in (queries, rows))
        values = 1 - error - a @ b.T
    elif metric == "euclidean":
        centre = rows.mean(dim=0, dtype=torch.float64)
        a, b = queries - centre, rows - centre
        squares = a.square().sum(dim=1)[:, None] + b.square().sum(dim=1)
        values = (squares * (1 - error) - 2 * a @ b.T).clamp_min(0).sqrt()
    else:  # Without a bound, every row is measured.
        values = rows.new_zeros(len(queries), len(rows))
    return torch.where(values > 0, values, 0).float()
