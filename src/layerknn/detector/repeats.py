"""Recognises samples that repeat one another, stored rows, or a detector's fitting data.

Independent samples coincide too, if inputs come often or have few discrete features. So each check
asks whether there are more copies than the data's own repeats explain.

In independent draws, the times that each input comes follow a mixture of Poisson distributions. So
the numbers f(j) of inputs that come j times obey j · f(j)² ≤ (j + 1) · f(j − 1) · f(j + 1),
whatever the traffic is. Duplication makes one f(j) stand out.
"""

import math
import zlib
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from layerknn.core.neighbours import NeighborTable, ids_at
from layerknn.core.observation import Observation
from layerknn.detector.ood import are_copies
from layerknn.detector.schema import Count, Share

# Values that differ by less, in units of their usual size, differ only by rounding.
_GRAIN = 1e-4
# Real data sets hold a few repeats. Fewer than this share of the samples hardly move a proof.
_HARMLESS = 0.02
SKETCH = 256
# The share of matches that a test which is less sure of each lets pass.
_TOLERATED = 0.1
# How much nearer than the second the nearest row may be, and how many such inputs are tolerated.
_NEARER = ((0.1, _TOLERATED), (0.3, 0.2), (0.5, 0.35))
_SURROUNDING = 4
_SURVEYED = 500


