"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

from layerknn.search.cache import KernelCache


def kernel(function: Callable[..., Any], inline: bool = False) -> Any:
    """Compiles `function` on first use, and caches it between processes where a folder allows.

    Kernels release the GIL and run on our own threads. Numba's `parallel=True` would kill forked
    workers and change torch's thread count. Sums may be reordered, which lets them use vectors;
    the rest of `fastmath` stays off, since it assumes that there are no infinities.
    """
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc"}}
    dispatcher = numba.njit(forceinline=inline, no_cfunc_wrapper=True, **options)(function)
    dispatcher._cache = KernelCache(function)  # noqa: SLF001 (numba has no public hook)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    """A kernel so small that a call would cost more than its work."""
    return kernel(function, inline=True)
