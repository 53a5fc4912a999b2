"""Which label each code stands for, for those who compare labels as integers.

Two codes are equal if their labels are. A negative one, such as `UNKNOWN`, stands for itself.
"""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np

from layerknn.core import checks, raw_labels
from layerknn.core.classes import Classes
from layerknn.core.parts import Parts, column, parts_of
from layerknn.core.tasks import SINGLE, Task, task_of
from layerknn.journal import schema

# Where labels are listed by class, that of a label without any part.
NOTHING = -1


class Legend:
    """That of single labels, each of which is its own code."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def labels(self, codes: np.ndarray) -> np.ndarray:
        return codes

    def codes(self, labels: np.ndarray) -> np.ndarray:
        """A label that the legend lacks gets a new one, which no journal knows."""
        return labels

    def has(self, codes: np.ndarray, classes: Collection[int]) -> np.ndarray:
        return self.task.has(codes, classes)

    def misses(self, truth: np.ndarray, answer: np.ndarray, classes: Collection[int]) -> np.ndarray:
        return self.task.misses(self.labels(truth), self.labels(answer), classes)

    def predicted(self, verdicts: np.ndarray) -> np.ndarray:
        """The one class that stands for each verdict's prediction."""
        return verdicts["prediction"]

    def leading(self, verdicts: np.ndarray) -> np.ndarray:
        """The class that drift counts for each verdict."""
        return schema.before_reply(verdicts, "prediction")

    def confused(self, one: Any, other: Any) -> tuple[int, int]:
        """A class of each of two labels that differ, from where they do."""
        return one, other

    def erring(self, answer: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """For each of the `members` of these answers, whether the answer is wrong about it."""
        return answer != truth


class PartsLegend(Legend):
    """That of labels with several parts. Few steps need those, so it `load`s them late."""

    def __init__(self, task: Task, load: Callable[[], dict[int, Parts]] = dict) -> None:
        self.task, self._load = task, load

    def labels(self, codes: np.ndarray) -> np.ndarray:
        return column(self._labels.get(code, code) for code in codes.tolist())

    def codes(self, labels: np.ndarray) -> np.ndarray:
        known, found = self._labels, {label: code for code, label in self._labels.items()}
        new = {label for label in labels if isinstance(label, frozenset)} - found.keys()
        for code, label in enumerate(new, max(known, default=-1) + 1):
            known[code], found[label] = label, code
        return np.array([found.get(label, label) for label in labels], np.int64)

    def has(self, codes: np.ndarray, classes: Collection[int]) -> np.ndarray:
        distinct, places = np.unique(codes, return_inverse=True)
        return self.task.has(self.labels(distinct), classes)[places]

    def predicted(self, verdicts: np.ndarray) -> np.ndarray:
        return self.leading(verdicts)

    def leading(self, verdicts: np.ndarray) -> np.ndarray:
        return verdicts["unaided_prediction"]

    def confused(self, one: Any, other: Any) -> tuple[int, int]:
        return min(_kinds(one - other)), min(_kinds(other - one))

    def erring(self, answer: np.ndarray, truth: np.ndarray) -> np.ndarray:
        given, true = self.labels(answer), self.labels(truth)
        found = (
            any(kind in (part.kind, NOTHING) for part in given[row] ^ true[row])
            for kind, row in zip(*members(given), strict=True)
        )
        return np.fromiter(found, bool)

    @cached_property
    def _labels(self) -> dict[int, Parts]:
        return self._load()


def empty(classes: Classes) -> Legend:
    """A legend that has met no label yet."""
    return (Legend if classes.task == SINGLE else PartsLegend)(task_of(classes))


def members(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes that these labels have, and the position of the label that has each, in order.

    Every label has at least one, which may be `NOTHING` or `UNKNOWN`.
    """
    if labels.dtype != object:
        return labels, np.arange(len(labels))
    pairs = [
        (kind, row)
        for row, label in enumerate(labels)
        for kind in (sorted(_kinds(label)) if isinstance(label, frozenset) else [label])
    ]
    classes, rows = np.array(pairs, np.int64).reshape(-1, 2).T
    return classes, rows


def name(member: int, classes: Classes) -> str | int:
    """What one of the `members` is called."""
    return raw_labels.NOTHING if member == NOTHING else classes.name(member)


def _kinds(label: Parts) -> set[int]:
    return {part.kind for part in parts_of(label)} or {NOTHING}


OF_CLASSES = empty(Classes(checks.MAX_CLASSES))
