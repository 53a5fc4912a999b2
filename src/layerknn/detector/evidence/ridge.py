"""What a classifier that is trained on the stored rows says for each class."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates


@dataclass(frozen=True, eq=False)
class RidgeScores:
    """One feature per layer: the class's score from `layerknn.search.ridge`, or 0 without one."""

    name: ClassVar[str] = "kernel ridge"
    layers: int

    @property
    def width(self) -> int:
        return self.layers

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        return cls(len(observation.table.layers))

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        found = observation.evidence
        return candidates.gathered(found["ridge_classes"], found["ridge_scores"])
