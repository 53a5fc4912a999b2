"""Approximate Bray-Curtis search in one layer, beside other libraries at our recall, on one thread.

python -m benchmarks.scale.peers 100000 pool1    # after benchmarks.scale.growth has built the rows

Each library's index is built at one fixed setting, and its search effort is raised until it reaches
our recall.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import joblib
import numba
import numpy as np

import layerknn as lk
from benchmarks.scale import data as scale_data
from benchmarks.shared import markdown

K = 20
QUERIES = 1_000
Search = Callable[[np.ndarray, int], np.ndarray]
"""The positions of the neighbours of some queries, at some effort."""


def _faiss(index: Any, rows: np.ndarray, path: Path, knob: str) -> Search:
    if not path.exists():
        index.train(rows)
        index.add(rows)
        faiss.write_index(index, str(path))
    saved = faiss.read_index(str(path))

    def search(queries: np.ndarray, effort: int) -> np.ndarray:
        faiss.ParameterSpace().set_index_parameter(saved, knob, effort)
        return saved.search(queries, K)[1]

    return search


def faiss_ivf(rows: np.ndarray, path: Path) -> Search:
    width, lists = rows.shape[1], int(len(rows) ** 0.5)
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, lists, faiss.METRIC_BrayCurtis)
    return _faiss(index, rows, path, "nprobe")


def faiss_hnsw(rows: np.ndarray, path: Path) -> Search:
    index = faiss.IndexHNSWFlat(rows.shape[1], 16, faiss.METRIC_BrayCurtis)
    return _faiss(index, rows, path, "efSearch")


def usearch(rows: np.ndarray, path: Path) -> Search:
    """It has no Bray-Curtis, but takes a compiled function."""
    from usearch.index import CompiledMetric, Index, MetricKind, MetricSignature

    width, pointer = rows.shape[1], numba.types.CPointer(numba.float32)

    @numba.cfunc(numba.float32(pointer, pointer), fastmath=True)
    def braycurtis(a: Any, b: Any) -> np.float32:
        differences, norms = np.float32(0), np.float32(1e-30)
        for j in range(width):
            differences += abs(a[j] - b[j])
            norms += abs(a[j]) + abs(b[j])
        return differences / norms

    metric = CompiledMetric(braycurtis.address, MetricKind.Unknown, MetricSignature.ArrayArray)
    index = Index(ndim=width, metric=metric, dtype="f32", expansion_add=40)
    if path.exists():
        index.load(path)
        index.metric = metric
    else:
        index.add(np.arange(len(rows)), rows, threads=1)
        index.save(path)

    def search(queries: np.ndarray, effort: int, keep_alive: Any = braycurtis) -> np.ndarray:
        index.expansion_search = effort
        return index.search(queries, K, threads=1).keys.astype(np.int64)

    return search


def pynndescent(rows: np.ndarray, path: Path) -> Search:
    from pynndescent import NNDescent

    if not path.exists():
        index = NNDescent(rows, "braycurtis", n_neighbors=30, random_state=0, n_jobs=1)
        index.prepare()
        joblib.dump(index, path)
    saved = joblib.load(path)
    return lambda queries, effort: saved.query(queries, K, epsilon=effort / 400)[0]


PEERS = {peer.__name__: peer for peer in (faiss_ivf, faiss_hnsw, usearch, pynndescent)}


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _row(name: str, search: Search, queries: np.ndarray, exact: np.ndarray, wanted: float) -> Any:
    """The recall and speed at the least effort that reaches `wanted`, in steps of a fifth."""
    for effort in np.unique(np.geomspace(4, 1000, 31).astype(int)).tolist():
        found = search(queries, effort)
        recall = (found[:, :, None] == exact[:, None]).any(axis=2).mean()
        if recall >= wanted:
            break
    seconds = min(_seconds(lambda: search(queries, effort)) for _ in range(2))
    return [name, f"{recall:.3f}", f"{len(queries) / seconds:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows")
    parser.add_argument("layer", choices=scale_data.LAYERS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--build-only", action="store_true", help="cache the indexes and stop")
    arguments = parser.parse_args()
    faiss.omp_set_num_threads(1)
    whole, layer = lk.Repository.open(scale_data.FOLDER / arguments.rows), arguments.layer
    rows = whole._vectors(layer, np.arange(len(whole)))
    queries = scale_data.test_set(QUERIES)[0][layer]
    folder = scale_data.FOLDER / f"peers-{arguments.rows}-{layer}"

    def ours(rows: np.ndarray, path: Path) -> Search:
        if not path.exists():
            lk.Repository.create(path).add({layer: rows}, whole.labels)
        repository = lk.Repository.open(path)
        return lambda x, on: repository.search({layer: x}, K, threads=1, approximate=on > 0).ids[
            :, 0
        ]

    searches, costs = {}, {}
    for name, make in {"layerknn": ours, **{name: PEERS[name] for name in arguments.peers}}.items():
        start, cost = time.process_time(), folder / f"{name}.json"
        searches[name] = make(rows, folder / name)
        searches[name](queries[:2], 20)
        if not cost.exists():
            cost.write_text(json.dumps(time.process_time() - start))
        costs[name] = f"{json.loads(cost.read_text()):.0f}"
    if arguments.build_only:
        return
    exact = searches["layerknn"](queries, 0)
    lines = [
        [*_row("layerknn, exact", lambda x, _: searches["layerknn"](x, 0), queries, exact, 0), ""]
    ]
    wanted = 0.0
    for name, search in searches.items():
        lines.append([*_row(name, search, queries, exact, wanted), costs[name]])
        wanted = wanted or float(lines[-1][1])
    print(markdown.table(["Library", "Recall@20", "Inputs per second", "Index, CPU s"], lines))


if __name__ == "__main__":
    main()
