"""What this process may use of the machine, and changes to its state that threads share."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_lock = threading.Lock()
_users: Counter[Hashable] = Counter()
_entered: dict[Hashable, ExitStack] = {}


def memory() -> int:
    """The bytes of physical memory, or the limit of the process's container if that is lower."""
    import psutil

    return min([psutil.virtual_memory().total, *_limits()])


def threads(wanted: int | None) -> int:
    """`wanted`, or fewer if affinity and container quotas leave this process fewer CPUs."""
    import joblib

    return min(joblib.cpu_count(), wanted or 2**31)


def _limits() -> Iterator[int]:
    """Those of the process's control group and of the groups above it, in versions 1 and 2."""
    groups = {Path()}
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                group = Path(name.lstrip("/"))
                groups |= {group, *group.parents}
    for group in groups:
        for path in (
            _GROUPS / group / "memory.max",
            _GROUPS / "memory" / group / "memory.limit_in_bytes",
        ):
            # A group without a limit says "max".
            with suppress(OSError, ValueError):
                yield int(path.read_text())


@contextmanager
def shared(key: Hashable, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """The first thread to come with `key` enters `context`, and the last to leave exits it."""
    with _lock:
        if key not in _entered:
            stack = ExitStack()
            stack.enter_context(context())
            _entered[key] = stack
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                _entered.pop(key).close()


def one_blas_thread() -> AbstractContextManager[None]:
    """Keeps NumPy's matrix products from starting threads of their own beside ours.

    The setting is the whole process's, and holds while any of our threads asks for it.
    """
    return shared("blas", partial(_one_thread, blas_libraries()))


@cache
def blas_libraries() -> list[Any]:
    """threadpoolctl's controller of each. Finding them takes a moment."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def _one_thread(libraries: list[Any]) -> Iterator[None]:
    """`ThreadpoolController.limit` describes every library first, which a small call would feel."""
    before = [(library, library.num_threads) for library in libraries]
    before = [(library, threads) for library, threads in before if threads != 1]
    for library, _ in before:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, threads in before:
            library.set_num_threads(threads)


def _renew_lock() -> None:
    """A thread that held the lock during a fork is not in the child to release it."""
    global _lock
    _lock = threading.Lock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_renew_lock)
