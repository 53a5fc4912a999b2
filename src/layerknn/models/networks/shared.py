"""A temporary change to a model that several threads may need at once."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_lock = threading.Lock()
_users: Counter[Hashable] = Counter()
_entered: dict[Hashable, ExitStack] = {}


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
