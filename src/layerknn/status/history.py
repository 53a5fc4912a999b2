"""The journal as a story of detectors: when each saw drift, and when its budget broke."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np

from layerknn.detector.detector import Detector
from layerknn.detector.drift import DriftReference, DriftSignals
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import DetectorRecord, Journal
from layerknn.learning import cursor
from layerknn.repository import Repository
from layerknn.status import budgets, drift_test
from layerknn.status.budgets import Claim
from layerknn.status.changepoints import FALSE_ALARM_RATE, Onset, edges_of, share
from layerknn.status.drift_test import Drift
from layerknn.status.facts import Facts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN

# The drift test starts again every so many records, and looks back over two such laps. So it takes
# no longer for a long journal, and no more than this many inputs of one call are read.
LAP = 2**15
# The part of the false alarms that is left for all the laps after a detector's first.
LATER_LAPS = 0.2


@dataclass(frozen=True)
class Verdict:
    """On one budget, from the spot checks since the position `start`."""

    word: str
    start: int
    onset: Onset | None = None


class History:
    """Positions are those in `facts`, and an `end` is the position after the last one meant."""

    def __init__(self, folder: Repository, detector: Detector, journal: Journal) -> None:
        self.folder, self.detector, self.journal = folder, detector, journal
        self.facts = Facts.of_records(journal.records())
        # These are read second, so that every record's detector is among them.
        self.detectors = {judged.number: judged for judged in journal.detectors()}
        key = detector._digest
        self.current = next((x.number for x in self.detectors.values() if x.key == key), None)
        self.asked = detector._policy.asked
        self.void = detector._scorer.origin.revision != folder._origin.revision
        self.claims = budgets.claims(self.asked, self.facts)

    @cached_property
    def arrivals(self) -> np.ndarray:
        """The positions at which a detector records for the first time."""
        newest = np.maximum.accumulate(self.facts.detector)
        return edges_of(newest)[:-1]

    @cached_property
    def fresh_starts(self) -> list[int]:
        """The positions before which spot checks say nothing about what follows.

        A detector from `learn` carries on its predecessor's evidence, or those who learn daily
        would never gather any. It starts afresh after a broken budget, or after the change that
        `learn` last adapted to. One from the user's own fit or calibration always does, since that
        may have answered a drift. A detector that has recorded nothing yet arrives at the end.
        """
        facts, found = self.facts, [0]
        since, adapted = cursor.start_of(self.folder, self.journal)
        own = cursor.made(self.folder, self.detector)
        terms = [self._terms(self.detectors[x]) for x in facts.detector[self.arrivals].tolist()]
        arrivals = self.arrivals.tolist()
        if self.current is None and len(facts):
            arrivals.append(len(facts))
            terms.append((self.journal.model, self.asked.max_risk))
        for place, arrival in enumerate(arrivals[1:], 1):
            last, ended = facts.number[arrival - 1], arrival == len(facts)
            if (
                terms[place] != terms[place - 1]
                or (not own and (ended or facts.detector[arrival] == self.current))
                or (last < since and (ended or since <= facts.number[arrival]))
                or (adapted and facts.call[arrivals[place - 1]] <= since <= last)
                or any(x.broken_from(found[-1], arrival) for x in self._claims_at(arrival))
            ):
                found.append(arrival)
        return found

    def start_before(self, end: int) -> int:
        """The last of `fresh_starts` that has records before `end`."""
        return max((start for start in self.fresh_starts if start < end), default=0)

    def verdicts(self, end: int, drift: Drift | None, first: int = 0) -> list[Verdict]:
        """On each budget, as it stood at `end`. Inputs before `first` are not asked about."""
        return [
            self._verdict(x, self.start_before(end), end, drift, first)
            for x in self._claims_at(end)
        ]

    def present(self, drift: Drift | None, first: int = 0) -> list[Verdict]:
        """On each budget of the current detector."""
        start, end = self.fresh_starts[-1], len(self.facts)
        found = [self._verdict(claim, start, end, drift, first) for claim in self.claims]
        return [replace(x, word=UNPROVEN) if self.void and x.word == KEPT else x for x in found]

    def reference(self, detector: int) -> DriftReference | None:
        if detector == self.current:
            return drift_test.reference_of(self.detector)
        judged = self.detectors[detector]
        if judged.drift is None or judged.model != self.journal.model:
            return None
        return DriftReference.from_json(
            judged.drift, len(judged.layers), self.detector._scorer.classes.count
        )

    def drift(self, detector: int, ends: Sequence[int]) -> list[Drift | None]:
        """What the test of this detector's records found at each of `ends`, which end calls."""
        reference, facts = self.reference(detector), self.facts
        own = np.flatnonzero(facts.detector == detector)
        calls, counts = facts.call[own], own.searchsorted(ends)
        found: list[Drift | None] = [None] * len(ends)
        if reference is None or not len(own):
            return found
        laps = np.where(counts > 0, calls[counts - 1] // LAP - 1, -2)
        laps[(counts > 0) & (laps * LAP <= calls[0])] = -1
        for lap in np.unique(laps[counts > 0]).tolist():
            asked = np.flatnonzero(laps == lap)
            rows = own[calls.searchsorted(lap * LAP) : counts[asked].max()]
            rows, signs = self.signs(rows)
            edges = edges_of(facts.call[rows])
            checks = edges.searchsorted(rows.searchsorted(np.asarray(ends)[asked]))
            asked, checks = asked[checks > 0], checks[checks > 0]
            level = FALSE_ALARM_RATE * (1 - LATER_LAPS if lap < 0 else LATER_LAPS * share(lap))
            drifts = drift_test.in_stream(reference, signs, edges, checks.tolist(), level)
            for place, drift in zip(asked, drifts, strict=True):
                if drift:
                    found[place] = replace(drift, onset=Onset(*rows[list(drift.onset)].tolist()))
        return found

    def present_drift(self, first: int = 0) -> Drift | None:
        """That of the current detector. If it began before `first`, it must also show since."""
        if self.current is None:
            return None
        (drift,) = self.drift(self.current, [len(self.facts)])
        if drift and drift.onset.likely < first:
            rows = first + np.flatnonzero(self.facts.detector[first:] == self.current)
            rows, signs = self.signs(rows[-LAP:])
            reference = drift_test.reference_of(self.detector)
            counts = drift_test.count(reference, signs)
            return drift if drift_test.in_batch(reference, counts, len(rows), 0.2) else None
        return drift

    def signs(self, rows: np.ndarray) -> tuple[np.ndarray, DriftSignals]:
        """Those of one detector's `rows` that are read, and their signs."""
        sizes = np.diff(edges_of(self.facts.call[rows]))
        rows = rows[np.random.default_rng(0).random(len(rows)) * np.repeat(sizes, sizes) < LAP]
        numbers, distances, nearby = self.journal.surroundings(self.facts.number[rows].tolist())
        rows = rows[np.isin(self.facts.number[rows], numbers)]  # Some may just have been erased.
        places = numbers.searchsorted(self.facts.number[rows])
        return rows, self.facts[rows].signs(distances[places], nearby[places])

    def moment(self, position: int) -> datetime:
        return datetime.fromtimestamp(self.facts.time[position]).astimezone()

    def _verdict(
        self, claim: Claim, start: int, end: int, drift: Drift | None, first: int
    ) -> Verdict:
        if onset := claim.broken_from(start, end, first):
            return Verdict(BROKEN, onset.likely, onset)
        start = max(start, first, drift.onset.sure if drift else 0)
        covered = 2 * np.count_nonzero(self.facts.chance[start:end]) >= end - start
        return Verdict(KEPT if covered and claim.kept(start, end) else UNPROVEN, start)

    def _claims_at(self, end: int) -> list[Claim]:
        """Those of the newest detector before `end`. The journal keeps only its `max_risk`."""
        judged = self.detectors[self.newest(end)]
        if self._terms(judged) == (self.journal.model, self.asked.max_risk):
            return self.claims
        return budgets.claims(
            Guarantees(judged.max_risk, judged.confidence_level or 0.9), self.facts
        )

    def newest(self, end: int) -> int:
        """The detector that was the last to arrive before `end`."""
        return int(self.facts.detector[self.arrivals[self.arrivals.searchsorted(end) - 1]])

    @staticmethod
    def _terms(judged: DetectorRecord) -> tuple[str, float | None]:
        return judged.model, judged.max_risk
