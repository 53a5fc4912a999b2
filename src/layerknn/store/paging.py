"""Advice to the system about mapped files. Windows takes none, and pages them out by itself."""

import mmap
from collections.abc import Iterable

import numpy as np


def release(arrays: Iterable[np.ndarray]) -> None:
    """Takes the arrays' files out of this process's resident memory. They stay readable."""
    _advise(arrays, "MADV_DONTNEED")


def read_ahead(arrays: Iterable[np.ndarray], wanted: bool) -> None:
    """Says whether reading one page of the arrays' files should bring in those around it."""
    _advise(arrays, "MADV_NORMAL" if wanted else "MADV_RANDOM")


def _advise(arrays: Iterable[np.ndarray], advice: str) -> None:
    if hasattr(mmap, advice):
        bases: list[object] = [array.base for array in arrays]
        for mapping in {base for base in bases if isinstance(base, mmap.mmap)}:
            mapping.madvise(getattr(mmap, advice))
