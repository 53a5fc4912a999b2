"""Steers `assess` by the journal's answers and by the latest inputs, whether it records or not."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from layerknn.core.errors import Error, warn
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import DriftSignals, nearest_distances
from layerknn.detector.estimates import AIM, laxest
from layerknn.detector.guarantees import Clause, Guarantees, clauses
from layerknn.detector.surplus import WINDOW, SurplusWindow
from layerknn.journal import latest
from layerknn.journal.journal import Journal, Records
from layerknn.journal.schema import INDEBTED, PAUSED, USUAL
from layerknn.repository import Repository
from layerknn.status import outlook
from layerknn.status.account import Account
from layerknn.status.outlook import Outlook
from layerknn.store.transaction import Transaction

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
AUTO = "auto"
# The thresholds suit so many records before the newest answer.
RECORDS = 2_000
# The errors that late labels have shown count among so many.
_LATE_RECORDS = 20_000
# With fewer of them to go by, each answer has to be within the aim by itself.
_LEAST_RECORDS = 50
# The calm share of spot checks falls from the first to the second, once there are so many.
CALM, LEAST_CALM, _MANY_CHECKS = 0.03, 0.01, 1_000
# The most that "auto" draws, and what it draws at least while an account is deep in debt.
_PER_CHANGE, _MOST_UNEASE, _UNSEEN = 4, 3, 10
MOST_CHANCE, _INDEBTED_CHANCE = 0.5, 0.2
# A journal that took so long to fail is left alone for so many times as long.
_NOTICEABLE_SECONDS, _RESPITE = 0.5, 20
# In the manifest: the digest of a detector, and those of its `forerunners`.
_KEY, _MOST_FORERUNNERS = "forerunners", 20


@dataclass(frozen=True)
class Debt:
    """What the answered and the skipped spot checks of one account add up to.

    Debt is the errors beyond the budget, and lowers the error rate that `assess` aims at. Credit is
    capped, so that a good year does not excuse a bad week. A stream that goes on to add errors
    while the account is deep in debt brings a pause, which is longer each time, and then a slow
    start. So even a stream that is built to mislead every forecast adds errors ever more rarely.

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


@dataclass(frozen=True)
class Rule:
    """What one account allows.

    Attributes:
        threshold: The highest risk to accept, or for `class_miss` the highest chance of a miss.
    """

    clause: Clause
    debt: Debt
    threshold: float


@dataclass(frozen=True, eq=False)
class Unsteered:
    """What a course reads of n answers.

    Attributes:
        accepted: Whether the detector's own thresholds accept it.
        doubt: The probability that it is wrong.
        misses: Gives the chance that each misses one of some classes, or −1 where it cannot.
    """

    accepted: np.ndarray
    doubt: np.ndarray
    answer: np.ndarray
    misses: Callable[[Sequence[int]], np.ndarray]

    @classmethod
    def of(cls, result: Assessment) -> Self:
        doubt = result.answer_error_probability
        return cls(result.accepted, doubt, result._answers.answer, result._misses)

    def __len__(self) -> int:
        return len(self.doubt)


@dataclass(frozen=True, eq=False)
class Steered:
    """The verdicts on n inputs under a course, with what the journal keeps of it.

    Attributes:
        chance: That of a spot check under `spot_check="auto"`.
    """

    accepted: np.ndarray
    risk: np.ndarray
    surplus: np.ndarray
    stance: np.ndarray
    chance: np.ndarray

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """Those that a verdict in the journal has too."""
        return {"risk": self.risk, "surplus": self.surplus, "stance": self.stance}


