"""The journal over time: its inputs by day and call, and when they drifted."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date, datetime, time
from functools import cached_property, partial

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.errors import Error
from layerknn.core.keys import edges_of
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift_reference import DriftReference, DriftSignals
from layerknn.detector.surplus import surplus
from layerknn.journal import latest
from layerknn.journal.journal import Journal
from layerknn.journal.schema import before_reply
from layerknn.status.account import BudgetEvidence
from layerknn.status.changepoints import FALSE_ALARM_RATE, Onset, share
from layerknn.status.drift import Drift, Stream, explained, in_batch, reference_of
from layerknn.status.rates import Verdicts

# The drift test starts again every so many records, and looks back over two such laps. So it takes
# no longer for a long journal, and no more than this many inputs of one call are read.
LAP = 2**15
# The part of the false alarms that is left for all the laps after the first.
LATER_LAPS = 0.2
# A drift is history once `learn` has had so many answers from it, and then so many inputs in a row
# have had no more than this share of a surplus.
_TAUGHT, _SETTLED, _NO_SURPLUS = 10, 100, 0.02


class History:
    """The records of one snapshot of the journal, whose inputs arose `since` a time.

    They are in the order of their days, and within a day in that of their calls. A call that spans
    several days counts as one for each. An `end` is the position after the last one meant.

    Attributes:
        days: Each record's local day, as its ordinal.
        current: The number of the present detector, if it has recorded anything.
        evidence: The records with the spot checks, which are read once for all who need them.
    """

    def __init__(self, detector: Detector, journal: Journal, since: float | None = None) -> None:
        self.detector, self.journal, records = detector, journal, journal.records(since)
        days = _days(records["time"])
        calls = days << 40 | records["call"]
        if (np.diff(calls) < 0).any():
            order = np.argsort(calls, kind="stable")
            records, days, calls = records[order], days[order], calls[order]
        self.records, self.days, self.calls = records, days, calls
        # The laps stay where they are when the oldest records make room.
        self._offset = int(records["number"].min()) if len(records) and since is None else 0
        self.current = max(journal.numbers_of([detector._digest]), default=None)
        terms = latest.terms(journal)
        if self.current:  # Format 1 has not kept all of them.
            terms[self.current] = detector._policy.asked
        last_old = journal.last_of_format_1()
        checks = (every := journal.spot_checks()), latest.spot_checks(journal, every)
        # Format 1 kept no budgets of classes, so they are taken to have been today's.
        asked = detector._policy.asked
        for number in np.unique(records["detector"][records["number"] <= last_old]).tolist():
            if number in terms and terms[number].max_risk == asked.max_risk:
                terms[number] = asked
        self.evidence = BudgetEvidence(
            records, np.arange(len(records)), calls, *checks, terms, last_old
        )
        self.verdicts = Verdicts.of_records(records, checks[0])

    def __len__(self) -> int:
        return len(self.records)

    def moment(self, position: int) -> datetime:
        """When the inputs of this one's call began to arise."""
        first, end = (self.calls.searchsorted(self.calls[position], x) for x in ("left", "right"))
        return datetime.fromtimestamp(self.records["time"][first:end].min()).astimezone()

    @cached_property
    def last_lap(self) -> "Lap":
        """The test for drift as it stands now."""
        return Lap(self, *self._lap(len(self)), [len(self)])

    def drifts(self, ends: Sequence[int]) -> dict[int, Drift | None]:
        """The finding at each of `ends`, which end calls, unless nothing could be tested then."""
        found: dict[int, Drift | None] = {}
        laps = {end: self._lap(end) for end in ends}
        for lap in set(laps.values()):
            found |= Lap(self, *lap, [end for end in ends if laps[end] == lap]).found
        return found

    def _lap(self, end: int) -> tuple[int, float]:
        """Where the test at `end` begins, and its chance of a false alarm."""
        call = self.calls.searchsorted(self.calls[end - 1]) if end else 0
        lap = int(call + self._offset) // LAP - 1
        if (first := lap * LAP - self._offset) <= 0:
            return 0, FALSE_ALARM_RATE * (1 - LATER_LAPS)
        first = int(self.calls.searchsorted(self.calls[first - 1], "right"))
        return first, FALSE_ALARM_RATE * LATER_LAPS * share(lap)


