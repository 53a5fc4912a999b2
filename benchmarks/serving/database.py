"""How many records a second one PostgreSQL takes from several servers that do nothing else.

The inputs are judged once, beforehand. A writer then does with the journal what a server does.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import layerknn as lk
from benchmarks.postgres import PostgresServer
from benchmarks.serving import runs
from benchmarks.shared import markdown
from layerknn.journal import latest, recorder
from layerknn.status.steering import AUTO

WRITERS, SIZES, INPUTS = (1, 2, 4, 8), (1, 16, 64), 256


def report(arguments: argparse.Namespace) -> str:
    rows, forking = [], multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, PostgresServer() as database:
        run, texts = runs.minilm(arguments, Path(folder))
        monitor = lk.Monitor.open(run, journal=database.journal())
        pipeline = monitor._fitted_pipeline(monitor._state)
        pipeline.state.journal.identity()
        for size in SIZES:
            batches = (texts[first : first + size] for first in range(0, INPUTS, size))
            blocks = [next(pipeline.observe(x, pipeline.options_to_record({}))) for x in batches]
            judged = [(block, *pipeline.judged(block)) for block in blocks]
            rows.append([size])
            for writers in WRITERS:
                total, began = forking.Value("q"), time.monotonic()
                task = pipeline, judged, began + arguments.seconds, total
                processes = [forking.Process(target=_write, args=task) for _ in range(writers)]
                for process in processes:
                    process.start()
                for process in processes:
                    process.join()
                assert not any(process.exitcode for process in processes)
                rows[-1].append(f"{total.value / (time.monotonic() - began):,.0f}")
    header = [f"{count} writer{'s' * (count > 1)}" for count in WRITERS]
    return markdown.table(["Records a second, in batches of", *header], rows)


def _write(pipeline: Any, judged: list[Any], end: float, total: Any) -> None:
    journal = pipeline.state.journal
    for block, result, steered in cycle(judged):
        if time.monotonic() > end:
            return
        latest.position(journal)
        fresh = replace(block, contents=[os.urandom(16) for _ in range(len(result))])
        numbers = pipeline.record(fresh, result, steered, AUTO).tolist()
        with total.get_lock():
            total.value += len(numbers)
        recorder.by_number(journal, numbers)
