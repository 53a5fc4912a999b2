"""A month in which layerknn serves, with its default settings and its public names alone."""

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
            wrong = (np.array(_classes(monitor))[result.answer] != labels)[result.accepted]
            queue = monitor.queue()
            truth = labels[queue["id"].to_numpy(int)]
            if new := set(truth.tolist()) - set(_classes(monitor)):
                monitor.add_classes(sorted(new))
            monitor.review(queue.index, _answers(monitor, truth))
            if learning:
                monitor.learn(threads=1)
            days.append(Day(len(labels), len(wrong), int(wrong.sum()), len(queue)))
        return days


def _classes(monitor: lk.Monitor) -> Sequence[str]:
    return monitor.repository.class_names or ()


def _answers(monitor: lk.Monitor, labels: np.ndarray) -> np.ndarray:
    """The indices of these classes, or UNKNOWN for one that the run does not have."""
    indices = {name: index for index, name in enumerate(_classes(monitor))}
    return np.array([indices.get(label, lk.UNKNOWN) for label in labels], int)
