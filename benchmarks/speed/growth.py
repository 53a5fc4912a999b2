"""The exact search of the scale benchmark's two repositories."""

from functools import partial

import layerknn as lk
from benchmarks.scale import data as scale_data
from benchmarks.shared import markdown, memory
from benchmarks.speed.data import K, Setup
from benchmarks.speed.peers import timed
from layerknn.repository import folder_of


def report(setup: Setup) -> str:
    lines = []
    for rows in (100_000, 1_000_000):
        if not (scale_data.FOLDER / f"{rows}.json").exists():
            scale_data.build(rows, setup.data)
        repository = lk.Repository.open(scale_data.FOLDER / str(rows))
        queries, _ = scale_data.test_set(setup.queries)
        folder_of(repository).rows.prepare()
        with memory.reported(f"{rows:,} rows"):
            search = partial(repository.search, queries, K, threads=setup.threads)
            lines.append([f"{rows:,}", f"{timed(search, setup.repeats)[0]:.2f} s"])
    return markdown.table(["Rows", "Time"], lines)
