"""The requests that are under way: their limits, and how they are gathered into batches."""

import asyncio
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from fastapi import HTTPException

from layerknn.core.errors import Error, warn
from layerknn.server.assessor import Result
from layerknn.server.background import Pulse
from layerknn.server.inputs import Input

# Of all that are under way.
WAITING_REQUESTS, WAITING_BYTES, WAITING_INPUTS = 256, 64 * 2**20, 5_000
RETRY = {"retry-after": "1"}
_GLANCE_SECONDS = 0.5
T = TypeVar("T")


class Quota:
    """So much of something, for the requests of one event loop to share."""

    def __init__(self, most: int, unit: str) -> None:
        self.taken, self._most, self._unit = 0, most, unit

    @contextmanager
    def holding(self, amount: int) -> Iterator[Callable[[int], None]]:
        """Takes an `amount` for the block, and gives the function that takes more."""
        held = 0

        def more(amount: int) -> None:
            nonlocal held
            if self.taken + amount > self._most:
                said = f"The server is busy: up to {self._most:,} {self._unit} may wait. Try again."
                raise HTTPException(429, said, RETRY)
            self.taken, held = self.taken + amount, held + amount

        try:
            more(amount)
            yield more
        finally:
            self.taken -= held


def unavailable(cause: str = "The journal does not answer.") -> HTTPException:
    return HTTPException(503, f"{cause} Try again.", RETRY)


async def unless_stalled(future: "asyncio.Future[T]", pulse: Pulse) -> T:
    """Waits for a slow model as long as it takes, but not for a journal that is locked or hangs."""
    while True:
        await asyncio.wait([future], timeout=_GLANCE_SECONDS)
        if future.done():
            return future.result()
        if pulse.stalled:
            future.cancel()
            raise unavailable()


@dataclass(frozen=True)
class _Waiter:
    inputs: Sequence[Input]
    future: "asyncio.Future[list[Result] | None]"


class Batcher:
    """A free worker takes all that waits, up to about `size` inputs. It never waits for more."""

    def __init__(
        self, work: Callable[[list[Input]], list[Result]], size: int, workers: int, pulse: Pulse
    ) -> None:
        self._work, self._size, self._pulse = work, size, pulse
        self._waiting: queue.SimpleQueue[_Waiter] = queue.SimpleQueue()
        self._inputs = Quota(WAITING_INPUTS, "inputs")
        for _ in range(workers):
            threading.Thread(target=self._serve, daemon=True).start()

    async def __call__(self, inputs: Sequence[Input]) -> list[Result]:
        if self._pulse.stalled:
            raise unavailable()
        with self._inputs.holding(len(inputs)):
            future = asyncio.get_running_loop().create_future()
            self._waiting.put(_Waiter(inputs, future))
            found = await unless_stalled(future, self._pulse)
        if found is None:
            raise unavailable("The inputs cannot be judged and recorded now. The log says why.")
        return found

    def _serve(self) -> None:
        while True:
            if waiters := [x for x in self._gathered() if not x.future.cancelled()]:
                found = self._attempt([one for waiter in waiters for one in waiter.inputs])
                with suppress(RuntimeError):  # The server has given up on them, and has ended.
                    waiters[0].future.get_loop().call_soon_threadsafe(_hand_out, waiters, found)

    def _gathered(self) -> list[_Waiter]:
        waiters = [self._waiting.get()]
        count = len(waiters[0].inputs)
        with suppress(queue.Empty):
            while count < self._size:
                waiters.append(self._waiting.get_nowait())
                count += len(waiters[-1].inputs)
        return waiters

    def _attempt(self, inputs: list[Input]) -> list[Result] | None:
        try:
            return self._work(inputs)
        except Exception as error:  # The worker has to outlive it.
            named = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            warn(f"Requests are refused with status 503. {named}", error)
            return None


def _hand_out(waiters: list[_Waiter], found: list[Result] | None) -> None:
    first = 0
    for waiter in waiters:
        last = first + len(waiter.inputs)
        if not waiter.future.cancelled():
            waiter.future.set_result(found and found[first:last])
        first = last
