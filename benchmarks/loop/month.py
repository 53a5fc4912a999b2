"""Thirty days with a drift on day 10, in which the queue is reviewed and learnt from every day.

python -m benchmarks.loop.month [--runs 4] [DRIFT ...]

Each run is cached in ~/.cache/layerknn-benchmarks/month; delete that folder to measure again.
"""

import argparse
import json
import tempfile
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from benchmarks.loop.world import DRIFTS, Inputs, World
from benchmarks.shared import markdown
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.queue import Queue

CACHE = Path.home() / ".cache" / "layerknn-benchmarks" / "month"
# The rules of `learn` were chosen on the seeds below this.
FIRST_SEED = 7
FIRST_DAY = 1_750_000_000.0


@dataclass(frozen=True)
class Month:
    """The setting. Reviewers leave `skipping` of the model's errors open, and 1% of the rest."""

    drift: str
    skipping: float = 0.0
    learning: bool = True
    days: int = 30
    drift_day: int = 10
    inputs: int = 400
    spot_check: float = 0.1
    max_risk: float = 0.05


@dataclass(frozen=True)
class Day:
    """`alarm` says that `status` showed drift or a broken budget on that evening."""

    accepted: int
    errors: int
    reviews: int
    alarm: bool


def live(month: Month, seed: int, path: Path) -> list[Day]:
    random = np.random.default_rng([seed, DRIFTS.index(month.drift), month.skipping > 0])
    run, days = World.built(path, random, Guarantees(month.max_risk)), []
    for day in range(1, month.days + 1):
        inputs = Inputs.drawn(random, month.inputs, month.drift if day >= month.drift_day else None)
        clock = {"now": FIRST_DAY + 86_400 * day, "random": random}
        result, numbers = run.record(inputs, month.spot_check, **clock)
        wrong = result.answer != inputs.labels
        queued = [item.number for item in Queue(run.journal).items(numbers, evidence=False)]
        rows = np.array(queued, int) - numbers[0]
        skipped = random.random(len(rows)) < np.where(wrong[rows], month.skipping, 0.01)
        rows = rows[~skipped] if month.skipping else rows
        status = run.review(numbers[rows], inputs.labels[rows]).status()
        alarm = status.drift or status.budget == "broken"
        accepted = result.accepted
        days.append(Day(int(accepted.sum()), int(wrong[accepted].sum()), len(queued), bool(alarm)))
        if month.learning:
            with warnings.catch_warnings(action="ignore"):
                run.learn(threads=1)
    return days


def risk(days: list[Day]) -> float:
    """The share of errors among all that was accepted on these days."""
    return sum(day.errors for day in days) / max(sum(day.accepted for day in days), 1)


def quiet(days: list[Day]) -> list[Day]:
    return [day for day in days if not day.alarm]


def load(days: list[Day], month: Month) -> float:
    """The share of inputs that people saw, spot checks included."""
    return sum(day.reviews for day in days) / (len(days) * month.inputs)


def cached(month: Month, seed: int) -> list[Day]:
    file = CACHE / ("-".join(map(str, [*asdict(month).values(), seed])) + ".json")
    if not file.exists():
        with tempfile.TemporaryDirectory() as folder:
            days = live(month, seed, Path(folder) / "run")
        CACHE.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([asdict(day) for day in days]))
    return [Day(**day) for day in json.loads(file.read_text())]


def row(month: Month, runs: int) -> list[str]:
    lives, turn = [cached(month, FIRST_SEED + run) for run in range(runs)], month.drift_day - 1
    kept = sum(risk(quiet(days)) <= month.max_risk for days in lives)
    return [
        month.drift,
        ("skip hard items" if month.skipping else "answer all")
        + ", no learn" * (not month.learning),
        f"{kept} of {runs}",
        f"{np.mean([risk(quiet(days)) for days in lives]):.1%}",
        f"{np.mean([risk(days[-10:]) for days in lives]):.1%}",
        f"{np.mean([len(days) - len(quiet(days)) for days in lives]):.1f}",
        f"{np.mean([sum(not day.accepted for day in days) for days in lives]):.1f}",
        f"{np.mean([load(days[:turn], month) for days in lives]):.0%}",
        f"{np.mean([load(days[-5:], month) for days in lives]):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drifts", nargs="*", metavar="DRIFT", help=", ".join(DRIFTS))
    parser.add_argument("--runs", type=int, default=4)
    arguments = parser.parse_args()
    runs = arguments.runs
    months = [
        month
        for drift in arguments.drifts or DRIFTS
        for month in (Month(drift), Month(drift, skipping=0.3), Month(drift, learning=False))
    ]
    for run in range(runs):  # In this order, an interrupted benchmark has every row.
        for month in months:
            cached(month, FIRST_SEED + run)
    header = [
        "Drift",
        "Reviewers",
        "Runs that kept the budget",
        "Errors on days without an alarm",
        "Errors in the last 10 days",
        "Days with an alarm",
        "Days on which nothing is accepted",
        "Load before",
        "Load in the last 5 days",
    ]
    print(markdown.table(header, [row(month, runs) for month in months]))


if __name__ == "__main__":
    main()
