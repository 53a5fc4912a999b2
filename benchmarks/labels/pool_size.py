"""Measures the processor time of each step in labelling a large pool, and the most memory.

python -m benchmarks.labels.pool_size [--size 200000]

The texts and their 384 values are made up, so the time of a real encoder comes on top.
"""

import argparse
import resource
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import layerknn as lk

CLASSES, WIDTH, NOISE = 30, 384, 3.5
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, WIDTH))
WORDS = "is a made-up question about a card, an account or a transfer, and about as long as most"


def encode(texts: Sequence[str]) -> np.ndarray:
    numbers = [int("0" + "".join(filter(str.isdecimal, text))) for text in texts]
    noise = np.array([np.random.default_rng(x).normal(0, NOISE, WIDTH) for x in numbers])
    return CENTRES[[x % CLASSES for x in numbers]] + noise


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200_000)
    size, last = parser.parse_args(arguments).size, time.process_time()

    def report(step: object) -> None:
        nonlocal last
        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{time.process_time() - last:6.1f} s  {most:.2f} GB  {step}", flush=True)
        last = time.process_time()

    texts, names = [f"{x} {WORDS}" for x in range(size)], [f"class {x}" for x in range(CLASSES)]
    with TemporaryDirectory() as folder:
        path = Path(folder, "run")
        run = lk.Monitor.from_unlabelled(None, texts, path, class_names=names, encoder=encode)
        report("Stored the pool, and queued the first round.")
        while len(queue := run.queue()):
            report(run.review(queue.index, queue["id"] % CLASSES).learn().last_learn)
        wrong = run.labels()["label"] != np.arange(size) % CLASSES
        run.write_labels(Path(folder, "labels.csv"))
        report(f"Wrote the labels, of which {wrong.mean():.1%} are wrong.")


if __name__ == "__main__":
    main()
