"""How much review each error budget would take."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from layerknn.detector import file
from layerknn.detector.binomial import Tally
from layerknn.detector.budget import Scores
from layerknn.detector.forecast import STEPS, Forecast

RISKS = np.array(
    [x / 1e4 for x in (10, 15, 20, 25, 30, 40, 50, 60, 75)]
    + [x / 1e3 for x in (10, 12.5, 15, 17.5, 20, 25, 30, 35, 40, 50, 60, 70, 80)]
    + [x / 1e2 for x in (10, 12.5, 15, 17.5, 20, 25, 30)]
)


@dataclass(frozen=True, eq=False)
class ReviewCurve:
    """What calibrating for each of several budgets, one at a time, would give.

    Attributes:
        max_risk: The budgets, in increasing order.
        review_share: The share of inputs that is not accepted.
        threshold: The highest probability of error that is accepted, or NaN if none is.
        softmax_review_share: The share if the model's own confidence decided, or NaN if unknown.
    """

    max_risk: np.ndarray
    review_share: np.ndarray
    threshold: np.ndarray
    softmax_review_share: np.ndarray

    @classmethod
    def measured(
        cls, forecast: Forecast, scores: Scores, truth: np.ndarray, softmax: Tally, level: float
    ) -> Self:
        """On calibration data."""
        tally = Tally.of(forecast.ladder.thresholds, scores.doubt, scores.answer != truth)
        rival = [softmax_review_share(softmax, risk, level) for risk in RISKS]
        return cls(RISKS, *_outcomes(forecast, tally, len(truth), level), np.array(rival))

    @classmethod
    def expected(cls, forecast: Forecast, samples: int, level: float) -> Self:
        """For `samples` calibration inputs that turn out as forecast."""
        ladder = forecast.ladder
        counts = (samples * min(forecast.weights.sum(), 1) * ladder.accepted).astype(int)
        tally = Tally(counts, (counts * ladder.risks).round().astype(int))
        return cls(RISKS, *_outcomes(forecast, tally, samples, level), np.full(len(RISKS), np.nan))

    def to_json(self) -> dict[str, Any]:
        return {name: np.nan_to_num(values, nan=-1) for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        count = len(content["max_risk"])
        arrays = (file.numbers(content[f.name], count, least=-1, most=1) for f in fields(cls))
        return cls(*(np.where(values < 0, np.nan, values) for values in arrays))


def softmax_tally(confidence: np.ndarray, wrong: np.ndarray) -> Tally:
    """For thresholds on the model's own confidence."""
    thresholds = np.unique(np.quantile(-confidence, np.arange(1, STEPS + 1) / STEPS))
    return Tally.of(thresholds, -confidence, wrong)


def softmax_review_share(tally: Tally, limit: float, level: float) -> float:
    """What the same proof leaves for review. Softmax may start where it does best in hindsight."""
    last = tally.laxest(int(tally.p_values(limit).argmin()), limit, level)
    return 1.0 if last is None else float(1 - tally.counts[last] / tally.counts[-1])


def _outcomes(
    forecast: Forecast, tally: Tally, samples: int, level: float
) -> tuple[np.ndarray, np.ndarray]:
    ladder = forecast.ladder
    shares, thresholds = np.ones(len(RISKS)), np.full(len(RISKS), np.nan)
    for number, risk in enumerate(RISKS):
        last = tally.laxest(ladder.safest(tally.counts[-1], risk, level), risk, level)
        if last is not None:
            shares[number] = 1 - tally.counts[last] / samples
            thresholds[number] = ladder.thresholds[last]
    return shares, thresholds
