"""Times the exact search beside faiss, in one run and on the same threads, and checks its results.

We search for every query. faiss's Bray-Curtis and L1 are timed on an even sample of the queries
and scaled up, since they compare every pair whatever the data.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import faiss
import numpy as np

import layerknn as lk
from benchmarks.scale import data as scale_data
from benchmarks.shared import datasets, markdown, memory
from benchmarks.speed import limits
from benchmarks.speed.data import WORKLOADS, workload
from benchmarks.speed.peers import Flat, timed
from layerknn.repository import folder_of
from layerknn.search import instructions
from layerknn.search.workers import Workers

K = 20
PARTS = (*WORKLOADS, "one-query", "products", "rows", "assess")
# The values that faiss compares for a sample: some seconds of its work.
SAMPLE_VALUES = 1.5e10


def _values(repository: lk.Repository) -> int:
    """The values that a plain search compares per query."""
    return len(repository) * sum(folder_of(repository).rows.widths.values())


def _scanned(repository: lk.Repository) -> int:
    """The bytes of the coarsest codes, which the kernel compares with every query."""
    with Workers(None) as workers:
        runs = folder_of(repository).rows.engine().indexes(workers)
    return sum(index.arrays["panels"].nbytes for run in runs for index in run)


def _sample(queries: dict[str, np.ndarray], count: int) -> np.ndarray:
    total = len(next(iter(queries.values())))
    return np.linspace(0, total - 1, min(count, total)).astype(int)


def _ours(
    repository: lk.Repository, queries: dict[str, np.ndarray], threads: int
) -> tuple[float, lk.NeighborTable]:
    """The better of two runs: the first may have to read the files from disk."""
    folder_of(repository).rows.prepare()
    return timed(lambda: repository.search(queries, K, threads=threads), repeats=2)


def batch(name: str, folder: Path | None, threads: int, peak: float) -> list[str]:
    repository, queries = workload(name, folder)
    seconds, table = _ours(repository, queries, threads)
    rows = _sample(queries, threads * max(8, int(SAMPLE_VALUES / _values(repository) / threads)))
    flat = by_l1 = 0.0
    for number, layer in enumerate(repository.layers):
        peer, sample = Flat(repository, layer), queries[layer][rows]
        flat += timed(lambda p=peer, s=sample: p.search(s, K))[0] * len(table) / len(rows)
        by_l1 += timed(lambda p=peer, s=sample: p.search_by_l1(s, K))[0] * len(table) / len(rows)
        peer.check(sample[:16], table.ids[rows[:16], number])
        del peer
    return [
        name,
        f"{len(table):,} × {len(repository):,} × {_values(repository) // len(repository):,}",
        f"{seconds:.2f} s",
        f"{flat:,.0f} s ({len(rows)})",
        f"{flat / seconds:.0f}×",
        f"{by_l1 / seconds:.0f}×",
        f"{len(table) * _values(repository) / seconds / peak:.0%}",
        f"{len(table) * _scanned(repository) / seconds / peak:.0%}",
    ]


def one_query(folder: Path | None, threads: int) -> str:
    repository, queries = workload("pooled-mnist", folder)
    rows = _sample(queries, 30)
    singles = [{layer: vectors[[row]] for layer, vectors in queries.items()} for row in rows]
    _ours(repository, queries, threads)
    runs = [timed(lambda q=query: repository.search(q, K, threads=threads)) for query in singles]
    flat = np.zeros(len(rows))
    for number, layer in enumerate(repository.layers):
        peer = Flat(repository, layer)
        flat += [timed(lambda p=peer, q=query[layer]: p.search(q, K))[0] for query in singles]
        peer.check(queries[layer][rows], np.array([table.ids[0, number] for _, table in runs]))
    ours, theirs = np.median([seconds for seconds, _ in runs]), np.median(flat)
    bandwidth = limits.memory_bandwidth(threads)
    share = f"{_scanned(repository) / ours / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    return markdown.table(
        ["One query", "Ours", "faiss Bray-Curtis", "Ratio", "Scanned bytes, of memory bandwidth"],
        [
            [
                "pooled-mnist",
                f"{ours * 1e3:.2f} ms",
                f"{theirs * 1e3:.0f} ms",
                f"{theirs / ours:.0f}×",
                share,
            ]
        ],
    )


def product(name: str, metric: str, folder: Path | None, threads: int) -> list[str]:
    """Both sides search for the same 2,000 queries."""
    repository, queries = workload(name, folder, metric)
    queries = {layer: vectors[_sample(queries, 2_000)] for layer, vectors in queries.items()}
    seconds, table = _ours(repository, queries, threads)
    flat = 0.0
    for number, layer in enumerate(repository.layers):
        peer = Flat(repository, layer)
        flat += timed(lambda p=peer, q=queries[layer]: p.search(q, K), repeats=2)[0]
        peer.check(queries[layer][::60], table.ids[::60, number])
    return [name, metric, f"{seconds:.2f} s", f"{flat:.2f} s", f"{flat / seconds:.2f}×"]


def growth(folder: Path | None, threads: int) -> None:
    """1,000 queries against the scale benchmark's two repositories."""
    for rows in (100_000, 1_000_000):
        if not (scale_data.FOLDER / f"{rows}.json").exists():
            scale_data.build(rows, folder)
        repository = lk.Repository.open(scale_data.FOLDER / str(rows))
        queries, _ = scale_data.test_set(1_000)
        folder_of(repository).rows.prepare()
        with memory.reported(f"{rows:,} rows, two searches"):
            seconds, _ = _ours(repository, queries, threads)
        print(f"{rows:,} rows: {seconds:.2f} s a search\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (all)")
    datasets.add_data_option(parser)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args(argv)
    parts, folder = arguments.parts or PARTS, arguments.data
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    threads = Workers(arguments.threads).threads
    faiss.omp_set_num_threads(threads)
    peak = limits.kernel_peak(threads)
    print(f"{threads} threads, {instructions.selected().name} kernel, faiss {faiss.__version__}")
    print(f"Kernel peak: {peak / 1e9:.0f} billion bytes compared per second\n", flush=True)
    if rows := [batch(name, folder, threads, peak) for name in WORKLOADS if name in parts]:
        header = ["Work", "Queries × rows × values", "Ours", "faiss Bray-Curtis (queries timed)"]
        header += ["Ratio", "Ratio to faiss L1", "Values, of peak", "Scanned bytes, of peak"]
        print(markdown.table(header, rows), end="\n\n", flush=True)
    if "one-query" in parts:
        print(one_query(folder, threads), end="\n\n", flush=True)
    if "products" in parts:
        rows = [
            product(name, metric, folder, threads)
            for name in ("pooled-mnist", "minilm")
            for metric in ("euclidean", "cosine")
        ]
        print(markdown.table(["Work", "Metric", "Ours", "faiss", "Ratio"], rows), end="\n\n")
    if "rows" in parts:
        growth(folder, threads)
    if "assess" in parts:
        from benchmarks.speed import assess

        print(assess.report(folder))


if __name__ == "__main__":
    main()
