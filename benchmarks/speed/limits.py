"""What this machine can do at best, to set the search's rates against."""

import numpy as np

from benchmarks.speed.peers import timed
from layerknn.search.arrays import TILE, aligned, read_only
from layerknn.search.codes import panels
from layerknn.search.scan import scan
from layerknn.search.workers import Workers


def _random(shape: tuple[int, ...]) -> np.ndarray:
    array = aligned(shape, np.uint8)
    array[:] = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return read_only(array)


def kernel_peak(threads: int) -> float:
    """Bytes compared per second by the scan kernel, on long codes that stay in cache."""
    rows, queries, width, repeats = 64, 64, 4096, 500
    codes, terms = _random((queries, width)), read_only(np.ones((queries, 3), np.float32))
    stored, stored_terms = _random((rows // TILE, TILE * width)), panels(codes, terms)[1]

    def spin(_: int) -> None:
        bounds = aligned((len(stored), queries, TILE), np.int32)
        minima = np.empty(bounds.shape[:2], np.int32)
        for _ in range(repeats):
            scan(stored, stored_terms, codes, terms, bounds, minima, workers.stop)

    with Workers(threads) as workers:
        seconds, _ = timed(lambda: list(workers.map(spin, range(threads))), repeats=5)
    return threads * repeats * rows * queries * width / seconds


def memory_bandwidth(threads: int) -> float:
    """Bytes per second that all threads read from an array far larger than the caches."""
    words = np.ones(2**27, np.uint64)
    with Workers(threads) as workers:
        parts = np.array_split(words, threads)
        seconds, _ = timed(lambda: list(workers.map(np.ndarray.max, parts)), repeats=5)
    return words.nbytes / seconds
