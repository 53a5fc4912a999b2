"""How much each class's rows contribute when an input is rebuilt from its neighbours."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates, LayerSource


@dataclass(frozen=True, eq=False)
class LocalFit(LayerSource):
    """Two features per layer: w and ln(1 + 20 w), where w is the summed weight of a class's rows.

    The weights are those of `layerknn.search.local_fit`. A negative w has the logarithm 0.
    """

    name: ClassVar[str] = "local fit"
    per_layer: ClassVar[int] = 2

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        found = observation.evidence
        # Far from its neighbours an input can get any weights.
        weights = candidates.gathered(found["fit_classes"], found["fit_weights"]).clip(-1, 2)
        return np.concatenate([weights, np.log1p(20 * np.maximum(weights, 0))], axis=2)
