"""Runs `learn` about once in each period, on whichever server gets there first.

It runs in a process of its own at a low priority, so requests do not wait for it, and its memory
goes back to the system. That process is this module as a program.
"""

import os
import pickle
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from layerknn.core.errors import Error, warn
from layerknn.journal import latest, locks, schedule
from layerknn.learning.cursor import LearnCursor
from layerknn.run import Run, RunState
from layerknn.search.options import SearchOptions
from layerknn.server.background import Chore

LEASE_SECONDS = 15.0
_LOCK, _GLANCE_SECONDS, _LONGEST_PAUSE = "learn", 0.2, 60.0


class Schedule:
    """`count` is told whether each `learn` was `done`, `needless` or has `failed`."""

    def __init__(
        self, run: Run, period: float, search: SearchOptions, count: Callable[[str], None]
    ) -> None:
        self._run, self._period, self._search, self._count = run, period, search, count
        self._holder = secrets.token_hex(8)
        self.chore = Chore(self._turn, "The scheduled learn waits for the journal.")
        if schedule.seconds_since(journal := run._state.journal) is None:
            schedule.mark(journal)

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
                    schedule.mark(state.journal, time.monotonic() - began)
        finally:
            locks.release(state.journal, _LOCK, self._holder)
        return 0

    def _left(self, state: RunState) -> float:
        since = schedule.seconds_since(state.journal)
        return 0 if since is None else self._period - since

    def _learnt(self, state: RunState) -> str | None:
        """None if the server stops meanwhile. A `learn` that is cut short changes nothing."""
        # Other users can read a program's arguments, and the journal's URL may have a password.
        task = pickle.dumps((state.repository.path, state.journal.path, self._search))
        command, renewed = [sys.executable, "-P", "-m", __name__], time.monotonic()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
            assert process.stdin is not None
            with suppress(BrokenPipeError), process.stdin as pipe:
                pipe.write(task)
            while process.poll() is None:
                if self.chore.stopping.wait(_GLANCE_SECONDS):
                    process.kill()
                    return None
                if time.monotonic() - renewed > LEASE_SECONDS / 3:
                    renewed = time.monotonic()
                    # Should the lease be lost, the folder's own lock keeps a second learn waiting.
                    with suppress(Error):
                        locks.take(state.journal, _LOCK, self._holder, LEASE_SECONDS)
        if process.returncode:
            warn(f"The scheduled learn has failed with status {process.returncode}.")
        return "failed" if process.returncode else "done"


def _has_news(state: RunState) -> bool:
    """Whether it is worth starting a process."""
    (identity, change), _ = latest.position(state.journal)
    return state.void or change != LearnCursor.of(state.repository, identity).change


def _main() -> None:
    if hasattr(os, "nice"):
        os.nice(10)
    path, journal, search = pickle.load(sys.stdin.buffer)
    try:
        result = Run(path, journal).learn(**search).last_learn
    except Error as error:
        sys.exit(f"Nothing was learnt. {error}")
    print("Scheduled learn:", *str(result).split(), file=sys.stderr)


if __name__ == "__main__":
    _main()
