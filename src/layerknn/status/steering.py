"""Steers `assess` by the journal's answers and by the latest inputs, whether it records or not."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from layerknn.core.errors import Error, warn
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift import DriftSignals, nearest_distances
from layerknn.detector.surplus import WINDOW, SurplusWindow
from layerknn.journal import latest
from layerknn.journal.journal import Journal
from layerknn.repository import Repository
from layerknn.status.course import Course, Steered, Unsteered
from layerknn.store.transaction import Transaction

# A journal that took so long to fail is left alone for so many times as long.
_NOTICEABLE_SECONDS, _RESPITE = 0.5, 20
# In the manifest: the digest of a detector, and those of its `forerunners`.
_KEY, _MOST_FORERUNNERS = "forerunners", 20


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
