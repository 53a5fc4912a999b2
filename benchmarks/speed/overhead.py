"""What `assess` adds to a ResNet-18's forward pass, its review load, and the fixed cost of a call.

Each is measured by `calls` in a process of its own, for this checkout and for any others.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets, markdown
from benchmarks.speed import calls
from benchmarks.speed.data import FOLDER, Setup

# A build of so many images starts the run. The other rows are captured once for all checkouts.
FIRST, PIECE = 8, 500
# The ResNet with a head for CIFAR-10's own classes, whose errors are real ones.
LABELLED = "resnet18:cifar10-part:0"
ROUNDS = 2


def _measured(setup: Setup, source: Path, function: Callable[..., Any], *arguments: object) -> Any:
    """What a function of `calls` returns with the layerknn in the folder `source`."""
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": str(setup.threads)}
    command = [sys.executable, "-P", calls.__file__, function.__name__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=environment))


def _rows(pixels: np.ndarray) -> list[Path]:
    """Files with the ResNet's activations. An interrupted capture keeps those that are done."""

    @cache
    def model() -> Any:
        import torch

        return calls.resnet().to(memory_format=torch.channels_last)

    def capture(some: np.ndarray) -> dict[str, np.ndarray]:
        from benchmarks.shared import training

        # Storing takes less than half the time this way, where the CPU has bfloat16.
        images = calls.resized(some)
        with training.mixed_precision():
            found = lk.capture(model(), images, batch_size=4)
        return {**found, "": found.outputs}

    files = []
    for start in range(FIRST, len(pixels), PIECE):
        some = pixels[start : start + PIECE]
        name = f"{FOLDER.name}/resnet18-rows/{start}-{start + len(some)}"
        files.append(datasets.CACHE / f"{name}.npz")
        if not files[-1].exists():
            datasets.cached(name, partial(capture, some))
    return files


def _beside_forward(setup: Setup, sources: dict[str, Path], folder: Path) -> str:
    data, lines = datasets.load("cifar10", setup.data), []
    rows, images = _rows(data.train_inputs[: setup.stored]), folder / "images.npz"
    np.savez(images, first=data.train_inputs[:FIRST], test=data.test_inputs)
    clock = "process_time" if setup.cpu_time else "perf_counter"
    for name, source in sources.items():
        run = FOLDER / f"resnet18-{setup.stored}-{hashlib.sha256(bytes(source)).hexdigest()[:8]}"
        found = _measured(setup, source, calls.beside_forward, clock, run, images, *rows)
        for count, turns in found.items():
            bare, small, whole = means = 1e3 * np.mean(turns, axis=0)
            ratios = np.quantile([x[2] / x[0] for x in turns], [0.25, 0.75])
            ratio = f"{whole / bare:.3f}× ({ratios[0]:.2f} to {ratios[1]:.2f})"
            lines.append(
                [name, count, *(f"{x:,.0f} ms" for x in means), ratio, f"{whole / small:.3f}×"]
            )
    times = "Forward pass", f"In passes of {calls.SMALL_PASS}", "`assess`"
    header = ["Checkout", "Inputs", *times, "Ratio (half of the turns)", "Ratio to small passes"]
    return f"Means, with {setup.stored:,} rows:\n\n{markdown.table(header, lines)}"


def _review_load(setup: Setup, sources: dict[str, Path], folder: Path) -> str:
    from benchmarks.shared import captures

    repository, test = (
        x(LABELLED, setup.data) for x in (captures.repository, captures.of_test_set)
    )
    labels = captures.data(LABELLED.split(":")[1], setup.data).test_labels
    rows = {x: repository._vectors(x, np.arange(len(repository))) for x in repository.layers}
    files, lines = (folder / "train.npz", folder / "test.npz"), []
    np.savez(files[0], allow_pickle=False, **rows, labels=repository.labels)
    np.savez(files[1], allow_pickle=False, **test, **{"": test.outputs}, labels=labels)
    for name, source in sources.items():
        loads, errors = np.transpose(_measured(setup, source, calls.review_load, *files))
        each = ", ".join(f"{x:.1%}" for x in loads)
        lines.append([name, f"{loads.mean():.2%}", each, f"{errors.mean():.2%}"])
    header = ["Checkout", "To review", "In each split", "Wrong among the accepted"]
    return f"At a budget of {calls.MAX_RISK:.0%}:\n\n{markdown.table(header, lines)}"


def _fixed_cost(setup: Setup, sources: dict[str, Path]) -> str:
    """The checkouts take turns, and each one's quickest round counts."""
    rounds = [
        [_measured(setup, x, calls.fixed_cost) for x in sources.values()] for _ in range(ROUNDS)
    ]
    least = np.min([[list(steps.values()) for steps in each] for each in rounds], axis=0)
    lines = [
        [step, *(f"{x:.2f} ms" for x in times)]
        for step, times in zip(rounds[0][0], least.T, strict=True)
    ]
    return f"CPU time for one input:\n\n{markdown.table(['Step', *sources], lines)}"


def report(setup: Setup) -> str:
    sources = {"This one": Path(lk.__file__).parents[1]}
    sources |= {str(x): x.resolve() for x in setup.beside}
    with tempfile.TemporaryDirectory() as name:
        tables = [x(setup, sources, Path(name)) for x in (_beside_forward, _review_load)]
    return "\n\n".join([*tables, _fixed_cost(setup, sources)])
