"""The stored vectors as the search reads them, and how the kernels want their arrays."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, Error
from layerknn.store.derived import Arrays, Recipe, unsaved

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


@dataclass(frozen=True, eq=False)
class Slab:
    """One layer's vectors for some consecutive rows.

    Attributes:
        parts: C-contiguous float32 arrays, usually mapped files.
        position: The position of the first row in the repository.
        derived: `derived(name, recipe)` gives arrays that were saved before, or makes them.
    """

    layer: str
    parts: list[np.ndarray]
    position: int
    derived: Callable[[str, Recipe], Arrays]

    @staticmethod
    def of(layer: str, vectors: np.ndarray) -> "Slab":
        """One of vectors that no folder holds."""
        return Slab(layer, [vectors], 0, lambda _, recipe: unsaved(recipe))

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each part, and then the number of rows."""
        return read_only(np.cumsum([0, *map(len, self.parts)], dtype=np.int64))

    @cached_property
    def addresses(self) -> np.ndarray:
        return read_only(np.array([part.ctypes.data for part in self.parts], np.int64))

    @cached_property
    def rows(self) -> int:
        return int(self.starts[-1])

    @property
    def tiles(self) -> int:
        return -(-self.rows // TILE)

    @property
    def width(self) -> int:
        return self.parts[0].shape[1]

    def pieces(self, values: int) -> Iterator[slice]:
        """Cuts the rows into slices of whole tiles, of about `values` values each."""
        step = TILE * max(1, values // (TILE * self.width))
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def read(self, rows: slice) -> np.ndarray:
        """Consecutive rows. They are copied only if they span two parts."""
        found = [
            part[max(rows.start - start, 0) : rows.stop - start]
            for part, start in zip(self.parts, self.starts, strict=False)
            if rows.start - len(part) < start < rows.stop
        ]
        return found[0] if len(found) == 1 else np.concatenate(found)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """A copy of any rows."""
        if len(self.parts) == 1:
            return self.parts[0][rows]
        vectors = np.empty((len(rows), self.width), np.float32)
        for part, start in zip(self.parts, self.starts, strict=False):
            inside = (start <= rows) & (rows < start + len(part))
            vectors[inside] = part[rows[inside] - start]
        return vectors

    def sample(self, most: int) -> np.ndarray:
        """Up to `most` random rows, fewer of a very wide layer, the same on every call."""
        count = min(self.rows, most, max(8, 2**26 // self.width))
        return self.sound(self.take(np.random.default_rng(0).choice(self.rows, count, False)))

    def sound(self, vectors: np.ndarray) -> np.ndarray:
        """`vectors`, unless they hold values that could not have been stored."""
        try:
            return checks.vectors(vectors, self.layer)
        except ArgumentError:
            raise self.damaged() from None

    def damaged(self) -> Error:
        return Error(
            f'The stored vectors of layer "{self.layer}" are damaged. Verify the repository to '
            "find the file."
        )
