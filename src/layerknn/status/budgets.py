"""Each of a detector's budgets, put to the test of the spot checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from layerknn.detector.guarantees import Guarantees, Names
from layerknn.status import verdicts
from layerknn.status.changepoints import FALSE_ALARM_RATE, Onset
from layerknn.status.facts import Facts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN, BudgetStatus
from layerknn.status.verdicts import Trials


@dataclass(frozen=True, eq=False)
class Claim:
    """A budget, with the spot checks that bear on it if unanswered ones go well, and if not.

    `alarm` and `doubt` are the chances of calling it broken, and kept, when it is not.
    """

    kind: str
    classes: tuple[int, ...]
    limit: float
    alarm: float
    doubt: float
    at_best: Trials
    at_worst: Trials
    answered: Trials

    def broken_from(self, start: int, end: int, first: int = 0) -> Onset | None:
        """By the inputs from `start` to `end`. `first` is as for `verdicts.broken_from`."""
        return verdicts.broken_from(self.at_best.between(start, end), self.limit, self.alarm, first)

    def risen_from(self, start: int) -> Onset | None:
        """Skipped spot checks may hide a rise. They count as errors, but cannot make one alone."""
        if onset := verdicts.risen_from(self.at_best.between(start), self.limit):
            return onset
        onset = verdicts.worse_from(self.at_worst.between(start), verdicts.RISEN)
        over = onset and verdicts.likely_over(self.at_best.between(onset.likely), self.limit)
        return onset if over else None

    def kept(self, start: int, end: int) -> bool:
        return verdicts.kept(self.at_worst.between(start, end), self.limit, self.doubt)

    def of_batch(self) -> str:
        return verdicts.of_batch(self.answered.errors, self.limit, self.alarm, self.doubt)

    def status(
        self, verdict: str, names: Names, start: int = 0, since: datetime | None = None
    ) -> BudgetStatus:
        """With the counts from the position `start` on."""
        errors, worst = self.answered.between(start).errors, self.at_worst.between(start).errors
        classes = tuple(name_of(index, names) for index in self.classes)
        counts = int(errors.sum()), len(errors), len(worst) - len(errors)
        return BudgetStatus(self.kind, classes, self.limit, verdict, *counts, since)


def claims(asked: Guarantees, facts: Facts) -> list[Claim]:
    """One for each budget. They share the false alarms, and all must be proved for "kept"."""
    budgets: list[tuple[str, tuple[int, ...], float]] = []
    if asked.max_risk is not None:
        budgets.append(("max_risk", (), asked.max_risk))
    for kind in ("class_risk", "class_miss"):
        budgets += [(kind, x.classes, x.limit) for x in getattr(asked, kind)]
    positions = np.flatnonzero(facts.spot)
    spot = facts[positions]
    answered, accepted, weights = spot.answered, spot.accepted, 1 / spot.chance
    wrong = accepted & answered & (spot.answer != spot.label)

    def trials(rows: np.ndarray, errors: np.ndarray) -> Trials:
        return Trials(positions[rows], spot.call[rows], weights[rows], errors[rows])

    found = []
    for kind, classes, limit in budgets:
        said = np.isin(spot.answer, classes) | (kind == "max_risk")
        best = worst = accepted & said
        if kind == "class_miss":
            # An input without an answer may or may not be of these classes.
            members = np.isin(spot.label, classes)
            best, worst = members | ~answered & (said | ~accepted), members | ~answered & accepted
        levels = FALSE_ALARM_RATE / len(budgets), 1 - asked.confidence_level
        sides = (best, wrong), (worst, wrong | ~answered), (best & answered, wrong)
        at_best, at_worst, known = (trials(*side) for side in sides)
        found.append(Claim(kind, classes, limit, *levels, at_best, at_worst, known))
    return found


def model_worse_from(facts: Facts, start: int) -> Onset | None:
    """Since when the model itself errs more often on answered spot checks, accepted or not."""
    positions = np.flatnonzero(facts.spot & facts.answered)
    spot = facts[positions]
    trials = Trials(positions, spot.call, 1 / spot.chance, spot.prediction != spot.label)
    return verdicts.worse_from(trials.between(start), verdicts.RISEN_WHILE_WAITING)


def together(found: Sequence[str]) -> str:
    """The verdict on several budgets."""
    if BROKEN in found:
        return BROKEN
    return KEPT if set(found) == {KEPT} else UNPROVEN


def name_of(index: int, names: Names) -> str | int:
    return names[index] if names and 0 <= index < len(names) else int(index)
