"""Since when spot checks count, which of them calibrate the next detector, and which fit it.

Within the period, the choice never looks at an answer, only at whether there is one. Leaving out
the unanswered would leave out the hard inputs, so those that reviewers passed over calibrate too,
as errors.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from layerknn.detector.detector import Detector
from layerknn.journal.journal import Journal, Records
from layerknn.learning.cursor import LearnCursor
from layerknn.status.budgets import BudgetTest, Trials, too_many, windows
from layerknn.status.changepoints import Onset, onset
from layerknn.status.history import History

MOST_CALIBRATING = 3_000
MOST_FITTED = 2_000
# Under this p-value, the earlier spot checks are left behind. A false restart only costs reviews.
RISEN = 0.003
# While nothing is accepted, a restart costs no standing guarantee, so less evidence will do.
RISEN_WHILE_WAITING = 0.01
# Errors that are clearly more than before need only have this p-value against the budget.
LIKELY_OVER = 0.1


@dataclass(frozen=True)
class Window:
    """Two disjoint sets of spot checks.

    Attributes:
        calibrating: The latest since the last drift.
        usual: Answered ones since that drift that do not calibrate.
        earlier: Answered ones from before it, or of an earlier model.
        waiting: How many more would calibrate once they have had their turn in the queue.
    """

    calibrating: Records
    usual: Records
    earlier: Records
    waiting: int

    @classmethod
    def of(cls, journal: Journal, cursor: LearnCursor, share_out: bool, needed: int = 0) -> Self:
        """`share_out` sets a quarter aside to learn from, for want of others like today's."""
        spots = journal.spot_checks()
        numbers = spots["number"]
        own = [record.number for record in journal.detectors() if record.model == journal.model]
        recent = np.isin(spots["detector"], own) & (numbers >= cursor.since)
        lost = ~np.isin(numbers, journal.observed(numbers.tolist()))
        # Only answered ones lose their vectors, so the rest of such a call is no fair sample.
        gaps = spots["call"][recent & lost]
        free = recent & (spots["call"] > gaps.max(initial=cursor.start - 1))
        if share_out:
            # A hash, since every fourth record might be every fourth line of a file.
            hashes = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            free &= hashes >> np.uint64(62) != 0
        chosen = free & (spots.answered | spots.passed_over)
        waiting = int((free & ~chosen).sum())
        calls, most = spots["call"][chosen], max(MOST_CALIBRATING, needed)
        if len(calls) > most:
            # Whole calls only, since the inputs of one may be sorted.
            chosen &= spots["call"] >= np.sort(calls)[-most]
        rest = spots.answered & ~chosen
        usual, earlier = (spots[rest & x][-MOST_FITTED:] for x in (recent, ~recent))
        return cls(spots[chosen], usual, earlier, waiting)


def changed_at(history: History) -> int | None:
    """After drift or a rise of the errors, the first record that surely belongs to the new state.

    It does not wait for a budget to be proved broken. A daily `learn` would otherwise mix old spot
    checks with new ones, and stay a little over the budget for weeks without any alert.
    """
    drift, verdicts, start = history.present_drift(), history.verdicts, history.fresh_starts[-1]
    onsets = [x.onset for x in [drift, *history.present(drift)] if x and x.onset]
    onsets = onsets or [x for test in history.tests if (x := _risen_from(test, start))]
    if not onsets and accepts_nothing(history.detector):
        # No accepted answer can show a rise now, and spot checks from before it would pass a proof.
        # The model's own errors can, on answered spot checks.
        start = max(start, int(verdicts.call.searchsorted(history.period.learnt)))
        positions = np.flatnonzero(verdicts.spot & verdicts.answered)
        spot = verdicts[positions]
        trials = Trials(positions, spot.call, 1 / spot.chance, spot.prediction != spot.label)
        worse = _worse_from(trials.between(start), RISEN_WHILE_WAITING)
        onsets = [worse] if worse else []
    return int(verdicts.call[max(x.sure for x in onsets)]) if onsets else None


def accepts_nothing(detector: Detector) -> bool:
    return detector._policy.budget is not None and detector._policy.budget.threshold is None


def _risen_from(test: BudgetTest, start: int) -> Onset | None:
    """Since when the errors have been too many, by far less evidence than a proof.

    Skipped spot checks may hide a rise. They count as errors, but cannot make one alone.
    """
    if len((trials := test.at_best.between(start)).errors):
        grid, positions, _, errors, sizes = windows(trials)
        chances = too_many(errors, sizes, test.limit).clip(1e-300)
        if chances.min() <= RISEN:
            return onset(grid, positions, -np.log(chances))
    if (found := _worse_from(test.at_worst.between(start), RISEN)) is None:
        return None
    later = test.at_best.between(found.likely).errors
    return found if too_many(later.sum(), len(later), test.limit) <= LIKELY_OVER else None


def _worse_from(trials: Trials, alpha: float) -> Onset | None:
    """Since when the errors have been more frequent than before, by Fisher's exact test."""
    from scipy import stats

    if not len(trials.errors):
        return None
    grid, positions, _, errors, sizes = windows(trials)
    chances = stats.hypergeom.sf(errors - 1, sizes[0], errors[0], sizes).clip(1e-300)
    return onset(grid, positions, -np.log(chances)) if chances.min() <= alpha else None
