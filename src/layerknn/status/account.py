"""The account of a budget: what it promises about all accepted answers, and when it was broken.

An input's *excess* is what it adds to the errors beyond the budget: 1 − limit for a wrong accepted
answer, −limit for a right one, and otherwise 0. It is fixed before the input's spot check is drawn,
with the chance p. So for any stake s, the factor

    exp(s · excess) · (1 + checked · (exp(−s · excess) − 1) / p)

has the mean 1, whatever came before. The product over all inputs is a martingale, and by Ville's
inequality it ever reaches 1 / alpha with probability at most alpha. Its first parts multiply to
exp(s · total excess), and its second parts need only the spot checks. Solving for the total excess
bounds it, for any order of inputs and any learning in between. A negative stake gives the bound
from below. Stakes are mixed, since large ones suit short accounts and small ones long accounts.

A break is found by betting that the inputs since some call have too many errors. With the stake s,
a spot check that had the chance p multiplies the capital by 1 + s · excess / (limit · p). While the
error rate is within the limit, that factor's mean over all inputs is at most 1, whatever their
chances. So the capital, summed over stakes and starting calls with fixed weights, ever reaches
1 / alpha with probability at most alpha. Late labels make a second such bet, in which every input
is checked, and counts as right unless it is known to be wrong.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from layerknn.core.keys import by_key, edges_of
from layerknn.detector.guarantees import Clause, Guarantees, clauses
from layerknn.journal.journal import Records
from layerknn.status.changepoints import FALSE_ALARM_RATE, FIRST_WEIGHT, share
from layerknn.status.result import BROKEN, KEPT, UNPROVEN

_BOUND_STAKES = 0.009 * 2.0 ** np.arange(-9, 6)
# Most goes on those that suit the default share of spot checks.
_SHARES = np.array([0.5, 0.5, 1, 1, 2, 3, 5, 9, 16, 40, 10, 4, 3, 3, 2]) / 100
# The part of the false alarms about budgets that all segments share, however many they are.
SEGMENTS_SHARE = 0.5
_BET_STAKES = 0.7 * 2.0 ** -np.arange(14)
# The weights of later starts fall off on the scale of so many checks.
_SCALE = 100
# A bet that could have lost more than all its capital has lost it.
_RUIN = -200.0
_MOST_STARTS = 20_000
# The errors may have risen lately if the best start alone would have won so much.
_SUSPICIOUS = 4
# A break is over once the later checks are within the budget, and so much likelier at their own
# rate than halfway to the break's, or than at `_MOST_BAR` times the limit.
_OVER, _MOST_BAR = 1_000, 2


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
    usable = -np.expm1(-_BOUND_STAKES * most) < least_chance * (1 - 1e-6)
    if not usable.any():
        return np.inf
    stakes, counting = _BOUND_STAKES[usable], values != 0
    terms = np.expm1(-np.outer(stakes, values[counting])) / chances[counting]
    logs = np.log1p(terms).sum(axis=1) + np.log(_SHARES[usable] * alpha)
    # The mixture is convex and rising in the sum, so Newton's method approaches it from above.
    total = (-logs / stakes).min()
    for _ in range(20):
        parts = np.exp(logs + stakes * total)  # Each is at most 1, and their sum at least 1.
        total -= np.log(parts.sum()) * parts.sum() / (parts @ stakes)
    return float(total)


class Break(NamedTuple):
    """The position at which it most likely `began`, and the one before which it had `ended`."""

    began: int
    ended: int | None


class Promise(NamedTuple):
    """Bounds on the errors beyond the budget among the `covered` inputs, and the others' number."""

    covered: int
    uncovered: int
    allowance: float
    overrun: float


