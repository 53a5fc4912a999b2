"""The first pass of a Bray-Curtis or Manhattan search: a lower bound for every pair."""

import numpy as np

from layerknn.search import simd
from layerknn.search.arrays import TILE, aligned, read_only
from layerknn.search.codes import panels
from layerknn.search.compiled import kernel
from layerknn.search.simd import QUERIES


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
    """Fills `bounds`, (tiles, queries, TILE), and their `minima` over each tile, with float32 bits.

    The minima are the first step of the top-k selection: most tiles are never looked at again.
    """
    count, width = codes.shape
    together = count - count % QUERIES
    for tile in range(len(row_panels)):
        if stop[0]:
            return
        panel = np.int64(row_panels.ctypes.data) + tile * TILE * width
        panel_terms = np.int64(row_terms.ctypes.data) + tile * TILE * 12
        query = 0
        while query < count:
            pair = tile * count + query
            arguments = (
                panel,
                panel_terms,
                np.int64(codes.ctypes.data) + query * width,
                np.int64(terms.ctypes.data) + query * 12,
                width,
                # The first four groups of queries each fetch a quarter of the next panel.
                panel + (TILE + 8 * min(query // QUERIES, 3)) * width,
                np.int64(bounds.ctypes.data) + pair * TILE * 4,
                np.int64(minima.ctypes.data) + pair * 4,
            )
            if query < together:
                simd.tile_of_four(*arguments)
                query += QUERIES
            else:
                simd.tile_of_one(*arguments)
                query += 1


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
