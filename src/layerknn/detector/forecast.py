"""Thresholds: what the fitting data forecasts for each, their exact tests, and the review load.

The proofs take their thresholds, and the order of their tests, from the forecast, so both are fixed
before the calibration data is seen. A poor forecast accepts less, but weakens no guarantee.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import scipy

from layerknn.core import checks
from layerknn.core.observation import first_classes
from layerknn.detector.guarantees import Scores
from layerknn.detector.schema import Array

STEPS = 500
_MOST_POINTS = 10_000
# A fit on few errors rates itself too well, so the true risks may be these multiples of its own.
_UNDERRATED = (1, 2)
_ESTIMATED_RUNGS = 40
_GROWTHS = np.geomspace(1.1, 1_000, 100)
RISKS = np.array(
    [x / 1e4 for x in (10, 15, 20, 25, 30, 40, 50, 60, 75)]
    + [x / 1e3 for x in (10, 12.5, 15, 17.5, 20, 25, 30, 35, 40, 50, 60, 70, 80)]
    + [x / 1e2 for x in (10, 12.5, 15, 17.5, 20, 25, 30)]
)
# A file has −1 for NaN.
_PerBudget = Annotated[np.ndarray, Array("budgets", least=-1, most=1)]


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

    def safest(self, samples: float, limit: float, alpha: float, most: float = 1) -> int:
        """The rung whose test is the most likely to pass on `samples` answers.

        Stricter ones accept too few inputs to prove anything, and laxer ones too many errors. Rungs
        above the threshold `most` are chosen only if all others accept too few.
        """
        expected = samples * self.accepted
        counts = expected - 2 * np.sqrt(expected * (1 - self.accepted))
        enough = np.flatnonzero(counts >= samples_needed(limit, alpha))
        if not len(enough):
            return len(counts) - 1
        rungs = enough[: max(1, int((self.thresholds[enough] <= most).sum()))]
        risks = np.outer(_UNDERRATED, self.risks[rungs]) + limit / 50
        # The root of a count of errors has a standard deviation of one half.
        margins = 2 * np.sqrt(counts[rungs]) * (math.sqrt(limit) - np.sqrt(risks))
        failing = np.logaddexp.reduce(scipy.special.log_ndtr(-margins - scipy.special.ndtri(alpha)))
        return int(rungs[failing.argmin()])


@dataclass(frozen=True, eq=False)
class Forecast:
    """The fitting inputs that could be accepted, thinned to a few hundred for each class.

    Attributes:
        answers: Each one's answer.
        doubts: The probability that it is wrong, in increasing order.
        weights: The share of all inputs that it stands for.
    """

    answers: Annotated[np.ndarray, Array("points", least=0, most=checks.MAX_CLASSES, dtype=int)]
    doubts: Annotated[np.ndarray, Array("points", least=0, most=1, ascending=True)]
    weights: Annotated[np.ndarray, Array("points", least=1e-12, most=1)]

    @classmethod
    def of(cls, scores: Scores) -> Self:
        answers, doubts = first_classes(scores.answer).clip(0), scores.doubt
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
        """The ladder for all answers."""
        return _ladder(self.doubts, self.weights)

    def ladder_of(self, classes: Sequence[int]) -> Ladder:
        """The ladder for the answers of some classes, or for all if it has none of those."""
        own = np.isin(self.answers, classes)
        return _ladder(self.doubts[own], self.weights[own]) if own.any() else self.ladder

    def share_of(self, classes: Sequence[int]) -> float:
        """The share of all inputs that could be accepted as one of `classes`."""
        return float(self.weights[np.isin(self.answers, classes)].sum())


def samples_needed(limit: float, alpha: float) -> int:
    """The fewest samples that prove an error rate of at most `limit`, if none is an error."""
    return math.ceil(math.log(alpha) / math.log1p(-limit))


def _ladder(doubts: np.ndarray, weights: np.ndarray) -> Ladder:
    if not len(doubts):
        return Ladder(np.ones(1), np.ones(1), np.ones(1))
    shares = weights.cumsum() / weights.sum()
    quantiles = np.interp(np.arange(1, STEPS) / STEPS, shares, doubts)
    thresholds = np.unique(np.append(quantiles, 1.0))
    last = np.searchsorted(doubts, thresholds, side="right") - 1
    risks = (weights * doubts).cumsum() / weights.cumsum()
    return Ladder(thresholds, shares[last].clip(max=1), risks[last])


@dataclass(frozen=True, eq=False)
class Tally:
    """How many calibration inputs each threshold accepts, and how many of those are errors."""

    counts: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, thresholds: np.ndarray, doubt: np.ndarray, wrong: np.ndarray) -> Self:
        return cls(
            *(np.searchsorted(np.sort(x), thresholds, "right") for x in (doubt, doubt[wrong]))
        )

    def p_values(self, limit: float) -> np.ndarray:
        """Of the null hypothesis that the threshold's error rate is above `limit`."""
        return scipy.special.bdtr(self.errors, self.counts, limit)

    def laxest(self, start: int, limit: float, alpha: float) -> int | None:
        """Tests from the rung `start` upwards until one fails, and gives the last that passed.

        A false proof needs the first true null hypothesis to be rejected, which happens with
        probability at most `alpha`. So every rung from `start` to the result is proven.
        """
        passed = scipy.special.bdtr(self.errors[start:], self.counts[start:], limit) <= alpha
        run = int(np.logical_and.accumulate(passed).sum())
        return start + run - 1 if run else None

    def lacking(self, limit: float, alpha: float) -> int | None:
        """About how many more answers would prove `limit`, if errors keep their rate.

        It is None if there are enough answers to tell that no threshold's errors are rare enough.
        """
        have, needed = int(self.counts[-1]), samples_needed(limit, alpha)
        least = max(needed - have, 1)
        if not self.errors[-1]:
            return least
        rungs = np.unique(np.linspace(0, len(self.counts) - 1, _ESTIMATED_RUNGS).astype(int))
        grown = np.outer(_GROWTHS, self.counts[rungs]).astype(int)
        # No error so far is no promise of none, and the best of many rungs has been lucky.
        errors = np.minimum(np.outer(_GROWTHS, self.errors[rungs] + 0.5).round(), grown)
        enough = (scipy.special.bdtr(errors, grown, limit) <= alpha).any(axis=1)
        if enough.any():
            return max(round((_GROWTHS[enough.argmax()] - 1) * have), least)
        return least if have < needed else None


