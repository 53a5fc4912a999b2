"""Records the blocks of one call, and turns every failure into a warning that counts the loss."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from layerknn.core.errors import Error, warn
from layerknn.core.observation import Observation
from layerknn.data.originals import Original
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.journal import recording
from layerknn.journal.database import Locked
from layerknn.journal.journal import Journal

PATIENCE_SECONDS = 3.0
# Once the journal was found locked, predictions hardly wait for it until it is free again.
SHORT_PATIENCE_SECONDS = 0.02
# After so many warnings a server gives one a minute, which counts all that was lost.
PROMPT_WARNINGS = 100
WARNING_SECONDS = 60.0
# `status` dates a change, and the queue goes, call by call. So an endless stream is many calls.
CALL_SECONDS = 600.0


class Recorder:
    """Attributes `recorded` and `lost` count the inputs of this call.

    It is a context, at whose end it warns of what was lost. `endless` says that the inputs may be
    a live feed, and not a file that is perhaps sorted.
    """

    def __init__(self, journal: Journal, detector: Detector, endless: bool = False) -> None:
        self.recorded = self.lost = self._told = 0
        self._journal, self._detector, self._endless = journal, detector, endless
        self._call: int | None = None
        self._cause: object = ""
        self._began = self._call_began = time.monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.finish()

    def add(
        self,
        observation: Observation,
        result: Assessment,
        verdicts: np.ndarray,
        originals: Sequence[Original],
    ) -> None:
        """Records one block, within an `attempt`."""
        if self._endless and time.monotonic() - self._call_began > CALL_SECONDS:
            self._call, self._call_began = None, time.monotonic()
        patience = SHORT_PATIENCE_SECONDS if self._journal.losses.locked else PATIENCE_SECONDS
        block = observation, result, verdicts, originals
        numbers = recording.record(
            self._journal, self._detector, *block, call=self._call, patience=patience
        )
        self.recorded += len(numbers)
        self._call = self._call or (int(numbers[0]) if len(numbers) else None)
        self._journal.losses.locked = False

    @contextmanager
    def attempt(self, count: int) -> Iterator[None]:
        """Counts so many inputs as lost if the block raises."""
        losses = self._journal.losses
        try:
            yield
        except Exception as error:  # Whatever it is, the prediction has to get through.
            self._cause = error if isinstance(error, Error) else f"{error!r}."
            self.lost += count
            losses.inputs += count
            losses.locked = isinstance(error, Locked)
            # A stream may never finish.
            if time.monotonic() - max(self._began, losses.warned) > WARNING_SECONDS:
                self.finish()

    def finish(self) -> None:
        """Warns of what was lost."""
        losses, now = self._journal.losses, time.monotonic()
        due = losses.warnings < PROMPT_WARNINGS or now - losses.warned > WARNING_SECONDS
        if self.lost > self._told and due:
            self._told, losses.warned = self.lost, now
            losses.warnings += 1
            in_all = f" ({losses.inputs:,} in all so far)" if losses.inputs > self.lost else ""
            warn(
                f"{self.lost:,} of {self.lost + self.recorded:,} inputs were not recorded{in_all}, "
                "so none of them is in the queue. ",
                self._cause,
            )
