"""The memory and time of fitting and assessing with many classes, on simulated neighbours.

python -m benchmarks.quality.many_classes [--inputs 50000] [--classes 1000] [--layers 12]
"""

import argparse
import time
import timeit
from collections.abc import Sequence
from functools import partial

import numpy as np

import layerknn as lk
from benchmarks.shared import memory
from benchmarks.shared.table_arrays import from_arrays
from layerknn.search.geometry import SLOTS


def simulated(
    count: int, classes: int, layers: int, k: int = 20
) -> tuple[lk.NeighborTable, np.ndarray, np.ndarray]:
    """Neighbours that have the true class more often at deeper layers, and are random otherwise."""
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=count)
    logits = 3 * random.standard_normal((count, classes), np.float32)
    logits[np.arange(count), labels] += 12
    shape = (count, layers, k)
    clarity = np.linspace(0.02, 0.5, layers)[:, None] * random.random((count, 1, 1)) ** 3
    strays = random.integers(classes, size=shape)
    neighbours = np.where(random.random(shape) < clarity, labels[:, None, None], strays)
    distances = np.sort(1 + random.random(shape, np.float32))
    names = tuple(f"layer{number}" for number in range(layers))
    # The further evidence speaks for the nearest neighbours' classes.
    slots, sizes = neighbours[:, :, :SLOTS].astype(np.int32), distances[:, :, :SLOTS]
    evidence = {
        **{"fit_classes": slots, "fit_weights": 2 - sizes, "residuals": sizes[:, :, 0].copy()},
        **{"gaussian_classes": slots.copy(), "gaussian_distances": 30 * sizes},
        "background": 30 * sizes[:, :, -1],
    }
    arrays = {"ids": strays, "labels": neighbours, "distances": distances}
    arrays |= {f"evidence.{name}": values for name, values in evidence.items()}
    return from_arrays(arrays, names), logits, labels


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=50_000)
    parser.add_argument("--classes", type=int, default=1_000)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args(arguments)
    table, logits, labels = simulated(options.inputs, options.classes, options.layers)
    with memory.reported("fit"):
        detector = lk.Detector.fit(table, logits, labels)
    with memory.reported("assess"):
        detector.assess(table, logits)
    for count in (1, 64):
        assess = partial(detector.assess, table[:count], logits[:count])
        seconds = np.median(timeit.repeat(assess, timer=time.process_time, repeat=50, number=1))
        print(f"assess {count}: {1_000 * seconds:.2f} ms of CPU time")


if __name__ == "__main__":
    main()
