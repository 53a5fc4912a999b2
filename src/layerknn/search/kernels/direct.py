"""Exact search in NumPy alone, with no kernel and no index, for small searches.

It bounds every pair from below at nearly full precision, and measures the few that can win.
"""

from collections.abc import Sequence

import numpy as np

from layerknn.search.kernels.metrics import EMPTY, L1_METRICS, distances, pack, unpack
from layerknn.search.kernels.slabs import Slab

# The values that are worked on at once, which stay in cache.
_VALUES = 2**16
_PAIRS = 2**20


def seconds(rows: int, widths: Sequence[int], count: int, k: int, metric: str) -> float:
    """Roughly how long `search` takes."""
    passes = count / 2 if metric in L1_METRICS else 1 + count / 20
    return 1e-9 * sum(
        rows * (width * passes + 20 * count) + 8 * count * k * width + 200_000 for width in widths
    )


def search(
    slabs: Sequence[Sequence[Slab]], queries: Sequence[np.ndarray], k: int, metric: str
) -> np.ndarray:
    """What `cpu.search` returns, from the slabs of each span of rows."""
    best = np.full((len(queries[0]), len(queries), k), EMPTY)
    for layers in slabs:
        for layer, (slab, vectors) in enumerate(zip(layers, queries, strict=True)):
            step = max(1, _PAIRS // max(slab.rows, slab.width))
            for start in range(0, len(vectors), step):
                block = np.asarray(vectors[start : start + step], np.float32)
                kept = best[start : start + step, layer]
                kept[:] = _improved(kept, block.reshape(len(kept), -1), slab, metric)
    return best


def _improved(best: np.ndarray, queries: np.ndarray, slab: Slab, metric: str) -> np.ndarray:
    """The sorted keys `best`, (queries, k), with the rows of `slab` among them."""
    bounds = np.empty((len(queries), slab.rows), np.float32)
    # Damaged vectors overflow, and are reported below.
    with np.errstate(all="ignore"):
        if metric in L1_METRICS:
            _by_differences(queries, slab, metric == "braycurtis", bounds)
        elif metric in ("euclidean", "cosine"):
            _by_products(queries, slab, metric == "cosine", bounds)
        else:  # Without a bound, every row is measured.
            bounds[:] = 0
    if not np.isfinite(bounds).all():
        raise slab.damaged()
    k, own = best.shape[1], np.arange(len(queries))[:, None]
    count = min(k, slab.rows)
    rows = bounds.argpartition(count - 1, axis=1)[:, :count]
    found = _measured(queries, own.repeat(count), slab, rows.ravel(), metric)
    best = np.sort(np.hstack([best, found.reshape(-1, count)]))[:, :k]
    bounds[own, rows] = np.nan
    unsure = bounds <= unpack(best[:, -1:])[1]
    if unsure.any():
        owners, rows = unsure.nonzero()
        found = np.full((len(queries), np.bincount(owners).max()), EMPTY)
        places = np.arange(len(owners)) - owners.searchsorted(owners)
        found[owners, places] = _measured(queries, owners, slab, rows, metric)
        best = np.sort(np.hstack([best, found]))[:, :k]
    return best


def _measured(
    queries: np.ndarray, owners: np.ndarray, slab: Slab, rows: np.ndarray, metric: str
) -> np.ndarray:
    """The exact keys of pairs of a query and a row."""
    found, step = np.empty(len(rows), np.float32), max(1, _VALUES // slab.width)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        found[part] = distances(metric, queries[owners[part]], slab.take(rows[part]))
    return pack(slab.position + rows, found)


def _by_differences(queries: np.ndarray, slab: Slab, braycurtis: bool, bounds: np.ndarray) -> None:
    # A float32 sum of n values that are not negative is within n roundings of the truth.
    shrink = max(1 - (slab.width + 8) * 2.0**-22, 0)
    own = np.abs(queries).sum(axis=1)[:, None] if braycurtis else None
    for rows in slab.pieces(_VALUES):
        # NumPy is slow along a short axis, so narrow rows are compared a dimension at a time.
        vectors = slab.read(rows) if slab.width >= 32 else np.asfortranarray(slab.read(rows))
        step = max(1, _VALUES // vectors.size)
        for start in range(0, len(queries), step):
            differences = vectors - queries[start : start + step, None]
            sums = bounds[start : start + step, rows]
            np.einsum("qrd->qr", np.abs(differences, out=differences), out=sums)
        if own is not None:
            bounds[:, rows] /= np.maximum(
                own + np.einsum("rd->r", np.abs(vectors)), np.float32(1e-45)
            )
    bounds *= shrink
    bounds -= 1e-44


def _by_products(queries: np.ndarray, slab: Slab, cosine: bool, bounds: np.ndarray) -> None:
    error = (slab.width + 8) * 2.0**-50
    a = queries.astype(np.float64)
    own = np.einsum("ij,ij->i", a, a)[:, None]
    for rows in slab.pieces(min(4 * _VALUES, _PAIRS * slab.width // len(a))):
        b = slab.read(rows).astype(np.float64)
        products, squares = a @ b.T, np.einsum("ij,ij->i", b, b)
        if cosine:
            bounds[:, rows] = 1 - error - products / np.maximum(np.sqrt(own * squares), 1e-300)
        else:
            bounds[:, rows] = np.sqrt(np.maximum((own + squares) * (1 - error) - 2 * products, 0))
