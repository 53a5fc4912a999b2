"""Chooses, from a sample of a layer's points, the directions that make its search cheapest.

They are the leading principal components. A poor choice costs speed, never exactness.
"""

import numpy as np

from layerknn.search.kernels.points import STORED_MOST, Points

SAMPLE_ROWS = 2048
_SIZES = (16, 32, 48, 64, 96, 128, 192, 256)
_PROBES = 96
_TYPICAL_K = 32


def worthwhile(rows: int, width: int) -> bool:
    return rows >= 2 * SAMPLE_ROWS and 64 < width <= 2**17


def choose(sample: Points, rows: int) -> tuple[np.ndarray, bool]:
    """The basis, (m, width), for a slab of `rows` rows, and whether to scan bytes in its place.

    The basis is empty if none pays off.
    """
    directions, width = sample.directions, sample.directions.shape[1]
    sizes = [size for size in _SIZES if 2 * size <= width]
    basis = _components(directions[_PROBES:], sizes[-1])
    lengths = np.minimum(sample.lengths, 1e12).astype(np.float32)[:, None]
    rank = round(_TYPICAL_K * len(directions) / rows)
    squares = _squares(directions * lengths)
    thresholds = np.partition(squares, rank, axis=1)[:, [rank]]
    slack = np.abs(directions).max(axis=1) * lengths[:, 0] * (width / 12) ** 0.5 / STORED_MOST
    reach = np.sqrt(thresholds.clip(0)) + slack[:_PROBES, None] / 2 + slack[_PROBES:]
    # The time per row, in units of one scanned 16-bit value. A survivor comes from main memory.
    needless = ((thresholds < squares) & (squares <= reach**2)).mean() * (30 * width + 25_000)
    costs = {(0, False): float(width), (0, True): width / 2 + needless}
    projected = directions @ basis.T * lengths
    for size in sizes:
        survivors = (_squares(projected[:, :size]) <= thresholds).mean()
        costs[size, False] = size + survivors * (8 * width + 6_000) + needless / 2
    size, narrow = min(costs, key=costs.__getitem__)
    return _shortening(basis[:size]), narrow


def _components(directions: np.ndarray, count: int) -> np.ndarray:
    """About the leading `count`, in order, from one round of subspace iteration."""
    basis = np.linalg.qr(directions[:count].T)[0]
    basis = np.linalg.qr(directions.T @ (directions @ basis))[0]
    projected = directions @ basis
    return (basis @ np.linalg.eigh(projected.T @ projected)[1][:, ::-1]).T


def _squares(points: np.ndarray) -> np.ndarray:
    """The squared distances from the probes to the other points."""
    squares = np.einsum("ij,ij->i", points, points)
    products = points[:_PROBES] @ points[_PROBES:].T
    return squares[:_PROBES, None] + squares[_PROBES:] - 2 * products


def _shortening(basis: np.ndarray) -> np.ndarray:
    """`basis` in float32, scaled so that by Gershgorin's theorem it lengthens no vector."""
    exact = basis.astype(np.float64)
    stretch = np.abs(exact @ exact.T).sum(axis=1).max(initial=1) ** 0.5
    return (exact / (stretch * (1 + 2.0**-18))).astype(np.float32)
