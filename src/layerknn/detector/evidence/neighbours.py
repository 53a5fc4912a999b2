"""How closely each class's training rows surround an input, at each layer."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates
from layerknn.detector.schema import Array

# In units. Without a bound, one layer would overrule everything for an input of unusual scale.
_WIDEST_GAP = 30


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Four features per layer, which are all 0 for a class without a neighbour.

    A neighbour's gap is how much nearer it is than the k-th, in `units`. For a class with v of the
    neighbours, whose largest gap is g and whose gaps sum to k · s, the features are ln(1 + g / 4),
    s, ln(1 + 50 s) and ln(1 + 2 v).

    Attributes:
        units: Each layer's usual gap between a neighbour's distance and the k-th's, (layers,).
    """

    name: ClassVar[str] = "neighbours"
    units: Annotated[np.ndarray, Array("layers", least=1e-100)]

    @property
    def width(self) -> int:
        return 4 * len(self.units)

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        distances = observation.table.distances
        gaps = distances[:, :, -1] - distances.mean(axis=2, dtype=np.float64)
        # A median, which one far-off input cannot move. In a dead layer every gap is 0.
        return cls(np.array([np.median(x[x > 0]) if (x > 0).any() else 1.0 for x in gaps.T]))

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        table, (n, m), layers = observation.table, candidates.classes.shape, len(self.units)
        rows = np.arange(n)[:, None, None]
        candidate, m = candidates.places(table.labels), m + 1
        cells = ((rows * m + candidate) * layers + np.arange(layers)[:, None]).ravel()
        gaps = (table.distances[:, :, -1:] - table.distances) / self.units[:, None]
        np.minimum(gaps, _WIDEST_GAP, out=gaps)
        nearest = np.zeros(n * m * layers)
        np.maximum.at(nearest, cells, gaps.ravel())
        total = np.bincount(cells, gaps.ravel(), len(nearest)) / table.k
        votes = np.bincount(cells, minlength=len(nearest))
        best, mean, count = (x.reshape(n, m, layers)[:, :-1] for x in (nearest, total, votes))
        per_layer = np.log1p(best / 4), mean, np.log1p(50 * mean), np.log1p(2 * count)
        return np.concatenate(per_layer, axis=2, dtype=np.float32)
