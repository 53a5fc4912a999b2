"""Keeps the journal's status at hand, since a long journal's takes seconds to work out."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any

from layerknn.core.errors import muted
from layerknn.data.tables.writing import finite
from layerknn.journal import latest, outbox, recorded
from layerknn.run import Run
from layerknn.server.background import Chore, Pulse
from layerknn.server.webhooks import Webhooks
from layerknn.status.result import Status

# A status that takes no more processor time than this is made anew for whoever asks.
_CHEAP_SECONDS = 0.25
# Otherwise the pauses are so many times as long as the work.
_RESPITE, _LEAST_PAUSE = 50, 2.0
# It also depends on the time, as when a lease runs out.
_STALE_SECONDS = 60.0
_PATIENCE_SECONDS = 2.0


@dataclass(frozen=True)
class KeptStatus:
    """A status, and its JSON.

    Attributes:
        mark: Differs once the journal or the run has changed.
        taken: When, by `time.monotonic`.
        cost: The processor time that it took.
        oldest: When the input arose that has been in the queue the longest.
    """

    status: Status
    body: bytes
    mark: Any
    taken: float
    cost: float
    oldest: float | None

    @property
    def age(self) -> float:
        return time.monotonic() - self.taken


class Watch:
    """Follows one run's journal in the background, and tells the `webhooks` of its alerts."""

    def __init__(self, run: Run, pulse: Pulse, webhooks: Webhooks | None) -> None:
        self._run, self._pulse, self._webhooks = run, pulse, webhooks
        self.kept: KeptStatus | None = None
        self.undelivered = 0
        self._reaching = Chore(self._reach, "The journal cannot be reached.")
        self._following = Chore(self._follow, "The status cannot be worked out.")
        self.chores = [self._reaching, self._following]

    async def reachable(self) -> bool:
        """Whether the journal answers now."""
        return not self._pulse.stalled and await self._reaching.succeeds(_PATIENCE_SECONDS)

    async def refresh(self) -> None:
        """Brings `kept` up to date, if that is cheap."""
        if self.kept is None or self.kept.cost <= _CHEAP_SECONDS:
            await self._following.succeeds(_PATIENCE_SECONDS)

    def _reach(self) -> None:
        with self._pulse.watching():
            self.undelivered = outbox.waiting(self._run._state.journal)

    def _follow(self) -> float:
        # The order matters: see `outbox.turn_alert`.
        turns = outbox.alert_turns(self._run._state.journal) if self._webhooks else 0
        state, kept = self._run._current(), self.kept
        mark = state.stamps, latest.position(state.journal), turns
        if kept is None or kept.mark != mark or kept.age > _STALE_SECONDS:
            taken, began = time.monotonic(), time.thread_time()
            with muted():
                status = state.status()
            body = json.dumps(finite(status.to_dict())).encode()
            status = replace(status, _frames={})  # Those hold every record.
            oldest = recorded.oldest_open(state.journal)
            self.kept = kept = KeptStatus(
                status, body, mark, taken, time.thread_time() - began, oldest
            )
        if self._webhooks and kept.status.alert != bool(turns % 2):
            self._webhooks.announce_alert(turns, kept.status)
        return max(_LEAST_PAUSE, _RESPITE * kept.cost)
