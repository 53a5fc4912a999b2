"""The journal over time: when each detector saw drift or broke its budget, also by day."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either
from layerknn.detector.detector import Detector
from layerknn.detector.drift import DriftReference, DriftSignals
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import DetectorRecord, Journal
from layerknn.repository import Repository
from layerknn.status import budgets
from layerknn.status import drift as drift_test
from layerknn.status.budgets import BudgetTest
from layerknn.status.changepoints import FALSE_ALARM_RATE, Onset, edges_of, share
from layerknn.status.drift import Drift
from layerknn.status.rates import Verdicts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN, Estimate

# The drift test starts again every so many records, and looks back over two such laps. So it takes
# no longer for a long journal, and no more than this many inputs of one call are read.
LAP = 2**15
# The part of the false alarms that is left for all the laps after a detector's first.
LATER_LAPS = 0.2


@dataclass(frozen=True)
class BudgetVerdict:
    """The verdict on one budget, from the spot checks since the position `start`."""

    word: str
    start: int
    onset: Onset | None = None


@dataclass(frozen=True)
class Period:
    """Where the labels begin that speak for a run's present detector, as record numbers.

    Attributes:
        first: The first record after the last drift, broken budget, `fit` or `calibrate`.
        learnt: What `first` was at the last `learn`. The two differ after a `fit` or `calibrate`.
        adapted: Whether that `learn` had left the held-out data behind, because of a change.
    """

    first: int = 0
    learnt: int = 0
    adapted: bool = False


class History:
    """The records of one snapshot of the journal, under a run's present detector.

    Positions are those in `verdicts`, and an `end` is the position after the last one meant.
    """

    def __init__(
        self, repository: Repository, detector: Detector, journal: Journal, period: Period
    ) -> None:
        self.repository, self.detector, self.journal, self.period = (
            repository,
            detector,
            journal,
            period,
        )
        self.verdicts = Verdicts.of_records(journal.records())
        self.detectors = {record.number: record for record in journal.detectors()}
        key = detector._digest
        self.current = next((x.number for x in self.detectors.values() if x.key == key), None)
        self.guarantees = detector._policy.asked
        self.void = detector._is_void(repository._origin)
        self.tests = budgets.budget_tests(self.guarantees, self.verdicts)

    @cached_property
    def arrivals(self) -> np.ndarray:
        """The positions at which a detector records for the first time."""
        newest = np.maximum.accumulate(self.verdicts.detector)
        return edges_of(newest)[:-1]

    @cached_property
    def fresh_starts(self) -> list[int]:
        """The positions before which spot checks say nothing about what follows.

        A detector from `learn` carries on its predecessor's evidence, or those who learn daily
        would never gather any. It starts afresh after a broken budget, or after the change that
        `learn` last adapted to. One from the user's own fit or calibration always does, since that
        may have answered a drift. A detector that has recorded nothing yet arrives at the end.
        """
        verdicts, period, found = self.verdicts, self.period, [0]
        terms = [self._terms(self.detectors[x]) for x in verdicts.detector[self.arrivals].tolist()]
        arrivals = self.arrivals.tolist()
        if self.current is None and len(verdicts):
            arrivals.append(len(verdicts))
            terms.append((self.journal.model, self.guarantees))
        for place, arrival in enumerate(arrivals[1:], 1):
            earliest, latest = verdicts.call[arrivals[place - 1]], verdicts.call[arrival - 1]
            begins = verdicts.number[arrival] if arrival < len(verdicts) else math.inf
            if (
                terms[place] != terms[place - 1]
                or any(latest < start <= begins for start in (period.first, period.learnt))
                or (period.adapted and earliest <= period.learnt <= verdicts.number[arrival - 1])
                or any(x.broken_from(found[-1], arrival) for x in self._tests_at(arrival))
            ):
                found.append(arrival)
        return found

    def start_before(self, end: int) -> int:
        """The last of `fresh_starts` that has records before `end`."""
        return max((start for start in self.fresh_starts if start < end), default=0)

    def budgets_at(self, end: int, drift: Drift | None, first: int = 0) -> list[BudgetVerdict]:
        """The verdict on each budget at `end`. Inputs before `first` are not asked about."""
        return [
            self._verdict(x, self.start_before(end), end, drift, first) for x in self._tests_at(end)
        ]

    def present(self, drift: Drift | None, first: int = 0) -> list[BudgetVerdict]:
        """The verdict on each budget of the current detector."""
        start, end = self.fresh_starts[-1], len(self.verdicts)
        found = [self._verdict(test, start, end, drift, first) for test in self.tests]
        return [replace(x, word=UNPROVEN) if self.void and x.word == KEPT else x for x in found]

    def reference(self, detector: int) -> DriftReference | None:
        if detector == self.current:
            return drift_test.reference_of(self.detector)
        record = self.detectors[detector]
        if record.drift is None or record.model != self.journal.model:
            return None
        return DriftReference.from_json(
            record.drift, len(record.layers), self.detector._scorer.classes.count
        )

    def drift(self, detector: int, ends: Sequence[int]) -> list[Drift | None]:
        """What the test of this detector's records found at each of `ends`, which end calls."""
        reference, verdicts = self.reference(detector), self.verdicts
        own = np.flatnonzero((verdicts.detector == detector) & verdicts.judged)
        calls, counts = verdicts.call[own], own.searchsorted(ends)
        found: list[Drift | None] = [None] * len(ends)
        if reference is None or not len(own):
            return found
        laps = np.where(counts > 0, calls[counts - 1] // LAP - 1, -2)
        laps[(counts > 0) & (laps * LAP <= calls[0])] = -1
        for lap in np.unique(laps[counts > 0]).tolist():
            wanted = np.flatnonzero(laps == lap)
            rows = own[calls.searchsorted(lap * LAP) : counts[wanted].max()]
            rows, signs = self.signs(rows)
            edges = edges_of(verdicts.call[rows])
            checks = edges.searchsorted(rows.searchsorted(np.asarray(ends)[wanted]))
            wanted, checks = wanted[checks > 0], checks[checks > 0]
            alpha = FALSE_ALARM_RATE * (1 - LATER_LAPS if lap < 0 else LATER_LAPS * share(lap))
            drifts = drift_test.in_stream(reference, signs, edges, checks.tolist(), alpha)
            for place, drift in zip(wanted, drifts, strict=True):
                if drift:
                    found[place] = replace(drift, onset=Onset(*rows[list(drift.onset)].tolist()))
        return found

    def present_drift(self, first: int = 0) -> Drift | None:
        """That of the current detector. If it began before `first`, it must also show since."""
        if self.current is None:
            return None
        (drift,) = self.drift(self.current, [len(self.verdicts)])
        if drift and drift.onset.likely < first:
            rows = first + np.flatnonzero(self.verdicts.detector[first:] == self.current)
            rows, signs = self.signs(rows[-LAP:])
            reference = drift_test.reference_of(self.detector)
            counts = drift_test.count(reference, signs)
            return drift if drift_test.in_batch(reference, counts, len(rows), 0.2) else None
        return drift

    def signs(self, rows: np.ndarray) -> tuple[np.ndarray, DriftSignals]:
        """Those of one detector's `rows` that are read, and their signs."""
        rows = rows[self.verdicts.judged[rows]]
        sizes = np.diff(edges_of(self.verdicts.call[rows]))
        rows = rows[np.random.default_rng(0).random(len(rows)) * np.repeat(sizes, sizes) < LAP]
        numbers, distances, nearby = self.journal.surroundings(self.verdicts.number[rows].tolist())
        # `by_day` reads these only when it is asked for, so some may have been erased by then.
        rows = rows[np.isin(self.verdicts.number[rows], numbers)]
        places = numbers.searchsorted(self.verdicts.number[rows])
        return rows, self.verdicts[rows].signs(distances[places], nearby[places])

    def moment(self, position: int) -> datetime:
        return datetime.fromtimestamp(self.verdicts.time[position]).astimezone()

    def _verdict(
        self, test: BudgetTest, start: int, end: int, drift: Drift | None, first: int
    ) -> BudgetVerdict:
        if onset := test.broken_from(start, end, first):
            return BudgetVerdict(BROKEN, onset.likely, onset)
        start = max(start, first, drift.onset.sure if drift else 0)
        covered = 2 * np.count_nonzero(self.verdicts.chance[start:end]) >= end - start
        return BudgetVerdict(KEPT if covered and test.kept(start, end) else UNPROVEN, start)

    def _tests_at(self, end: int) -> list[BudgetTest]:
        """The tests of the newest detector before `end`."""
        _, guarantees = self._terms(self.detectors[self.newest(end)])
        same = guarantees == self.guarantees
        return self.tests if same else budgets.budget_tests(guarantees, self.verdicts)

    def newest(self, end: int) -> int:
        """The detector that was the last to arrive before `end`."""
        return int(self.verdicts.detector[self.arrivals[self.arrivals.searchsorted(end) - 1]])

    def _terms(self, record: DetectorRecord) -> tuple[str, Guarantees]:
        """Its model and guarantees. Those that format 1 did not keep are taken to be today's."""
        completed = replace(self.guarantees, **record.guarantees)
        alike = (record.model, completed) == (self.journal.model, self.guarantees)
        return record.model, completed if alike else Guarantees(**record.guarantees)


if TYPE_CHECKING:
    import pandas as pd

_RATES = "error_rate", "accepted_error_rate"
_PARTS = {"": "value", "_low": "low", "_high": "high", "_labelled": "labelled"}
_TYPES = {
    "inputs": int,
    "drift": "boolean",
    "review_share": float,
    "unfamiliar_share": float,
    "labels": int,
    "unanswered": int,
    **{rate + part: bool if part == "_labelled" else float for rate in _RATES for part in _PARTS},
}


def by_class(
    verdicts: Verdicts, fitted_on: int, drifted: bool, showing: Sequence[int], classes: Classes
) -> "pd.DataFrame":
    """The table by predicted class. Accepted answers are listed under the answer."""
    import pandas as pd

    predicted, answered = dict(_split(verdicts.prediction)), dict(_split(verdicts.answer))
    indices, nothing, rows = sorted(predicted.keys() | answered.keys()), np.empty(0, int), []
    for index in indices:
        part, answers = (verdicts[x.get(index, nothing)] for x in (predicted, answered))
        overall = part.error_rate(fitted_on * len(part) / len(verdicts), drifted)
        accepted = answers.accepted_error_rate(fitted_on * len(answers) / len(verdicts), drifted)
        rows.append(_row(part, index in showing, overall, accepted))
    labels = pd.Index(list(map(classes.name, indices)), name="class")
    return pd.DataFrame(rows, labels, list(_TYPES)).astype(_TYPES)


def single_day(verdicts: Verdicts, fitted_on: int, drifted: bool, budget: str) -> "pd.DataFrame":
    rows = [_day(verdicts, fitted_on, drifted, budget, False)] if len(verdicts) else []
    return _days([date.today()] * len(rows), rows)


def by_day(history: History, first: int, fitted_on: int) -> "pd.DataFrame":
    """The table by day.

    A day's `drift` and `budget` are those at its end, or before a new detector's arrival.
    `drift` is missing where the detector of that day cannot be tested any more.
    """
    verdicts = history.verdicts
    if first >= len(verdicts):
        return _days([], [])
    times = verdicts.time[first:]
    begin, last = date.fromtimestamp(times.min()), date.fromtimestamp(times.max())
    dates = [begin + timedelta(day) for day in range((last - begin).days + 1)]
    midnights = np.array([datetime.combine(day, time()).timestamp() for day in dates])
    days = {
        dates[x - 1]: first + rows for x, rows in _split(midnights.searchsorted(times, "right"))
    }
    arrivals = history.arrivals[1:]
    ends = {
        day: [*arrivals[(arrivals > rows[0]) & (arrivals <= rows[-1])].tolist(), int(rows[-1]) + 1]
        for day, rows in days.items()
    }
    drifts: dict[int, Drift | None] = {}
    moments = np.unique(np.concatenate(list(ends.values())))
    with history.journal.snapshot():
        for detector, places in _split(np.array([history.newest(end) for end in moments])):
            if history.reference(detector):
                own = moments[places].tolist()
                drifts |= zip(own, history.drift(detector, own), strict=True)
    found = []
    for day, rows in days.items():
        known = [drifts[end] is not None for end in ends[day] if end in drifts]
        words = [x.word for end in ends[day] for x in history.budgets_at(end, drifts.get(end))]
        new = bool(np.isin(arrivals, rows).any())
        drifted = any(known) if known else None
        found.append(_day(verdicts[rows], fitted_on, drifted, budgets.together(words), new))
    return _days(list(days), found)


def _day(
    verdicts: Verdicts, fitted_on: int, drift: bool | None, budget: str, new: bool
) -> list[Any]:
    overall = verdicts.error_rate(fitted_on, bool(drift))
    accepted = verdicts.accepted_error_rate(fitted_on, bool(drift))
    return [*_row(verdicts, drift, overall, accepted), budget, new]


def _days(days: Sequence[date], rows: Sequence[list[Any]]) -> "pd.DataFrame":
    import pandas as pd

    types = {**_TYPES, "budget": str, "new_detector": bool}
    return pd.DataFrame(rows, pd.DatetimeIndex(list(days), name="day"), list(types)).astype(types)


def _row(verdicts: Verdicts, drift: bool | None, *rates: Estimate) -> list[Any]:
    """The values of `_TYPES`."""
    shares = [x.mean() if len(x) else math.nan for x in (~verdicts.accepted, verdicts.unfamiliar)]
    counts = [(verdicts.spot & x).sum() for x in (verdicts.answered, ~verdicts.answered)]
    counts[1] += verdicts.waiting.sum()
    parts = [getattr(rate, part) for rate in rates for part in _PARTS.values()]
    return [len(verdicts), drift, *shares, *counts, *parts]


def _split(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key with its positions, both in ascending order."""
    order = np.argsort(keys, kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, firsts)[1:], strict=True)


_SPAN = re.compile(r"(\d+(?:\.\d+)?) *(h|hours?|d|days?|w|weeks?)")
_SECONDS = {"h": 3_600, "d": 86_400, "w": 604_800}
# In 1973. A smaller number was not meant as seconds since 1970.
_EARLIEST, _LATEST = 1e8, 1e11


def seconds(since: Any) -> float:
    """A user's `since` in seconds since 1970. It is local time, or a span back from now."""
    given = since
    if isinstance(since, np.datetime64 | np.timedelta64):
        since = since.astype(f"{since.dtype.kind}8[us]").item()
    try:
        if isinstance(since, str):
            if span := _SPAN.fullmatch(text := since.strip().lower()):
                return datetime.now().timestamp() - float(span[1]) * _SECONDS[span[2][0]]
            since = datetime.fromisoformat(text.upper())
        if isinstance(since, timedelta) and since >= timedelta(0):
            return datetime.now().timestamp() - since.total_seconds()
        if isinstance(since, date):
            clock = since.timetz() if isinstance(since, datetime) else datetime.min.time()
            return datetime.combine(since, clock).timestamp()
    except (ValueError, OverflowError):
        pass
    if isinstance(since, Real) and _EARLIEST < float(since) < _LATEST:
        return float(since)
    raise ArgumentError(
        Either("since", "--since"),
        ' must be a date or time such as "2026-03-01" or "2026-03-01 14:00", or a span such as '
        f'"7d" or "12h", not {given!r}.',
    )
