"""Keeps NumPy's matrix products from starting threads of their own beside ours."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController


class _Blas:
    """Holds BLAS to one thread while any of ours multiplies. The setting is the whole process's."""

    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._limit: Any = None
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def one_thread(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit = self._controller.limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


_BLAS = _Blas()
if os.name == "posix":
    os.register_at_fork(after_in_child=_BLAS.reset)
one_thread = _BLAS.one_thread
