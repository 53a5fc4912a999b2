"""Progress bars for long work, and a stopwatch for the time that each source of evidence takes."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, cast

from tqdm import tqdm

LOG_SECONDS = 30.0
_SECONDS: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)


def progress(
    description: str, total: int | None, unit: str = "samples", hidden: bool = False
) -> tqdm:
    """A bar with the time left, on standard error. It appears only once work has taken 2 s.

    A log gets a plain line every half minute, and a last one. The environment variable
    `TQDM_DISABLE=1` turns both off.
    """
    if hidden:
        return cast(tqdm, _Hidden(total))
    options: dict[str, Any] = {"delay": 2, "mininterval": 1}
    if not _watched():
        options |= {"file": _Log(), "position": 0, "ncols": 0}
    return tqdm(desc=description, total=total, unit=f" {unit}", **options)


def _watched() -> bool:
    """Whether a line on standard error can be drawn over, as in a terminal or a notebook."""
    return "ipykernel" in type(sys.stderr).__module__ or (bool(sys.stderr) and sys.stderr.isatty())


class _Hidden:
    """Shows nothing. Even a disabled `tqdm` takes a tenth of a small search to set up."""

    def __init__(self, total: int | None) -> None:
        self.total, self.n = total, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        pass

    def update(self, n: int = 1) -> None:
        self.n += n


class _Log:
    """Takes what a bar draws, and passes on a whole line now and then."""

    def __init__(self) -> None:
        self._line = ""
        self._due = 0.0

    def write(self, text: str) -> None:
        self._line = text.strip() or self._line
        if self._line and sys.stderr and (text.endswith("\n") or time.monotonic() >= self._due):
            print(self._line, file=sys.stderr, flush=True)
            self._line, self._due = "", time.monotonic() + LOG_SECONDS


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
