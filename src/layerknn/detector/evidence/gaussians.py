"""How likely each class is under the Gaussians that were fitted to each layer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates, LayerSource

# Real layers are not Gaussian, so their posteriors are too sure.
TEMPERATURE = 2
FLOOR = 8


@dataclass(frozen=True, eq=False)
class ClassGaussians(LayerSource):
    """One feature per layer: 8 plus the class's log posterior at temperature 2, but at least 0."""

    name: ClassVar[str] = "Gaussians"
    per_layer: ClassVar[int] = 1

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        classes, distances = (
            observation.evidence[f"gaussian_{x}"] for x in ("classes", "distances")
        )
        logs = np.where(
            classes < 0, -2 * FLOOR, (distances[:, :, :1] - distances) / 2 / TEMPERATURE
        )
        logs -= np.log(np.exp(logs).sum(axis=2, keepdims=True))
        return candidates.gathered(classes, np.maximum(logs + FLOOR, 0))
