"""The rule by which answers are accepted."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.detector import file
from layerknn.detector.guarantees import ClassBudget, Guarantees

# A threshold that no probability is under.
NOTHING = -1.0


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
    threshold: float | None
    class_thresholds: tuple[float, ...] = ()
    miss_thresholds: tuple[float, ...] = ()
    missing: int = 0
    review_share: float | None = None
    softmax_review_share: float | None = None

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

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "asked"}

    @classmethod
    def from_json(cls, content: dict[str, Any], asked: Guarantees) -> Self:
        """Format 1 has only the threshold."""

        def share(value: Any) -> float | None:
            return None if value is None else float(file.numbers(value, least=0, most=1))

        def thresholds(name: str, count: int) -> tuple[float, ...]:
            return tuple(file.numbers(content.get(name, []), count, least=-1, most=2).tolist())

        return cls(
            asked,
            share(content["threshold"]),
            thresholds("class_thresholds", len(parts(asked.class_risk))),
            thresholds("miss_thresholds", len(asked.class_miss)),
            checks.whole_number(content.get("missing", 0), "missing", 0),
            share(content.get("review_share")),
            share(content.get("softmax_review_share")),
        )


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
