"""The rule by which answers are accepted, and the scores that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from layerknn.detector.guarantees import ClassBudget, Guarantees
from layerknn.detector.schema import Count, Share

# A threshold that no probability is under.
NOTHING = -1.0
_Threshold = Annotated[float, Meta(ge=NOTHING, le=2)]


@dataclass(frozen=True, eq=False)
class Scores:
    """What the verdicts on n inputs rest on.

    Attributes:
        answer: The class that would be accepted.
        doubt: The probability that it is wrong, or infinity if it must never be accepted.
        misses: For each `class_miss` budget, the probability that the input is of its classes and
            the answer is wrong, (n, budgets). It is `NOTHING` where that is impossible.
        screened: Whether it is ruled out for this proof only.
    """

    answer: np.ndarray
    doubt: np.ndarray
    misses: np.ndarray
    screened: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(x, f.name) for x in parts]) for f in fields(cls)))


@dataclass(frozen=True)
class Budget:
    """Accepts an answer if each of its `Scores` is within its threshold.

    Attributes:
        threshold: The highest doubt to accept. If it is None, nothing is accepted.
        class_thresholds: What replaces it for each of the `parts` of `asked.class_risk`.
        miss_thresholds: For each of `asked.class_miss`, what `misses` must stay below.
        missing: About how many more calibration samples would prove all that is not proven.
        review_share: The share of the calibration data that is not accepted.
        softmax_review_share: The same under `max_risk` alone, by the model's own confidence.
    """

    asked: Guarantees
    threshold: Share | None
    class_thresholds: tuple[_Threshold, ...] = ()
    miss_thresholds: tuple[_Threshold, ...] = ()
    missing: Count = 0
    review_share: Share | None = None
    softmax_review_share: Share | None = None

    @property
    def max_risk(self) -> float | None:
        return self.asked.max_risk

    @property
    def confidence_level(self) -> float:
        return self.asked.confidence_level

    def accepts(self, scores: Scores) -> np.ndarray:
        if self.threshold is None:
            return np.zeros(len(scores.doubt), bool)
        most = np.full(len(scores.doubt), self.threshold)
        for part, own in zip(parts(self.asked.class_risk), self.class_thresholds, strict=True):
            most[np.isin(scores.answer, part.classes)] = own
        within = (scores.doubt <= most) & (scores.misses < self.miss_thresholds).all(axis=1)
        return within & ~scores.screened


def parts(budgets: Sequence[ClassBudget]) -> list[ClassBudget]:
    """Budgets for disjoint classes that imply `budgets`, whose classes may overlap.

    A group's error rate is a weighted mean of its parts', so each part keeps its strictest limit.
    """
    memberships: dict[int, list[int]] = {}
    for number, budget in enumerate(budgets):
        for index in budget.classes:
            memberships.setdefault(index, []).append(number)
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, numbers in sorted(memberships.items()):
        groups.setdefault(tuple(numbers), []).append(index)
    return [
        ClassBudget(tuple(classes), min(budgets[number].limit for number in numbers))
        for numbers, classes in groups.items()
    ]


@dataclass(frozen=True, eq=False)
class Rating:
    """The detector's view of n inputs.

    Attributes:
        shares: Each class's probability, and last that of `UNKNOWN`, (n, classes + 1).
        prediction: The model's own class.
        far: Which inputs are far from all training data. It is None for a detector of format 1,
            which also lacks the other two rules: that an answer more likely wrong than right is
            never accepted, and that a set is never empty.
        screened: Which inputs a `Screen` rules out, if there is one.
    """

    shares: np.ndarray
    prediction: np.ndarray
    ood_score: np.ndarray
    far: np.ndarray | None
    screened: np.ndarray | None = None

    @cached_property
    def second_opinion(self) -> np.ndarray:
        return self.shares[:, :-1].argmax(axis=1)

    @cached_property
    def error_probability(self) -> np.ndarray:
        return self._error_of(self.prediction)

    def scores(self, asked: Guarantees) -> Scores:
        answer, doubt = self.prediction, self.error_probability
        if asked.answer == "corrected":
            answer, doubt = self.second_opinion, self._error_of(self.second_opinion)
        if self.far is not None:
            doubt = np.where(self.far | (doubt > 0.5), np.inf, doubt)
        misses = np.empty((len(answer), len(asked.class_miss)))
        for number, group in enumerate(asked.class_miss):
            others = np.array(group.classes) != answer[:, None]
            mass = self.shares[:, group.classes].sum(axis=1, where=others)
            misses[:, number] = np.where(others.any(axis=1), mass, NOTHING)
        screened = np.zeros(len(answer), bool) if self.screened is None else self.screened
        return Scores(answer, doubt, misses, screened)

    def set_scores(self) -> np.ndarray:
        """How far each class is from being in a set, from 0 to 1, (n, classes)."""
        scores = 1 - self.shares[:, :-1]
        if self.far is not None:
            scores[np.arange(len(scores)), self.second_opinion] = 0
        return scores

    def _error_of(self, answer: np.ndarray) -> np.ndarray:
        known = error_probability(self.shares[:, :-1], answer)
        return np.minimum(known + self.shares[:, -1], 1.0)


def error_probability(shares: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """1 − the prediction's share, summed from the other classes so that tiny values survive."""
    others = np.arange(shares.shape[1]) != prediction[:, None]
    return np.minimum(shares.sum(axis=1, where=others), 1.0)