@dataclass(frozen=True, eq=False)
class Course:
    """The thresholds and spot checks that the answers so far set for one detector.

    It is a function of the journal alone, so every process that reads the same answers steers
    alike. It only ever accepts less than the detector would, whose own it is without a journal.

    Attributes:
        recent: The verdicts of the records that the thresholds suit.
        reached: The number of the newest record that has an answer.
        numbers: Those of the segments, by name, if each is held to the budgets.
        known: The latest records with their labels, if some of those are late.
        served: The answers of the `recent` records, as labels.
    """

    detector: Detector
    outlook: Outlook = field(default_factory=Outlook)
    checks: Records | None = None
    terms: Mapping[int, Guarantees] = field(default_factory=dict)
    recent: np.ndarray | None = None
    reached: int = 0
    numbers: Mapping[str, int] = field(default_factory=dict)
    known: Records | None = None
    served: np.ndarray | None = None
    _rules: dict[int | None, list[Rule]] = field(default_factory=dict)

    @classmethod
    def of(cls, journal: Journal, detector: Detector, checks: Records | None = None) -> Self:
        """`checks` are those of `latest.spot_checks`, if they have been read already."""
        asked = detector._policy.asked
        if not asked.budgeted:
            return cls(detector)
        with journal.snapshot():
            answers = latest.answers(journal, outlook.ANSWERS)
            checks = latest.spot_checks(journal) if checks is None else checks
            reached = int(answers["number"].max(initial=0))
            reached = int(checks["number"][checks.passed_over].max(initial=reached))
            known = latest.with_late_labels(journal, reached, _LATE_RECORDS)
            if not (last := int(known["number"].max(initial=0)) if known else reached):
                return cls(detector)
            recent, terms = latest.verdicts(journal, last, RECORDS), latest.terms(journal)
            recent = recent[recent["answer"] >= 0]
            served = latest.answered_with(journal, recent)
            names = latest.segment_names(journal) if asked.by_segment else {}
        seen = Outlook.of(answers, asked.tightest, asked.by_segment)
        numbers = {name: number for number, name in names.items()}
        return cls(detector, seen, checks, terms, recent, reached, numbers, known, served)

    def rules(self, segment: str | None = None) -> list[Rule]:
        """One for each budget, over all inputs or within a segment. None before any answer."""
        if self.checks is None or (segment is not None and segment not in self.numbers):
            return []
        number = None if segment is None else self.numbers[segment]
        if number not in self._rules:
            asked = self.detector._policy.asked
            self._rules[number] = [self._rule(clause, number) for clause in clauses(asked)]
        return self._rules[number]

    def steered(self, result: Unsteered, surplus: np.ndarray, names: np.ndarray) -> Steered:
        """Holds back those of the detector's accepted answers that an account cannot afford."""
        doubt, answer = result.doubt, result.answer
        numbers = np.array([self.numbers.get(x, -1) for x in names]) if self.numbers else 0
        known = self.outlook.risks(doubt, answer, numbers)
        strange = self.outlook.harm * surplus
        risk, accepted = known + strange * (1 - known), result.accepted.copy()
        if (doubtful := strange > self._limit / 2).any():
            # The thresholds suit earlier inputs, so only this call's can make up for a surplus.
            # The larger that is, the more of it passes for usual.
            aim = AIM * self._limit * (1 - strange.mean())
            accepted &= ~doubtful | (risk <= laxest(risk[accepted], aim))
        stance, debt = np.zeros(len(result), np.uint32), np.zeros(len(result))
        indebted = np.zeros(len(result), bool)
        scopes: list[tuple[str | None, np.ndarray]] = [(None, np.ones(len(result), bool))]
        scopes += [(name, names == name) for name in set(names) if name in self.numbers]
        for name, inside in scopes:
            for rule in self.rules(name):
                rows, score = inside, risk
                if rule.clause.kind == "class_risk":
                    rows = inside & np.isin(answer, rule.clause.classes)
                elif rule.clause.kind == "class_miss":
                    missed = result.misses(rule.clause.classes)
                    score, rows = missed + risk - doubt, inside & (missed >= 0)
                accepted[rows] &= score[rows] <= rule.threshold
                stance[inside] |= rule.debt.stance << self._bit(rule.clause, name is not None)
                indebted[rows] |= rule.debt.stance != USUAL
                debt[rows] = np.maximum(debt[rows], rule.debt.errors)
        unease = (
            _PER_CHANGE * self.outlook.unease
            + debt / HALVING_DEBT
            + (surplus.sum() > 0.03 * len(surplus))
        )
        chance = self._calm * (1 + np.minimum(unease, _MOST_UNEASE)) + 2 * (known - doubt)
        chance = np.where(indebted, np.maximum(chance, _INDEBTED_CHANCE), chance)
        return Steered(accepted, risk, surplus, stance, np.minimum(chance, MOST_CHANCE))

    @cached_property
    def _limit(self) -> float:
        return self.detector._policy.asked.tightest

    @cached_property
    def _calm(self) -> float:
        """A long account needs a smaller share, and an estimate from few labels a larger one."""
        count = max(len(self.checks) if self.checks else 0, _MANY_CHECKS)
        share = max(CALM * (_MANY_CHECKS / count) ** 0.5, LEAST_CALM)
        if self.detector._policy.estimated:
            share = max(share, 0.5 / (self._limit * max(self.detector._scorer.fitted_samples, 1)))
        return share

    @cached_property
    def _risks(self) -> np.ndarray:
        """Of the `recent` records as they would be rated now, or infinity for those held back."""
        assert self.recent is not None
        assert self.served is not None
        recent, policy = self.recent, self.detector._policy
        doubt = recent["answer_error"].astype(float)
        risks = self.outlook.risks(doubt, self.served, recent["segment"])
        most = min(max((x.threshold or 0 for x in policy.budgets), default=0), 0.5)
        held = (doubt > most) | (self.outlook.harm * recent["surplus"] > self._limit)
        return np.where(held, np.inf, risks)

    def _rule(self, clause: Clause, segment: int | None) -> Rule:
        assert self.checks is not None
        assert self.recent is not None
        checks, risks, budget = self.checks, self._risks, self.detector._policy.budget
        rows = np.isfinite(risks)
        if segment is not None:
            checks = checks[checks["segment"] == segment]
            rows &= self.recent["segment"] == segment
        bit = self._bit(clause, segment is not None)
        debt = Debt.of(Account.of(clause, checks, self.terms), self.reached, bit)
        if known := self.known:
            known = known if segment is None else known[known["segment"] == segment]
            debt = debt.at_least(Account.of(clause, known, self.terms))
        # A change that has just come to light has caused errors that no spot check has counted.
        tightness = replace(debt, errors=debt.errors + _UNSEEN * self.outlook.unease).tightness
        if not debt.share or budget is None:
            return Rule(clause, debt, -1.0)
        if clause.kind == "class_miss":
            place = [x.classes for x in budget.asked.class_miss].index(clause.classes)
            own = min(budget.miss_thresholds[place], 1) * debt.share * tightness**2
            return Rule(clause, debt, own if tightness < 1 or self.outlook.classes else 1.0)
        if clause.kind == "class_risk":
            rows &= np.isin(self.recent["answer"], clause.classes)
        usual = AIM * clause.limit
        if not self.detector._policy.estimated and rows.any():
            # Its threshold is proved, so it stands also if its doubts are too gloomy.
            usual = max(
                usual, min(self._foreseen(clause), self.recent["answer_error"][rows].mean())
            )
        aim = usual * tightness
        if rows.sum() < _LEAST_RECORDS:
            return Rule(clause, debt, 1.0 if debt.errors <= 0 and not self._changed else aim)
        threshold = laxest(risks[rows], aim)
        if debt.share < 1:
            threshold = min(threshold, float(np.quantile(risks[rows], debt.share)))
        return Rule(clause, debt, threshold)

    def _bit(self, clause: Clause, of_segment: bool) -> int:
        """Where an account keeps its stance, so that it takes no other's pause for its own."""
        return (4 * clauses(self.detector._policy.asked).index(clause) + 2 * of_segment) % 32

    @property
    def _changed(self) -> bool:
        return self.outlook.floor > self._limit / 2

    def _foreseen(self, clause: Clause) -> float:
        """The mean doubt of the accepted answers when the detector was made."""
        policy = self.detector._policy
        forecast = self.detector._scorer.forecasts[policy.asked.answer]
        ladder = forecast.ladder_of(clause.classes) if clause.classes else forecast.ladder
        most = policy.budget.threshold or 0 if policy.budget else 0
        return float(ladder.risks[ladder.thresholds <= most].max(initial=0))


