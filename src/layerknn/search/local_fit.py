"""Rebuilds an input from its neighbours, which tells how they lie to one another and to it.

With D an input's neighbours minus the input, and G = DDᵀ, the weights w solve (G + RIDGE ·
mean(diag G) · I) w = 1, and are then scaled to sum to 1. The residual is wᵀGw.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from layerknn.core import process
from layerknn.store.snapshot import Snapshot

LOCAL_FIT_NEIGHBOURS = 50
RIDGE = 0.05
_BLOCK_VALUES = 2**20


class Rebuilt(NamedTuple):
    """The local fit of n inputs.

    Attributes:
        weights, cosines: Each neighbour's weight, and its cosine with the input, (n, layers, k).
        residuals: What the neighbours leave unexplained, (n, layers).
    """

    weights: np.ndarray
    residuals: np.ndarray
    cosines: np.ndarray


def local_fit(
    state: Snapshot,
    origins: Sequence[np.ndarray],
    vectors: Sequence[np.ndarray],
    neighbours: np.ndarray,
    threads: int | None,
) -> Rebuilt:
    """Rebuilds each input from the rows at the positions `neighbours`, (n, layers, k)."""
    (n, layers, k), names = neighbours.shape, list(state.manifest.layers)
    fit = Rebuilt(
        np.empty((n, layers, k)), np.empty((n, layers), np.float32), np.empty((n, layers, k))
    )
    # The input takes the first place. A BLAS is quickest for a multiple of four points.
    places = np.zeros((layers, n, (k + 4) // 4 * 4), np.int64)
    places[:, :, 1 : k + 1] = neighbours.transpose(1, 0, 2)
    step = max(1, _BLOCK_VALUES // (k * max(4 * k * layers, *map(len, origins))))

    def centred(rows: slice, layer: int) -> np.ndarray:
        positions = places[layer, rows]
        points = state.vectors(names[layer], positions.ravel()).reshape(*positions.shape, -1)
        points[:, 0] = vectors[layer][rows]
        points -= origins[layer]
        return points

    def rebuild(start: int) -> None:
        rows = slice(start, start + step)
        products = np.empty((min(step, n - start), layers, k + 1, k + 1))
        _multiply(partial(centred, rows), products)
        cos = _cosines(products)
        fit.cosines[rows] = cos[:, :, 0, 1:]
        fit.weights[rows], fit.residuals[rows] = _solve(cos)

    # Threads of the BLAS's own gain little on such small products, and round them differently.
    with process.one_blas_thread():
        if n > step:
            with ThreadPoolExecutor(process.threads(threads), "layerknn") as pool:
                list(pool.map(rebuild, range(0, n, step)))
        elif n:
            rebuild(0)
    return fit


def _multiply(points_in: Callable[[int], np.ndarray], products: np.ndarray) -> None:
    """Fills `products`, (n, layers, m, m), from the first m of each input's float32 points."""
    layers, m = products.shape[1:3]
    with np.errstate(over="ignore", invalid="ignore"):
        for layer, points in enumerate(map(points_in, range(layers))):
            products[:, layer] = (points @ points.transpose(0, 2, 1))[:, :m, :m]
    squares = products.diagonal(0, 2, 3)
    if not 1e-30 < squares.min() <= squares.max() < 1e36:  # Squares that float32 cannot hold.
        unfit = ~((squares > 1e-30) & (squares < 1e36))
        for layer in np.flatnonzero(unfit.any(axis=(0, 2))).tolist():
            points = points_in(layer)
            for row in np.flatnonzero(unfit[:, layer].any(axis=1)):
                exact = points[row, :m].astype(np.float64)
                products[row, layer] = exact @ exact.T


def _cosines(products: np.ndarray) -> np.ndarray:
    """Overwrites the products of points, (n, layers, m, m). A zero vector's cosines are 0."""
    squares = products.diagonal(0, 2, 3)
    scales = 1 / np.sqrt(np.where(squares > 0, squares, 1))
    products *= scales[..., None]
    products *= scales[:, :, None]
    return products


def _solve(cos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the residuals, from the cosines among each input and its neighbours."""
    n, layers, k = *cos.shape[:2], cos.shape[2] - 1
    halves = cos[:, :, :1, 1:] - cos[:, :, :1, :1] / 2
    gram = cos[:, :, 1:, 1:] - halves
    gram -= halves.transpose(0, 1, 3, 2)
    diagonal = gram.reshape(n, layers, k * k)[:, :, :: k + 1]
    penalty = RIDGE / k * diagonal.sum(axis=2) + 1e-5
    diagonal += penalty[..., None]
    weights = np.linalg.solve(gram, np.ones(k))
    share = 1 / weights.sum(axis=2)
    weights *= share[..., None]
    # With the penalty in it, the matrix takes the weights to a vector that is `share` throughout.
    return weights, np.maximum(share - penalty * np.vecdot(weights, weights), 0)
