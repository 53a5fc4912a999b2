"""How kernels are compiled."""

import zlib
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import numba
import numpy as np

# Numba notices a change to a kernel's own file, but not to the files whose code it calls.
_CALLED = ("codes", "compiled", "instructions", "metrics", "nearest", "refine", "scan", "simd")
_STAMP = zlib.crc32(b"".join((files(__package__) / f"{name}.py").read_bytes() for name in _CALLED))


def kernel(function: Callable[..., Any], inline: bool = False) -> Any:
    """Compiles `function` on first use, and caches it between processes where a folder allows.

    Kernels release the GIL and run on our own threads. Numba's `parallel=True` would kill forked
    workers and change torch's thread count. Sums may be reordered, which lets them use vectors;
    the rest of `fastmath` stays off, since it assumes that there are no infinities.
    """
    function.__qualname__ += f"_{_STAMP:08x}"
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc"}}
    options["forceinline"] = inline
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the installation nor a home folder can be written.
        return numba.njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A kernel so small that a call would cost more than its work."""
    return kernel(function, inline=True)


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba compiles a kernel again for each mix of writable arguments."""
    view = array.view()
    view.flags.writeable = False
    return view


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)