class Lap:
    """The test for drift from the position `first` on, over all detectors of the run's model.

    Attributes:
        found: The drift at each of the `ends`, unless nothing could be tested by then.
        learnt: The first position and the end of each drift that has been learnt.
        tested: How many inputs were counted against the present detector's reference.
        floors: The rate of each event that those learnt drifts have made usual.
        taught: If the last drift has had its `learn`, and only waits for calm inputs, the share of
            its inputs that people answered. Otherwise 0.
    """

    def __init__(self, history: History, first: int, alpha: float, ends: Sequence[int]) -> None:
        self.found: dict[int, Drift | None] = {}
        self.learnt: list[tuple[int, int]] = []
        self.floors: np.ndarray | float = 0
        self._history, self.tested, self.taught = history, 0, 0.0
        references = dict(self._references(history.records["detector"][first : max(ends)]))
        rows, signs = self._signs(first, max(ends), list(references))
        if not len(rows):
            return
        distinct = {_key(*x): x for x in references.values()}
        places = {key: place for place, key in enumerate(distinct)}
        lookup = np.zeros(max(references) + 1, int)
        lookup[list(references)] = [places[_key(*x)] for x in references.values()]
        used, which = np.unique(lookup[history.records["detector"][rows]], return_inverse=True)
        known, learnt = zip(*(list(distinct.values())[x] for x in used), strict=True)
        own = _key(reference_of(history.detector), history.detector._policy.estimated)
        self.tested = int(np.count_nonzero(used[which] == places.get(own)))
        self._rows, edges = rows, edges_of(history.calls[rows])
        stream = Stream(known, learnt, which, signs, edges)
        calls = {end: int(edges.searchsorted(rows.searchsorted(end))) for end in ends}
        lessons = set(stream.arrivals[list(learnt)].tolist())
        found = dict(self._followed(stream, alpha, set(calls.values()), lessons))
        self.found = {end: found[count] for end, count in calls.items() if count}
        self.floors = stream.floors

    def _followed(
        self, stream: Stream, alpha: float, wanted: set[int], lessons: set[int]
    ) -> Iterator[tuple[int, Drift | None]]:
        """The drift after each `wanted` number of calls. `lessons` follow a `learn`."""
        rows, edges, records = self._rows, stream.edges, self._history.records
        first, drift, settled, answers = 0, None, None, 0
        for calls in sorted(wanted | lessons):
            if drift and settled and settled[1] <= calls:
                self.learnt.append((drift.onset.likely, int(rows[edges[settled[1]] - 1]) + 1))
                stream.accustom(*settled)
                first, settled = settled[1], None
            if not settled and (
                drift := stream.drift(calls, alpha, first) if calls > first else None
            ):
                drift = replace(drift, onset=Onset(*rows[list(drift.onset)].tolist()))
                answers = records.answered[drift.onset.likely : rows[edges[calls] - 1] + 1].sum()
                if calls in lessons and answers >= _TAUGHT:
                    settled = self._settled(edges, calls)
            yield calls, drift
        # A `learn` after which nothing was recorded is not among the lessons.
        fresh = self._history.detector._policy.estimated and not self.tested
        if drift and (settled or (fresh and answers >= _TAUGHT)):
            self.taught = answers / drift.size

    def _settled(self, edges: np.ndarray, first: int) -> tuple[int, int]:
        """The first calls from `first` on that have no surplus. They may lie beyond the last."""
        surplus = np.append(0, self._history.records["surplus"][self._rows]).cumsum()[edges]
        begins = edges.searchsorted(edges - _SETTLED, "right") - 1
        calm = surplus - surplus[begins] <= _NO_SURPLUS * (edges - edges[begins])
        if not (calm := calm & (begins >= first)).any():
            return first, len(edges)
        return int(begins[calm.argmax()]), int(calm.argmax())

    def _references(self, judges: np.ndarray) -> Iterator[tuple[int, tuple[DriftReference, bool]]]:
        """Each detector's, if it is like the present one's, and whether it is learnt."""
        history, own = self._history, reference_of(self._history.detector)
        for record in history.journal.detectors(np.flatnonzero(np.bincount(judges))):
            if record.number == history.current:
                yield record.number, (own, history.detector._policy.estimated)
            elif record.drift and record.model == history.journal.model and own.layers:
                found = DriftReference.from_json(record.drift, len(record.layers), own.classes)
                yield record.number, (found, record.learnt)

    def _signs(self, first: int, end: int, detectors: list[int]) -> tuple[np.ndarray, DriftSignals]:
        """The positions that are read, and their signals."""
        history, records = self._history, self._history.records
        judged = history.verdicts.judged[first:end]
        rows = first + np.flatnonzero(judged & np.isin(records["detector"][first:end], detectors))
        sizes = np.diff(edges_of(history.calls[rows]))
        rows = rows[np.random.default_rng(0).random(len(rows)) * np.repeat(sizes, sizes) < LAP]
        numbers, distances, nearby = history.journal.surroundings(records["number"][rows].tolist())
        # The table by day reads these only when it is asked for, so some may be erased by then.
        rows = rows[np.isin(records["number"][rows], numbers)]
        places = numbers.searchsorted(records["number"][rows])
        own = records.verdicts[rows]
        scores = records.legend.leading(own), before_reply(own, "error_probability")
        return rows, DriftSignals(distances[places], nearby[places], *scores, own["ood_p_value"])


