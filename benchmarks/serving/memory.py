"""The server's memory over many requests, and under ten times as many as it lets wait.

The model is a linear one, so that many requests take little time. The memory leaves out the process
that works out the status of a long journal. A refusal waits for its turn on the one thread that
reads HTTP, so its time grows with the crowd.
"""

import argparse
import resource
import tempfile
from itertools import count, islice
from pathlib import Path

import numpy as np

from benchmarks.serving import load, runs
from benchmarks.shared import markdown
from layerknn.server.backlog import WAITING_REQUESTS

CLIENTS, STEPS = 32, 5


def report(arguments: argparse.Namespace) -> str:
    crowd, files = 10 * WAITING_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * crowd, files), files))
    random, rows = np.random.default_rng(2), []
    inputs = ({"id": x, "x": random.normal(size=runs.WIDTH).round(3).tolist()} for x in count())
    model = "--model", "benchmarks.serving.runs:linear"
    with (
        tempfile.TemporaryDirectory() as folder,
        load.serving(runs.tiny(Path(folder)), *model) as server,
    ):

        def note(name: str, found: load.Load) -> None:
            memory, refused = server.process.memory_info(), found.latencies[429]
            rate = len(found.latencies[200]) / found.seconds
            waits = f"{len(refused):,} in {1e3 * np.median(refused):.0f} ms" if refused else "none"
            rows.append(
                [name, f"{(memory.rss - memory.shared) / 1e6:.0f} MB", f"{rate:,.0f}", waits]
            )

        sent = 0
        for total in np.linspace(0, arguments.requests, STEPS + 1, dtype=int).clip(1_000):
            found, sent = server.load(islice(inputs, total - sent), CLIENTS), total
            note(f"{total:,} requests from {CLIENTS} clients", found)
        note(f"{crowd:,} clients at once", server.load(inputs, crowd, arguments.seconds))
        note(f"{CLIENTS} clients again", server.load(inputs, CLIENTS, arguments.seconds))
    header = (
        "After",
        "Memory without mapped files",
        "Results a second",
        "Refusals, and their median",
    )
    return markdown.table(header, rows)
