"""What a new process waits for: its first answer, and the commands that only describe a run."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.shared import markdown
from benchmarks.speed import calls
from benchmarks.speed.data import MODELS, Setup, workload
from benchmarks.speed.peers import timed

ANSWER = (
    "import sys, numpy, layerknn\n"
    "layerknn.Repository.open(sys.argv[1]).search(dict(numpy.load(sys.argv[2])))"
)
COMMAND = "from layerknn.cli import main; main()"


def _python(repeats: int, code: str, *arguments: object, **environment: str) -> float:
    command = [sys.executable, "-c", code, *map(str, arguments)]
    options = {"env": os.environ | environment, "check": True, "capture_output": True}
    return timed(partial(subprocess.run, command, **options), repeats)[0]


def _first_answers(setup: Setup, folder: Path) -> str:
    workloads = {MODELS.get(spec, spec): workload(spec, setup) for spec in setup.models}
    paths = [repository.path for repository, _ in workloads.values()]
    kernels = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    preparing, rows = _python(1, COMMAND, "prepare", **kernels), []
    _python(1, COMMAND, "prepare", *paths, **kernels)
    for model, (repository, queries) in workloads.items():
        for count in (1, 16):
            np.savez(folder / "queries.npz", **{x: queries[x][:count] for x in queries})
            answer = partial(_python, 1, ANSWER, repository.path, folder / "queries.npz")
            warm = min(answer(**kernels) for _ in range(setup.repeats))
            empty = (tempfile.mkdtemp(dir=folder) for _ in range(setup.repeats))
            cold = min(answer(NUMBA_CACHE_DIR=name) for name in empty)
            rows.append([model, count, f"{warm:.2f} s", f"{cold:.2f} s", f"{cold / warm:.1f}×"])
    table = markdown.table(["Model", "Inputs", "Prepared", "No compiled kernels", "Ratio"], rows)
    return f"{table}\n\n`layerknn prepare` took {preparing:.0f} s."


def _commands(folder: Path) -> str:
    run = calls.tiny_monitor(folder)[0].repository.path
    commands = [("import numpy, click",), (COMMAND, "info", run), (COMMAND, "verify", run)]
    turns = [[_python(1, *command) for command in commands] for _ in range(11)]
    least, *others = np.median(turns, axis=0)
    times = dict(zip(("info", "verify"), others, strict=True))
    rows = [
        [x, f"{own:.2f} s", f"{least:.2f} s", f"{own / least:.1f}×"] for x, own in times.items()
    ]
    return markdown.table(["Command", "Time", "Importing NumPy and click", "Ratio"], rows)


def report(setup: Setup) -> str:
    with tempfile.TemporaryDirectory() as name:
        return f"{_first_answers(setup, Path(name))}\n\n{_commands(Path(name))}"
