"""Chooses, from a sample of a layer's points, the directions that make its search cheapest.

They are the leading principal components. A poor choice costs speed, never exactness.
"""

import numpy as np

from layerknn.search.points import Points

SAMPLE_ROWS = 2048
_SIZES = (16, 32, 48, 64, 96, 128, 192, 256)
_PROBES = 96
_TYPICAL_K = 32


def worthwhile(rows: int, width: int) -> bool:
    return rows >= 2 * SAMPLE_ROWS and 64 < width <= 2**17


def choose(sample: Points, rows: int) -> np.ndarray:
    """The basis, (m, width), for a slab of `rows` rows. It is empty if none pays off."""
    directions, width = sample.directions, sample.directions.shape[1]
    sizes = [size for size in _SIZES if 2 * size <= width]
    basis = _components(directions[_PROBES:], sizes[-1])
    lengths = np.minimum(sample.lengths, 1e12).astype(np.float32)[:, None]
    rank = round(_TYPICAL_K * len(directions) / rows)
    thresholds = np.partition(_squares(directions * lengths), rank, axis=1)[:, [rank]]
    projected = directions @ basis.T * lengths
    # The time per row, in units of one scanned value. A survivor's bytes come from main memory.
    costs = {0: float(width)}
    for size in sizes:
        survivors = (_squares(projected[:, :size]) <= thresholds).mean()
        costs[size] = size + survivors * (16 * width + 8_000)
    return _shortening(basis[: min(costs, key=costs.__getitem__)])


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