def kept_below(scores: np.ndarray, limit: float, alpha: float) -> float | None:
    """The highest score that at most the share `limit` of the distribution of `scores` lies below.

    The claim is false with probability at most `alpha`. It is None if there are too few scores.
    """

    def fails(rank: int) -> bool:
        return bool(scipy.special.bdtr(rank, len(scores), limit) > alpha)

    allowed = bisect_left(range(len(scores)), True, key=fails)
    return float(np.sort(scores)[allowed - 1]) if allowed else None


@dataclass(frozen=True, eq=False)
class ReviewCurve:
    """What calibrating for each of several budgets, one at a time, would give.

    Attributes:
        max_risk: The budgets, in increasing order.
        review_share: The share of inputs that is not accepted.
        threshold: The highest probability of error that is accepted, or NaN if none is.
        softmax_review_share: The share if the model's own confidence decided, or NaN if unknown.
    """

    max_risk: _PerBudget
    review_share: _PerBudget
    threshold: _PerBudget
    softmax_review_share: _PerBudget

    @classmethod
    def measured(
        cls,
        forecast: Forecast,
        scores: Scores,
        truth: np.ndarray,
        softmax: Tally | None,
        alpha: float,
    ) -> Self:
        """The curve that calibration data gives."""
        tally = Tally.of(forecast.ladder.thresholds, scores.doubt, scores.answer != truth)
        rival = [softmax_review_share(softmax, x, alpha) if softmax else np.nan for x in RISKS]
        return cls(RISKS, *_outcomes(forecast, tally, len(truth), alpha), np.array(rival))

    @classmethod
    def expected(cls, forecast: Forecast, samples: int, alpha: float) -> Self:
        """The curve for `samples` calibration inputs that turn out as forecast."""
        ladder = forecast.ladder
        counts = (samples * min(forecast.weights.sum(), 1) * ladder.accepted).astype(int)
        tally = Tally(counts, (counts * ladder.risks).round().astype(int))
        return cls(RISKS, *_outcomes(forecast, tally, samples, alpha), np.full(len(RISKS), np.nan))


def softmax_tally(confidence: np.ndarray, wrong: np.ndarray) -> Tally:
    """Counts answers and errors under thresholds on the model's own confidence."""
    thresholds = np.unique(np.quantile(-confidence, np.arange(1, STEPS + 1) / STEPS))
    return Tally.of(thresholds, -confidence, wrong)


def softmax_review_share(tally: Tally, limit: float, alpha: float) -> float:
    """What the same proof leaves for review. Softmax may start where it does best in hindsight."""
    last = tally.laxest(int(tally.p_values(limit).argmin()), limit, alpha)
    return 1.0 if last is None else float(1 - tally.counts[last] / tally.counts[-1])


def _outcomes(
    forecast: Forecast, tally: Tally, samples: int, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    ladder = forecast.ladder
    shares, thresholds = np.ones(len(RISKS)), np.full(len(RISKS), np.nan)
    for number, risk in enumerate(RISKS):
        last = tally.laxest(ladder.safest(tally.counts[-1], risk, alpha), risk, alpha)
        if last is not None:
            shares[number] = 1 - tally.counts[last] / samples
            thresholds[number] = ladder.thresholds[last]
    return shares, thresholds
