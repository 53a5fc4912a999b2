"""faiss on one layer of a repository, and the exactness check that its results make cheap."""

import resource
import time
from collections.abc import Callable
from typing import TypeVar

import faiss
import numpy as np

import layerknn as lk
from layerknn.search.kernels import metrics

T = TypeVar("T")
_FAISS = {
    "braycurtis": faiss.METRIC_BrayCurtis,
    "euclidean": faiss.METRIC_L2,
    "cosine": faiss.METRIC_INNER_PRODUCT,
}
_SHORTLIST = 200
clock = time.perf_counter


def cpu_seconds() -> float:
    """Those of this process and of its finished children."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(work: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The least seconds that `work` takes, and its result."""
    seconds = []
    for _ in range(repeats):
        start = clock()
        result = work()
        seconds.append(clock() - start)
    return min(seconds), result


class Flat:
    """A faiss `IndexFlat` of one layer. Filling it is not timed, and neither is our indexing."""

    def __init__(self, repository: lk.Repository, layer: str) -> None:
        self._repository, self._layer, self._metric = repository, layer, repository.metric
        count, width = len(repository), repository._widths[layer]
        self._index = faiss.IndexFlat(width, _FAISS[self._metric])
        # Filled in place: `add` would need the layer in memory twice.
        self._index.codes.resize(count * width * 4)
        self._index.ntotal = count
        self._rows = faiss.rev_swig_ptr(self._index.get_xb(), count * width).reshape(count, width)
        self._norms = np.empty(count, np.float32)
        for rows in np.array_split(np.arange(count), 1 + count * width // 2**22):
            self._rows[rows] = vectors = self._scaled(repository._vectors(layer, rows))
            self._norms[rows] = np.abs(vectors).sum(axis=1)

    def _scaled(self, vectors: np.ndarray) -> np.ndarray:
        if self._metric != "cosine":
            return vectors
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)

    def search(self, queries: np.ndarray, k: int) -> np.ndarray:
        return self._index.search(self._scaled(queries), k)[1]

    def search_by_l1(self, queries: np.ndarray, k: int) -> np.ndarray:
        """Bray-Curtis neighbours the fastest way that faiss offers: L1 distances over the norms."""
        distances = faiss.pairwise_distances(queries, self._rows, faiss.METRIC_L1)
        distances /= np.abs(queries).sum(axis=1, keepdims=True) + self._norms + 1e-30
        return distances.argpartition(k, axis=1)[:, :k]

    def check(self, queries: np.ndarray, found: np.ndarray) -> None:
        """Stops unless the ids `found` lead the float64 ranking of them and faiss's shortlist."""
        search = self.search_by_l1 if self._metric == "braycurtis" else self.search
        found = self._repository._positions(found)
        for query, ours, theirs in zip(queries, found, search(queries, _SHORTLIST), strict=True):
            rows = np.union1d(ours, theirs)
            vectors = self._repository._vectors(self._layer, rows)
            (best,), _ = metrics.brute_force(self._metric, query[None], vectors, len(ours))
            if not np.array_equal(rows[best], ours):
                raise SystemExit(f"Not exact in {self._layer}: {ours} in place of {rows[best]}")
