"""Turns rated calibration data into the rules behind `accepted` and `prediction_set`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from layerknn.core.classes import Classes
from layerknn.core.errors import warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import NO_MODEL
from layerknn.core.tasks import Task, task_of
from layerknn.detector.drift import DriftReference, DriftSignals
from layerknn.detector.forecast import (
    Forecast,
    Ladder,
    ReviewCurve,
    samples_needed,
    softmax_review_share,
    softmax_tally,
)
from layerknn.detector.guarantees import (
    Budget,
    Guarantees,
    Rating,
    Scores,
    parts,
)
from layerknn.detector.ood import Novelty
from layerknn.detector.proof import Coverage, Proof, shortfall_warnings

_SIZES = np.unique(np.geomspace(1, 10**7, 200).astype(int))
# The error count that nine samples in ten stay under lies this many deviations above the mean.
_LIKELY = 1.28


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """Labelled inputs, reduced to the few numbers for each that calibration needs.

    Attributes:
        truth: A label or `UNKNOWN`.
        set_scores: Those of the true classes.
        confidence: The model's own, or NaN where there is no model.
        leading: The class that drift counts, where that is not the `prediction`.
    """

    asked: Guarantees
    classes: int
    scores: Scores
    truth: np.ndarray
    set_scores: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    error_probability: np.ndarray
    ood_score: np.ndarray
    leading: np.ndarray | None = None
    task: Task | None = None

    @classmethod
    def of(
        cls,
        blocks: Iterable[tuple[Observation, Rating]],
        each: Sequence[Guarantees],
    ) -> list[Self]:
        """Makes one for `each` set of guarantees, from a single pass over the inputs."""
        scores, columns = [], []
        for observation, rating in blocks:
            outputs, truth = observation.outputs, observation.truth
            own = rating.true_set_scores(truth)
            found = (
                observation.prediction,
                np.where(outputs.kind == NO_MODEL, np.nan, observation.confidence),
                rating.error_probability,
                rating.ood_score,
                observation.leading,
            )
            columns.append((truth, own, *found))
            scores.append([rating.scores(asked) for asked in each])
        truth, *rest = map(np.concatenate, zip(*columns, strict=True))
        joined = zip(each, map(Scores.joined, zip(*scores, strict=True)), strict=True)
        count, task = observation.class_count, task_of(observation.table._classes)
        return [cls(asked, count, x, truth, *rest, task=task) for asked, x in joined]  # type: ignore[misc, arg-type]

    def budget(self, forecast: Forecast, classes: Classes) -> tuple[Budget, ReviewCurve]:
        """Proves the budgets, and warns of those that these inputs do not prove."""
        asked, alpha = self.asked, 1 - self.asked.confidence_level
        proof = Proof(asked, forecast, self.scores, self.truth, self.classes, self.task)
        for message in shortfall_warnings(proof.shortfalls, asked, classes):
            warn(*message)
        budget = proof.budget
        softmax = None
        if not np.isnan(self.confidence).any():
            softmax = softmax_tally(self.confidence, self.prediction != self.truth)
        if softmax and asked.max_risk is not None:
            share = softmax_review_share(softmax, asked.max_risk, alpha)
            budget = replace(budget, softmax_review_share=share)
        return budget, ReviewCurve.measured(forecast, self.scores, self.truth, softmax, alpha)

    def coverage(self, classes: Classes) -> Coverage:
        """Finds the thresholds of the sets, and warns where there are too few inputs."""
        assert self.asked.coverage is not None
        scores, truth, asked = self.set_scores, self.truth, self.asked
        if asked.coverage_by_class:
            rule, message = Coverage.of_each_class(scores, truth, asked, classes)
        else:
            rule, message = Coverage.overall(scores, truth, self.asked.coverage)
        if message:
            warn(*message)
        return rule

    def drift(self, table: NeighborTable, ood: Novelty) -> DriftReference:
        leading = self.prediction if self.leading is None else self.leading
        scores = leading, self.error_probability, ood.p_value(self.ood_score)
        return DriftReference.of(DriftSignals.of(table, *scores), self.classes)


def needed(asked: Guarantees, forecast: Forecast, classes: int, least_share: float) -> int:
    """About how many calibration samples make a proof of `asked` likely, by the forecast.

    A class that the forecast lacks is taken to have `least_share` of the inputs.
    """

    def share(group: Iterable[int]) -> float:
        return max(forecast.share_of(list(group)), least_share)

    alpha, sizes = asked.alpha, [1.0]
    for group in asked.class_miss:
        sizes.append(_likely(samples_needed(group.limit, alpha)) / share(group.classes))
    alpha = Proof.after_misses(asked)
    for group in parts(asked.class_risk):
        ladder = forecast.ladder_of(group.classes)
        sizes.append(_answers_needed(ladder, group.limit, alpha) / share(group.classes))
    if asked.max_risk is not None:
        alpha = max(alpha * 0.5 ** len(asked.class_risk), 1e-300)
        answers = _answers_needed(forecast.ladder, asked.max_risk, alpha)
        sizes.append(answers / max(forecast.weights.sum(), least_share))
    if asked.coverage is not None:
        sizes.append(asked.coverage / (1 - asked.coverage))
        if asked.coverage_by_class:
            rarest = np.bincount(forecast.answers, forecast.weights, classes).min()
            each = samples_needed(1 - asked.coverage, asked.alpha / classes)
            sizes.append(_likely(each) / max(rarest, least_share))
    return min(math.ceil(max(sizes)), int(_SIZES[-1]))


def _likely(count: float) -> float:
    """The mean at which a random count is likely to reach `count`."""
    return count + _LIKELY * math.sqrt(count)


def _answers_needed(ladder: Ladder, limit: float, alpha: float) -> int:
    rungs = np.linspace(0, len(ladder.risks) - 1, 25).astype(int)
    counts = np.outer(_SIZES, ladder.accepted[rungs]).astype(int)
    errors = counts * ladder.risks[rungs]
    errors = np.minimum((errors + _LIKELY * np.sqrt(errors)).round(), counts)
    enough = (scipy.special.bdtr(errors, counts, limit) <= alpha).any(axis=1)
    return int(_SIZES[enough.argmax() if enough.any() else -1])
