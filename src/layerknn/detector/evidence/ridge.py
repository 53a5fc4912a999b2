"""What a classifier that is trained on the stored rows says for each class.

The second score is the first times the root of r, the rows of the average class over those of this
class, both with 1 added. r is at most 4.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates, LayerSource


@dataclass(frozen=True, eq=False)
class RidgeScores(LayerSource):
    """Two features per layer: the scores of `layerknn.search.ridge.LayerRidge`, or else 0."""

    name: ClassVar[str] = "kernel ridge"
    per_layer: ClassVar[int] = 2

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        found = observation.evidence
        both = found["ridge_scores"], found["ridge_raised"]
        return np.concatenate([candidates.gathered(found["ridge_classes"], x) for x in both], 2)
