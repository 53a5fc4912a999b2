"""Records the blocks of one call, and turns every failure into a warning that counts the loss."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from layerknn.core.errors import Error, warn
from layerknn.core.observation import Observation
from layerknn.detector.assessment import Assessment
from layerknn.detector.judge import Judge
from layerknn.journal import recording
from layerknn.journal.database import Locked
from layerknn.journal.journal import Journal
from layerknn.journal.payloads import Sample

PATIENCE_SECONDS = 3.0
# Once the journal was found locked, predictions hardly wait for it until it is free again.
SHORT_PATIENCE_SECONDS = 0.02
# After so many warnings a server gives one a minute, which counts all that was lost.
PROMPT_WARNINGS = 100
WARNING_SECONDS = 60.0
# `status` dates a change, and the queue goes, call by call. So an endless stream is many calls.
CALL_SECONDS = 600.0


@dataclass
class _Trouble:
    """Of one journal, over all calls."""

    lost: int = 0
    warnings: int = 0
    warned: float = 0.0
    locked: bool = False


_TROUBLES: "WeakKeyDictionary[Journal, _Trouble]" = WeakKeyDictionary()


class Recorder:
    """Attributes `recorded` and `lost` count the inputs of this call.

    Set `endless` if the inputs may be a live feed, and not a file that is perhaps sorted.
    """

    def __init__(self, journal: Journal, judge: Judge, spot_check: float) -> None:
        self.recorded = self.lost = self._told = 0
        self._journal, self._judge, self._spot_check = journal, judge, spot_check
        self._trouble = _TROUBLES.setdefault(journal, _Trouble())
        self._call: int | None = None
        self._cause: object = ""
        self._began = self._call_began = time.monotonic()
        self.endless = False

    def add(
        self, seen: Observation, result: Assessment, sample: Callable[[int], Sample] | None
    ) -> None:
        trouble = self._trouble
        if self.endless and time.monotonic() - self._call_began > CALL_SECONDS:
            self._call, self._call_began = None, time.monotonic()
        try:
            numbers = recording.record(
                self._journal,
                self._judge,
                seen,
                result,
                self._spot_check,
                sample,
                call=self._call,
                patience=SHORT_PATIENCE_SECONDS if trouble.locked else PATIENCE_SECONDS,
            )
        except Exception as error:  # Whatever it is, the prediction has to get through.
            self._cause = error if isinstance(error, Error) else f"{error!r}."
            self.lost += len(seen)
            trouble.lost += len(seen)
            trouble.locked = isinstance(error, Locked)
            # A stream may never finish.
            if time.monotonic() - max(self._began, trouble.warned) > WARNING_SECONDS:
                self.finish()
        else:
            self.recorded += len(numbers)
            self._call = self._call or (int(numbers[0]) if len(numbers) else None)
            trouble.locked = False

    def finish(self) -> None:
        """Warns of what was lost."""
        trouble, now = self._trouble, time.monotonic()
        due = trouble.warnings < PROMPT_WARNINGS or now - trouble.warned > WARNING_SECONDS
        if self.lost > self._told and due:
            self._told, trouble.warned = self.lost, now
            trouble.warnings += 1
            in_all = f" ({trouble.lost:,} in all so far)" if trouble.lost > self.lost else ""
            warn(
                f"{self.lost:,} of {self.lost + self.recorded:,} inputs were not recorded{in_all}, "
                "so none of them is in the queue. ",
                self._cause,
            )
