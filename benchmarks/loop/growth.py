"""What a `learn` of 200 answers costs as a run grows, and what steering adds to one `assess`.

python -m benchmarks.loop.growth [--rows 50000 500000] [--spot-checks 30000]

All figures are processor time. A `learn` searches the usual inputs again whenever the rows have
grown by a share of their number. The median leaves that out, and the mean spreads it over the days.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.loop.world import Inputs, World, model
from benchmarks.shared import markdown
from layerknn.detector.guarantees import Guarantees

ANSWERS, HELD_OUT = 200, 1_000


def seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def learning(path: Path, rows: int, texts: bool, days: int) -> list[float]:
    """The seconds of each day's `learn`, from the first after `fit`."""
    random = np.random.default_rng(0)
    train, held = Inputs.drawn(random, rows), Inputs.drawn(random, HELD_OUT)
    ids = random.permutation(rows)
    monitor = lk.Monitor.build(
        model,
        (train.points, train.labels),
        path,
        ids=np.strings.add("ticket-", ids.astype("U9")) if texts else ids,
        batch_size=8_192,
    )
    monitor.fit((held.points, held.labels), max_risk=0.05)
    found = []
    for _ in range(days):
        inputs = Inputs.drawn(random, ANSWERS)
        monitor.review(
            monitor.assess(inputs.points, record=True, spot_check=1).records, inputs.labels
        )
        found.append(seconds(monitor.learn))
    return found


def steering(path: Path, checks: int) -> dict[str, float]:
    """The seconds that steering takes for one input, in a journal with so many spot checks."""
    random = np.random.default_rng(0)
    run, inputs = World.built(path, random, Guarantees(0.05)), Inputs.drawn(random, checks)
    numbers = run.record(inputs, 1, random=random)[1]
    run.review(numbers[:-20], inputs.labels[:-20])
    seen = run.observed(Inputs.drawn(random, 220))
    results = (run.detector._assess(seen[[row]]) for row in range(len(seen)))

    def once() -> float:
        result, steer = next(results), run._current().steering.steered
        return seconds(lambda: steer(result, seen.segment_names[:1]))

    calm, news = [once() for _ in range(200)], []
    for row in range(-20, 0):
        run.review(numbers[[row]], inputs.labels[[row]])
        news.append(once())
    return {"No answer is new": statistics.median(calm), "After an answer": statistics.median(news)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[50_000, 500_000])
    parser.add_argument("--days", type=int, default=60)
    parser.add_argument("--spot-checks", type=int, default=30_000)
    options, table = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        learning(Path(name) / "loading", 50_000, False, 1)
        for texts in (False, True):
            for rows in options.rows:
                first, *later = learning(Path(name) / f"{rows}-{texts}", rows, texts, options.days)
                figures = first, statistics.median(later), statistics.mean(later)
                kind = "Texts" if texts else "Integers"
                table.append([kind, f"{rows:,}", *(f"{x:.2f}" for x in figures)])
        print(markdown.table(["Ids", "Rows", "First, s", "Later, median", "Later, mean"], table))
        costs = steering(Path(name) / "steered", options.spot_checks)
        print(markdown.table(["Steering", "ms"], [[x, f"{1e3 * y:.2f}"] for x, y in costs.items()]))


if __name__ == "__main__":
    main()
