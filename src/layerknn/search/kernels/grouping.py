"""Learns which dimensions to sum: those that move together between neighbouring rows.

Adding or subtracting dimensions i and j loses |δi| + |δj| − |δi ± δj| of the distance between rows
that differ by δ. Each round pairs up the groups and merges the half of the pairs that lose least.
It needs no knowledge of a layer's shape.
"""

from collections.abc import Iterator

import numpy as np

from layerknn.search.kernels.compiled import kernel
from layerknn.search.kernels.scan import all_bounds
from layerknn.search.kernels.workers import Workers

# Pairing is quadratic, so a group looks for its partner among this many neighbouring groups.
WINDOW = 4096


def groupings(differences: np.ndarray, workers: Workers) -> Iterator[np.ndarray]:
    """Ever coarser groupings, each as a `Level.group`.

    `differences` is (d, pairs): the differences between near rows. The count of pairs is a
    multiple of 8.
    """
    group = np.arange(len(differences), dtype=np.int32)
    while len(differences) >= 8:
        kept, merged, flip = _cheap_pairs(differences, workers)
        differences[kept] += differences[merged] * (flip | 1).astype(np.float32)[:, None]
        remains = np.ones(len(differences), bool)
        remains[merged] = False
        renamed = np.cumsum(remains, dtype=np.int32) - 1
        renamed[merged] = renamed[kept] ^ flip
        group, differences = renamed[group ^ group >> 31] ^ group >> 31, differences[remains]
        yield group


def _cheap_pairs(differences: np.ndarray, workers: Workers) -> tuple[np.ndarray, ...]:
    """The groups to keep, those to merge into them, and −1 where to subtract, or else 0."""
    windows = np.array_split(np.arange(len(differences)), -(-len(differences) // WINDOW))

    def pair_up(window: np.ndarray) -> tuple[np.ndarray, ...]:
        part = differences[window[0] : window[-1] + 1]
        step = float(np.quantile(np.abs(part[:, :16]), 0.999)) / 127 or 1.0
        steps = np.rint(np.clip(part, -127 * step, 127 * step) / max(step, 1e-30))
        plus, minus = (128 + steps).astype(np.uint8), (128 - steps).astype(np.uint8)
        terms = np.tile(np.array([0, 0, 0.5], np.float32), (len(part), 1))
        kept = all_bounds((plus, terms), (minus, terms))
        pairs, losses = _match(
            np.maximum(kept, all_bounds((plus, terms), (plus, terms)), out=kept),
            np.abs(steps).sum(axis=1),
        )
        a, b = steps[pairs[:, 0]], steps[pairs[:, 1]]
        return window[pairs], losses * step, np.abs(a - b).sum(axis=1) > np.abs(a + b).sum(axis=1)

    # Two windows at a time, however many threads there are, bound the memory.
    found = [r for i in range(0, len(windows), 2) for r in workers.map(pair_up, windows[i : i + 2])]
    pairs, losses, opposed = map(np.concatenate, zip(*found, strict=True))
    cheap = np.argsort(losses, kind="stable")[: len(losses) // 2]
    return pairs[cheap].min(axis=1), pairs[cheap].max(axis=1), -opposed[cheap].astype(np.int32)


@kernel
def _partner(sums: np.ndarray, sizes: np.ndarray) -> np.int64:
    """The j with the least sizes[j] − sums[j]."""
    best = np.int64(np.iinfo(np.int64).max)
    for j in range(len(sizes)):
        best = min(best, np.int64(np.int32(sizes[j] - sums[j])) << 32 | j)
    return best & 0xFFFFFFFF


def _match(sums: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Greedy pairs and their losses, from Σ|δi ± δj| and Σ|δi|. The best matches choose first."""
    taken = 1e9
    np.fill_diagonal(sums, -taken)
    own = np.arange(len(sizes))
    wishes = np.array([_partner(row, sizes) for row in sums])
    free = sizes.copy()
    pairs: list[tuple[int, np.int64]] = []
    for i in np.argsort(sizes + sizes[wishes] - sums[own, wishes], kind="stable"):
        if free[i] < taken and len(pairs) < len(sizes) // 2:
            j = _partner(sums[i], free)
            free[i] = free[j] = taken
            pairs.append((i, j))
    first, second = np.array(pairs).T
    return np.array(pairs), sizes[first] + sizes[second] - sums[first, second]
