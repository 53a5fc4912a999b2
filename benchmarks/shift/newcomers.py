"""How soon status notices one new Banking77 intent in a tenth of the inputs, and how it groups it.

python -m benchmarks.shift.newcomers --data DATA

The test for drift was developed on thirty other intents, with these ten left out of the data.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.shared import markdown
from benchmarks.shift import shifts, tasks
from layerknn.detector.drift_reference import DriftSignals
from layerknn.status import drift

INPUTS, ORDERS = 1_000, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    task, rows = tasks.banking(parser.parse_args().data), []
    mixed = task.shifts[tasks.NEW_IN_A_TENTH]
    known, new = mixed[mixed.labels >= 0].inputs[: INPUTS * 9 // 10], INPUTS // 10
    with TemporaryDirectory() as folder:
        monitor = shifts.fitted(task, run := Path(folder) / "run")
        reference = drift.reference_of(monitor.detector)
        usual = DriftSignals.of_result(monitor.assess(task.usual.inputs))
        for name, texts in task.newcomers.items():
            if len(texts) >= new:
                inputs = np.append(texts[:new], known)
                result = task.open(run).assess(inputs)
                groups = monitor.status(inputs).unfamiliar["ids"]
                found = shifts.delays(reference, usual, DriftSignals.of_result(result), ORDERS)
                first = np.array(groups.iloc[0] if len(groups) else [])
                group = f"{(first < new).sum()} of {len(first)}" if len(first) else "no group"
                rows.append(
                    [name, f"{result.accepted[:new].mean():.0%}", shifts.summary(found), group]
                )
    header = "New intent", "Accepted", "Inputs to the alarm", "New inputs in the largest group"
    print(markdown.table(header, rows))


if __name__ == "__main__":
    main()
