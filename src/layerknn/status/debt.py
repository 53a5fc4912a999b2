"""How an account stands, and what that asks of `assess`.

Debt is the errors beyond the budget, and lowers the error rate that `assess` aims at. Credit is
capped, so that a good year does not excuse a bad week. A stream that goes on to add errors while
the account is deep in debt brings a pause, which is longer each time, and then a slow start. So
even a stream that is built to mislead every forecast adds errors ever more rarely.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerknn.journal.schema import INDEBTED, PAUSED, USUAL
from layerknn.status.account import Account

# In errors.
MOST_CREDIT = 20
HALVING_DEBT = 100
LEAST_TIGHTNESS = 0.3
# The part of a spot check's surprise that counts at once. The outlook takes care of the rest.
_TRUST = 0.5
# A debt is deep, or has risen again, at so many found errors or so many errors, whichever is more.
_DEEP, _RISEN = (8, 150), (4, 30)
FIRST_PAUSE, PAUSE_GROWTH = 200, 4
# After a pause, the full share is accepted again once so many spot checks were right.
_SLOW_START = 50


@dataclass(frozen=True)
class Debt:
    """What the answered and the skipped spot checks of one account add up to.

    Attributes:
        errors: About how many the account is over its budget. Credit is below 0.
        stance: `USUAL`, `INDEBTED` or `PAUSED`.
        share: How much may be accepted of what otherwise would be.
        pause_left: How many more inputs people have to get through before a pause ends.
    """

    errors: float = 0.0
    stance: int = USUAL
    share: float = 1.0
    pause_left: int = 0

    @classmethod
    def of(cls, account: Account, reached: int, bit: int = 0) -> Self:
        """`reached` is the newest record with an answer, and `bit` the account's in `stance`."""
        account = account[account.checks.answered | account.checks.passed_over]
        checks, excess = account.checks, account.excess()
        if not len(checks):
            return cls()
        stands_for = 1 / checks["spot_rate"].astype(float)
        found = expected = excess * stands_for
        if account.clause.kind != "class_miss":
            forecast = np.where(excess != 0, checks["risk"] - account.limits, 0) * stands_for
            expected = np.where(checks.answered, forecast + _TRUST * (found - forecast), found)
        errors, level = _balance(expected, MOST_CREDIT)[-1], _balance(found, MOST_CREDIT)
        # The checks since the account was last free of debt.
        spell = np.flatnonzero(level <= 0).max(initial=-1) + 1
        found, stances = found[spell:], checks["stance"][spell:] >> bit & 3
        if not _beyond(level[-1], found, _DEEP):
            return cls(errors)
        errors, paused = max(errors, level[-1]), stances == PAUSED
        starts = np.flatnonzero(paused & ~np.append(False, paused[:-1]))
        if paused[-1]:
            begun = checks["call"][spell + starts[-1]]
            left = FIRST_PAUSE * PAUSE_GROWTH ** (len(starts) - 1) - int(reached - begun)
            if left > 0:
                return cls(errors, PAUSED, 0.0, left)
        since = np.flatnonzero(paused).max(initial=-1) + 1
        warned = found[since:][stances[since:] == INDEBTED]
        if len(warned) and _beyond(_balance(warned, 0)[-1], warned, _RISEN):
            return cls(errors, PAUSED, 0.0, FIRST_PAUSE * PAUSE_GROWTH ** len(starts))
        share = min((np.count_nonzero(warned < 0) + 3) / _SLOW_START, 1) if len(starts) else 1
        return cls(errors, INDEBTED, share)

    def at_least(self, known: Account) -> Self:
        """With the errors that are certain. `known` has all inputs, and not only spot checks."""
        errors = _balance(np.append(0, known.excess(at_worst=False)), 0)[-1]
        stance = max(self.stance, INDEBTED if errors > _DEEP[1] else USUAL)
        return replace(self, errors=errors, stance=stance) if errors > max(self.errors, 0) else self

    @property
    def tightness(self) -> float:
        """The part of its usual error rate that `assess` aims at."""
        return max(1 / (1 + max(self.errors, 0) / HALVING_DEBT), LEAST_TIGHTNESS)


def _balance(values: np.ndarray, most_credit: float) -> np.ndarray:
    """The running sum, which never falls below −`most_credit`."""
    totals = values.cumsum()
    return totals - np.minimum(np.minimum.accumulate(totals) + most_credit, 0)


def _beyond(level: float, found: np.ndarray, bar: tuple[int, int]) -> bool:
    """Fewer spot checks give a rougher sum, which takes more to be sure of."""
    errors = found[found > 0]
    return bool(len(errors)) and level > max(bar[0] * errors.mean(), bar[1])
