"""Compares ways to divide 500 labels between fitting and the proof of a budget.

python -m benchmarks.labels.scarce [ARCHITECTURE:DATA:SEED ...] --data DATA

Each run draws its labels with replacement from the scored part of a test set, and is judged on the
inputs of that part that it did not draw.
"""

import argparse
import warnings
from collections.abc import Sequence

import numpy as np

from benchmarks.shared import datasets, markdown, tables
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector, fit_and_calibrate
from layerknn.detector.guarantees import Guarantees

LABELS = 500
PLAIN = (150, 250)
JUDGED = 2_000


def budget_for(seen: Observation) -> float:
    """The round budget that is nearest to a third of the model's error rate."""
    risks = np.array([0.01, 0.02, 0.03, 0.05, 0.1])
    return float(risks[np.abs(risks - seen.wrong.mean() / 3).argmin()])


def row(population: Observation, runs: int) -> list[str]:
    asked, random = Guarantees(max_risk=budget_for(population)), np.random.default_rng(0)
    outcomes = []
    for _ in range(runs):
        drawn = random.integers(len(population), size=LABELS)
        others = random.permutation(np.setdiff1d(np.arange(len(population)), drawn))
        seen, new = population[drawn], population[others[:JUDGED]]
        detectors = [fit_and_calibrate(seen, "evidence", asked)]
        detectors += [
            Detector._fit(seen[:x], "evidence")._calibrated(seen[x:], asked) for x in PLAIN
        ]
        accepted = [detector._assess(new).accepted for detector in detectors]
        broken = (accepted[0] & new.wrong).sum() > asked.max_risk * accepted[0].sum()
        outcomes.append([broken, *np.mean(accepted, axis=1)])
    broken, *shares = np.mean(outcomes, axis=0)
    cells = [f"{broken * runs:.0f} of {runs}", *(f"{100 * share:.1f}" for share in shares)]
    return [f"{asked.max_risk:.0%}", *cells]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default every model, with seed 0")
    parser.add_argument("--runs", type=int, default=30)
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    rows = []
    for name, spec in tables.titled(options.models).items():
        seen = tables.searched(spec, options.data).observed()
        with warnings.catch_warnings(action="ignore"):
            rows.append([name, *row(seen[tables.parts(len(seen))[1]], options.runs)])
    plain = [f"Fitted on {count}" for count in PLAIN]
    print(markdown.table(["Model", "Budget", "Runs over budget", "Accepted, %", *plain], rows))


if __name__ == "__main__":
    main()
