"""Adds up the time that each source of evidence takes, while somebody wants to know."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_SECONDS: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)


@contextmanager
def recording() -> Iterator[dict[str, float]]:
    """The wall-clock seconds that this thread has `spent` on each source inside the block."""
    seconds: dict[str, float] = defaultdict(float)
    token = _SECONDS.set(seconds)
    try:
        yield seconds
    finally:
        _SECONDS.reset(token)


@contextmanager
def spent(source: str) -> Iterator[None]:
    """Counts the block's time towards `source`."""
    start = time.perf_counter()
    yield
    if (seconds := _SECONDS.get()) is not None:
        seconds[source] += time.perf_counter() - start
