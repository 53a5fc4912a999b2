"""An error budget with a finite-sample guarantee: Learn then Test, with exact binomial tests.

Each candidate threshold has the null hypothesis that the error rate among the predictions it
accepts is above `max_risk`. The thresholds and the order of their tests are fixed before the
calibration data is seen, and testing stops at the first null that stands. A wrong rejection then
needs the first true null to be rejected, which has probability at most 1 − `confidence_level`.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import special

from layerknn import checks, stored
from layerknn.errors import Option, warn

STEPS = 500
_ROUND_RISKS = [digits / 10**power for power in (5, 4, 3, 2) for digits in range(10, 100)]


@dataclass(frozen=True, eq=False)
class Forecast:
    """What the fitting data leads us to expect of each candidate threshold.

    Attributes:
        thresholds: Increasing error probabilities. The last is 1, which accepts everything.
        accepted: The share of predictions at or under each.
        risks: The error rate expected among those.
    """

    thresholds: np.ndarray
    accepted: np.ndarray
    risks: np.ndarray

    @classmethod
    def of(cls, error_probability: np.ndarray) -> Self:
        scores = np.sort(error_probability)
        quantiles = np.quantile(scores, np.arange(1, STEPS) / STEPS)
        thresholds = np.unique(np.append(quantiles, 1.0))
        counts = np.searchsorted(scores, thresholds, side="right")
        return cls(thresholds, counts / len(scores), scores.cumsum()[counts - 1] / counts)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        count = len(content["thresholds"])
        stored.require(count, "it has no thresholds")
        return cls(*(stored.numbers(content[f.name], count, least=0, most=1) for f in fields(cls)))

    def safest(self, samples: int, max_risk: float, confidence_level: float) -> int:
        """The threshold whose test is the most likely to pass on `samples` calibration inputs.

        Stricter ones accept too few inputs to prove anything, and laxer ones too many errors.
        """
        expected = samples * self.accepted
        counts = expected - 2 * np.sqrt(expected * (1 - self.accepted))
        enough = counts >= samples_needed(max_risk, confidence_level)
        if not enough.any():
            return len(counts) - 1
        margins = (max_risk - self.risks[enough]) * np.sqrt(counts[enough])
        return int(np.flatnonzero(enough)[margins.argmax()])


@dataclass(frozen=True)
class Budget:
    """Accepts error probabilities up to `threshold`, and nothing if that is `None`."""

    max_risk: float
    confidence_level: float
    threshold: float | None

    @classmethod
    def calibrate(
        cls,
        forecast: Forecast,
        error_probability: np.ndarray,
        wrong: np.ndarray,
        max_risk: float,
        confidence_level: float,
    ) -> Self:
        """The laxest threshold that the calibration data proves. Warns if there is none."""
        counts = np.searchsorted(np.sort(error_probability), forecast.thresholds, side="right")
        errors = np.searchsorted(np.sort(error_probability[wrong]), forecast.thresholds, "right")

        def laxest(risk: float) -> float | None:
            start = forecast.safest(len(wrong), risk, confidence_level)
            passed = special.bdtr(errors, counts, risk)[start:] <= 1 - confidence_level
            run = np.logical_and.accumulate(passed).sum()
            return float(forecast.thresholds[start + run - 1]) if run else None

        threshold = laxest(max_risk)
        if threshold is None:
            feasible = (
                risk for risk in _ROUND_RISKS if risk > max_risk and laxest(risk) is not None
            )
            risk = next(feasible, None)
            other = (
                [", or allow ", Option("max_risk", risk), ", which these support"] if risk else []
            )
            warn(
                "No threshold is proven to keep ",
                Option("max_risk", max_risk),
                " at ",
                Option("confidence_level", confidence_level),
                ", so nothing is accepted. That takes "
                f"{samples_needed(max_risk, confidence_level)} accepted samples without an error, "
                f"or more with errors; there are {len(wrong)} calibration samples with "
                f"{wrong.sum()} errors. Calibrate on more data",
                *other,
                ".",
                stacklevel=4,
            )
        return cls(max_risk, confidence_level, threshold)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        threshold = content["threshold"]
        return cls(
            checks.proportion(content["max_risk"], "max_risk"),
            checks.proportion(content["confidence_level"], "confidence_level"),
            None if threshold is None else float(stored.numbers(threshold, least=0, most=1)),
        )

    def accepts(self, error_probability: np.ndarray) -> np.ndarray:
        return error_probability <= (-1 if self.threshold is None else self.threshold)


def samples_needed(max_risk: float, confidence_level: float) -> int:
    """The fewest accepted predictions that prove the budget, if none of them is wrong."""
    return math.ceil(math.log1p(-confidence_level) / math.log1p(-max_risk))
