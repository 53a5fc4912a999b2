"""What the model says about changed copies of an input that keep its class."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from layerknn.core import checks, outputs
from layerknn.core.errors import ArgumentError
from layerknn.core.observation import Observation
from layerknn.detector.evidence.candidates import Candidates

FLOOR = 15


@dataclass(frozen=True, eq=False)
class Views:
    """Each view's log probability of the class, and that of the mean with the model's own.

    Each has 15 added, and is at least 0.
    """

    name: ClassVar[str] = "views"
    count: int

    @property
    def width(self) -> int:
        return self.count + 1

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        return cls(0 if seen.views is None else seen.views.shape[1])

    def features(self, seen: Observation, candidates: Candidates) -> np.ndarray:
        if seen.views is None or seen.views.shape[1] != self.count:
            raise ArgumentError(
                f"The detector was fitted with {self.count} views of each input, and these inputs "
                f"have {self.fit(seen).count}. Use the monitor that was built with those views."
            )
        classes = candidates.classes.clip(max=seen.outputs.classes - 1)
        said = (outputs.read(x, len(seen), seen.outputs.kind) for x in seen.views.swapaxes(0, 1))
        logs = [np.take_along_axis(x.log_probabilities, classes, axis=1) for x in said]
        mean = np.logaddexp.reduce([candidates.log_probabilities, *logs]) - np.log(self.width)
        return (np.stack([*logs, mean], axis=2) + FLOOR).clip(0)

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int) -> Self:
        return cls(checks.whole_number(content["count"], "the number of views"))
