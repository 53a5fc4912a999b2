"""Months with a change, under layerknn and under logistic regression with MAPIE.

python -m benchmarks.loop.month --data DATA [--months ...] [--loops ...]

Every run is cached in ~/.cache/layerknn-benchmarks/months/LOOP, so several processes can share the
work, and one that was interrupted goes on. The defaults were chosen on seeds below 100.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.loop import figure, retraining, service
from benchmarks.loop.changes import MONTHS
from benchmarks.loop.stream import Day, Stream
from benchmarks.shared import datasets, markdown
from layerknn.core.files import replacing

SEEDS = range(100, 110)
LOOPS = {
    "layerknn": "layerknn",
    "no-learn": "layerknn, no learn",
    "mapie": "Logistic regression, MAPIE",
}
HEADER = (
    "Month",
    "Loop",
    "Budget",
    "Runs that keep it",
    "Wrong",
    "Wrong in the worst three days",
    "Load",
    "Load in the last five days",
    "Days that accept nothing",
)


def figures(days: Sequence[Day]) -> np.ndarray:
    """The last five columns of `HEADER` for one run, with shares in percent.

    Three days that accept under an eighth of their inputs count as if they had accepted that many,
    or else one error among a handful would be the worst of the month.
    """
    inputs, accepted, wrong, seen = np.array(days).T
    of_three = (np.convolve(x, np.ones(3), "valid") for x in (wrong, accepted, inputs / 8))
    errors, *bases = of_three
    shares = (
        wrong.sum() / max(accepted.sum(), 1),
        (errors / np.maximum(*bases)).max(),
        seen.sum() / inputs.sum(),
        seen[-5:].sum() / inputs[-5:].sum(),
    )
    return np.append(100 * np.array(shares), (accepted == 0).sum())


def row(runs: Sequence[Sequence[Day]], max_risk: float) -> list[str]:
    """The budget, how many runs kept it over the whole month, and the means of their figures."""
    kept = sum(
        sum(day.wrong for day in days) <= max_risk * sum(day.accepted for day in days)
        for days in runs
    )
    means = np.mean([figures(days) for days in runs], axis=0)
    return [f"{max_risk:.0%}", f"{kept} of {len(runs)}", *(f"{mean:.1f}" for mean in means)]


def _live(loop: str, stream: Stream, seed: int) -> list[Day]:
    with threadpool_limits(1):
        if loop == "mapie":
            return retraining.live(stream, seed)
        return service.live(stream, learning=loop == "layerknn")


def _file(month: str, loop: str, seed: int) -> Path:
    return datasets.CACHE / "months" / loop / f"{month}-{seed}.json"


def _read(file: Path) -> tuple[list[Day], float]:
    stored = json.loads(file.read_text())
    return [Day(*day) for day in stored["days"]], stored["max_risk"]


def _arguments(given: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--months", nargs="+", choices=MONTHS, default=list(MONTHS))
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--days", action="store_true", help="print the days of each run")
    parser.add_argument("--figure", type=Path, help="draw the first of the months into this file")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--again", action="store_true", help="replace the cached runs")
    how.add_argument("--cached", action="store_true", help="show the cached runs, and make none")
    return parser.parse_args(given)


def main(given: Sequence[str] | None = None) -> None:
    arguments = _arguments(given)
    # In this order, an interrupted benchmark has every row.
    for seed, month, loop in product(arguments.seeds, arguments.months, arguments.loops):
        file = _file(month, loop, seed)
        if not arguments.cached and (arguments.again or not file.exists()):
            stream = MONTHS[month][1](arguments.data, seed)
            days = _live(loop, stream, seed)
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as temporary:
                temporary.write_text(json.dumps({"max_risk": stream.max_risk, "days": days}))
            print(month, loop, seed, figures(days).round(1), file=sys.stderr, flush=True)
        if arguments.days and file.exists():
            lines = [(number, *day) for number, day in enumerate(_read(file)[0], 1)]
            header = ["Day", *map(str.capitalize, Day._fields)]
            print(f"{month}, {loop}, seed {seed}\n\n{markdown.table(header, lines)}\n")
    rows, drawn = [], {}
    for month, loop in product(arguments.months, arguments.loops):
        files = (_file(month, loop, seed) for seed in arguments.seeds)
        if found := [_read(file) for file in files if file.exists()]:
            runs, budgets = zip(*found, strict=True)
            rows.append([MONTHS[month][0], LOOPS[loop], *row(runs, budgets[0])])
            if arguments.figure and month == arguments.months[0]:
                drawn[LOOPS[loop]] = runs
                figure.draw(arguments.figure, MONTHS[month][0], drawn, budgets[0])
    print(markdown.table(HEADER, rows))


if __name__ == "__main__":
    main()
