"""Turns rated calibration data into the rules behind `accepted` and `prediction_set`."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from layerknn.core.classes import Classes
from layerknn.core.errors import some, warn
from layerknn.core.keys import by_key
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import NO_MODEL
from layerknn.detector.drift_reference import DriftReference, DriftSignals
from layerknn.detector.forecast import (
    Forecast,
    Ladder,
    ReviewCurve,
    samples_needed,
    softmax_review_share,
    softmax_tally,
)
from layerknn.detector.guarantees import Budget, Guarantees, Rating, Scores, parts
from layerknn.detector.ood import Novelty
from layerknn.detector.proof import Coverage, Proof, shortfall_warnings

_SIZES = np.unique(np.geomspace(1, 10**7, 200).astype(int))
# The error count that nine samples in ten stay under lies this many deviations above the mean.
_LIKELY = 1.28
# The key of the budget that small segments, new ones and inputs without a segment share.
REST = ""
# One in so many of a group's samples go to its forecast, up to a number that is plenty.
_FORECASTING, _MOST_FORECASTING = 8, 1_000


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """Labelled inputs, reduced to the few numbers for each that calibration needs.

    Attributes:
        truth: A label or `UNKNOWN`.
        set_scores: Those of the true classes.
        confidence: The model's own, or NaN where there is no model.
        leading: The class that drift counts.
    """

    asked: Guarantees
    classes: Classes
    scores: Scores
    truth: np.ndarray
    set_scores: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    error_probability: np.ndarray
    ood_score: np.ndarray
    leading: np.ndarray

    @classmethod
    def of(
        cls,
        blocks: Iterable[tuple[Observation, Rating]],
        each: Sequence[Guarantees],
        classes: Classes,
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
        return [cls(asked, classes, x, truth, *rest) for asked, x in joined]

    def budget(self, forecast: Forecast) -> tuple[Budget, ReviewCurve]:
        """Proves the budgets, and warns of those that these inputs do not prove."""
        asked, alpha = self.asked, 1 - self.asked.confidence_level
        proof = Proof(asked, forecast, self.scores, self.truth, self.classes)
        for message in shortfall_warnings(proof.shortfalls, asked, self.classes):
            warn(*message)
        budget = proof.budget
        softmax = None
        if not np.isnan(self.confidence).any():
            softmax = softmax_tally(self.confidence, self.prediction != self.truth)
        if softmax and asked.max_risk is not None:
            share = softmax_review_share(softmax, asked.max_risk, alpha)
            budget = replace(budget, softmax_review_share=share)
        return budget, ReviewCurve.measured(forecast, self.scores, self.truth, softmax, alpha)

    def coverage(self) -> Coverage:
        """Finds the thresholds of the sets, and warns where there are too few inputs."""
        assert self.asked.coverage is not None
        scores, truth, asked = self.set_scores, self.truth, self.asked
        if asked.coverage_by_class:
            rule, message = Coverage.of_each_class(scores, truth, asked, self.classes)
        else:
            rule, message = Coverage.overall(scores, truth, self.asked.coverage)
        if message:
            warn(*message)
        return rule

    def drift(self, table: NeighborTable, ood: Novelty) -> DriftReference:
        scores = self.leading, self.error_probability, ood.p_value(self.ood_score)
        return DriftReference.of(DriftSignals.of(table, *scores), self.classes.count)


def _samples_to_prove(
    asked: Guarantees, forecast: Forecast, classes: int, least_share: float
) -> int:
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


@dataclass(frozen=True, eq=False)
class Grouping:
    """Calibration samples in the groups that are each held to the budgets.

    Each large segment is a group, and all other samples are one. Each group is proved on its own
    samples, with an equal part of 1 − `confidence_level`, so all hold together. The error rate of
    all inputs is a weighted mean of the groups', so it is within the budget too. The groups follow
    from their counts and the forecast alone. Given those counts, a group's samples are still
    independent draws from it, which is all that its proof needs.

    A proof starts at the threshold that a forecast finds safest. That of all inputs may be one
    under which a segment has no input at all, so a few of each group's samples make its own
    forecast instead. Their labels are not used, and they take no part in the proof.

    Attributes:
        rows: Those of each large segment, the largest first, and any others under `REST`.
        small: The segments among those others.
        needed: How many samples a further segment would take.
    """

    rows: dict[str, np.ndarray]
    small: tuple[str, ...]
    needed: int

    @classmethod
    def of(cls, segments: np.ndarray, asked: Guarantees, forecast: Forecast, classes: int) -> Self:
        """A segment is large if its count makes a proof likely, beside all the larger ones."""
        members = rows_by_segment(segments)
        names = sorted(members.keys() - {REST}, key=lambda x: (-len(members[x]), x))

        def needed(large: int) -> int:
            each = _for_one_of(asked, min(large + 1, len(members)))
            proving = _samples_to_prove(each, forecast, classes, 0.5 / len(segments))
            return proving + min(proving // (_FORECASTING - 1), _MOST_FORECASTING)

        def is_small(place: int) -> bool:
            return len(members[names[place]]) < needed(place + 1)

        count = bisect_left(range(len(names)), True, key=is_small)
        rows = {name: members[name] for name in names[:count]}
        if others := [x for name, x in members.items() if name not in rows]:
            rows[REST] = np.concatenate(others)
        return cls(rows, tuple(names[count:]), needed(count + 1))

    def budgets(self, data: CalibrationData, forecast: Forecast) -> dict[str, Budget]:
        """Each group's rule, or none if no segment is large. Warns of what is not proven."""
        if self.rows.keys() == {REST}:
            warn(
                "No segment is large enough for a budget of its own, so they all share one. That "
                f"takes about {self.needed:,} calibration samples of a segment."
            )
            return {}
        each, budgets = _for_one_of(data.asked, len(self.rows)), {}
        random = np.random.default_rng(0)
        for name, members in self.rows.items():
            count = min(len(members) // _FORECASTING, _MOST_FORECASTING)
            first, rows = np.split(random.permutation(members), [count])
            own = Forecast.of(data.scores[first]) if count else forecast
            proof = Proof(each, own, data.scores[rows], data.truth[rows], data.classes)
            budgets[name] = replace(proof.budget, asked=data.asked)
        if short := [name for name, budget in budgets.items() if budget.missing]:
            warn(
                f"Not every budget is proven for {segment_phrase(short)}, so the answers that it "
                "covers are not accepted there. The model may err too often in a segment. "
                "Otherwise, calibrate on up to about "
                f"{max(budgets[x].missing for x in short):,} more samples of each."
            )
        return budgets

    def overall(self, pooled: Budget, budgets: dict[str, Budget]) -> Budget:
        """The rule of all data together, with the figures of the `budgets` that replace it."""
        counts = np.array([len(self.rows[name]) for name in budgets])
        shares = np.array([x.review_share for x in budgets.values()], float)
        missing = np.array([x.missing for x in budgets.values()]) * counts.sum() / counts
        share = float(np.average(shares, weights=counts).clip(0, 1))
        # Softmax has not been held to each segment, so its share is no rival to this one.
        return replace(
            pooled, missing=round(missing.max()), review_share=share, softmax_review_share=None
        )


def rows_by_segment(segments: np.ndarray) -> dict[str, np.ndarray]:
    """The positions of each segment's inputs, in the order in which the segments first occur."""
    return dict(sorted(by_key(segments), key=lambda group: group[1][0]))


def segment_phrase(names: Sequence[str], most: int = 5) -> str:
    """Some groups for a message, such as: the segment "acme", and the small or new segments."""
    own = [name for name in names if name != REST]
    words = [f"the segment{'s' * (len(own) > 1)} {some(own, most)}"] if own else []
    return ", and ".join(words + ["the small or new segments"] * (REST in names))


def _for_one_of(asked: Guarantees, groups: int) -> Guarantees:
    return replace(asked, confidence_level=1 - (1 - asked.confidence_level) / groups)
