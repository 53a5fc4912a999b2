"""Each class's probability for many inputs, in memory that does not grow with the classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn.core.observation import joined

MOST_KEPT = 128


@dataclass(frozen=True, eq=False)
class Probabilities:
    """The shares of the `MOST_KEPT` likeliest classes, and the mean share of all others.

    Attributes:
        kept: (n, m).
        columns: The class of each, (n, m), or None if all classes are kept.
        rest: The share of each other class, (n,).
    """

    classes: int
    kept: np.ndarray
    columns: np.ndarray | None
    rest: np.ndarray

    @classmethod
    def of(cls, shares: np.ndarray, prediction: np.ndarray) -> Self:
        """The model's `prediction` is always kept."""
        count, classes = shares.shape
        if classes <= MOST_KEPT:
            return cls(classes, shares, None, np.zeros(count))
        rows, merit = np.arange(count), shares.copy()
        merit[rows, prediction] = np.inf
        columns = np.argpartition(merit, -MOST_KEPT)[:, -MOST_KEPT:].astype(np.int32)
        merit[rows[:, None], columns] = 0
        rest = merit.sum(axis=1) / (classes - MOST_KEPT)
        return cls(classes, shares[rows[:, None], columns], columns, rest)

    def __getitem__(self, rows: Any) -> Self:
        columns = None if self.columns is None else self.columns[rows]
        return replace(self, kept=self.kept[rows], columns=columns, rest=self.rest[rows])

    def dense(self) -> np.ndarray:
        """(n, classes)."""
        if self.columns is None:
            return self.kept
        shares = np.repeat(self.rest[:, None], self.classes, axis=1)
        np.put_along_axis(shares, self.columns, self.kept, axis=1)
        return shares


def concatenate(parts: Sequence[Probabilities]) -> Probabilities:
    """Those of successive blocks of inputs."""
    arrays = {x: joined([getattr(part, x) for part in parts]) for x in ("kept", "columns", "rest")}
    return replace(parts[0], **arrays)
