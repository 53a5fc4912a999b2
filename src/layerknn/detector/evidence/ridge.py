"""What a classifier that is trained on the stored rows says for each class."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates

# Held-out inputs hardly teach the weight for rarer classes than this.
MOST_RARITY = 4


@dataclass(frozen=True, eq=False)
class RidgeScores:
    """Two features per layer: the class's score s from `layerknn.search.ridge`, and s · √rarity.

    A ridge shrinks the scores of a class with few rows most, and the second feature undoes that.
    """

    name: ClassVar[str] = "kernel ridge"
    layers: int

    @property
    def width(self) -> int:
        return 2 * self.layers

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        return cls(len(observation.table.layers))

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        classes, scores, rarities = (
            observation.evidence[f"ridge_{x}"] for x in ("classes", "scores", "rarities")
        )
        raised = scores * np.sqrt(np.minimum(rarities, MOST_RARITY))
        return np.concatenate([candidates.gathered(classes, x) for x in (scores, raised)], axis=2)
