"""Whether random labels prove that each of a detector's budgets is kept, or that it is broken.

Reviewers skip the hard cases, so a spot check without an answer counts against whichever verdict is
being proved: as an error for "kept", and as right for "broken".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from scipy import special

from layerknn.core.classes import Classes
from layerknn.detector.guarantees import Guarantees
from layerknn.status.changepoints import FALSE_ALARM_RATE, Onset, edges_of, onset, starts
from layerknn.status.rates import Verdicts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN, BudgetStatus

# The error rates that are bet on, as their odds over those of the budget.
WORSE = np.array([1.3, 1.7, 2.5, 4, 8, 20, 100])
BETTER = np.array([0.1, 0.35, 0.55, 0.7, 0.82, 0.92])
# "Kept" is withheld while recent errors have a p-value under this.
SUSPICIOUS = 0.02


@dataclass(frozen=True, eq=False)
class Trials:
    """The spot checks that bear on a budget, in their order, and which of them count as errors.

    `positions` are those among the records, and `weights` how many inputs each stands for.
    """

    positions: np.ndarray
    calls: np.ndarray
    weights: np.ndarray
    errors: np.ndarray

    def between(self, first: int, last: float = math.inf) -> "Trials":
        rows = (self.positions >= first) & (self.positions < last)
        return Trials(self.positions[rows], self.calls[rows], self.weights[rows], self.errors[rows])


@dataclass(frozen=True, eq=False)
class BudgetTest:
    """A budget, with the spot checks that bear on it if unanswered ones go well, and if not.

    `broken_alpha` and `kept_alpha` are the chances of calling it so when it is not.
    """

    kind: str
    classes: tuple[int, ...]
    limit: float
    broken_alpha: float
    kept_alpha: float
    at_best: Trials
    at_worst: Trials
    answered: Trials

    def broken_from(self, start: int, end: int, first: int = 0) -> Onset | None:
        """By the inputs from `start` to `end`. `first` is as for the function."""
        return broken_from(self.at_best.between(start, end), self.limit, self.broken_alpha, first)

    def kept(self, start: int, end: int) -> bool:
        return kept(self.at_worst.between(start, end), self.limit, self.kept_alpha)

    def of_batch(self) -> str:
        return batch_verdict(self.answered.errors, self.limit, self.broken_alpha, self.kept_alpha)

    def status(
        self, verdict: str, classes: Classes, start: int = 0, since: datetime | None = None
    ) -> BudgetStatus:
        """With the counts from the position `start` on."""
        errors, worst = self.answered.between(start).errors, self.at_worst.between(start).errors
        names = tuple(map(classes.name, self.classes))
        counts = int(errors.sum()), len(errors), len(worst) - len(errors)
        return BudgetStatus(self.kind, names, self.limit, verdict, *counts, since)


def budget_tests(guarantees: Guarantees, verdicts: Verdicts) -> list[BudgetTest]:
    """A test for each budget. They share the false alarms, and "kept" takes them all."""
    budgets: list[tuple[str, tuple[int, ...], float]] = []
    if guarantees.max_risk is not None:
        budgets.append(("max_risk", (), guarantees.max_risk))
    for kind in ("class_risk", "class_miss"):
        budgets += [(kind, x.classes, x.limit) for x in getattr(guarantees, kind)]
    positions = np.flatnonzero(verdicts.spot)
    spot = verdicts[positions]
    answered, accepted, weights = spot.answered, spot.accepted, 1 / spot.chance
    wrong = accepted & answered & (spot.answer != spot.label)

    def trials(rows: np.ndarray, errors: np.ndarray) -> Trials:
        return Trials(positions[rows], spot.call[rows], weights[rows], errors[rows])

    found = []
    for kind, classes, limit in budgets:
        given = np.isin(spot.answer, classes) | (kind == "max_risk")
        best = worst = accepted & given
        if kind == "class_miss":
            # An input without an answer may or may not be of these classes.
            members = np.isin(spot.label, classes)
            best, worst = members | ~answered & (given | ~accepted), members | ~answered & accepted
        alphas = FALSE_ALARM_RATE / len(budgets), 1 - guarantees.confidence_level
        sides = (best, wrong), (worst, wrong | ~answered), (best & answered, wrong)
        at_best, at_worst, known = (trials(*side) for side in sides)
        found.append(BudgetTest(kind, classes, limit, *alphas, at_best, at_worst, known))
    return found


def together(found: Sequence[str]) -> str:
    """The verdict on several budgets."""
    if BROKEN in found:
        return BROKEN
    return KEPT if set(found) == {KEPT} else UNPROVEN


def batch_verdict(errors: np.ndarray, limit: float, broken_alpha: float, kept_alpha: float) -> str:
    """By exact binomial tests, which err with the chances `broken_alpha` and `kept_alpha`."""
    if not len(errors):
        return UNPROVEN
    if too_many(errors.sum(), len(errors), limit) <= broken_alpha:
        return BROKEN
    return KEPT if special.bdtr(errors.sum(), len(errors), limit) <= kept_alpha else UNPROVEN


def broken_from(trials: Trials, limit: float, broken_alpha: float, first: int = 0) -> Onset | None:
    """Since when the error rate has been over `limit`, if it is proved to be.

    Evidence from before the position `first` counts only if the later errors are too many as well.
    """
    if not len(trials.errors):
        return None
    grid, positions, weights, errors, sizes = windows(trials)
    evidence = weights * _evidence(errors, sizes, limit, WORSE)
    later = trials.between(first).errors
    if too_many(later.sum(), len(later), limit) > SUSPICIOUS:
        evidence[positions < first] = 0
    if evidence.sum() < 1 / broken_alpha:
        return None
    surplus = special.rel_entr([errors, sizes - errors], np.outer([limit, 1 - limit], sizes))
    return onset(grid, positions, np.where(evidence > weights, surplus.sum(axis=0), -np.inf))


def kept(trials: Trials, limit: float, kept_alpha: float) -> bool:
    """Whether the error rate is proved to be within `limit`, and shows no sign of having risen."""
    if not len(trials.errors) or np.average(trials.errors, weights=trials.weights) > limit:
        return False
    *_, errors, sizes = windows(trials)
    calm = (too_many(errors, sizes, limit) > SUSPICIOUS).all()
    return bool(calm and _evidence(errors[:1], sizes[:1], limit, BETTER)[0] >= 1 / kept_alpha)


def labels_needed(errors: int, size: int, limit: float, kept_alpha: float) -> int | None:
    """About how many more labels would prove "kept", if errors go on as they have.

    The first few labels say little, so the rate is taken to start out at half the limit.
    """
    rate, more = (errors + 1) / (size + 2 / limit), np.geomspace(1, 1e7, 500).astype(int)
    enough = _evidence(errors + rate * more, size + more, limit, BETTER) >= 1 / kept_alpha
    return int(more[enough.argmax()]) if enough.any() else None


def windows(trials: Trials) -> tuple[np.ndarray, ...]:
    """For some moments: their call, position and weight, and the errors and trials since."""
    edges = edges_of(trials.calls)
    grid, weights = starts(len(edges) - 1)
    later = np.cumsum(trials.errors[::-1])[::-1]
    firsts = edges[grid]
    return grid, trials.positions[firsts], weights, later[firsts], edges[-1] - firsts


def _evidence(errors: np.ndarray, sizes: np.ndarray, limit: float, odds: np.ndarray) -> np.ndarray:
    """The mean likelihood ratio of those rates to `limit`."""
    logs = np.outer(errors, np.log(odds)) - np.outer(sizes, np.log1p(limit * (odds - 1)))
    return np.exp(np.minimum(logs, 100)).mean(axis=1)


def too_many(errors: np.ndarray | int, sizes: np.ndarray | int, limit: float) -> np.ndarray:
    """The probability of at least so many errors at the rate `limit`."""
    return np.where(
        errors > 0, special.betainc(np.maximum(errors, 1), sizes - errors + 1, limit), 1
    )