@dataclass(frozen=True, eq=False)
class Bets:
    """The labels that bear on a budget, summed up by call. Unknown ones count against each claim.

    Attributes:
        firsts, ends: The positions of each call's first label, and after its last.
        logs: The log of the capital before each call and at the end, (calls + 1, stakes).
        weights: The log of each call's weight as a start.
        best, worst: The errors found, the errors allowed, and their variance, (3, calls).
    """

    firsts: np.ndarray
    ends: np.ndarray
    logs: np.ndarray
    weights: np.ndarray
    best: np.ndarray
    worst: np.ndarray

    @classmethod
    def of(
        cls,
        account: Account,
        positions: np.ndarray,
        calls: np.ndarray,
        chances: np.ndarray,
        least: np.ndarray,
    ) -> Self:
        """`least` is the smallest chance of any input since the label before, to its call's end."""
        edges = edges_of(calls)[:-1]
        edges = edges[np.diff(edges // (1 + len(calls) // _MOST_STARTS), prepend=-1) > 0]
        best, worst = account.excess(False), account.excess()

        def summed(excess: np.ndarray) -> np.ndarray:
            allowed = (excess != 0) * account.limits / chances
            return np.add.reduceat([(excess > 0) / chances, allowed, allowed / chances], edges, 1)

        gains = best / (account.limits * chances)
        logs = np.transpose([np.add.reduceat(_log1p(x * gains), edges) for x in _BET_STAKES])
        logs[np.minimum.reduceat(least, edges)[:, None] <= _BET_STAKES] = _RUIN
        weights = -np.diff((1 - FIRST_WEIGHT) * (1 + edges / _SCALE) ** -0.25, prepend=1)
        return cls(
            positions[edges],
            positions[np.append(edges[1:], len(calls)) - 1] + 1,
            np.vstack([0 * _BET_STAKES, logs]).cumsum(axis=0),
            np.log(weights),
            summed(best),
            summed(worst),
        )

    def alarm(self, start: int, alpha: float) -> tuple[int, int, float] | None:
        """The first that the calls from the position `start` on raise.

        It gives the position after the alarm, that of the likeliest start, and the errors between
        them as a multiple of the budget.
        """
        logs = self.logs[(first := self.firsts.searchsorted(start)) :]
        capital = logs[1:] + np.logaddexp.accumulate(self.weights[first:, None] - logs[:-1])
        if not (won := np.exp(np.minimum(capital, 100)).mean(axis=1) >= 1 / alpha).any():
            return None
        end = won.argmax() + 1
        began = first + (logs[end] - logs[:end]).max(axis=1).argmax()
        found, allowed, _ = self.best[:, began : first + end].sum(axis=1)
        return int(self.ends[first + end - 1]), int(self.firsts[began]), found / allowed

    def recovery(self, start: int, multiple: float) -> int | None:
        """The position by which the calls from `start` on show that such a break is over."""
        first = self.firsts.searchsorted(start)
        totals = np.hstack([np.zeros((3, 1)), self.worst[:, first:]]).cumsum(axis=1)
        credit, places = totals[1] - totals[0], np.arange(totals.shape[1])
        lowest = np.maximum.accumulate(np.where(credit <= np.minimum.accumulate(credit), places, 0))
        found, allowed, variance = totals - totals[:, lowest]
        # Weighted errors vary as a Poisson count does that is smaller by this factor.
        scale, bar = allowed / variance.clip(1e-12), min((1 + multiple) / 2, _MOST_BAR)
        over = scale * special.kl_div(found.clip(0), bar * allowed.clip(0)) >= np.log(_OVER)
        return int(self.ends[first + over.argmax() - 1]) if over.any() else None

    def rising(self, start: int) -> bool:
        logs = self.logs[self.firsts.searchsorted(start) :]
        return bool(np.exp(np.minimum(logs[-1] - logs.min(axis=0), 100)).mean() > _SUSPICIOUS)


def _log1p(values: np.ndarray) -> np.ndarray:
    """Those at −1 or below belong to a ruined bet anyway."""
    return np.log1p(np.where(values > -1, values, 0))


@dataclass(frozen=True, eq=False)
class BudgetEvidence:
    """Some records in the order of their days and calls, with all that is known of their labels.

    Attributes:
        positions, calls: Each record's place among all, and a number that rises with each call.
        checks: As `Journal.spot_checks` gives them.
        accounted: As `latest.spot_checks` gives them.
        last_old: The last record of format 1, which the account does not cover.
    """

    records: Records
    positions: np.ndarray
    calls: np.ndarray
    checks: Records
    accounted: Records
    terms: Mapping[int, Guarantees]
    last_old: int

    def __getitem__(self, rows: np.ndarray) -> Self:
        chosen = {name: getattr(self, name)[rows] for name in ("records", "positions", "calls")}
        return replace(self, **chosen)


class Ledger:
    """One budget over some evidence. `alpha` is the chance of ever wrongly calling it broken."""

    def __init__(self, clause: Clause, evidence: BudgetEvidence, alpha: float) -> None:
        if clause.kind == "class_risk":
            evidence = evidence[np.isin(evidence.records["answer"], clause.classes)]
        records, limits = evidence.records, limits_of(clause, evidence.records, evidence.terms)
        self.clause, self._evidence, self._alpha = clause, evidence, alpha
        # Nothing that `bearing` leaves out may add to a sum.
        self._all = Account(clause, records, np.nan_to_num(limits))
        served = records["answer"] >= 0 if clause.kind == "class_miss" else records["accepted"]
        self._bearing = served & ~np.isnan(limits)
        self._drawn = np.flatnonzero(self._bearing & records["spot_check"])
        self._known = np.flatnonzero(self._bearing & records.answered)
        self._late = self._known[(records["accepted"] & ~records["spot_check"])[self._known]]
        chances = records["spot_rate"]
        self._chances = np.where(self._bearing & (chances > 0), chances, np.float32(np.inf))

    @cached_property
    def breaks(self) -> list[Break]:
        """Each lasts until later labels show that it is over, whatever else happens."""
        found, start = list[Break](), 0
        while alarms := [x for bets in self._bets if (x := bets.alarm(start, self._alpha / 2))]:
            position, began, multiple = min(alarms)
            ends = list(filter(None, (x.recovery(position, multiple) for x in self._bets)))
            found.append(Break(began, min(ends, default=None)))
            if not ends:
                break
            start = min(ends)
        return found

    @property
    def standing(self) -> Break | None:
        return self.breaks[-1] if self.breaks and self.breaks[-1].ended is None else None

    @cached_property
    def rising(self) -> bool:
        """Whether the latest labels have suspiciously many errors."""
        start = max((x.ended or 0 for x in self.breaks), default=0)
        return any(bets.rising(start) for bets in self._bets)

    def counts(self, first: int = 0) -> tuple[int, int, int, int]:
        """From a position on: the errors, the labels, the passed over, and the late labels."""
        (rows, account), positions = self._turns, self._evidence.positions
        account = account[positions[rows] >= first]
        early = np.setdiff1d(self._drawn[self._all.checks.answered[self._drawn]], rows)
        late = np.concatenate([self._late, early])
        late = self._all[late[positions[late] >= first]].excess()
        excess, answered = account.excess(), account.checks.answered
        known = np.concatenate([excess[answered], late])
        counted = known > 0, known, excess[~answered], late
        errors, labels, passed_over, of_late = (int(np.count_nonzero(x)) for x in counted)
        return errors, labels, passed_over, of_late

    def promise(self, alpha: float, first: int = 0, end: float = np.inf) -> Promise:
        """The better of the spot checks' and the late labels' one, for these positions."""
        low, high = self._evidence.positions.searchsorted([first, end])
        (rows, account, covered), span = self._covered, slice(low, high)
        total, count = (int(np.count_nonzero(x[span])) for x in (self._bearing, covered))
        found = Promise(0, total, 0.0, 0.0)
        if count:
            account = account[(rows >= low) & (rows < high)]
            least = float(self._chances[span].min(where=covered[span], initial=1))
            most, fewest = (x[span].sum(where=covered[span]) for x in self._certain)
            most = min(most, account.allowance(alpha, least))
            fewest = min(max(fewest, account.overrun(self._alpha, least)), most)
            found = Promise(count, total - count, float(most), float(fewest))
        if len(late := self._late[(self._late >= low) & (self._late < high)]):
            span = slice(low, self._known[self._known < high].max(initial=late[-1]) + 1)
            count = int(np.count_nonzero(self._bearing[span]))
            sure = Promise(count, total - count, *(float(x[span].sum()) for x in self._certain))
            if self._at_worst(sure) < self._at_worst(found) - 1e-3:
                return sure
        return found

    def verdict(self, promise: Promise, alpha: float, since: int = 0) -> str:
        """The present one. "Kept" has to be proved for the inputs `since` a position too."""
        if self.standing:
            return BROKEN
        proved = is_kept(promise) and (not since or is_kept(self.promise(alpha, since)))
        return KEPT if proved and not self.rising else UNPROVEN

    def estimate(self, end: int) -> float:
        """The best guess at the covered errors beyond the budget, by the spot checks alone."""
        rows, account, _ = self._covered
        account = account[(self._evidence.positions[rows] < end) & account.checks.answered]
        return float((account.excess() / account.checks["spot_rate"]).sum())

    def _at_worst(self, promise: Promise) -> float:
        return promise.allowance + (1 - self.clause.limit) * promise.uncovered

    def _of_checks(self, checks: Records, rows: np.ndarray) -> Account:
        places = checks["number"].searchsorted(self._all.checks["number"][rows])
        return Account(self.clause, checks[places], self._all.limits[rows])

    @cached_property
    def _turns(self) -> tuple[np.ndarray, Account]:
        """The spot checks that have had their turn."""
        account = self._of_checks(self._evidence.checks, self._drawn)
        done = account.checks.answered | account.checks.passed_over
        return self._drawn[done], account[done]

    @cached_property
    def _covered(self) -> tuple[np.ndarray, Account, np.ndarray]:
        """The spot checks of the account as far as it is complete, and the inputs it covers."""
        numbers, last_old = self._all.checks["number"], self._evidence.last_old
        rows = self._drawn[numbers[self._drawn] > last_old]
        account, end = self._of_checks(self._evidence.accounted, rows).covered
        covered = np.isfinite(self._chances) & (numbers > last_old) & (numbers < (end or np.inf))
        return rows[covered[rows]], account, covered

    @cached_property
    def _certain(self) -> tuple[np.ndarray, np.ndarray]:
        """Each input's excess at worst and at best."""
        return self._all.excess() * self._bearing, self._all.excess(False) * self._bearing

    @cached_property
    def _bets(self) -> list[Bets]:
        (rows, account), found = self._turns, []
        positions, calls = self._evidence.positions, self._evidence.calls
        if len(rows):
            ends = calls.searchsorted(calls[rows], "right")
            distinct, which = np.unique(ends, return_inverse=True)
            least = np.minimum.reduceat(self._chances[: ends[-1]], [0, *distinct[:-1]])[which]
            chances = account.checks["spot_rate"].astype(float)
            found.append(Bets.of(account, positions[rows], calls[rows], chances, least))
        if len(self._late):
            rows = np.flatnonzero(self._bearing)
            sure = np.ones(len(rows))
            found.append(Bets.of(self._all[rows], positions[rows], calls[rows], sure, sure))
        return found


def ledgers(asked: Guarantees, evidence: BudgetEvidence, alpha: float) -> list[Ledger]:
    """One for each budget. They share the false alarms."""
    return [Ledger(x, evidence, alpha / len(clauses(asked))) for x in clauses(asked)]


def segment_alpha(segment: Any) -> Any:
    """A segment's part of the false alarms, which stays as it is when later ones come."""
    return FALSE_ALARM_RATE * SEGMENTS_SHARE * share(segment + 1)


def broken_segments(asked: Guarantees, evidence: BudgetEvidence) -> Iterator[int]:
    """The segments in which a budget is broken."""
    records, own = evidence.records, np.ascontiguousarray(evidence.records["segment"])
    errors = np.bincount(
        own[records["accepted"] & records.answered & (records["answer"] != records.labels)]
    )
    # No error multiplies a bet by more than 1 / limit, so most segments need no look.
    least = min((x.tightest for x in evidence.terms.values()), default=1)
    suspects = errors * -math.log(least) > -np.log(segment_alpha(np.arange(len(errors))))
    rows = np.flatnonzero(np.isin(own, np.flatnonzero(suspects)))
    for number, places in by_key(own[rows]):
        if any(x.standing for x in ledgers(asked, evidence[rows[places]], segment_alpha(number))):
            yield number


def is_kept(promise: Promise) -> bool:
    """A proof for a small part of the inputs would mislead."""
    return promise.covered > 0 and promise.allowance <= 0 and promise.covered >= promise.uncovered


def together(found: Sequence[str]) -> str:
    """The verdict on several budgets."""
    if BROKEN in found:
        return BROKEN
    return KEPT if set(found) == {KEPT} else UNPROVEN


def batch_verdict(
    errors: int, labels: int, limit: float, broken_alpha: float, kept_alpha: float
) -> str:
    """By exact binomial tests, which err with the chances `broken_alpha` and `kept_alpha`."""
    if errors and special.bdtrc(errors - 1, labels, limit) <= broken_alpha:
        return BROKEN
    return KEPT if labels and special.bdtr(errors, labels, limit) <= kept_alpha else UNPROVEN
