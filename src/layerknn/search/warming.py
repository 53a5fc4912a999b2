"""Decides whether a search can do without the kernels, and has them compiled meanwhile.

Loading the kernels takes a moment, and compiling them some seconds. So a tiny repository is
searched in NumPy until that has cost as much as loading would. Where the kernels are not compiled
yet, any short search is, while another process compiles them. A thread would hold up the answers.
"""

import atexit
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

TINY_VALUES = 2**18
_LOADING_SECONDS = 0.5
_COMPILING_SECONDS = 4.0


class Kernels:
    """The state of one metric's kernels in this process."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._in_use = self._missing = False
        self._spent = 0.0
        self._compiler: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def wanted(self, values: int, seconds: float) -> bool:
        """Whether to use them on `values` stored values, for what takes NumPy `seconds`."""
        with self._lock:
            self._spent += seconds
            if self._in_use or (values <= TINY_VALUES and self._spent < _LOADING_SECONDS):
                return self._in_use
            if seconds < _COMPILING_SECONDS and self._still_missing():
                return False
            if self._compiler is not None:
                self._compiler.wait()
            self._in_use = True
            return True

    def compile_meanwhile(self) -> None:
        """Starts the other process, if the kernels were found missing. It ends with this one."""
        with self._lock:
            if not self._missing or self._compiler is not None:
                return
            self._in_use = True
            # If no process can be started, the next search compiles them here.
            if not _is_python(sys.executable):
                return
            with suppress(OSError):
                self._compiler = subprocess.Popen(
                    [sys.executable, "-P", "-m", "layerknn.search.rehearsal", self._metric],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                self._in_use = False

    def stop(self) -> None:
        if self._compiler is not None:
            self._compiler.kill()
            self._compiler.wait()

    def _still_missing(self) -> bool:
        if self._compiler is not None:
            return self._compiler.poll() is None
        from layerknn.search import rehearsal

        self._missing = self._missing or not rehearsal.cached(self._metric)
        return self._missing


def _is_python(executable: str | None) -> bool:
    """False in a frozen application or a server that embeds Python: it would be started again."""
    return Path(executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")


_kernels: dict[str, Kernels] = {}


def kernels(metric: str) -> Kernels:
    return _kernels.get(metric) or _kernels.setdefault(metric, Kernels(metric))


@atexit.register
def _stop() -> None:
    for state in list(_kernels.values()):
        state.stop()


if os.name == "posix":
    # The compiling process is the parent's.
    os.register_at_fork(after_in_child=_kernels.clear)
