"""What the fitting data leads us to expect of each threshold.

The proofs take their thresholds, and the order of their tests, from here, so both are fixed before
the calibration data is seen. A poor forecast accepts less, but weakens no guarantee.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import special

from layerknn.detector import file
from layerknn.detector.budget import Scores

STEPS = 500
_MOST_POINTS = 10_000
# A fit on few errors rates itself too well, so the true risks may be these multiples of its own.
_UNDERRATED = (1, 2)


@dataclass(frozen=True, eq=False)
class Ladder:
    """The candidate thresholds for some answers.

    Attributes:
        thresholds: Increasing probabilities of error. The last accepts every one of the answers.
        accepted: The share of those answers at or under each.
        risks: The error rate expected among them.
    """

    thresholds: np.ndarray
    accepted: np.ndarray
    risks: np.ndarray

    def safest(self, samples: float, limit: float, level: float, most: float = 1) -> int:
        """The rung whose test is the most likely to pass on `samples` answers.

        Stricter ones accept too few inputs to prove anything, and laxer ones too many errors. Rungs
        above the threshold `most` are chosen only if all others accept too few.
        """
        expected = samples * self.accepted
        counts = expected - 2 * np.sqrt(expected * (1 - self.accepted))
        enough = np.flatnonzero(counts >= samples_needed(limit, level))
        if not len(enough):
            return len(counts) - 1
        rungs = enough[: max(1, int((self.thresholds[enough] <= most).sum()))]
        risks = np.outer(_UNDERRATED, self.risks[rungs]) + limit / 50
        # The root of a count of errors has a standard deviation of one half.
        margins = 2 * np.sqrt(counts[rungs]) * (math.sqrt(limit) - np.sqrt(risks))
        failing = np.logaddexp.reduce(special.log_ndtr(-margins - special.ndtri(level)))
        return int(rungs[failing.argmin()])


@dataclass(frozen=True, eq=False)
class Forecast:
    """The fitting inputs that could be accepted, thinned to a few hundred for each class.

    Attributes:
        answers: Each one's answer.
        doubts: The probability that it is wrong, in increasing order.
        weights: The share of all inputs that it stands for.
    """

    answers: np.ndarray
    doubts: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, scores: Scores) -> Self:
        answers, doubts = scores.answer, scores.doubt
        rows = np.flatnonzero(np.isfinite(doubts))
        rows = rows[np.lexsort((doubts[rows], answers[rows]))]
        _, first, counts = np.unique(answers[rows], return_index=True, return_counts=True)
        sizes = np.minimum(counts, np.clip(_MOST_POINTS // max(len(counts), 1), 1, STEPS))
        strides = np.repeat(counts / sizes, sizes)
        ranks = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        kept = rows[np.repeat(first, sizes) + ((ranks + 0.5) * strides).astype(int)]
        order = np.argsort(doubts[kept], kind="stable")
        return cls(answers[kept][order], doubts[kept][order], strides[order] / len(doubts))

    @cached_property
    def ladder(self) -> Ladder:
        """For all answers."""
        return _ladder(self.doubts, self.weights)

    def ladder_of(self, classes: Sequence[int]) -> Ladder:
        """For the answers of some classes. Without any of those, it is the one for all."""
        own = np.isin(self.answers, classes)
        return _ladder(self.doubts[own], self.weights[own]) if own.any() else self.ladder

    def share_of(self, classes: Sequence[int]) -> float:
        """The share of all inputs that could be accepted as one of `classes`."""
        return float(self.weights[np.isin(self.answers, classes)].sum())

    @classmethod
    def from_json(cls, content: dict[str, Any], classes: int) -> Self:
        if "thresholds" in content:  # Format 1 has no answers, so all classes count alike.
            count = len(content["thresholds"])
            accepted = file.numbers(content["accepted"], count, least=0, most=1)
            weights = np.diff(accepted, prepend=0).clip(1e-12)
            answers = np.arange(count) % classes
            content = {"answers": answers, "doubts": content["thresholds"], "weights": weights}
        count = len(content["doubts"])
        doubts = file.numbers(content["doubts"], count, least=0, most=1)
        file.require((np.diff(doubts) >= 0).all(), "its forecast is out of order")
        return cls(
            file.numbers(content["answers"], count, least=0, most=classes).astype(int),
            doubts,
            file.numbers(content["weights"], count, least=1e-12, most=1),
        )


def samples_needed(limit: float, level: float) -> int:
    """The fewest samples that prove an error rate of at most `limit`, if none is an error."""
    return math.ceil(math.log(level) / math.log1p(-limit))


def _ladder(doubts: np.ndarray, weights: np.ndarray) -> Ladder:
    if not len(doubts):
        return Ladder(np.ones(1), np.ones(1), np.ones(1))
    shares = weights.cumsum() / weights.sum()
    quantiles = np.interp(np.arange(1, STEPS) / STEPS, shares, doubts)
    thresholds = np.unique(np.append(quantiles, 1.0))
    last = np.searchsorted(doubts, thresholds, side="right") - 1
    risks = (weights * doubts).cumsum() / weights.cumsum()
    return Ladder(thresholds, shares[last].clip(max=1), risks[last])
