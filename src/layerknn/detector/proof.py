"""Proves error budgets and coverage on calibration data, and words what is left unproven.

Budgets are proved by Learn then Test, with exact binomial tests. Each gets an equal part of
1 − `confidence_level`, and they are proved in this order:

1. `class_miss`. Holding back more inputs never raises a miss rate, so later steps cannot undo it.
2. `class_risk`, for the answers that step 1 lets through.
3. `max_risk`, for the answers that both let through.

Holding inputs back can raise an error rate, and the earlier thresholds come from the same data. So
the range of each earlier threshold is cut into fixed cells, which share the later budget's level.
The later test then counts the errors that the lax end of the cell accepts against the right answers
that its strict end accepts, which proves the budget for every threshold in the cell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import Either, Option
from layerknn.core.tasks import SINGLE, task_of
from layerknn.core.wording import flag
from layerknn.detector.forecast import Forecast, Tally, kept_below, samples_needed
from layerknn.detector.guarantees import NOTHING, Budget, ClassBudget, Guarantees, Scores, parts
from layerknn.detector.schema import Count, Share

_ANYTHING = 2.0
_MISS_EDGES = np.array([0, 1e-9, 1e-8, 1e-7, *np.geomspace(1e-6, 0.5, 28), _ANYTHING])
# The shares of a class's answers at which its cells meet, and the cells' parts of the level. The
# rest of the level is for the case that none of its answers is accepted.
_CLASS_EDGES, _CLASS_PARTS = (0.4, 0.65, 0.85), (0.08, 0.08, 0.14, 0.5)
# Classes that give up to this share of all answers between them cost least with a single cell.
_MINOR, _MINOR_PART = 0.05, 0.6
# Past this many class budgets, the cells cost more than the slack of those classes is worth.
_MANY = 4
_ROUND_RISKS = [digits / 10**power for power in (5, 4, 3, 2) for digits in range(10, 100)]
_LEAST_LEVEL = 1e-300
_MOST_MESSAGES = 5
_MOST_NAMED = 5


@dataclass(frozen=True)
class Shortfall:
    """A budget that is kept only by accepting nothing that it covers.

    Attributes:
        name: `"max_risk"`, `"class_risk"` or `"class_miss"`.
        samples: The size of the calibration data.
        have: How many of those bear on the budget: answers for a risk, true members for a miss.
        more: About how many more of that kind it needs, or None if errors are too common for any.
        errors: The errors among `have`.
        needed: How many it takes without an error.
        feasible: The lowest round limit that this data does prove.
    """

    name: str
    group: ClassBudget
    samples: int
    have: int
    more: int | None
    errors: int = 0
    needed: int = 0
    feasible: float | None = None

    @property
    def missing(self) -> int:
        """About how many more samples of all classes would hold `more` of the right kind."""
        if self.more is None:
            return self.samples
        return math.ceil(self.more * self.samples / max(self.have, 1))

    def message(self, asked: Guarantees, classes: Classes) -> list[object]:
        if self.name == "max_risk":
            return self._overall(asked)
        group = classes.phrase(self.group.classes)
        argument = Either(self.name, flag(self.name))
        start = ["The ", argument, f" of {self.group.limit:g} for {group} is not proven, so "]
        in_all = f", or about {self.missing:,} more samples in all" if self.have else ""
        if self.name == "class_miss":
            held = (
                "only answers of that class are" if len(self.group.classes) == 1 else "nothing is"
            )
            held = held if classes.task == SINGLE else "no answer that could miss it is"
            return [
                *start,
                f"{held} accepted. The calibration data has {self.have:,} samples of it, and "
                f"needs {self.more:,} more{in_all}.",
            ]
        remedy = "Errors are too common for more data to help: allow a higher limit."
        if self.more is not None:
            remedy = f"It needs about {self.more:,} more such answers{in_all}."
        return [
            *start,
            f"none of those answers is accepted. That takes {self.needed:,} answers without an "
            f"error, or more with errors; the calibration data has {self.have:,} with "
            f"{self.errors:,} errors. {remedy}",
        ]

    def _overall(self, asked: Guarantees) -> list[object]:
        amount = "more data" if self.more is None else f"about {self.missing:,} more samples"
        other: list[object] = []
        if self.feasible:
            other = [", or allow ", Option("max_risk", self.feasible), ", which these support"]
        return [
            "No threshold is proven to keep ",
            Option("max_risk", self.group.limit),
            " at ",
            Option("confidence_level", asked.confidence_level),
            f", so nothing is accepted. That takes {self.needed} accepted samples without an "
            f"error, or more with errors; there are {self.samples} calibration samples, of which "
            f"{self.have} could be accepted, with {self.errors} errors. Calibrate on {amount}",
            *other,
            ".",
        ]


@dataclass(frozen=True)
class _Range:
    """A group's candidate thresholds are proven from `least` to `most`, which may be `NOTHING`."""

    group: ClassBudget
    least: float
    most: float


