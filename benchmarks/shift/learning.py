"""Checks the test for drift on months with a daily `learn`.

python -m benchmarks.shift.learning [--months 40]
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.loop.world import Inputs, World
from benchmarks.shared import markdown
from layerknn.detector.guarantees import Guarantees
from layerknn.status.result import Status

DAYS, DAILY, CHANGE = 30, 300, 10


def lived(
    path: Path, seed: int, drift: Callable[[int], str | None], days: int = DAYS
) -> Iterator[Status]:
    """The status at the end of each day, before that day's `learn`."""
    random = np.random.default_rng(seed)
    run, start = World.built(path, random, Guarantees(0.05)), time.time() - 86_400 * days
    for day in range(days):
        inputs = Inputs.drawn(random, DAILY, drift(day))
        run.record(inputs, "auto", now=start + 86_400 * day, random=random)
        queue = run.queue()
        yield run.review(queue.index, inputs.labels[queue["id"]]).status()
        run.learn()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=40)
    months, rows = parser.parse_args().months, []
    for kind in (None, "new class", "style"):
        with tempfile.TemporaryDirectory() as folder:
            change = ([None] * CHANGE + [kind] * DAYS).__getitem__
            runs = (lived(Path(folder, str(seed)), seed, change) for seed in range(months))
            drifts = np.array([[status.drift for status in run] for run in runs])
        before, after = drifts[:, :CHANGE].any(axis=1), drifts[:, CHANGE:]
        counts = before.sum(), after.any(axis=1).sum(), after[:, -5:].any(axis=1).sum()
        rows.append(
            [
                kind or "none",
                *(f"{x} of {months}" for x in counts),
                f"{after.sum(axis=1).mean():.1f}",
            ]
        )
    header = "Change on day 11", "Drift before", "Drift after", "In the last 5 days", "Days with it"
    print(markdown.table(header, rows))


if __name__ == "__main__":
    main()
