"""How kernels are compiled, and kept between processes.

Numba's own cache does not do for a container. It ignores a folder that it cannot write, raises on a
damaged file, and misses changes to the code that a kernel calls. Here each kernel has one file,
named after all that it depends on and ending in a checksum.
"""

import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import compiler, serialize
from numba.core.caching import NullCache
from numba.extending import register_jitable
from platformdirs import user_cache_dir

from layerknn.core.errors import Error
from layerknn.core.files import replacing

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc"},
    "no_cfunc_wrapper": True,
}
_DIGEST_BYTES = 32
_thread = threading.local()
unsaved: list[str] = []
"""The kernels that this process compiled and could not save."""


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on first use, and caches it between processes where a folder allows.

    Kernels release the GIL and run on our own threads. Numba's `parallel=True` would kill forked
    workers and change torch's thread count. Sums may be reordered, which lets them use vectors;
    the rest of `fastmath` stays off, since it assumes that there are no infinities.

    Making an array or assigning to a slice takes numba about a second to compile, so the kernels
    of the exact search do neither.
    """
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compiles `function` as a part of the kernels that call it. It may make no arrays.

    Called from Python, it stays plain Python.
    """
    return register_jitable(_nrt=False, **_OPTIONS)(function)


class NotCached(Exception):
    """A kernel would have to be compiled."""


@contextmanager
def without_compiling() -> Iterator[None]:
    """In this block, and on this thread, a kernel that is not cached raises `NotCached`."""
    _thread.refusing = True
    try:
        yield
    finally:
        _thread.refusing = False


def folders() -> list[Path]:
    """Where kernels are looked for. New ones go to the first that can be written."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "layerknn")]
    return [Path(__file__).with_name("__pycache__"), Path(user_cache_dir("numba"), "layerknn")]


class KernelCache(NullCache):
    """The cache of one function, as numba's dispatcher calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._name(signature, context.codegen())
        for folder in folders():
            with suppress(OSError):
                content = (folder / name).read_bytes()
                code = content[:-_DIGEST_BYTES]
                if hashlib.sha256(code).digest() == content[-_DIGEST_BYTES:]:
                    context.refresh()
                    rebuild = compiler.CompileResult._rebuild
                    return rebuild(context, *serialize.loads(code))
        if getattr(_thread, "refusing", False):
            raise NotCached(name)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        code = serialize.dumps(result._reduce())
        for folder in folders():
            with suppress(OSError, Error):
                folder.mkdir(parents=True, exist_ok=True)
                path = folder / self._name(signature, result.codegen)
                # Kernels hold no data, so whoever can read the source may load them.
                with replacing(path, like=Path(__file__)) as temporary:
                    temporary.write_bytes(code + hashlib.sha256(code).digest())
                return
        unsaved.append(self._function.__name__)

    def _name(self, signature: Any, codegen: Any) -> str:
        function = self._function
        facts = (
            *(function.__module__, function.__qualname__, _sources(inspect.getfile(function))),
            *(str(signature), codegen.magic_tuple(), numba.__version__, sys.version),
        )
        return f"{function.__name__}.{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.nbc"


@cache
def _sources(own: str) -> str:
    """A digest of a kernel's own file and of this package, whose code it may call."""
    paths = [Path(own), *sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