class Proof:
    """One calibration.

    Attributes:
        budget: The laxest rule that is proven.
        shortfalls: The budgets that could be kept only by accepting nothing that they cover.
    """

    def __init__(
        self,
        asked: Guarantees,
        forecast: Forecast,
        scores: Scores,
        truth: np.ndarray,
        classes: Classes,
    ) -> None:
        self._task = task_of(classes)
        self._asked, self._forecast, self._scores = asked, forecast, scores
        self._truth, self._wrong = truth, scores.answer != truth
        self.shortfalls: list[Shortfall] = []
        self._misses = tuple(map(self._prove_miss, range(len(asked.class_miss))))
        groups = parts(asked.class_risk)
        # Groups that overlap may have more parts than there are budgets.
        alpha = asked.alpha * len(asked.class_risk) / max(len(groups), 1)
        ranges = [self._prove_class(group, alpha) for group in groups]
        threshold: float | None = 1.0
        coupled: dict[_Range, bool] = {}
        if (limit := asked.max_risk) is not None and (
            sum(len(x.classes) for x in groups if x.limit <= limit) < classes.count
        ):
            coupled = self._coupled(ranges, limit)
            threshold = self._prove_all(ranges, coupled, limit)
        own = [
            min(max(threshold or 0.0, x.least), x.most) if x in coupled else x.most for x in ranges
        ]
        missing = max((x.missing for x in self.shortfalls), default=0)
        budget = Budget(asked, threshold, tuple(own), self._misses, missing)
        self.budget = replace(budget, review_share=float(1 - budget.accepts(scores).mean()))

    @staticmethod
    def after_misses(asked: Guarantees) -> float:
        """The least level that step 1 leaves to a later budget."""
        return max(asked.alpha * (len(_MISS_EDGES) - 1.0) ** -len(asked.class_miss), _LEAST_LEVEL)

    def _prove_miss(self, number: int) -> float:
        group, alpha = self._asked.class_miss[number], self._asked.alpha
        missed = self._task.misses(self._truth, self._scores.answer, group.classes)
        exposed = missed & np.isfinite(self._scores.doubt)
        misses = np.where(exposed, self._scores.misses[:, number], _ANYTHING)
        misses = misses[self._task.has(self._truth, group.classes)]
        if (threshold := kept_below(misses, group.limit, alpha)) is not None:
            return threshold
        more = samples_needed(group.limit, alpha) - len(misses)
        self.shortfalls.append(Shortfall("class_miss", group, len(self._truth), len(misses), more))
        return 0.0

    def _prove_class(self, group: ClassBudget, alpha: float) -> _Range:
        counted, part = self._let_through(group.classes)
        ladder, alpha = self._forecast.ladder_of(group.classes), max(alpha * part, _LEAST_LEVEL)
        tested = ladder.thresholds
        if (overall := self._asked.max_risk) is None:
            start = ladder.safest(counted.sum(), group.limit, alpha)
        else:
            # Step 3 needs a start that this data has not chosen, and best one under its threshold.
            samples = len(self._truth) * self._forecast.share_of(group.classes)
            whole = self._forecast.ladder
            most = whole.thresholds[whole.risks <= overall / 2].max(initial=0)
            start = ladder.safest(max(samples - 2 * samples**0.5, 0), group.limit, alpha, most)
            # The group may end up with the overall threshold. A risk need not rise steadily, so the
            # tests on either side of that would not prove it.
            tested = np.union1d(tested, whole.thresholds)
        least = float(ladder.thresholds[start])
        tally = Tally.of(tested, self._scores.doubt[counted], self._wrong[counted])
        if (last := tally.laxest(int(tested.searchsorted(least)), group.limit, alpha)) is None:
            self._fall_short("class_risk", group, tally, alpha)
        return _Range(group, least, NOTHING if last is None else float(tested[last]))

    def _coupled(self, ranges: list[_Range], limit: float) -> dict[_Range, bool]:
        """The groups that take part in step 3, and whether each is minor.

        One whose own limit is no higher cannot break the overall budget, so it may be left out.
        """
        shares = [self._forecast.share_of(x.group.classes) for x in ranges]
        order, spent = np.argsort(shares, kind="stable"), np.sort(shares).cumsum()
        minor = {ranges[x]: bool(total <= _MINOR) for x, total in zip(order, spent, strict=True)}
        many = len(ranges) > _MANY
        return {x: y for x, y in minor.items() if x.group.limit > limit or not (y or many)}

    def _prove_all(
        self, ranges: list[_Range], coupled: dict[_Range, bool], limit: float
    ) -> float | None:
        counted, weight = self._let_through(None)
        doubt, ladder = np.where(counted, self._scores.doubt, np.inf), self._forecast.ladder
        for proven in ranges:
            strict, lax, part = NOTHING, NOTHING, 1.0
            if proven in coupled:
                strict, lax, part = self._cell(proven, minor=coupled[proven])
            own = np.isin(self._scores.answer, proven.group.classes)
            doubt[own & (doubt > np.where(self._wrong, lax, strict))] = np.inf
            # However strict the overall threshold is, a group's stays within its proven range.
            doubt[own & (doubt <= proven.least)] = 0
            weight *= part
        alpha, samples = max(self._asked.alpha * weight, _LEAST_LEVEL), np.isfinite(doubt).sum()
        samples += (np.isfinite(self._scores.doubt) & self._scores.screened).sum()
        tally = Tally.of(ladder.thresholds, doubt, self._wrong)

        def laxest(risk: float) -> int | None:
            return tally.laxest(ladder.safest(samples, risk, alpha), risk, alpha)

        if (last := laxest(limit)) is not None:
            return float(ladder.thresholds[last])
        feasible = (risk for risk in _ROUND_RISKS if risk > limit and laxest(risk) is not None)
        other = None if ranges else next(feasible, None)
        self._fall_short("max_risk", ClassBudget((), limit), tally, alpha, other)
        return None

    def _let_through(self, classes: tuple[int, ...] | None) -> tuple[np.ndarray, float]:
        """The answers of `classes` that count after step 1, and their cells' part of the level."""
        scores = self._scores
        counted, part = np.isfinite(scores.doubt) & ~scores.screened, 1.0
        if classes is not None:
            counted &= np.isin(scores.answer, classes)
        rules = zip(self._asked.class_miss, scores.misses.T, self._misses, strict=True)
        for group, misses, threshold in rules:
            if len(group.classes) > 1 or classes != group.classes:  # Else none can be a miss.
                cell = np.searchsorted(_MISS_EDGES[:-1], threshold, "right")
                counted &= misses < np.where(self._wrong, _MISS_EDGES[cell], _MISS_EDGES[cell - 1])
                part /= len(_MISS_EDGES) - 1
        return counted, part

    def _cell(self, proven: _Range, minor: bool) -> tuple[float, float, float]:
        """The strict and lax end of the cell of `proven.most`, and its part of the level."""
        weights = (_MINOR_PART,) if minor else _CLASS_PARTS
        if proven.most == NOTHING:
            return NOTHING, NOTHING, 1 - sum(weights)
        ladder = self._forecast.ladder_of(proven.group.classes)
        inner = ladder.thresholds[np.searchsorted(ladder.accepted, () if minor else _CLASS_EDGES)]
        edges = np.maximum([0, *inner, _ANYTHING], proven.least)
        cell = int(np.searchsorted(edges, proven.most, "right"))
        return edges[cell - 1], edges[cell], weights[cell - 1]

    def _fall_short(
        self, name: str, group: ClassBudget, tally: Tally, alpha: float, other: float | None = None
    ) -> None:
        have, needed = int(tally.counts[-1]), samples_needed(group.limit, alpha)
        more = tally.lacking(group.limit, alpha)
        errors = int(tally.errors[-1])
        self.shortfalls.append(
            Shortfall(name, group, len(self._truth), have, more, errors, needed, other)
        )


