"""What assess and status make of shifted inputs, beside NannyML's estimate of the error rate.

python -m benchmarks.shift.shifts --data DATA [--nannyml PYTHON] [TASK ...]

The alarm is the journal's test for drift, checked after every 10 shifted inputs that follow up to
1,000 usual ones, in 20 random orders. No setting was chosen on these shifts.

NannyML pins old versions of other libraries, so it needs an environment of its own:

python -m venv nannyml-env && nannyml-env/bin/pip install nannyml==0.13.1 statsmodels
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import layerknn as lk
from benchmarks.shared import markdown
from benchmarks.shift.simulation import in_stream
from benchmarks.shift.tasks import TASKS, Labelled, Task
from layerknn.detector.drift_reference import DriftReference, DriftSignals
from layerknn.status import drift
from layerknn.status.changepoints import FALSE_ALARM_RATE
from layerknn.status.history import LATER_LAPS

ORDERS, CALM, CALL, LONGEST = 20, 1_000, 10, 2_000
LEVEL = FALSE_ALARM_RATE * (1 - LATER_LAPS)
HEADER = "Errors", "Ours", "NannyML", "Wrong among accepted", "To review", "Inputs to the alarm"


def delays(
    reference: DriftReference,
    usual: DriftSignals,
    shifted: DriftSignals | None,
    orders: int = ORDERS,
) -> list[float]:
    """For several random orders, the shifted inputs up to the first alarm, or infinity.

    Usual inputs come first, in calls of 100. Without `shifted`, half of them stand in for those.
    """
    random, found = np.random.default_rng(0), []
    both = usual
    if shifted:
        both = DriftSignals(
            *map(np.concatenate, zip(astuple(usual), astuple(shifted), strict=True))
        )
    for _ in range(orders):
        order = random.permutation(len(usual))
        calm = min(CALM, len(usual) // (1 if shifted else 2)) // 100 * 100
        later = len(usual) + random.permutation(len(shifted)) if shifted else order[calm:]
        rows = np.append(order[:calm], later[:LONGEST])
        edges = np.r_[0:calm:100, calm : len(rows) + 1 : CALL]
        checks = np.flatnonzero(edges > calm)
        alarms = in_stream(reference, both[rows], edges, checks.tolist(), LEVEL)
        found.append(min(edges[checks][[bool(x) for x in alarms]] - calm, default=np.inf))
    return found


def summary(found: list[float]) -> str:
    """The median and the most, or in how many orders there was an alarm at all."""
    if missed := np.isinf(found).sum():
        ever = f"in {len(found) - missed} of {len(found)} orders"
        return "never" if missed == len(found) else ever
    return f"{np.median(found):,.0f} (at most {max(found):,.0f})"


def verdicts(result: lk.Assessment, labels: np.ndarray) -> list[str]:
    """The errors among accepted answers, and the share to review."""
    wrong = (result.answer != labels)[result.accepted]
    return [f"{wrong.mean():.1%}" if len(wrong) else "", f"{1 - result.accepted.mean():.0%}"]


def peer(task: Task, batches: dict[str, Labelled], python: str, folder: Path) -> dict[str, float]:
    arrays = {
        x: task.probabilities(y.inputs) for x, y in {"heldout": task.heldout, **batches}.items()
    }
    np.savez(file := folder / "probabilities.npz", labels=task.heldout.labels, **arrays)
    command = [python, "-W", "ignore", Path(__file__).with_name("peer.py"), file]
    quiet = {"NML_DISABLE_USAGE_LOGGING": "1"}  # NannyML would report its use to its makers.
    return json.loads(subprocess.check_output(command, env=os.environ | quiet))


def fitted(task: Task, path: Path) -> lk.Monitor:
    task.build(path)
    return task.open(path).fit(task.heldout.pair, max_risk=task.max_risk)


def measure(task: Task, python: str | None) -> Iterator[tuple[str, list[str]]]:
    """For the usual inputs and each shift: its name, and the cells of `HEADER`."""
    batches = {"No shift": task.usual, **task.shifts}
    with TemporaryDirectory() as name:
        monitor = fitted(task, run := Path(name) / "run")
        reference = drift.reference_of(monitor.detector)
        theirs = peer(task, batches, python, Path(name)) if python else {}
        # A monitor remembers its latest inputs, so each shift gets a new one.
        results = {shift: task.open(run).assess(batch.inputs) for shift, batch in batches.items()}
        for shift, result in results.items():
            labels, shifted = batches[shift].labels, task.shifts.get(shift)
            errors = (result.prediction != labels).mean(), result.error_probability.mean()
            found = delays(
                reference,
                DriftSignals.of_result(results["No shift"]),
                shifted and DriftSignals.of_result(result),
            )
            cells = [f"{x:.1%}" for x in errors] + [f"{theirs[shift]:.1%}" if theirs else ""]
            yield shift, [*cells, *verdicts(result, labels), summary(found)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--nannyml", metavar="PYTHON", help="a Python that can import nannyml")
    arguments, rows = parser.parse_args(), []
    for title, make in (TASKS[name] for name in arguments.tasks or TASKS):
        task = make(arguments.data)
        for shift, cells in measure(task, arguments.nannyml):
            rows.append([f"{title}, {task.max_risk:.0%}", shift, *cells])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(markdown.table(("Task and budget", "Shift", *HEADER), rows))


if __name__ == "__main__":
    main()
