"""The stored rows as the Gaussians and the kernel ridge see them: directions from their mean."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.store import derived
from layerknn.store.snapshot import Snapshot

# A wider layer is hashed down to this many values: each input costs their square.
MAX_WIDTH = 1_024
# More rows would hardly move the estimates. Large classes are thinned out to stay near this.
MOST_ROWS = 50_000
FITTING_VALUES = 2**22
# Held-out inputs hardly teach how much to raise the scores of rarer classes than this.
MOST_RARITY = 4


@dataclass(frozen=True, eq=False)
class FittingRows:
    """The rows that Gaussians or a kernel ridge are fitted on. None of them is labelled `UNKNOWN`.

    Attributes:
        positions: In ascending order.
        members: Each one's index in `classes`.
        classes, counts: The labels that occur, and how often.
    """

    positions: np.ndarray
    members: np.ndarray
    classes: np.ndarray
    counts: np.ndarray

    def rarities(self, own: np.ndarray | None) -> np.ndarray:
        """The root of how much rarer each class is than the average, (1, classes).

        For stored rows it is (n, classes), without the row at each position of `own`.
        """
        counts = self.counts[None]
        if own is not None:
            counts, inside = counts.repeat(len(own), axis=0), np.isin(own, self.positions)
            counts[inside, self.members[np.searchsorted(self.positions, own[inside])]] -= 1
        average = len(self.positions) / max(len(self.classes), 1)
        return np.sqrt(np.minimum((average + 1) / (counts + 1), MOST_RARITY))


def fitting_rows(labels: np.ndarray, most: int | None = None) -> FittingRows:
    """Every row of a known class, or as many of each large class as `most` allows, or else 8."""
    known, most = np.flatnonzero(labels != UNKNOWN), most or MOST_ROWS
    if len(known) > most:
        known = np.random.default_rng(0).permutation(known)
        known = known[np.argsort(labels[known], kind="stable")]
        ranks = np.arange(len(known)) - np.searchsorted(labels[known], labels[known])
        known = np.sort(known[ranks < max(8, np.partition(ranks, most)[most])])
    classes, members, counts = np.unique(labels[known], return_inverse=True, return_counts=True)
    return FittingRows(known, members, classes, counts)


def mean_of(state: Snapshot, layer: str, positions: np.ndarray) -> np.ndarray:
    """The float32 mean of one layer's vectors at `positions`."""
    total = np.zeros(state.manifest.layers[layer])
    for start in range(0, len(positions), step := max(1, FITTING_VALUES // len(total))):
        total += state.vectors(layer, positions[start : start + step]).sum(axis=0, dtype=np.float64)
    return (total / max(len(positions), 1)).astype(np.float32)


def directions_of(vectors: np.ndarray, origin: np.ndarray, narrow: int) -> np.ndarray:
    """The float64 directions from `origin`, hashed down to `narrow` values."""
    points = np.subtract(vectors, origin, dtype=np.float64)
    if narrow < (width := len(origin)):
        points *= _signs(width)
        for start in range(narrow, width, narrow):
            points[:, : min(narrow, width - start)] += points[:, start : start + narrow]
        points = points[:, :narrow]
    # A float32 that is not 0 has a square far above this floor.
    return points / np.sqrt(np.maximum(np.vecdot(points, points), 1e-300))[:, None]


@cache
def _signs(width: int) -> np.ndarray:
    """Random signs that, unlike a generator's, are the same in every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(b"signs").digest(width), np.int8) >> 7 | 1


def kept(
    state: Snapshot, layer: int, kind: str, fit: Callable[[], derived.Arrays]
) -> dict[str, np.ndarray]:
    """The arrays of `fit`, which stay with the folder's derived data until rows change."""
    subject = f"{derived.revision_key(state.manifest.revision)}.layer{layer}"
    return derived.copied(state.folder, subject, kind, fit, sources=state.files())
