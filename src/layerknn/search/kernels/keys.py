"""A *key* is an int64: the bits of a float32 distance, then a row's position.

Keys sort by distance and then by row, which is the order of the result. The key of a lower bound is
never above the key of the distance, so a row is skipped when it is not below the worst key kept.
"""

import numpy as np

POSITION = 2**32 - 1
EMPTY = 0x7F800000 << 32
"""The key of an infinite distance, which fills a heap until rows replace it."""


def unpack(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the distances in `keys`."""
    return keys & POSITION, (keys >> 32).astype(np.int32).view(np.float32)


def pack(positions: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """The keys of positions and their float32 distances."""
    return distances.view(np.int32).astype(np.int64) << 32 | positions