def _key(reference: DriftReference, learnt: bool) -> tuple[bytes, bytes, bool]:
    return reference.counts.tobytes(), reference.cuts.tobytes(), learnt


def _days(times: np.ndarray) -> np.ndarray:
    if not len(times):
        return np.zeros(0, np.int64)
    first, last = (date.fromtimestamp(x).toordinal() for x in (times.min(), times.max()))
    dates = map(date.fromordinal, range(first + 1, last + 1))
    midnights = np.array([datetime.combine(day, time()).timestamp() for day in dates])
    return first + midnights.searchsorted(times, "right")


class DriftWatch:
    """Tests all the inputs that were added, as one batch.

    A learnt reference has only as much of a learnt drift as people have answered, which is far less
    than goes on arriving. So what the `journal` shows to be learnt is no drift here either.
    """

    def __init__(
        self, detector: Detector, journal: Journal, class_names: Sequence[str] | None = None
    ) -> None:
        self._detector, self._journal = detector, journal
        self.reference = reference_of(detector)
        self._layers, self._classes = detector.layers, Classes(self.reference.classes, class_names)
        self._counts, self._size, self._surplus = np.zeros_like(self.reference.counts), 0, 0.0
        self._learnt = detector._policy.estimated

    def add(self, result: Assessment) -> None:
        signs = DriftSignals.of_result(result := result._judged)
        self._counts += self.reference.count(signs)
        self._size += len(signs)
        if self._learnt:
            # As in `Steering`, a surplus is read from the answer's doubt, and not the model's.
            own = replace(signs, error_probability=result._before_reply[2])
            self._surplus += surplus(self.reference, own, len(own)).sum()

    def found(self) -> Drift | None:
        test = partial(in_batch, self.reference, self._counts, self._size, self._learnt)
        if (drift := test()) is None or not self._learnt:
            return drift
        try:
            with self._journal.snapshot():
                lap = History(self._detector, self._journal).last_lap
        except Error:  # The verdicts need no journal, so the call must not fail.
            return drift
        if not lap.taught or self._surplus > _NO_SURPLUS * self._size:
            return test(lap.floors)
        # No calm inputs have shown the new rates yet. But what people have answered limits how much
        # a class can have gained by the lesson, so the classes' shares are still tested.
        floors, reference = np.ones(len(self._counts)), self.reference
        shares, usual = (reference.parts(x)[1][0] for x in (floors, reference.counts))
        shares[:] = np.minimum(usual / reference.size + lap.taught, 1)
        return test(np.maximum(floors, lap.floors))

    def warning(self) -> str | None:
        """What to tell the user, if the inputs have drifted."""
        if (found := self.found()) is None:
            return None
        return " ".join(
            [
                "These inputs have drifted from the calibration data, so there may be more errors "
                "than expected, also among accepted answers.",
                *explained(found, self._layers, self._classes).signs[:2],
                "Only labels can tell: see layerknn status.",
            ]
        )
