"""32 clients against `layerknn serve`, which records, and against a bare server of its model.

The model is a frozen MiniLM with a linear head, and the run has Banking77's 10,003 rows. Each
client sends one question after the other. The bare server pads a batch to its longest text, while
layerknn runs texts in groups of like length, so the bare one is also measured with those groups.
"""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.postgres import PostgresServer
from benchmarks.serving import load, runs
from benchmarks.shared import markdown

CLIENTS, TURNS = 32, 4


def report(arguments: argparse.Namespace) -> str:
    with ExitStack() as stack:
        run, texts = runs.minilm(
            arguments, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        model, options = lk.Run.open(run).info()["settings"]["model"], []
        if arguments.postgres:
            options = ["--journal", stack.enter_context(PostgresServer()).journal()]
        bare = "-m", "benchmarks.serving.bare", model
        servers = {
            "Bare FastAPI": stack.enter_context(load.started(*bare)),
            "`layerknn serve`": stack.enter_context(load.serving(run, *options)),
            "Bare, with our groups by length": stack.enter_context(load.started(*bare, "grouped")),
        }
        inputs = {
            name: ({"id": f"q{x}", "text": y} for x, y in zip(count(), cycle(texts)))
            for name in servers
        }
        loads: dict[str, list[load.Load]] = {name: [] for name in servers}
        # They take turns, so that both meet the same noise. The first turn only warms them up.
        for turn in range(1 + TURNS):
            for name, server in servers.items():
                seconds = arguments.seconds / (1 if turn else 3)
                loads[name] += [server.load(inputs[name], CLIENTS, seconds)][:turn]
        alone = {x: y.load(inputs[x], 1, arguments.seconds / 3) for x, y in servers.items()}
    rows, rates = [], []
    for name, turns in loads.items():
        latencies = np.concatenate([x.latencies[200] for x in turns])
        rates.append(len(latencies) / sum(x.seconds for x in turns))
        cpu = sum(x.cpu_seconds for x in turns) / len(latencies)
        times = *np.percentile(latencies, [50, 99]), cpu, np.median(alone[name].latencies[200])
        shown = (f"{1e3 * x:.1f} ms" for x in times)
        rows.append([name, f"{rates[-1]:.0f}", f"{rates[-1] / rates[0]:.2f}", *shown])
    header = (
        "Requests a second",
        "Ratio",
        "Median",
        "99th percentile",
        "CPU time each",
        "One client",
    )
    return markdown.table([f"{CLIENTS} clients", *header], rows)