def inputs_of(observation: Observation) -> np.ndarray:
    """A number for each sample, which is the same for those of one input."""
    table = observation.table
    distances = table.distances[:, [0, -1]][:, :, [0, table.k // 2, -1]].astype(np.float64)
    distances /= distances[:, :, -1:].mean(axis=0).clip(1e-30)
    values = np.column_stack([distances.reshape(len(table), -1), observation.marks])
    return samples_of(*(values / _GRAIN).round().T, observation.leading)


def projected(vectors: np.ndarray) -> np.ndarray:
    """Two numbers for each vector, by which `inputs_by` recognises it."""
    flat = vectors.reshape(len(vectors), math.prod(vectors.shape[1:]))
    return flat @ np.random.default_rng(0).normal(size=(flat.shape[1], 2))


def inputs_by(projections: np.ndarray) -> np.ndarray:
    """As `inputs_of`, from each sample's `projected` vectors."""
    # Quartiles, since one outlier must not make all the other samples look alike.
    spread = np.ptp(np.quantile(projections, [0.25, 0.75], axis=0), axis=0)
    spread = np.where(spread > 0, spread, projections.std(axis=0).clip(1e-30))
    return samples_of(*(projections / spread / _GRAIN).round().T)


def samples_of(*columns: np.ndarray) -> np.ndarray:
    """Numbers from 0, which are equal where all the columns are."""
    numbers = [_numbered(x) if x.dtype == object else x for x in columns]
    return np.unique(np.column_stack(numbers), axis=0, return_inverse=True)[1].ravel()


def _numbered(labels: np.ndarray) -> np.ndarray:
    met: dict[object, int] = {}
    return np.array([met.setdefault(label, len(met)) for label in labels], int)


def ranks(samples: np.ndarray) -> np.ndarray:
    """How often each number has come before."""
    order, found = np.argsort(samples, kind="stable"), np.empty_like(samples)
    found[order] = np.arange(len(samples)) - np.searchsorted(samples[order], samples[order])
    return found


def are_natural(inputs: np.ndarray, samples: np.ndarray) -> bool:
    """Whether the repeats are of a kind that resampling one data set cannot make.

    That keeps each input's label, and draws all inputs about equally often.
    """
    times = np.bincount(samples)
    uneven = times.max() > times.mean() + 6 * math.sqrt(times.mean())
    return bool(uneven or len(times) - len(np.unique(inputs)) > _HARMLESS * (times > 1).sum())


def duplicates(
    inputs: np.ndarray, labels: np.ndarray, novel: np.ndarray | None = None, expected: float = 0
) -> np.ndarray:
    """Marks the copies that chance does not explain. The first of each sample is never one.

    Args:
        novel: Marks the samples that other data of the same traffic lacks, if there is such data.
        expected: The most repeats among those that it makes likely.
    """
    samples = samples_of(inputs, labels)
    times = np.bincount(samples)
    factor = int(np.bincount(times).argmax())
    if factor > 1 and (times % factor == 0).mean() > 0.9 and _stands_out(times, factor):
        # All the data was given several times, and its own repeats keep their weight.
        times = -(-times // factor)
    for count in np.unique(times[times > 1])[::-1]:
        if _stands_out(times, count):
            times[times == count] = 1
    if novel is not None and not are_natural(inputs, samples):
        own = np.unique(samples[novel])
        most = max(3 * expected + 3 * math.sqrt(expected), _HARMLESS * len(samples))
        if (times[own] - 1).sum() > most:
            times[own] = 1
    return ranks(samples) >= times[samples]


def _stands_out(times: np.ndarray, count: int) -> bool:
    # The root of a count has a standard deviation of one half.
    fewer, own, more = (math.sqrt((times == count + step).sum()) for step in (-1, 0, 1))
    return max(own - 1, 0) ** 2 > math.sqrt(1 + 1 / count) * (fewer + 1.5) * (more + 1.5)


def twins(table: NeighborTable) -> np.ndarray:
    """Which of each input's neighbours lie on it at every layer, up to rounding, (n, k)."""
    typical = np.median(table.distances[:, :, -1], axis=0)
    return are_copies(table.distances, typical[:, None])


def copies(table: NeighborTable) -> np.ndarray:
    """Like `twins`, also in another precision. It marks none if they are few or mere chance."""
    distances, count = table.distances, len(table)
    # Rows that repeat lie equally far, and chance gives about twice that share of inputs a copy.
    gaps = np.diff(distances[:_SURVEYED, :, 1:])
    natural = 3 * count * (gaps == 0).sum(axis=(0, 2)) / max(gaps[:, 0].size, 1)
    natural += 3 * np.sqrt(natural)
    found = twins(table)
    each = found.sum(axis=1)
    exact = int((each > 0).sum())
    if exact <= _HARMLESS * count or (exact <= natural.min() and _by_chance(each, table)):
        found[:] = False
    if table.k < _SURROUNDING:
        return found
    nearest = distances[:, :, :_SURROUNDING].astype(np.float64).clip(0)
    # A cosine distance is half the square of a length.
    lengths = np.sqrt(nearest) if table._origin.metric == "cosine" else nearest
    rounded = _rounded(lengths, natural) & (each == 0)
    if rounded.mean() > _TOLERATED:
        # Some rounded copies go unnoticed, and where most inputs are such, so may all the rest be.
        found[:, 0] |= rounded.mean() > 0.5 or rounded
    return found


def _by_chance(each: np.ndarray, table: NeighborTable) -> bool:
    """Whether independent inputs could have these numbers of copies among the stored rows.

    Such numbers follow a mixture of Poisson distributions, in which the frequencies f obey
    j · f(j)² ≤ (j + 1) · f(j − 1) · f(j + 1). An input that was stored has one copy too many.
    """
    # Inputs that are copies of one another count as one in the noise.
    nearest, found = ids_at(table, np.s_[:, 0, 0]), np.bincount(each, minlength=table.k + 2)
    rows = np.array([len(np.unique(nearest[each == j])) for j in range(len(found))])
    alike = np.maximum.accumulate(np.append(1, found[1:] / rows[1:].clip(1)))
    alike[0] = alike[1]
    # The root of a count has a standard deviation of one half.
    root, noise = np.sqrt(found), np.sqrt(alike) / 2
    least, most = (root - 2 * noise).clip(0) ** 2, (root + 3 * noise) ** 2
    j = np.arange(1, max(table.k, 2))
    excess = least[j] - np.sqrt((j + 1) / j * most[j - 1] * most[j + 1])
    return bool(excess.max() <= _HARMLESS * len(each))


def _rounded(nearest: np.ndarray, natural: np.ndarray) -> np.ndarray:
    """Which inputs have one row far nearer than the others, as a copy in other precision has.

    Among scattered points of any dimension, the first distance over the second is distributed as
    the cube of the third over the fourth. The excess counts, in the layer that shows it best.
    """
    first, second, third, fourth = np.moveaxis(nearest, 2, 0)
    found = np.zeros(len(first), bool)
    for ratio, tolerated in _NEARER:
        near = first < ratio * second
        close = near.sum(axis=0)
        usual = (third < ratio ** (1 / 3) * fourth).sum(axis=0)
        noise = np.maximum(tolerated * len(first), 4 * np.sqrt(close + usual))
        clear = close > usual + natural + noise
        found |= (near & clear)[:, (close * clear).argmax()]
    return found


@dataclass(frozen=True)
class Hashes:
    """The smallest hashes of some inputs, by which to recognise them later.

    Attributes:
        repeats: The share of the inputs whose hash another of them has. That many of any later
            inputs will match by chance.
    """

    hashes: tuple[Annotated[int, Meta(ge=0, le=2**32)], ...]
    repeats: Share

    @classmethod
    def of(cls, hashes: np.ndarray) -> Self:
        distinct, counts = np.unique(hashes, return_counts=True)
        return cls(tuple(distinct[:SKETCH].tolist()), float(1 - (counts == 1).sum() / len(hashes)))

    def recognised(self, hashes: np.ndarray) -> float:
        """The share of `hashes` that is among these, or 0 if that is small or mere chance."""
        comparable = hashes[hashes <= self.hashes[-1]] if len(self.hashes) == SKETCH else hashes
        matches, count = np.isin(comparable, self.hashes).sum(), len(comparable)
        # Both shares are estimates, and inputs that repeat one another count as fewer.
        few = 2 / max(len(self.hashes), 1)
        noise = 4 * math.sqrt(max(self.repeats, few) * (1 / max(count, 1) + few))
        most = (self.repeats + max(noise, _TOLERATED)) * count
        return float(matches / count) if matches > max(2, most) else 0


@dataclass(frozen=True)
class Sketch:
    """Recognises the inputs that a detector was fitted on.

    Attributes:
        exact: Survives another batch size, and most additions and removals of rows.
        rough: Also survives another precision. It is of the nearest rows in `layer`.
    """

    exact: Hashes
    rough: Hashes
    layer: Count

    @classmethod
    def of(cls, table: NeighborTable) -> Self:
        layers, few = range(len(table.layers)), table[:_SURVEYED]
        # Rounding errors grow with depth, so the earliest of the layers that tell inputs apart.
        layer = min(layers, key=lambda x: round(Hashes.of(_rough(few, x)).repeats, 1))
        return cls(Hashes.of(_exact(table)), Hashes.of(_rough(table, layer)), layer)

    def recognised(self, table: NeighborTable) -> float:
        """The share of these inputs that was fitted on, or 0 if that is small or mere chance."""
        share = self.exact.recognised(_exact(table))
        return share or self.rough.recognised(_rough(table, self.layer))


def _exact(table: NeighborTable) -> np.ndarray:
    """Hashes the nearest row in the first and the last layer, and its distance to ten bits."""
    ids = ids_at(table, np.s_[:, [0, -1], 0]).tolist()
    coarse = (table.distances[:, [0, -1], 0].astype(np.float32).view(np.uint32) >> 13).tolist()
    return _hashes([[*names, *bits] for names, bits in zip(ids, coarse, strict=True)])


def _rough(table: NeighborTable, layer: int) -> np.ndarray:
    """Hashes the nearest few rows, in any order."""
    ids = ids_at(table, np.s_[:, layer, :_SURROUNDING])
    return _hashes([sorted(names) for names in ids.tolist()])


def _hashes(rows: list[list[Any]]) -> np.ndarray:
    texts = (" ".join(map(str, row)) for row in rows)
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], dtype=np.int64)
