"""The guarantees that a user asks for, and the rule by which answers are accepted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from msgspec import Meta

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, Either, Option, some
from layerknn.core.observation import PerInput
from layerknn.core.tasks import task_of
from layerknn.core.wording import flag
from layerknn.detector.schema import Count, Share

ANSWERS = ("model", "corrected")
MAX_CLASS_BUDGETS = 1_000

# How a user names classes: by index or name, alone or as a tuple whose members share the budget.
ClassBudgets = Mapping[Any, float]


class ClassBudget(NamedTuple):
    """One limit for some classes taken together."""

    classes: Annotated[tuple[int, ...], Meta(min_length=1)]
    limit: float


@dataclass(frozen=True)
class Guarantees:
    """The arguments of `Detector.calibrate`, with classes as indices.

    Attributes:
        by_segment: Whether the budgets hold within each segment.
        segment_column: The column that the segments were read from, if they were.
        ask_cost: The price of one call of a second model, in reviews by a person.
    """

    max_risk: float | None = None
    confidence_level: float = 0.9
    answer: str = "model"
    class_risk: tuple[ClassBudget, ...] = ()
    class_miss: tuple[ClassBudget, ...] = ()
    coverage: float | None = None
    coverage_by_class: bool = False
    by_segment: bool = False
    segment_column: str | None = None
    ask_cost: float = 0.02

    def __bool__(self) -> bool:
        return self.budgeted or self.coverage is not None

    @property
    def budgeted(self) -> bool:
        """Whether there is any budget, and so a verdict on each input."""
        return self.max_risk is not None or bool(self.class_risk or self.class_miss)

    @property
    def tightest(self) -> float:
        """The lowest limit of any budget, or 1."""
        return min([self.max_risk or 1.0, *(x.limit for x in self.class_risk + self.class_miss)])

    @property
    def alpha(self) -> float:
        """The chance of a false proof that each guarantee may take, so that all hold together."""
        count = len(self.class_risk) + len(self.class_miss) + (self.max_risk is not None)
        return (1 - self.confidence_level) / max(count + self.coverage_by_class, 1)

    def amended(self, classes: Classes, **given: Any) -> Self:
        """Puts a user's arguments in place of the fields. One that is None changes nothing."""
        changes = {name: value for name, value in given.items() if value is not None}
        for name in ("class_risk", "coverage", "coverage_by_class"):
            if changes.get(name):
                task_of(classes).refuse(Either(name, flag(name)))
        for name in changes.keys() & {"max_risk", "confidence_level", "coverage"}:
            changes[name] = checks.proportion(changes[name], name)
        for name in changes.keys() & {"class_risk", "class_miss"}:
            changes[name] = _class_budgets(changes[name], name, classes)
        if "ask_cost" in changes:
            changes["ask_cost"] = _cost(changes["ask_cost"])
        new = replace(self, **changes)
        checks.choice(new.answer, "answer", ANSWERS)
        if new.coverage_by_class not in (True, False):
            raise ArgumentError(
                f"coverage_by_class must be True or False, not {new.coverage_by_class!r}. The "
                "share goes in coverage."
            )
        if new.coverage_by_class and new.coverage is None:
            raise ArgumentError(
                Either("coverage_by_class", "--coverage-by-class"),
                " needs the share to cover, such as ",
                Option("coverage", 0.95),
                ".",
            )
        if new.by_segment and not new.budgeted:
            raise ArgumentError(
                Either("segment", "--segment"),
                " holds the budgets for each segment, so it needs one, such as ",
                Option("max_risk", 0.05),
                ".",
            )
        column = new.segment_column if new.by_segment else None
        return replace(new, coverage_by_class=bool(new.coverage_by_class), segment_column=column)

    def require_any(self) -> None:
        if not self:
            raise ArgumentError(
                "There is nothing to calibrate. Give ",
                Option("max_risk"),
                ", ",
                Option("coverage"),
                " or both, such as ",
                Option("max_risk", 0.02),
                ".",
            )

    def require_segments(self, segments: np.ndarray) -> None:
        """Refuses labelled data that would silently leave all segments with one budget."""
        if self.by_segment and len(segments) and not any(segments):
            column = f' in a column "{self.segment_column}"' if self.segment_column else ""
            raise ArgumentError(
                f"The budgets are to hold for each segment, but no sample has one{column}. Give "
                "the segments with ",
                Option("segment"),
                ", or hold one budget for all with ",
                Either("segment=False", "--segment none"),
                ".",
            )

    def arguments(self) -> dict[str, Any]:
        """The fields that differ from the defaults, as a user would give them."""
        usual = vars(type(self)())
        found = {name: value for name, value in vars(self).items() if value != usual[name]}
        for name in found.keys() & {"class_risk", "class_miss"}:
            found[name] = {x if len(x) > 1 else x[0]: limit for x, limit in found[name]}
        return found


def _cost(given: Any) -> float:
    if isinstance(given, bool) or not (isinstance(given, Real) and 0 <= float(given) <= 1):
        raise ArgumentError(
            Either("ask_cost", "--ask-cost"),
            " is the price of a call divided by that of a person's review, so it must be from 0 to "
            f"1, such as 0.02, not {given!r:.60}.",
        )
    return float(given)


