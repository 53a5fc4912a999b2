"""Keeps the journal's status at hand, since a long journal's takes seconds to work out."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from layerknn.core.errors import muted
from layerknn.data.tables.writers import finite
from layerknn.journal import latest, outbox, recorder
from layerknn.journal.address import Address
from layerknn.run import Run, RunState
from layerknn.server import background
from layerknn.server.background import Chore, Pulse
from layerknn.server.webhooks import Webhooks
from layerknn.status.result import Status

# Up to so many records, the status takes about a tenth of a second, and is made for whoever asks.
FEW_RECORDS = 20_000
# Otherwise the pauses are so many times as long as the processor time that it took.
_RESPITE, _GLANCE_SECONDS = 30, 2.0
# It also depends on the time, as when a lease runs out.
_STALE_SECONDS = 300.0
_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class KeptStatus:
    """A status, and its JSON.

    Attributes:
        oldest: When the item was queued that has been open the longest.
        cost: The processor time that it took.
        mark: Differs once the journal or the run has changed.
        taken: When, by `time.monotonic`.
    """

    status: Status
    body: bytes
    oldest: float | None
    cost: float
    mark: Any = None
    taken: float = 0.0

    @classmethod
    def of(cls, state: RunState) -> Self:
        began = time.thread_time()
        with muted():
            status = state.status()
        body, oldest = json.dumps(finite(status.to_dict())), recorder.oldest_open(state.journal)
        # Its frames hold every record.
        slim = replace(status, previews=(), _frames={})
        return cls(slim, body.encode(), oldest, time.thread_time() - began)

    @property
    def age(self) -> float:
        return time.monotonic() - self.taken

    def is_due(self, mark: Any, at_once: bool) -> bool:
        """Whether to make another, now that the journal and the run have this `mark`."""
        if mark == self.mark:
            return self.age > max(_STALE_SECONDS, _RESPITE * self.cost)
        return at_once or self.age > _RESPITE * self.cost


class Watch:
    """Follows one run's journal in the background, and tells the `webhooks` of its alerts."""

    def __init__(self, run: Run, pulse: Pulse, webhooks: Webhooks | None) -> None:
        self._run, self._pulse, self._webhooks = run, pulse, webhooks
        self.kept: KeptStatus | None = None
        self.undelivered, self._is_long, self._is_asked = 0, False, False
        self._reaching = Chore(self._reach, "The journal cannot be used.")
        self._following = Chore(self._follow, "The status cannot be worked out.")
        self.chores = [self._reaching, self._following]

    async def reachable(self) -> bool:
        """Whether the journal answers now, and has not moved."""
        return not self._pulse.stalled and await self._reaching.succeeds(_PATIENCE_SECONDS)

    async def refresh(self) -> None:
        """Brings `kept` up to date, if that is cheap."""
        if self.kept is None or not self._is_long:
            self._is_asked = True
            await self._following.succeeds(_PATIENCE_SECONDS)

    def _reach(self) -> float:
        """It also runs unasked, to notice a journal that hangs wherever a batch waits for it."""
        journal = self._run._state.journal
        with self._pulse.watching(), journal.snapshot():
            self.undelivered = outbox.waiting(journal)
            journal.refuse_retired()
        return _GLANCE_SECONDS / 2

    def _follow(self) -> float:
        # The order matters: see `outbox.turn_alert`.
        turns = outbox.alert_turns(self._run._state.journal) if self._webhooks else 0
        if is_asked := self._is_asked:
            self._is_asked = False
        state = self._run._current()
        changes, last = latest.position(state.journal)
        mark, kept = (state.stamps, changes, last, turns), self.kept
        self._is_long = last > FEW_RECORDS
        if kept is None or kept.is_due(mark, is_asked and not self._is_long):
            taken = time.monotonic()
            kept = self._apart(state) if self._is_long else KeptStatus.of(state)
            self.kept = kept = replace(kept, mark=mark, taken=taken)
        if self._webhooks and kept.mark[-1] == turns and kept.status.alert != bool(turns % 2):
            self._webhooks.announce_alert(turns, kept.status)
        return _GLANCE_SECONDS

    def _apart(self, state: RunState) -> KeptStatus:
        place, stopping = (state.repository.path, state.journal.path), self._following.stopping
        return background.in_process(_status_at, place, lambda: not stopping.is_set())


def _status_at(path: Path, journal: Address) -> KeptStatus:
    """Its cost includes the start of this process."""
    return replace(KeptStatus.of(Run(path, journal)._state), cost=time.process_time())
