"""The first pass of a search: a lower bound for every pair."""

import numpy as np

from layerknn.search import products, simd
from layerknn.search.arrays import TILE, aligned, read_only
from layerknn.search.codes import panels
from layerknn.search.compiled import helper, kernel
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
    count = len(codes)
    together = count - count % QUERIES
    for tile in range(len(row_panels)):
        if stop[0]:
            return
        query = np.int64(0)
        while query < count:
            arguments = _addresses(row_panels, row_terms, codes, terms, bounds, minima, tile, query)
            if query < together:
                simd.tile_of_four(*arguments)
                query += QUERIES
            else:
                simd.tile_of_one(*arguments)
                query += 1


@kernel
def scan_products(
    row_panels: np.ndarray,
    row_terms: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    unit: int,
    bounds: np.ndarray,
    minima: np.ndarray,
    stop: np.ndarray,
) -> None:
    """`scan` for the codes of `points`. `unit` has the bits of a float32, or 0 for cosine."""
    count = len(codes)
    together = count - count % QUERIES
    for tile in range(len(row_panels)):
        if stop[0]:
            return
        query = np.int64(0)
        while query < count:
            arguments = _addresses(row_panels, row_terms, codes, terms, bounds, minima, tile, query)
            if query < together:
                products.tile_of_four(unit, *arguments)
                query += QUERIES
            else:
                products.tile_of_one(unit, *arguments)
                query += 1


@helper
def _addresses(
    row_panels: np.ndarray,
    row_terms: np.ndarray,
    codes: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    minima: np.ndarray,
    tile: int,
    query: int,
) -> tuple[np.int64, ...]:
    """The arguments of `Emitter.tile`."""
    count, width = codes.shape
    panel, pair = np.int64(row_panels.ctypes.data) + tile * TILE * width, tile * count + query
    return (
        panel,
        np.int64(row_terms.ctypes.data) + tile * TILE * 12,
        np.int64(codes.ctypes.data) + query * width,
        np.int64(terms.ctypes.data) + query * 12,
        np.int64(width),
        # The first four groups of queries each fetch a quarter of the next panel.
        panel + (TILE + 8 * min(query // QUERIES, 3)) * width,
        np.int64(bounds.ctypes.data) + pair * TILE * 4,
        np.int64(minima.ctypes.data) + pair * 4,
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
