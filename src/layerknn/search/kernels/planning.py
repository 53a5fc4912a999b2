"""Chooses, from a sample of a layer's rows, the levels of codes that make its search cheapest."""

from itertools import combinations, islice, pairwise

import numpy as np

from layerknn.search.kernels import metrics
from layerknn.search.kernels.codes import Level, encode
from layerknn.search.kernels.grouping import groupings
from layerknn.search.kernels.scan import all_bounds
from layerknn.search.kernels.workers import Workers

SAMPLE_ROWS = 2048
_PROBES = 96
_TYPICAL_K = 20


def plan(sample: np.ndarray, rows: int, metric: str, workers: Workers) -> list[Level]:
    """The levels for a slab of `rows` rows, coarsest first. `sample` is in random order."""
    width = sample.shape[1]
    finest = Level.learn(sample, np.arange(width, dtype=np.int32))
    if rows < 2 * SAMPLE_ROWS or len(sample) < 512 or width < 128:
        return [finest]

    def coded(level: Level) -> tuple[np.ndarray, np.ndarray]:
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
    for group in islice(groupings(differences, workers), 1, None):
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
