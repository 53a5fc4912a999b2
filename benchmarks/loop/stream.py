"""The inputs of a month, and what became of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression


class Labelled(NamedTuple):
    """Vectors, and the names of their true classes."""

    inputs: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Stream:
    """The labels that there are at the start, and the inputs of each day. None occurs twice."""

    train: Labelled
    heldout: Labelled
    days: list[Labelled]
    max_risk: float

    def model(self) -> LogisticRegression:
        """The classifier that is in service when the month begins."""
        return LogisticRegression(C=10, max_iter=300).fit(*self.train)


class Day(NamedTuple):
    """Counts of inputs. `wrong` is among the accepted, and `seen` includes spot checks."""

    inputs: int
    accepted: int
    wrong: int
    seen: int
