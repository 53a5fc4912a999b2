"""Proves error budgets on calibration data: Learn then Test, with exact binomial tests.

Each budget gets an equal part of 1 − `confidence_level`, and they are proved in this order:

1. `class_miss`. Holding back more inputs never raises a miss rate, so later steps cannot undo it.
2. `class_risk`, for the answers that step 1 lets through.
3. `max_risk`, for the answers that both let through.

Holding inputs back can raise an error rate, and the earlier thresholds come from the same data. So
the range of each earlier threshold is cut into fixed cells, which share the later budget's level.
The later test then counts the errors that the lax end of the cell accepts against the right answers
that its strict end accepts, which proves the budget for every threshold in the cell.
"""

from dataclasses import dataclass, replace

import numpy as np

from layerknn.detector.binomial import Tally, kept_below
from layerknn.detector.budget import NOTHING, Budget, Scores, parts
from layerknn.detector.forecast import Forecast, samples_needed
from layerknn.detector.guarantees import UNANSWERED, ClassBudget, Guarantees
from layerknn.detector.shortfalls import Shortfall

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


@dataclass(frozen=True)
class _Range:
    """A group's thresholds are proven from `least` to `most`, which may be `NOTHING`."""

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
        classes: int,
    ) -> None:
        """An input whose `truth` is `UNANSWERED` is taken for whatever is worst for each budget."""
        self._asked, self._forecast, self._scores = asked, forecast, scores
        self._truth, self._wrong = truth, scores.answer != truth
        self.shortfalls: list[Shortfall] = []
        self._misses = tuple(map(self._prove_miss, range(len(asked.class_miss))))
        groups = parts(asked.class_risk)
        # Groups that overlap may have more parts than there are budgets.
        level = asked.level * len(asked.class_risk) / max(len(groups), 1)
        ranges = [self._prove_class(group, level) for group in groups]
        threshold: float | None = 1.0
        coupled: dict[_Range, bool] = {}
        if (limit := asked.max_risk) is not None and (
            sum(len(x.classes) for x in groups if x.limit <= limit) < classes
        ):
            coupled = self._coupled(ranges, limit)
            threshold = self._prove_all(ranges, coupled, limit)
        own = [
            min(max(threshold or 0, x.least), x.most) if x in coupled else x.most for x in ranges
        ]
        missing = max((x.missing for x in self.shortfalls), default=0)
        budget = Budget(asked, threshold, tuple(own), self._misses, missing)
        self.budget = replace(budget, review_share=float(1 - budget.accepts(scores).mean()))

    @staticmethod
    def after_misses(asked: Guarantees) -> float:
        """The least level that step 1 leaves to a later budget."""
        return max(asked.level * (len(_MISS_EDGES) - 1.0) ** -len(asked.class_miss), _LEAST_LEVEL)

    def _prove_miss(self, number: int) -> float:
        group, level = self._asked.class_miss[number], self._asked.level
        exposed = self._wrong & np.isfinite(self._scores.doubt)
        misses = np.where(exposed, self._scores.misses[:, number], _ANYTHING)
        possible = misses[(self._truth == UNANSWERED) & (misses != NOTHING)]
        misses = misses[np.isin(self._truth, group.classes)]
        if (threshold := kept_below(misses, possible, group.limit, level)) is not None:
            return threshold
        more = samples_needed(group.limit, level) - len(misses)
        self.shortfalls.append(Shortfall("class_miss", group, len(self._truth), len(misses), more))
        return 0.0

    def _prove_class(self, group: ClassBudget, level: float) -> _Range:
        counted, part = self._let_through(group.classes)
        ladder, level = self._forecast.ladder_of(group.classes), max(level * part, _LEAST_LEVEL)
        tally = Tally.of(ladder.thresholds, self._scores.doubt[counted], self._wrong[counted])
        if (overall := self._asked.max_risk) is None:
            start = ladder.safest(counted.sum(), group.limit, level)
        else:
            # Step 3 needs a start that this data has not chosen, and best one under its threshold.
            samples = len(self._truth) * self._forecast.share_of(group.classes)
            whole = self._forecast.ladder
            most = whole.thresholds[whole.risks <= overall / 2].max(initial=0)
            start = ladder.safest(max(samples - 2 * samples**0.5, 0), group.limit, level, most)
        if (last := tally.laxest(start, group.limit, level)) is None:
            self._fall_short("class_risk", group, tally, level)
        most = NOTHING if last is None else float(ladder.thresholds[last])
        return _Range(group, float(ladder.thresholds[start]), most)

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
        level, samples = max(self._asked.level * weight, _LEAST_LEVEL), np.isfinite(doubt).sum()
        samples += (np.isfinite(self._scores.doubt) & self._scores.screened).sum()
        tally = Tally.of(ladder.thresholds, doubt, self._wrong)

        def laxest(risk: float) -> int | None:
            return tally.laxest(ladder.safest(samples, risk, level), risk, level)

        if (last := laxest(limit)) is not None:
            return float(ladder.thresholds[last])
        feasible = (risk for risk in _ROUND_RISKS if risk > limit and laxest(risk) is not None)
        other = None if ranges else next(feasible, None)
        self._fall_short("max_risk", ClassBudget((), limit), tally, level, other)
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
        self, name: str, group: ClassBudget, tally: Tally, level: float, other: float | None = None
    ) -> None:
        have, needed = int(tally.counts[-1]), samples_needed(group.limit, level)
        more = tally.lacking(group.limit, level)
        errors = int(tally.errors[-1])
        self.shortfalls.append(
            Shortfall(name, group, len(self._truth), have, more, errors, needed, other)
        )
