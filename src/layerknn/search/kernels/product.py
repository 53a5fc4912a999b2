"""The index for Euclidean and cosine distance: dot products of integer codes (see `points`).

A sample of the rows tells how many leading principal components make the search cheapest. A poor
choice costs speed, never exactness.
"""

import numpy as np

from layerknn.core import process
from layerknn.search.kernels.candidates import Coarse, index_recipe
from layerknn.search.kernels.codes import Coded, panels
from layerknn.search.kernels.metrics import METRICS
from layerknn.search.kernels.nearest import Pairs, no_finer_codes
from layerknn.search.kernels.points import BYTES, STORED_MOST, Points
from layerknn.search.kernels.slabs import Slab, read_only
from layerknn.search.kernels.workers import Workers
from layerknn.store.derived import Arrays, Layout, Pieces

# Change the name whenever the meaning of the derived arrays changes.
_NAME = "product3"
_FAR = (np.inf, 0, 0)
SAMPLE_ROWS = 2048
_SIZES = (16, 32, 48, 64, 96, 128, 192, 256)
_PROBES = 96
_TYPICAL_K = 32


class Product:
    """The codes of one slab.

    Its leading principal components are scanned as 16-bit integers, and one byte for each of its
    dimensions checks the survivors. Where that does not pay, the dimensions themselves are scanned,
    as bytes if those are precise enough.
    """

    def __init__(self, slab: Slab, metric: str, workers: Workers) -> None:
        self.slab = slab
        self._metric = metric
        self._cosine = metric == "cosine"
        self.arrays = slab.derived(_NAME, lambda: self._recipe(workers))
        self._use(self.arrays)

    def _use(self, arrays: Arrays) -> None:
        self._centre, self._unit = arrays["centre"], float(arrays["unit"][0])
        self._unit_bits = 0 if self._cosine else int(np.float32(self._unit).view(np.int32))
        self.basis, self.narrow = arrays["basis"], bool(arrays["narrow"][0])
        self._width = -(-(len(self.basis) or self.slab.width) // 2) * 4
        if self.narrow:
            self._width = -(-self.slab.width // 4) * 4 + 4
            self._unit_bits += BYTES
        edges = [0, -(-self.slab.width // 64) * 64] if len(self.basis) else [0]
        self._edges = read_only(np.array(edges, np.int64))
        self.cost = self._width * len(edges) + 64

    def against(self, queries: np.ndarray) -> tuple[Coarse, Pairs]:
        """The codes to scan, and those that check the survivors."""
        arrays, (coarse, finer) = self.arrays, self._encode(queries, stored=False)
        levels = self._edges, arrays["codes"], arrays["terms"], *finer
        pairs = Pairs.of(METRICS.index(self._metric), queries, self.slab, *levels, unit=self._unit)
        return Coarse(arrays["panels"], arrays["panel_terms"], *coarse, self._unit_bits), pairs

    def _encode(self, vectors: np.ndarray, stored: bool) -> tuple[Coded, Coded]:
        """The codes and terms that are scanned, and those that check the survivors."""
        points = Points.of(vectors, self._centre, self._unit, self._cosine)
        if not len(self.basis):
            coarse = points.as_bytes(stored) if self.narrow else points.coded(np.int16, 4)
            return coarse, no_finer_codes(len(vectors))
        codes, terms = points.coded(np.int8, 64)
        with process.one_blas_thread():
            return points.coded(np.int16, 4, self.basis), (codes, terms.reshape(-1, 1, 3))

    def _learn(self) -> Arrays:
        slab = self.slab
        projecting = slab.rows >= 2 * SAMPLE_ROWS and 64 < slab.width <= 2**17
        sample = slab.sample(SAMPLE_ROWS if projecting else 63)
        few = sample[:63].astype(np.float64)
        if self._cosine:
            few /= np.maximum(np.linalg.norm(few, axis=1, keepdims=True), 1e-300)
        # Medians ignore stray rows. The unit brings squares into the range of float32.
        centre = np.median(few, axis=0)
        usual = 1 if self._cosine else np.median(np.linalg.norm(few - centre, axis=1)) or 1
        unit = float(2.0 ** np.clip(np.round(np.log2(usual)), -120, 120))
        basis, narrow = np.empty((0, slab.width), np.float32), False
        if projecting:
            with process.one_blas_thread():
                points = Points.of(sample, centre, unit, self._cosine)
                basis, narrow = choose(points, slab.rows)
        scalars = {"unit": np.array([unit]), "narrow": np.array([narrow])}
        return {"centre": centre, "basis": basis, **scalars}

    def _recipe(self, workers: Workers) -> tuple[Layout, Pieces]:
        learnt = workers.call(self._learn)
        self._use(learnt)

        def coded(vectors: np.ndarray) -> tuple[np.ndarray, ...]:
            coarse, finer = self._encode(vectors, stored=True)
            return *panels(*coarse, np.uint32, _FAR), *finer

        return index_recipe(self.slab, learnt, self._width, self._edges, coded, workers)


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
