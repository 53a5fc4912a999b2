"""Tells samples that were duplicated from inputs that come often.

In independent draws, the times that each input comes follow a mixture of Poisson distributions. So
the numbers f(j) of inputs that come j times obey j · f(j)² ≤ (j + 1) · f(j − 1) · f(j + 1),
whatever the traffic is. Duplication makes one f(j) stand out.
"""

import math

import numpy as np

from layerknn.core.observation import Observation

# Values that differ by less, in units of their usual size, differ only by rounding.
_GRAIN = 1e-4
# Fewer repeats than this share of the samples hardly move a proof.
_HARMLESS = 0.02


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


def surplus(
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