def _class_budgets(given: Any, name: str, classes: Classes) -> tuple[ClassBudget, ...]:
    argument = Either(name, flag(name))
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{name} must map classes to limits, like {{0: 0.05}}, not {given!r}.")
    if len(given) > MAX_CLASS_BUDGETS:
        raise ArgumentError(
            argument, f" has {len(given):,} budgets, and the limit is {MAX_CLASS_BUDGETS:,}."
        )
    limits: dict[tuple[int, ...], float] = {}
    for key, limit in given.items():
        members = key if isinstance(key, tuple | frozenset) and key else [key]
        group = tuple(sorted({_index(member, argument, classes) for member in members}))
        if group in limits:
            raise ArgumentError(argument, f" names {classes.phrase(group)} twice. Give one limit.")
        limits[group] = checks.proportion(limit, f"{name} of {classes.phrase(group)}")
    return tuple(ClassBudget(*entry) for entry in sorted(limits.items()))


def _index(key: Any, argument: Either, classes: Classes) -> int:
    if (index := classes.parse(key)) is None:
        raise ArgumentError(argument, f": {classes.problem(key)}")
    if index == UNKNOWN:
        raise ArgumentError(argument, f" names {some([key])}, which stands for no class.")
    return index


# A threshold that no probability is under.
NOTHING = -1.0
_Threshold = Annotated[float, Meta(ge=NOTHING, le=2)]


@dataclass(frozen=True, eq=False)
class Scores(PerInput):
    """What the verdicts on n inputs rest on.

    Attributes:
        answer: The label that would be accepted.
        doubt: The probability that it is wrong, or infinity if it must never be accepted.
        misses: For each `class_miss` budget, the probability that the input is of its classes and
            the answer is wrong, (n, budgets). It is `NOTHING` where that is impossible.
        screened: Whether it is ruled out for this proof only.
    """

    answer: np.ndarray
    doubt: np.ndarray
    misses: np.ndarray
    screened: np.ndarray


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

    def is_for(self, asked: Guarantees) -> bool:
        """Whether it has those guarantees, and a threshold for each of their budgets of classes."""
        counts = len(self.class_thresholds), len(self.miss_thresholds)
        wanted = len(parts(asked.class_risk)), len(asked.class_miss)
        return self.asked == asked and counts == wanted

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
        first: The class that was the model's own before the detector had its say.
        unaided: The rating from before a second model's replies, if it has any.
    """

    shares: np.ndarray
    prediction: np.ndarray
    ood_score: np.ndarray
    far: np.ndarray | None
    screened: np.ndarray | None = None
    first: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    unaided: "Rating | None" = None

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
            misses[:, number] = miss_probability(self.shares, answer, group.classes)
        screened = np.zeros(len(answer), bool) if self.screened is None else self.screened
        return Scores(answer, doubt, misses, screened)

    def outline(self, asked: Guarantees) -> np.ndarray:
        """The prediction, its error probability and that of the answer, (n, 3)."""
        doubt = self._error_of(self.scores(asked).answer)
        return np.column_stack([self.prediction, self.error_probability, doubt])

    def set_scores(self) -> np.ndarray:
        """How far each class is from being in a set, from 0 to 1, (n, classes).

        Replies take no part, so that sets keep their coverage without the second model.
        """
        if self.unaided:
            return self.unaided.set_scores()
        scores = 1 - self.shares[:, :-1]
        if self.far is not None:
            scores[np.arange(len(scores)), self.second_opinion] = 0
        return scores

    def true_set_scores(self, truth: np.ndarray) -> np.ndarray:
        """Those of the true classes, (n,)."""
        return self.set_scores()[np.arange(len(truth)), truth.clip(0)]

    def _error_of(self, answer: np.ndarray) -> np.ndarray:
        known = error_probability(self.shares[:, :-1], answer)
        return np.minimum(known + self.shares[:, -1], 1.0)


def error_probability(shares: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """1 − the prediction's share, summed from the other classes so that tiny values survive."""
    others = np.arange(shares.shape[1]) != prediction[:, None]
    return np.minimum(shares.sum(axis=1, where=others), 1.0)


class Clause(NamedTuple):
    """One budget of some guarantees. `kind` is the name of its argument."""

    kind: str
    classes: tuple[int, ...]
    limit: float


def clauses(asked: Guarantees) -> list[Clause]:
    found = [] if asked.max_risk is None else [Clause("max_risk", (), asked.max_risk)]
    kinds = "class_risk", "class_miss"
    return found + [Clause(kind, *group) for kind in kinds for group in getattr(asked, kind)]


def miss_probability(shares: np.ndarray, answer: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    """The chance that each answer misses one of the `classes`, or `NOTHING` where it cannot."""
    others = np.array(classes) != answer[:, None]
    mass = shares[:, list(classes)].sum(axis=1, where=others)
    return np.where(others.any(axis=1), mass, NOTHING)
