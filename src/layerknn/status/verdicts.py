"""Whether random labels prove that a budget is kept, or that it is broken.

Reviewers skip the hard cases, so a spot check without an answer counts against whichever verdict is
being proved: as an error for "kept", and as right for "broken".
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from layerknn.status.changepoints import Onset, edges_of, onset, starts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN

# The error rates that are bet on, as their odds over those of the budget.
WORSE = np.array([1.3, 1.7, 2.5, 4, 8, 20, 100])
BETTER = np.array([0.1, 0.35, 0.55, 0.7, 0.82, 0.92])
# "Kept" is withheld while recent errors have a p-value under this.
SUSPICIOUS = 0.02
# Under this, `learn` leaves the earlier spot checks behind. A false restart only costs reviews.
RISEN = 0.003
# While nothing is accepted, a restart costs no standing guarantee, so less evidence will do.
RISEN_WHILE_WAITING = 0.01
# Errors that are clearly more than before need only have this p-value against the budget.
LIKELY_OVER = 0.1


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


def of_batch(errors: np.ndarray, limit: float, alarm: float, doubt: float) -> str:
    """By exact binomial tests, which err with probability `alarm` and `doubt`."""
    if not len(errors):
        return UNPROVEN
    if _too_many(errors.sum(), len(errors), limit) <= alarm:
        return BROKEN
    return KEPT if special.bdtr(errors.sum(), len(errors), limit) <= doubt else UNPROVEN


def broken_from(trials: Trials, limit: float, alarm: float, first: int = 0) -> Onset | None:
    """Since when the error rate has been over `limit`, if it is proved to be.

    Evidence from before the position `first` counts only if the later errors are too many as well.
    """
    if not len(trials.errors):
        return None
    grid, positions, weights, errors, sizes = _windows(trials)
    evidence = weights * _evidence(errors, sizes, limit, WORSE)
    later = trials.between(first).errors
    if _too_many(later.sum(), len(later), limit) > SUSPICIOUS:
        evidence[positions < first] = 0
    if evidence.sum() < 1 / alarm:
        return None
    surplus = special.rel_entr([errors, sizes - errors], np.outer([limit, 1 - limit], sizes))
    return onset(grid, positions, np.where(evidence > weights, surplus.sum(axis=0), -np.inf))


def risen_from(trials: Trials, limit: float) -> Onset | None:
    """Since when the errors have been too many for `limit`, by far less evidence than a proof."""
    if not len(trials.errors):
        return None
    grid, positions, _, errors, sizes = _windows(trials)
    chances = _too_many(errors, sizes, limit).clip(1e-300)
    return onset(grid, positions, -np.log(chances)) if chances.min() <= RISEN else None


def worse_from(trials: Trials, level: float) -> Onset | None:
    """Since when the errors have been more frequent than before, by Fisher's exact test."""
    from scipy import stats

    if not len(trials.errors):
        return None
    grid, positions, _, errors, sizes = _windows(trials)
    chances = stats.hypergeom.sf(errors - 1, sizes[0], errors[0], sizes).clip(1e-300)
    return onset(grid, positions, -np.log(chances)) if chances.min() <= level else None


def likely_over(trials: Trials, limit: float) -> bool:
    return bool(_too_many(trials.errors.sum(), len(trials.errors), limit) <= LIKELY_OVER)


def kept(trials: Trials, limit: float, doubt: float) -> bool:
    """Whether the error rate is proved to be within `limit`, and shows no sign of having risen."""
    if not len(trials.errors) or np.average(trials.errors, weights=trials.weights) > limit:
        return False
    *_, errors, sizes = _windows(trials)
    calm = (_too_many(errors, sizes, limit) > SUSPICIOUS).all()
    return bool(calm and _evidence(errors[:1], sizes[:1], limit, BETTER)[0] >= 1 / doubt)


def labels_needed(errors: int, size: int, limit: float, doubt: float) -> int | None:
    """About how many more labels would prove "kept", if errors go on as they have.

    The first few labels say little, so the rate is taken to start out at half the limit.
    """
    rate, more = (errors + 1) / (size + 2 / limit), np.geomspace(1, 1e7, 500).astype(int)
    enough = _evidence(errors + rate * more, size + more, limit, BETTER) >= 1 / doubt
    return int(more[enough.argmax()]) if enough.any() else None


def _windows(trials: Trials) -> tuple[np.ndarray, ...]:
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


def _too_many(errors: np.ndarray | int, sizes: np.ndarray | int, limit: float) -> np.ndarray:
    """The probability of at least so many errors at the rate `limit`."""
    return np.where(
        errors > 0, special.betainc(np.maximum(errors, 1), sizes - errors + 1, limit), 1
    )
