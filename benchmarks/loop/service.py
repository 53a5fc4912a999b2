"""A month in which layerknn serves, with its default settings and through its public names alone.

As a program, it reads a pickled `Stream` and prints its days as JSON. That is how another release
lives through the same month.
"""

import json
import pickle
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import layerknn as lk
from benchmarks.loop.stream import Day, Stream


def live(stream: Stream, learning: bool = True) -> list[Day]:
    """People answer the whole queue every day. With `learning`, `learn` follows."""
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        monitor = lk.Monitor.build(stream.model(), tuple(stream.train), Path(folder) / "run")
        heldout = stream.heldout.inputs, _answers(monitor, stream.heldout.labels)
        monitor.fit(heldout, max_risk=stream.max_risk, answer="corrected", threads=1)
        days = []
        for inputs, labels in stream.days:
            result = monitor.assess(inputs, record=True, threads=1)
            # Release 2.0 gives None while no budget is in force.
            accepted = np.zeros(len(labels), bool) if result.accepted is None else result.accepted
            wrong = np.array(_classes(monitor))[result.answer] != labels
            queue = monitor.queue()
            truth = labels[queue["id"].to_numpy(int)]
            if (new := set(truth.tolist()) - set(_classes(monitor))) and _takes_classes(monitor):
                monitor.add_classes(sorted(new))
            monitor.review(queue.index, _answers(monitor, truth))
            if learning:
                monitor.learn(threads=1)
            days.append(
                Day(len(labels), int(accepted.sum()), int(wrong[accepted].sum()), len(queue))
            )
        return days


def _classes(monitor: lk.Monitor) -> Sequence[str]:
    return monitor.repository.class_names or ()


def _takes_classes(monitor: lk.Monitor) -> bool:
    """Release 2.0 does not, so its reviewers answer UNKNOWN."""
    return hasattr(monitor, "add_classes")


def _answers(monitor: lk.Monitor, labels: np.ndarray) -> np.ndarray:
    """The indices of these classes, or UNKNOWN for one that the run does not have."""
    indices = {name: index for index, name in enumerate(_classes(monitor))}
    return np.array([indices.get(label, lk.UNKNOWN) for label in labels], int)


if __name__ == "__main__":
    print(json.dumps(live(pickle.load(sys.stdin.buffer))))
