"""The threads of one search."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import numpy as np

from layerknn.core import process
from layerknn.search.kernels import simd
from layerknn.search.kernels.compilation import kernel
from layerknn.search.kernels.slabs import aligned

T = TypeVar("T")
R = TypeVar("R")


@kernel
def _start_thread() -> None:
    """A thread inherits `torch.set_flush_denormal`, and the kernels need their denormals."""
    simd.keep_denormals(0)


class Workers:
    """A pool that lives for one search, so that a forked process never inherits one.

    The calling thread only waits, so Ctrl-C reaches it at once. Kernels watch `stop`.
    """

    def __init__(self, threads: int | None) -> None:
        self.threads = process.threads(threads)
        self.stop = np.zeros(1, np.bool_)
        self._pool = ThreadPoolExecutor(self.threads, "layerknn", _start_thread)
        self._local = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.stop[0] = True
        self._pool.shutdown(wait=False, cancel_futures=True)

    def map(self, function: Callable[[T], R], items: Iterable[T], ahead: int = 2) -> Iterator[R]:
        """The results in order. At most `ahead` per thread are under way or waiting."""
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(self._pool.submit(function, item))
            if len(pending) > ahead * self.threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """Runs one call on a thread of the pool."""
        return self._pool.submit(function, *arguments).result()

    def scratch(self, shape: tuple[int, ...]) -> np.ndarray:
        """This thread's int32 work array. Reusing it spares the system from clearing new pages."""
        size = math.prod(shape)
        if len(getattr(self._local, "array", ())) < size:
            self._local.array = ()
            self._local.array = aligned((size,), np.int32)
        return self._local.array[:size].reshape(shape)


class Inline(Workers):
    """The calling thread alone, for work that takes less time than starting another."""

    def __init__(self) -> None:
        self.threads = 1
        self.stop = np.zeros(1, np.bool_)
        self._local = threading.local()

    def __exit__(self, *exception: Any) -> None:
        pass

    def map(self, function: Callable[[T], R], items: Iterable[T], ahead: int = 2) -> Iterator[R]:
        return map(function, items)

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        return function(*arguments)
