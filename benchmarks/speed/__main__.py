"""Times what a user waits for, each beside its peer in the same run, and prints Markdown tables.

python -m benchmarks.speed --data DATA
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import faiss
from threadpoolctl import threadpool_info

from benchmarks.shared import datasets
from benchmarks.speed import peers
from benchmarks.speed.data import MODELS, Setup
from layerknn.search.kernels import simd
from layerknn.search.kernels.workers import Workers

USUAL = ("search", "indexing", "starting")
# These take up to ten minutes the first time, most of it to capture their rows.
LONG = ("unpooled", "overhead")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = f"of {', '.join(USUAL)} (the default), {', '.join(LONG)}"
    parser.add_argument("parts", nargs="*", metavar="PART", default=USUAL, help=parts)
    datasets.add_data_option(parser)
    parser.add_argument("--models", nargs="+", default=list(MODELS), metavar="SPEC")
    parser.add_argument("--queries", type=int, default=1_000)
    parser.add_argument("--repeats", type=int, default=2, help="for both sides; the least counts")
    parser.add_argument("--stored", type=int, default=20_000, help="rows, for the long parts")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    others = "for overhead: the src folders of other checkouts to compare with"
    parser.add_argument("--beside", nargs="+", type=Path, default=[], metavar="SRC", help=others)
    given = parser.parse_args(argv)
    if unknown := set(given.parts) - {*USUAL, *LONG}:
        parser.error(f"there is no part {unknown.pop()}")
    if lacking := [x for x in given.beside if not (x / "layerknn").is_dir()]:
        parser.error(f"{lacking[0]} has no folder layerknn. Name the checkout's src folder.")
    if given.cpu_time:
        peers.clock = peers.cpu_seconds
    threads = Workers(1 if given.cpu_time else given.threads).threads
    faiss.omp_set_num_threads(threads)
    setup = Setup(**{x.name: getattr(given, x.name) for x in fields(Setup)} | {"threads": threads})
    # faiss multiplies with an OpenBLAS of its own, which may not know this processor.
    blas = [x.get("architecture") for x in threadpool_info() if "faiss" in x["filepath"]]
    print(
        f"{'CPU' if given.cpu_time else 'Wall-clock'} time, {threads} threads, "
        f"{simd.selected().name} kernels, faiss {faiss.__version__} with BLAS kernels for "
        f"{', '.join(filter(None, blas)) or 'an unknown processor'}\n"
    )
    for part in given.parts:
        start = time.perf_counter()
        report = import_module(f"{__package__}.{part}").report(setup)
        print(f"## {part} (took {time.perf_counter() - start:.0f} s)\n\n{report}\n", flush=True)


if __name__ == "__main__":
    main()
