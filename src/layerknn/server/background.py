"""Work in the background, in threads and processes, and the sign that the journal has stalled.

All threads are daemons, so that a database that hangs cannot keep the process from ending.
"""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from layerknn.core.errors import Error, warn

STALLED_SECONDS = 5.0
_RETRY_SECONDS = 2.0
NICENESS = 10
_GLANCE_SECONDS = 0.2
T = TypeVar("T")


class Pulse:
    """Knows whether any use of the journal has been waiting for too long."""

    def __init__(self) -> None:
        self._begun: dict[object, float] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._begun[key := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._begun[key]

    @property
    def stalled(self) -> bool:
        now = time.monotonic()
        return now - min(self._begun.copy().values(), default=now) > STALLED_SECONDS


class Chore:
    """Repeats `work` in a thread of its own.

    Args:
        work: Returns the seconds until it is due again.
        failure: The sentence before an error in the log. The work is then tried again.
    """

    def __init__(self, work: Callable[[], float], failure: str) -> None:
        self._work, self._failure = work, failure
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._next: Future[bool] = Future()
        self.stopping = threading.Event()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Begins no further round."""
        self.stopping.set()
        self._wake.set()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    async def succeeds(self, seconds: float) -> bool:
        """Whether a round that begins after this call ends well in time. Callers share it."""
        with self._lock:
            outcome = asyncio.wrap_future(self._next)
            self._wake.set()
        done, _ = await asyncio.wait([outcome], timeout=seconds)
        return bool(done) and outcome.result()

    def _repeat(self) -> None:
        while True:
            with self._lock:
                self._wake.clear()
                outcome, self._next = self._next, Future()
            if self.stopping.is_set():
                return
            try:
                pause = self._work()
            except Exception as error:  # The thread has to outlive an outage of any kind.
                outcome.set_result(False)
                if not self.stopping.is_set():
                    warn(f"{self._failure} ", error)
                pause = _RETRY_SECONDS
            else:
                outcome.set_result(True)
            self._wake.wait(pause)


def in_process(
    function: Callable[..., T], arguments: tuple[Any, ...], goes_on: Callable[[], bool]
) -> T:
    """Runs `function` in a process of its own at a low priority. That process is this module.

    A thread would take turns with the model's at the interpreter's lock, and its memory would stay.
    `goes_on` is asked several times a second, and the process is killed if it says no.
    """
    command = [sys.executable, "-P", "-m", __name__, str(NICENESS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin is not None
        # Other users can read a program's arguments, and a journal's URL may have a password.
        pickle.dump((function, arguments), process.stdin)
        while True:
            try:
                reply = process.communicate(timeout=_GLANCE_SECONDS)[0]
                break
            except subprocess.TimeoutExpired:
                if not goes_on():
                    process.kill()
    if process.returncode:
        raise Error(f"Its process has ended with status {process.returncode}.")
    if isinstance(found := pickle.loads(reply), Error):
        raise found
    return found


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which ends this.
    if hasattr(os, "nice"):
        os.nice(int(sys.argv[1]))
    reply, sys.stdout = sys.stdout.buffer, sys.stderr
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        found = function(*arguments)
    except Error as error:
        found = Error(str(error))
    # Unlike the interpreter's last flush, this fails without a word if the server has been killed.
    with suppress(BrokenPipeError), reply:
        pickle.dump(found, reply)


if __name__ == "__main__":
    _main()
