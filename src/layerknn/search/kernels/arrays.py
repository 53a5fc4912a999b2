"""How the kernels want their arrays."""

import math
from typing import Any

import numpy as np

TILE = 32
"""The number of rows that are scanned together."""


def read_only(array: np.ndarray) -> np.ndarray:
    """A read-only view. Numba compiles a kernel again for each mix of writable arguments."""
    view = array.view()
    view.flags.writeable = False
    return view


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def keeps_denormals() -> bool:
    """False on a thread that takes the smallest floats for 0, after `torch.set_flush_denormal`."""
    return math.ldexp(1, -1022) / 2 > 0