def shortfall_warnings(
    shortfalls: Sequence[Shortfall], asked: Guarantees, classes: Classes
) -> list[list[object]]:
    """The parts of a warning for each, or for the gravest few of many."""
    ordered = sorted(shortfalls, key=lambda x: (x.name != "max_risk", x.name, -x.missing))
    warnings = [x.message(asked, classes) for x in ordered[:_MOST_MESSAGES]]
    if rest := ordered[_MOST_MESSAGES:]:
        warnings.append(
            [
                f"{len(rest):,} more class budgets are not proven, and need up to about "
                f"{max(x.missing for x in rest):,} more samples in all. Classes that share one "
                "budget need fewer."
            ]
        )
    return warnings


@dataclass(frozen=True)
class Coverage:
    """Split conformal prediction: a set holds every class whose score is at most its threshold.

    Attributes:
        threshold: One for all classes, or one for each.
        missing: About how many more calibration samples it takes for no class to be in every set.
        absent: Classes that are in every set, since the calibration data was drawn without them.
    """

    coverage: float
    threshold: Share | tuple[Share, ...]
    missing: Annotated[int, Meta(ge=0, le=10**18)] = 0
    absent: tuple[Count, ...] = ()

    @classmethod
    def overall(
        cls, scores: np.ndarray, truth: np.ndarray, coverage: float
    ) -> tuple[Self, list[object]]:
        """Takes the ⌈(n + 1) · coverage⌉-th smallest of the true classes' n scores.

        No set holds an input of no known class, so that counts as uncovered. The second result is
        a warning, unless it is empty.
        """
        # In floating point 100 × 0.55 is above 55, and its ceiling would be one rank too high.
        exact = Fraction(str(coverage))
        known = np.sort(scores[truth != UNKNOWN])
        rank, warning = math.ceil((len(scores) + 1) * exact), []
        if len(known) < rank <= len(scores):
            warning = [
                f"{len(scores) - len(known):,} of the {len(scores):,} calibration samples are of "
                "no known class, which no set can hold. So ",
                Option("coverage", coverage),
                " holds only among inputs of the known classes. ",
            ]
            rank = math.ceil((len(known) + 1) * exact)
        if rank <= len(known):
            return cls(coverage, float(known[rank - 1])), warning
        needed = math.ceil(exact / (1 - exact))
        return cls(coverage, 1.0, max(needed - len(known), 1)), [
            *warning,
            f"A coverage of {coverage:g} needs at least {needed} calibration samples and there are "
            f"{len(known)}, so every prediction set holds all classes. Calibrate on more data or "
            "lower the coverage.",
        ]

    @classmethod
    def of_each_class(
        cls, scores: np.ndarray, truth: np.ndarray, asked: Guarantees, classes: Classes
    ) -> tuple[Self, list[object]]:
        """Thresholds that cover all classes at once, except with the probability `asked.alpha`."""
        assert asked.coverage is not None
        # Given their numbers, the classes' samples are independent.
        limit, alpha = 1 - asked.coverage, -math.expm1(math.log1p(-asked.alpha) / classes.count)
        counts = np.bincount(truth[truth >= 0], minlength=classes.count)
        lacking = samples_needed(limit, alpha) - counts
        thresholds = np.ones(classes.count)
        for index in np.flatnonzero(lacking <= 0):
            found = kept_below(-scores[truth == index], limit, alpha)
            thresholds[index] = 1 if found is None else abs(found)
        short = np.flatnonzero(lacking > 0)
        missing = (lacking[short] * len(truth) / counts[short].clip(1)).max(initial=0)
        rule = cls(asked.coverage, tuple(thresholds.tolist()), math.ceil(missing))
        if not len(short):
            return rule, []
        short = short[np.argsort(counts[short], kind="stable")]
        needs = [f"{classes.phrase([x])} needs {lacking[x]} more" for x in short.tolist()]
        if (rest := len(needs) - _MOST_NAMED) > 0:
            needs[_MOST_NAMED:] = [f"and {rest:,} others need no more than those"]
        return rule, [
            f"A coverage of {asked.coverage:g} for each class takes {samples_needed(limit, alpha)} "
            f"calibration samples of each. A class with too few is in every set: "
            f"{', '.join(needs)}."
        ]

    def sets(self, scores: np.ndarray) -> np.ndarray:
        """Which classes are in each input's set, from every class's score, (n, classes)."""
        sets = scores <= self.threshold
        sets[:, list(self.absent)] = True
        return sets
