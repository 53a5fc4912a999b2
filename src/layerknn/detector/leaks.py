"""Warnings for held-out data that was not really held out, or not drawn at random.

Independent samples coincide too, if they have few discrete features. So each check asks whether
there are more copies than the data's own repeats explain.
"""

import math
import zlib
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from layerknn.core.classes import Classes
from layerknn.core.errors import warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.detector.schema import Count, Share

SKETCH = 256
# Real data sets hold a few duplicates, which do no harm.
_TOLERATED = 0.1
# How much nearer than the second the nearest row may be, and how many such inputs are tolerated.
_NEARER = ((0.1, _TOLERATED), (0.3, 0.2), (0.5, 0.35))
_SURROUNDING = 4
_SURVEYED = 500
_FALSE_ALARMS = 0.01


def copies(table: NeighborTable) -> int:
    """How many inputs are stored rows, up to rounding. It is 0 if they are few or mere chance."""
    if not len(table):
        return 0
    distances, count = table.distances, len(table)
    # Rows that repeat lie equally far, and chance gives about twice that share of inputs a copy.
    gaps = np.diff(distances[:_SURVEYED, :, 1:])
    natural = 3 * count * (gaps == 0).sum(axis=(0, 2)) / max(gaps[:, 0].size, 1)
    natural += 3 * np.sqrt(natural)
    typical = np.median(distances[:, :, -1], axis=0)
    each = (distances <= 1e-3 * typical[:, None]).all(axis=1).sum(axis=1)
    exact = int((each > 0).sum())
    if exact <= _TOLERATED * count or (exact <= natural.min() and _by_chance(each, table)):
        exact = 0
    if table.k < _SURROUNDING:
        return exact
    nearest = distances[:, :, :_SURROUNDING].astype(np.float64).clip(0)
    # A cosine distance is half the square of a length.
    lengths = np.sqrt(nearest) if table._origin.metric == "cosine" else nearest
    return max(exact, _rounded(lengths, natural))


def warn_if_training_data(table: NeighborTable) -> None:
    if count := copies(table):
        warn(
            f"{count} of these {len(table)} samples are in the repository, so they look like "
            "training data and the figures would be too good. Use held-out data that the model "
            "was not trained on."
        )


def _by_chance(each: np.ndarray, table: NeighborTable) -> bool:
    """Whether independent inputs could have these numbers of copies among the stored rows.

    Such numbers follow a mixture of Poisson distributions, in which the frequencies f obey
    j · f(j)² ≤ (j + 1) · f(j − 1) · f(j + 1). An input that was stored has one copy too many.
    """
    # Inputs that are copies of one another count as one in the noise.
    alike = (each > 0).sum() / len(np.unique(table.ids[each > 0, 0, 0]))
    found = np.bincount(each, minlength=table.k + 2)
    # The root of a count has a standard deviation of one half.
    root, noise = np.sqrt(found), math.sqrt(alike) / 2
    least, most = (root - 2 * noise).clip(0) ** 2, (root + 3 * noise) ** 2
    j = np.arange(1, max(table.k, 2))
    excess = least[j] - np.sqrt((j + 1) / j * most[j - 1] * most[j + 1])
    return bool(excess.max() <= _TOLERATED * len(each) / 2)


def _rounded(nearest: np.ndarray, natural: np.ndarray) -> int:
    """How many inputs have one row far nearer than the others, as a copy in other precision has.

    Among scattered points of any dimension, the first distance over the second is distributed as
    the cube of the third over the fourth. The excess counts, in the layer that shows it best.
    """
    first, second, third, fourth = np.moveaxis(nearest, 2, 0)
    found = 0
    for ratio, tolerated in _NEARER:
        close = (first < ratio * second).sum(axis=0)
        usual = (third < ratio ** (1 / 3) * fourth).sum(axis=0)
        noise = np.maximum(tolerated * len(first), 4 * np.sqrt(close + usual))
        clear = close > usual + natural + noise
        found = max(found, int(close[clear].max(initial=0)))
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
        noise = 4 * math.sqrt(self.repeats * (1 / max(count, 1) + 2 / max(len(self.hashes), 1)))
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


def warn_if_fitted_on(table: NeighborTable, fitted: Sketch) -> None:
    share = fitted.exact.recognised(_exact(table))
    if share := share or fitted.rough.recognised(_rough(table, fitted.layer)):
        warn(
            f"About {share:.0%} of these samples were also used to fit the detector, so the "
            "figures would be too good and guarantees would not hold. Use separate data."
        )


def _exact(table: NeighborTable) -> np.ndarray:
    """Hashes the nearest row in the first and the last layer, and its distance to ten bits."""
    ids = table.ids[:, [0, -1], 0].tolist()
    coarse = (table.distances[:, [0, -1], 0].astype(np.float32).view(np.uint32) >> 13).tolist()
    return _hashes([[*names, *bits] for names, bits in zip(ids, coarse, strict=True)])


def _rough(table: NeighborTable, layer: int) -> np.ndarray:
    """Hashes the nearest few rows, in any order."""
    return _hashes([sorted(names) for names in table.ids[:, layer, :_SURROUNDING].tolist()])


def _hashes(rows: list[list[Any]]) -> np.ndarray:
    texts = (" ".join(map(str, row)) for row in rows)
    return np.array([zlib.crc32(text.encode(errors="replace")) for text in texts], dtype=np.int64)


def absent_classes(observation: Observation) -> tuple[int, ...]:
    """The classes that have stored rows but no label here, unless chance explains that.

    The first rows of a sorted file have such gaps.
    """
    classes, truth = observation.outputs.classes, observation.truth
    neighbours = observation.table.labels
    if (stored := observation.table._counts) is None:
        stored = np.bincount(neighbours[neighbours >= 0])
    known = truth[truth >= 0]
    lacking = np.setdiff1d(np.flatnonzero(stored), known)
    if not len(lacking) or not len(known):
        return ()
    # Any set of as many classes could have been the absent one.
    sets = math.lgamma(classes + 1) - sum(
        math.lgamma(x + 1) for x in (len(lacking), classes - len(lacking))
    )
    present = max(1 - stored[lacking].sum() / stored.sum(), 1e-300)
    unlikely = sets + len(known) * math.log(present) < math.log(_FALSE_ALARMS)
    return tuple(lacking.tolist()) if unlikely else ()


def warn_if_classes_absent(observation: Observation, classes: Classes, sets: bool = False) -> None:
    """Names the `absent_classes`. `sets` says whether prediction sets make up for them."""
    if absent := absent_classes(observation):
        warn(
            f"None of these {len(observation):,} samples is of {classes.phrase(absent)}, though "
            "the repository has such rows. Error probabilities and budgets do not hold for later "
            f"inputs that are{', and such a class is in every prediction set' * sets}. Draw "
            "held-out data at random from all inputs."
        )
