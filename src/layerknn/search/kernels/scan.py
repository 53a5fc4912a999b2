"""The lower bounds of `codes` between all pairs of two small sets."""

import numpy as np

from layerknn.search.kernels import simd
from layerknn.search.kernels.arrays import TILE, aligned, read_only
from layerknn.search.kernels.codes import panels
from layerknn.search.kernels.compiled import helper, kernel
from layerknn.search.kernels.simd import QUERIES


@kernel
def scan(
    row_panels: np.ndarray,
    row_terms: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    minima: np.ndarray,
    stop: np.ndarray,
) -> None:
    """Fills `bounds`, (tiles, queries, TILE), and each tile's `minima`, with float32 bits."""
    count = len(codes)
    for tile in range(len(row_panels)):
        if stop[0]:
            return
        query = np.int64(0)
        while query < count:
            inputs = addresses(row_panels, row_terms, codes, terms, tile, query)
            own = np.int64(bounds.ctypes.data) + (tile * count + query) * TILE * 4
            least = np.int64(minima.ctypes.data) + (tile * count + query) * 4
            if query + QUERIES <= count:
                simd.tile_of_four(own, least, *inputs)
                query += QUERIES
            else:
                simd.tile_of_one(own, least, *inputs)
                query += 1


@helper
def addresses(
    row_panels: np.ndarray,
    row_terms: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    tile: int,
    query: int,
) -> tuple[np.int64, ...]:
    """The arguments of `Emitter.tile_bounds`."""
    width = codes.shape[1]
    panel = np.int64(row_panels.ctypes.data) + tile * TILE * width
    return (
        panel,
        np.int64(row_terms.ctypes.data) + tile * TILE * 12,
        np.int64(codes.ctypes.data) + query * width,
        np.int64(terms.ctypes.data) + query * 12,
        np.int64(width),
        # The first four groups of queries each fetch a quarter of a later panel.
        panel + max(TILE * width, 8192) + 8 * min(query // QUERIES, 3) * width,
    )


def all_bounds(
    queries: tuple[np.ndarray, np.ndarray], rows: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """The (queries, rows) matrix of bounds between two small sets of codes and terms."""
    bounds = panel_bounds(queries, *panels(*rows)).view(np.float32)
    return np.ascontiguousarray(bounds[:, : len(rows[0])])


def panel_bounds(
    queries: tuple[np.ndarray, np.ndarray], row_panels: np.ndarray, row_terms: np.ndarray
) -> np.ndarray:
    """The same for rows in panels, as float32 bits, with a column for each place of a tile."""
    bounds = aligned((len(row_panels), len(queries[0]), TILE), np.int32)
    minima = np.empty(bounds.shape[:2], np.int32)
    scan(row_panels, row_terms, *map(read_only, queries), bounds, minima, np.zeros(1, np.bool_))
    return bounds.transpose(1, 0, 2).reshape(len(queries[0]), -1)
