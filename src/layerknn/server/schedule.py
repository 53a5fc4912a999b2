"""Runs `learn` about once in each period, on whichever server gets there first."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from layerknn.core.errors import Error, warn
from layerknn.journal import latest, locks
from layerknn.journal.address import Address
from layerknn.learning.cursor import LearnCursor
from layerknn.run import Run, RunState
from layerknn.search.options import SearchOptions
from layerknn.server import background
from layerknn.server.background import Chore

LEASE_SECONDS = 15.0
_LOCK, _LONGEST_PAUSE = "learn", 60.0


class Schedule:
    """`count` is told whether each `learn` was `done`, `needless` or has `failed`."""

    def __init__(
        self, run: Run, period: float, search: SearchOptions, count: Callable[[str], None]
    ) -> None:
        self._run, self._period, self._search, self._count = run, period, search, count
        self._holder = secrets.token_hex(8)
        self.chore = Chore(self._turn, "The scheduled learn waits for the journal.")
        if locks.seconds_since(journal := run._state.journal) is None:
            locks.mark(journal)

    def _turn(self) -> float:
        state = self._run._current()
        if (left := self._left(state)) > 0:
            return min(left, _LONGEST_PAUSE)
        if not locks.take(state.journal, _LOCK, self._holder, LEASE_SECONDS):
            return min(self._period, LEASE_SECONDS / 3)
        try:
            # Another server may have finished just before the lock was free.
            if self._left(state) <= 0:
                began = time.monotonic()
                # It is marked only afterwards, so that after a crash another server goes on.
                if outcome := self._learnt(state) if _has_news(state) else "needless":
                    self._count(outcome)
                    locks.mark(state.journal, time.monotonic() - began)
        finally:
            locks.release(state.journal, _LOCK, self._holder)
        return 0

    def _left(self, state: RunState) -> float:
        since = locks.seconds_since(state.journal)
        return 0 if since is None else self._period - since

    def _learnt(self, state: RunState) -> str | None:
        """None if the server stops meanwhile. A `learn` that is cut short changes nothing."""
        renewed = time.monotonic()

        def goes_on() -> bool:
            nonlocal renewed
            if time.monotonic() - renewed > LEASE_SECONDS / 3:
                renewed = time.monotonic()
                # Should the lease be lost, the folder's own lock keeps a second learn waiting.
                with suppress(Error):
                    locks.take(state.journal, _LOCK, self._holder, LEASE_SECONDS)
            return not self.chore.stopping.is_set()

        try:
            background.in_process(
                _learn, (state.repository.path, state.journal.path, self._search), goes_on
            )
        except Error as error:
            if self.chore.stopping.is_set():
                return None
            warn("The scheduled learn has failed. ", error)
            return "failed"
        return "done"


def _has_news(state: RunState) -> bool:
    """Whether it is worth starting a process."""
    (identity, change), _ = latest.position(state.journal)
    return state.void or change != LearnCursor.of(state.repository, identity).change


def _learn(path: Path, journal: Address, search: SearchOptions) -> None:
    print("Scheduled learn:", *str(Run(path, journal).learn(**search).last_learn).split())
