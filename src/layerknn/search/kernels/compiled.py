"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from layerknn.search.kernels.cache import KernelCache

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc"},
    "no_cfunc_wrapper": True,
}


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
