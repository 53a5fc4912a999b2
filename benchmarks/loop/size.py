"""What recording costs, and how soon `status` and `queue` answer from a million records.

python -m benchmarks.loop.size [--records 1000000]

They are of 1,000 segments and 100 days. A tenth of the inputs are queued. The older half of those
are answered, and the rest are open.
"""

import argparse
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loop.world import Inputs, World
from benchmarks.shared import markdown
from layerknn.core.observation import Observation
from layerknn.data.previews import Original
from layerknn.data.side_data import SideData
from layerknn.detector.assessment import Assessment
from layerknn.detector.guarantees import Guarantees
from layerknn.journal import recorder
from layerknn.journal.queue import Queue

DAYS, SEGMENTS = 100, 1_000
SAMPLE = Original(b"a preview " * 10, "a text of some length " * 5)


def record(run: World, seen: Observation, result: Assessment, rate: float, **how: Any) -> None:
    state = run._state
    verdicts = recorder.draw(result, rate, how.get("random"))
    samples = [SAMPLE] * len(recorder.queued(verdicts))
    recorder.record(state.journal, state.detector, seen, result, verdicts, samples, **how)


def fill(run: World, records: int) -> None:
    """Every day has the same inputs, which changes no cost."""
    random = np.random.default_rng(0)
    inputs = Inputs.drawn(random, records // DAYS)
    seen = run.observed(inputs)
    result = run.detector._assess(seen)
    doubt = result.error_probability
    result = replace(result, accepted=doubt < np.quantile(doubt, 0.92))
    names = np.array([f"customer {x}" for x in range(SEGMENTS)], object)
    for day in range(DAYS):
        side_data = replace(SideData.none(len(seen)), segments=random.choice(names, len(seen)))
        now = time.time() - 86_400 * (DAYS - day - 0.5)
        record(run, seen, result, 0.02, side_data=side_data, now=now, random=random)
    queue = run.queue()
    older = queue["id"][queue.index <= records // 2]
    run.review(older.index, inputs.labels[older])


def timed(action: Callable[[], object], repeats: int) -> tuple[float, float]:
    """The median seconds on the clock, and the mean seconds of processor time."""
    seconds, start = [], time.process_time()
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), (time.process_time() - start) / repeats


def measure(run: World, folder: Path) -> list[list[str]]:
    seen = run.observed(Inputs.drawn(np.random.default_rng(1), 1))
    result, queue = run.detector._assess(seen), Queue(run.journal)
    accepted, doubtful = (replace(result, accepted=np.array([x])) for x in (True, False))

    with (
        closing(sqlite3.connect(folder / "peer", isolation_level=None)) as peer,
        closing(sqlite3.connect(run.journal.path)) as reader,
    ):
        peer.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE t (x)")
        actions = {
            "`status`": (run.status, 3),
            '`status(since="1d")`': (lambda: run.status(since="1d"), 3),
            "`status` of one segment": (lambda: run.status(segment="customer 7"), 3),
            "Its table of all segments": (partial(run.status().to_frame, "segment"), 1),
            "`queue`": (run.queue, 3),
            "Peer: SQLite reads every record": (
                lambda: reader.execute("SELECT * FROM records").fetchall(),
                1,
            ),
            "The app's next item": (lambda: queue.items(queue.take("tab", "Ada")), 100),
            "The app's counts": (lambda: queue.counts("Ada"), 20),
            "Recording one accepted input": (lambda: record(run, seen, accepted, 0), 1_000),
            "Recording one queued input": (lambda: record(run, seen, doubtful, 0), 1_000),
            "Peer: SQLite inserts one row": (
                lambda: peer.execute("INSERT INTO t VALUES (randomblob(100))"),
                1_000,
            ),
        }
        return [
            [name, *(f"{1e3 * seconds:,.2f}" for seconds in timed(*action))]
            for name, action in actions.items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as name:
        run = World.built(Path(name) / "run", np.random.default_rng(0), Guarantees(0.05))
        fill(run, records)
        size, counts = run.journal.path.stat().st_size, Queue(run.journal).counts()
        print(f"{records:,} records, {counts.open:,} open items, {size / 1e6:,.0f} MB\n")
        print(markdown.table(["", "Median, ms", "Processor time, ms"], measure(run, Path(name))))


if __name__ == "__main__":
    main()
