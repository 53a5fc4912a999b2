"""The index for Bray-Curtis and Manhattan: a cascade of ever finer byte codes.

A sample of the rows tells which levels make the search cheapest, and which dimensions a level sums:
those that move together between neighbouring rows. That needs no knowledge of a layer's shape.
"""

from collections.abc import Iterator
from itertools import combinations, islice, pairwise

import numpy as np

from layerknn.search.kernels import metrics
from layerknn.search.kernels.candidates import Coarse, index_recipe
from layerknn.search.kernels.codes import Coded, Level, all_bounds, encode, panels
from layerknn.search.kernels.compilation import kernel
from layerknn.search.kernels.metrics import METRICS
from layerknn.search.kernels.nearest import Pairs, no_finer_codes
from layerknn.search.kernels.slabs import Slab, aligned, read_only
from layerknn.search.kernels.workers import Workers
from layerknn.store.derived import Layout, Pieces

# Change the name whenever the meaning of the derived arrays changes.
_NAME = "cascade1"
_SAMPLE_ROWS = 2048
_PROBES = 96
_TYPICAL_K = 20
# Pairing is quadratic, so a group looks for its partner among this many neighbouring groups.
_WINDOW = 4096


class Cascade:
    """The codes of one slab. The coarsest level is scanned; the others check its survivors."""

    def __init__(
        self, slab: Slab, metric: str, workers: Workers, like: "Cascade | None" = None
    ) -> None:
        self.slab = slab
        self._metric = metric
        self.arrays = arrays = slab.derived(_NAME, lambda: self._recipe(workers, like))
        self._use(
            [
                Level(arrays[f"group{i}"], arrays[f"offset{i}"], arrays[f"span{i}"], step)
                for i, step in enumerate(arrays["steps"].tolist())
            ]
        )

    def _use(self, levels: list[Level]) -> None:
        self.levels = levels
        self._width = levels[0].width(8)
        self._edges = read_only(np.cumsum([0, *(level.width(64) for level in levels[1:])]))
        self.cost = self._width * min(len(levels), 2) + 64

    def against(self, queries: np.ndarray) -> tuple[Coarse, Pairs]:
        """The codes to scan, and those that check the survivors."""
        arrays, (coarse, finer) = self.arrays, self._encode(queries)
        levels = self._edges, arrays["codes"], arrays["terms"], *finer
        pairs = Pairs.of(METRICS.index(self._metric), queries, self.slab, *levels)
        return Coarse(arrays["panels"], arrays["panel_terms"], *coarse), pairs

    def _encode(self, vectors: np.ndarray) -> tuple[Coded, Coded]:
        """The codes and terms of the coarsest level, and those of the others side by side."""
        braycurtis = self._metric == "braycurtis"
        coarse = encode(self.levels[0], vectors, self._width, braycurtis)
        if len(self.levels) == 1:
            return coarse, no_finer_codes(len(vectors))
        codes = aligned((len(vectors), self._edges[-1]), np.uint8)
        terms = np.empty((len(vectors), len(self.levels) - 1, 3), np.float32)
        for i, level in enumerate(self.levels[1:]):
            start, stop = self._edges[i : i + 2]
            codes[:, start:stop], terms[:, i] = encode(level, vectors, stop - start, braycurtis)
        return coarse, (read_only(codes), read_only(terms))

    def _recipe(self, workers: Workers, like: "Cascade | None") -> tuple[Layout, Pieces]:
        slab = self.slab
        # Learning the groups takes as long as coding the rows, so like slabs share them.
        grouped = like and len(like.levels[0].offset) < slab.width
        if like and grouped and slab.rows <= 2 * like.slab.rows <= 4 * slab.rows:
            sample = slab.sample(_SAMPLE_ROWS // 2)
            self._use([Level.learn(sample, level.group) for level in like.levels])
        else:
            sample = slab.sample(_SAMPLE_ROWS)
            self._use(_plan(sample, slab.rows, self._metric, workers))
        grids = {"steps": np.array([level.step for level in self.levels])}
        for i, level in enumerate(self.levels):
            grids |= {f"group{i}": level.group, f"offset{i}": level.offset, f"span{i}": level.span}

        def coded(vectors: np.ndarray) -> tuple[np.ndarray, ...]:
            coarse, finer = self._encode(vectors)
            return *panels(*coarse), *finer

        return index_recipe(slab, grids, self._width, self._edges, coded, workers)


def _plan(sample: np.ndarray, rows: int, metric: str, workers: Workers) -> list[Level]:
    """The levels for a slab of `rows` rows, coarsest first. `sample` is in random order."""
    width = sample.shape[1]
    finest = Level.learn(sample, np.arange(width, dtype=np.int32))
    if rows < 2 * _SAMPLE_ROWS or len(sample) < 512 or width < 128:
        return [finest]

    def coded(level: Level) -> Coded:
        return encode(level, sample, level.width(8), metric == "braycurtis")

    def survival(level: Level) -> float:
        codes, terms = coded(level)
        probes, others = (codes[:_PROBES], terms[:_PROBES]), (codes[_PROBES:], terms[_PROBES:])
        bounds = workers.call(all_bounds, probes, others)
        return float((bounds <= thresholds[:, None]).mean())

    codes, terms = coded(finest)
    learners = np.arange(_PROBES, _PROBES + len(sample) // 16 * 8)
    first = slice(learners[-1] + 1)
    near = workers.call(all_bounds, (codes[first], terms[first]), (codes, terms))
    near[:, :_PROBES] = np.inf
    np.fill_diagonal(near, np.inf)
    rank = round(_TYPICAL_K * len(sample) / rows)
    kth = near[:_PROBES].argpartition(rank, axis=1)[:, rank]
    thresholds = np.concatenate(
        [metrics.distances(metric, sample[i], sample[[j]]) for i, j in enumerate(kth)]
    )
    differences = np.empty((width, len(learners)), np.float32)
    for part in np.array_split(np.arange(len(learners)), 8):
        own = learners[part]
        differences[:, part[0] : part[-1] + 1] = (sample[own] - sample[near[own].argmin(axis=1)]).T
    candidates = [(finest, survival(finest))]
    for group in islice(_groupings(differences, workers), 1, None):
        level = Level.learn(sample[:512], group)
        candidates.insert(0, (level, survival(level)))
        if candidates[0][1] > 0.15 or level.width(8) < 48:
            break
    cascades = (c for size in (1, 2, 3) for c in combinations(candidates, size))
    return [level for level, _ in min(cascades, key=lambda cascade: _cost(cascade, width))]


def _cost(cascade: tuple[tuple[Level, float], ...], width: int) -> float:
    """The time per row, in units of one scanned byte, of levels and the shares that they leave.

    A byte of a single survivor costs several of the scan's, which works from registers. A vector
    has four bytes per value and comes from main memory.
    """
    cost = cascade[0][0].width(8) + cascade[-1][1] * (90 * width + 30_000)
    for (_, share), (level, _) in pairwise(cascade):
        cost += share * (7 * level.width(64) + 7_000)
    return cost


def _groupings(differences: np.ndarray, workers: Workers) -> Iterator[np.ndarray]:
    """Ever coarser groupings, each as a `Level.group`.

    Adding or subtracting dimensions i and j loses |δi| + |δj| − |δi ± δj| of the distance between
    rows that differ by δ. Each round pairs up the groups and merges the half of the pairs that lose
    least.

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
    windows = np.array_split(np.arange(len(differences)), -(-len(differences) // _WINDOW))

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
