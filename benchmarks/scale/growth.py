"""Time and memory at 100,000 and 1,000,000 rows, exact, approximate and within a memory budget.

python -m benchmarks.scale.growth --data DATA    # Linux; 13 GB of disk. Takes step names too.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import layerknn as lk
from benchmarks.scale import data as scale_data
from benchmarks.scale.data import FOLDER, peak_bytes
from benchmarks.shared import datasets, markdown

QUERIES = 1_000
SCORED = 3_000
BUDGET = 2**28


def _apart(step: Callable[..., Any], *arguments: Any) -> Any:
    """Runs a step in a new process, so that the peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(step, *arguments).result()


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"


def _files(rows: int, pattern: str) -> list[Path]:
    return list((FOLDER / str(rows)).glob(pattern))


def _size(rows: int, pattern: str) -> str:
    return _gigabytes(sum(path.stat().st_size for path in _files(rows, pattern)))


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().partition("read_bytes:")[2].split()[0])


def build(rows: int, data: Path | None) -> dict[str, str]:
    if not (FOLDER / f"{rows}.json").exists():
        scale_data.build(rows, data)
    cost = json.loads((FOLDER / f"{rows}.json").read_text())
    return {
        "Capture, CPU time": f"{cost['capture']:.0f} s",
        "Store, CPU time": f"{cost['store']:.1f} s",
        "Capture and store, peak memory": _gigabytes(cost["peak"]),
        "Vectors on disk": _size(rows, "shards/*"),
    }


def index(rows: int, data: Path | None) -> dict[str, str]:
    shutil.rmtree(FOLDER / str(rows) / "derived", ignore_errors=True)
    repository, start = lk.Repository.open(FOLDER / str(rows)), time.process_time()
    repository._prepare()
    middle, peak = time.process_time(), peak_bytes()
    repository.search(scale_data.test_set(1)[0], approximate=True)
    return {
        "Exact index, CPU time": f"{middle - start:.1f} s",
        "Exact index, peak memory": _gigabytes(peak),
        "Exact index on disk": _size(rows, "derived/*cascade*"),
        "Approximate index and its recall, CPU time": f"{time.process_time() - middle:.0f} s",
        "Approximate index on disk": _size(rows, "derived/*cells*"),
    }


def search(rows: int, data: Path | None) -> dict[str, str]:
    repository = lk.Repository.open(FOLDER / str(rows))
    queries, _ = scale_data.test_set(QUERIES)

    def seconds(count: int, approximate: bool, repeats: int) -> float:
        times = []
        for _ in range(repeats):
            start = time.process_time()
            repository.search({x: a[:count] for x, a in queries.items()}, approximate=approximate)
            times.append(time.process_time() - start)
        return min(times)

    seconds(QUERIES, False, 1)
    peak = peak_bytes()
    # They take turns, so that a slow spell of the machine hits both.
    turns = [[seconds(QUERIES, approximate, 1) for approximate in (False, True)] for _ in range(3)]
    exact, fast = np.median(turns, axis=0)
    return {
        f"Exact search of {QUERIES:,} inputs, CPU time": f"{exact:.2f} s",
        "Exact search, peak memory with mapped files": _gigabytes(peak),
        f"Approximate search of {QUERIES:,} inputs, CPU time": f"{fast:.2f} s",
        "One input, exact / approximate, CPU time": " / ".join(
            f"{1000 * seconds(1, approximate, 5):.0f} ms" for approximate in (False, True)
        ),
    }


def budget(rows: int, data: Path | None) -> dict[str, str]:
    """Starts with none of the repository in the system's cache."""
    queries, _ = scale_data.test_set(QUERIES)
    for path in _files(rows, "*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    repository, read = lk.Repository.open(FOLDER / str(rows)), _bytes_read()
    start = time.process_time()
    table = repository.search(queries, memory=BUDGET)
    seconds, peak, read = time.process_time() - start, peak_bytes(), _bytes_read() - read
    some = repository.search({layer: array[::20] for layer, array in queries.items()})
    same = np.array_equal(some.ids, table.ids[::20])
    return {
        f"Exact search from disk, `memory={BUDGET:_}`, CPU time": f"{seconds:.1f} s",
        "Its peak memory, the whole process with mapped files": _gigabytes(peak),
        "Read from disk": _gigabytes(read),
        "Same neighbours as without a budget, for every 20th input": "yes" if same else "NO",
    }


def quality(rows: int, data: Path | None) -> dict[str, str]:
    repository = lk.Repository.open(FOLDER / str(rows))
    queries, labels = scale_data.test_set(SCORED)
    tables = [repository.search(queries, approximate=x) for x in (False, True)]
    shared = (tables[0].ids[..., None] == tables[1].ids[:, :, None]).any(axis=3).mean(axis=(0, 2))
    aurocs = [scale_data.error_auroc(table, queries["output"], labels) for table in tables]
    return {
        f"Recall@20 in {', '.join(repository.layers)}": ", ".join(f"{x:.3f}" for x in shared),
        "Error AUROC, exact / approximate": " / ".join(f"{x:.2f}" for x in aurocs),
    }


STEPS = {step.__name__: step for step in (build, index, search, budget, quality)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"some of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    datasets.add_data_option(parser)
    arguments = parser.parse_args()
    lines: list[list[str]] = []
    for name in arguments.steps or STEPS:
        columns = [_apart(STEPS[name], rows, arguments.data) for rows in arguments.rows]
        lines += [[key, *(column[key] for column in columns)] for key in columns[0]]
    print(markdown.table(["", *(f"{rows:,} rows" for rows in arguments.rows)], lines))


if __name__ == "__main__":
    main()
