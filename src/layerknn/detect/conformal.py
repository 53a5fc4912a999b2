"""Split conformal prediction: sets that hold the true class with a chosen probability."""

import math
import warnings
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from layerknn import checks, stored


@dataclass(frozen=True)
class Coverage:
    """A set holds every class whose score, 1 − its share, is at most `threshold`."""

    coverage: float
    threshold: float

    @classmethod
    def calibrate(cls, scores: np.ndarray, coverage: float) -> Self:
        """Takes the ⌈(n + 1) · coverage⌉-th smallest of the true classes' n scores."""
        # In floating point 100 × 0.55 is above 55, and its ceiling would be one rank too high.
        exact = Fraction(str(coverage))
        rank = math.ceil((len(scores) + 1) * exact)
        if rank <= len(scores):
            return cls(coverage, float(np.sort(scores)[rank - 1]))
        warnings.warn(
            f"A coverage of {coverage:g} needs at least {math.ceil(exact / (1 - exact))} "
            f"calibration samples and there are {len(scores)}, so every prediction set holds all "
            "classes. Calibrate on more data or lower the coverage.",
            stacklevel=4,
        )
        return cls(coverage, 1.0)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        threshold = float(stored.numbers(content["threshold"], least=0, most=1))
        return cls(checks.proportion(content["coverage"], "coverage"), threshold)

    def sets(self, shares: np.ndarray) -> np.ndarray:
        """Which classes are in each input's set, (n, classes)."""
        return 1 - shares <= self.threshold
