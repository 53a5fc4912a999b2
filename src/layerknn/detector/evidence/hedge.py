"""How far the model's low opinion of a class may be out of date."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates

FLOOR = 0.01


@dataclass(frozen=True, eq=False)
class Hedge:
    """Two features: ln(1 + 0.01 / p) for the model's probability p, and whether it lacks the class.

    A weight of 1 for the first is as if the model gave every class at least 1%. So the rows can
    outvote it where a class is new, or has changed its meaning. Only `learn` adds this source.
    """

    name: ClassVar[str] = "hedge"
    width: ClassVar[int] = 2

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        return cls()

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        lifted = np.logaddexp(0, np.log(FLOOR) - candidates.log_probabilities)
        lacking = np.append(observation.outputs.lacking, False)[candidates.classes]
        return np.stack([lifted, lacking], axis=2)
