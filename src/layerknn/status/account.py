"""The account of a budget: what the spot checks say about all accepted answers, at any time.

An input's *excess* is what it adds to the errors beyond the budget: 1 − limit for a wrong accepted
answer, −limit for a right one, and otherwise 0. It is fixed before the input's spot check is drawn,
with the chance p. So for any stake s, the factor

    exp(s · excess) · (1 + checked · (exp(−s · excess) − 1) / p)

has the mean 1, whatever came before. The product over all inputs is a martingale, and by Ville's
inequality it ever reaches 1 / alpha with probability at most alpha. Its first parts multiply to
exp(s · total excess), and its second parts need only the spot checks. Solving for the total excess
bounds it, for any order of inputs and any learning in between. A negative stake gives the bound
from below. Stakes are mixed, since large ones suit short accounts and small ones long accounts.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import Records

STAKES = 0.009 * 2.0 ** np.arange(-9, 6)
# Most goes on those that suit the default share of spot checks.
_SHARES = np.array([0.5, 0.5, 1, 1, 2, 3, 5, 9, 16, 40, 10, 4, 3, 3, 2]) / 100


class Clause(NamedTuple):
    """One budget of some guarantees. `kind` is the name of its argument."""

    kind: str
    classes: tuple[int, ...]
    limit: float


def clauses(asked: Guarantees) -> list[Clause]:
    found = [] if asked.max_risk is None else [Clause("max_risk", (), asked.max_risk)]
    kinds = "class_risk", "class_miss"
    return found + [Clause(kind, *group) for kind in kinds for group in getattr(asked, kind)]


def limits_of(clause: Clause, records: Records, terms: Mapping[int, Guarantees]) -> np.ndarray:
    """The limit of this budget under which each record was served, or NaN if it had none."""
    found = {x: {y[:2]: y.limit for y in clauses(x)} for x in set(terms.values())}
    limits = np.full(max(terms, default=0) + 1, np.nan)
    for number, asked in terms.items():
        limits[number] = found[asked].get(clause[:2], np.nan)
    return limits[records["detector"]]


@dataclass(frozen=True, eq=False)
class Account:
    """One budget, and the spot checks of all inputs that were served under it, oldest first.

    Attributes:
        limits: The limit that was in force for each.
    """

    clause: Clause
    checks: Records
    limits: np.ndarray

    @classmethod
    def of(cls, clause: Clause, checks: Records, terms: Mapping[int, Guarantees]) -> Self:
        """`terms` are the guarantees of each detector. A new limit does not clear the account."""
        own = limits_of(clause, checks, terms)
        return cls(clause, checks, own)[~np.isnan(own)]

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        """The account of some inputs, which must be chosen without a look at their labels."""
        return type(self)(self.clause, self.checks[rows], self.limits[rows])

    @property
    def waiting(self) -> np.ndarray:
        """Which checks have neither been answered nor passed over, and could make a difference."""
        bearing = self.checks["accepted"] | (self.clause.kind == "class_miss")
        return bearing & ~self.checks.answered & ~self.checks.passed_over

    @property
    def covered(self) -> tuple[Self, int | None]:
        """The account up to the first call whose checks still wait, and where that begins."""
        if not (waiting := self.waiting).any():
            return self, None
        end = int(self.checks["call"][waiting].min())
        return self[self.checks["number"] < end], end

    def excess(self, at_worst: bool = True) -> np.ndarray:
        """That of each check. One without an answer goes as badly as it can, or else as well."""
        checks, (kind, classes, _) = self.checks, self.clause
        accepted, answered = checks["accepted"], checks.answered
        wrong = accepted & np.where(answered, checks["answer"] != checks.labels, at_worst)
        counts = accepted
        if kind != "max_risk":
            counts = accepted & checks.legend.has(checks["answer"], classes)
        if kind == "class_miss":
            unknown = accepted if at_worst else counts | ~accepted
            counts = np.where(answered, checks.legend.has(checks.labels, classes), unknown)
            # An answer may be wrong in another part, and still miss nothing of these classes.
            rows = np.flatnonzero(wrong & answered)
            wrong[rows] = checks.legend.misses(checks.labels[rows], checks["answer"][rows], classes)
        return np.where(counts, wrong - self.limits, 0)

    def allowance(self, alpha: float, least_chance: float) -> float:
        """By how many errors the budget is exceeded at most. Below 0, it is proved to be kept.

        This is ever false with probability at most `alpha`. It leaves out inputs that could not
        become spot checks, and `least_chance` is the smallest chance that any other has had.
        """
        return _bound(self.excess(), self.checks["spot_rate"], alpha, least_chance, 1)

    def overrun(self, alpha: float, least_chance: float) -> float:
        """By how many errors the budget is exceeded at least. Above 0, it is proved broken."""
        most = max(self.limits.max(initial=0), self.clause.limit)
        return -_bound(-self.excess(False), self.checks["spot_rate"], alpha, least_chance, most)


def _bound(
    values: np.ndarray, chances: np.ndarray, alpha: float, least_chance: float, most: float
) -> float:
    """Bounds the sum of all inputs' values, which are at most `most`, from those of the checks."""
    # A factor must not be able to turn negative, also for an input that was not checked. The
    # shares of the stakes at which it could are lost, since when that happens was not fixed.
    usable = -np.expm1(-STAKES * most) < least_chance * (1 - 1e-6)
    if not usable.any():
        return np.inf
    stakes, counting = STAKES[usable], values != 0
    terms = np.expm1(-np.outer(stakes, values[counting])) / chances[counting]
    logs = np.log1p(terms).sum(axis=1) + np.log(_SHARES[usable] * alpha)
    # The mixture is convex and rising in the sum, so Newton's method approaches it from above.
    total = (-logs / stakes).min()
    for _ in range(20):
        parts = np.exp(logs + stakes * total)  # Each is at most 1, and their sum at least 1.
        total -= np.log(parts.sum()) * parts.sum() / (parts @ stakes)
    return float(total)