def forerunners(repository: Repository, detector: Detector) -> list[str]:
    """The digests of the earlier detectors whose inputs count as this one's own.

    It came from those by a change of classes or an erasure, and has learnt nothing since.
    """
    stored = repository._metadata.get(_KEY)
    return stored.get(detector._digest, []) if stored else []


def succeed(change: Transaction, old: Detector, new: Detector) -> None:
    """Makes `old` one of the `forerunners` of `new`, in the commit that stores that."""
    earlier = change.metadata.get(_KEY, {}).get(old._digest, [])
    change.metadata[_KEY] = {new._digest: [old._digest, *earlier][:_MOST_FORERUNNERS]}


class Steering:
    """Follows one journal for one detector. Threads may share it.

    While no answer is new, a call costs one small query.
    """

    def __init__(self, journal: Journal, detector: Detector, earlier: Sequence[str] = ()) -> None:
        """`earlier` are the detector's `forerunners`."""
        self._journal, self._detector, self._earlier = journal, detector, earlier
        self._course, self._lock = Course(detector), threading.Lock()
        self._mark: Any = None
        self._frozen: Any = None
        self._next_try = 0.0
        # The latest inputs, recorded or not, and the last record that has been looked at for them.
        self._window = SurplusWindow(drift) if (drift := detector._policy.drift) else None
        self._last = np.empty(0), np.empty(0)
        self._seen = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._journal, self._detector, self._earlier)

    @property
    def course(self) -> Course:
        """As the journal is now."""
        with self._lock:
            self._follow()
            return self._course

    def steered(self, result: Assessment, segments: np.ndarray) -> Steered:
        """The verdicts on the inputs of `result`, which then count among the latest."""
        shares = np.zeros(len(result))
        with self._lock:
            if self._detector._policy.budget:
                self._follow()
                if len(judged := result._judged):
                    # It is the answer's doubt that tells a new input from one that was learnt.
                    leading, _, doubt = judged._before_reply
                    own = DriftSignals.without_nearby(
                        nearest_distances(judged.table), leading, doubt, judged.ood_p_value
                    )
                    shares[result.problem == ""] = self._surplus(own)
            course = self._course
        return course.steered(Unsteered.of(result), shares, segments)

    def recorded(self, numbers: np.ndarray) -> None:
        """These records are of inputs that it has met. They also show that the journal answers."""
        with self._lock:
            self._seen, self._next_try = int(numbers.max(initial=self._seen)), 0.0

    def take_over(self, other: "Steering") -> None:
        """Goes on from a forerunner's latest inputs, of which the journal may lack some."""
        if not (self._window and other._window and other._detector._digest in self._keys):
            return
        # After a merge, the inputs' classes would mean others.
        if self._window.reference.classes >= other._window.reference.classes:
            with other._lock:
                for inputs in other._window._calls:
                    self._window.add(inputs)
                self._seen = other._seen

    @property
    def _keys(self) -> list[str]:
        return [self._detector._digest, *self._earlier]

    def _follow(self) -> None:
        journal, began = self._journal, time.monotonic()
        if began < self._next_try:
            return
        try:
            if (frozen := latest.frozen_at(journal)) and frozen == self._frozen:
                return
            mark, last = latest.position(journal)
            if mark != self._mark:
                self._course, self._mark = Course.of(journal, self._detector), mark
            if last > self._seen:
                first = max(self._seen, last - WINDOW) + 1
                if others := latest.signals(journal, self._keys, first, last):
                    self._surplus(others)
            self._seen, self._frozen = last, frozen
        except (Error, OSError) as error:
            # A lock is waited for, and that must not happen in every call.
            if (lost := time.monotonic() - began) > _NOTICEABLE_SECONDS:
                self._next_try = began + _RESPITE * lost
            warn("The account cannot be read, so the last thresholds stand. ", error)

    def _surplus(self, inputs: DriftSignals) -> np.ndarray:
        """Adds inputs to the latest ones. A call that is repeated counts once."""
        if self._window is None:
            return np.zeros(len(inputs))
        if not np.array_equal(inputs.distances, self._last[0]):
            self._last = inputs.distances, self._window.add(inputs)
        return self._last[1]
