"""What the model says about changed copies of an input that keep its class."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import numpy as np
from msgspec import Meta

from layerknn.core import outputs
from layerknn.core.errors import ArgumentError
from layerknn.core.observation import Observation
from layerknn.detector.evidence import Candidates

FLOOR = 15


@dataclass(frozen=True, eq=False)
class Views:
    """Each view's log probability of the class, and that of the mean with the model's own.

    Each has 15 added, and is at least 0.
    """

    name: ClassVar[str] = "views"
    count: Annotated[int, Meta(ge=1)]

    @property
    def width(self) -> int:
        return self.count + 1

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        return cls(0 if observation.views is None else observation.views.shape[1])

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        if observation.views is None or observation.views.shape[1] != self.count:
            raise ArgumentError(
                f"The detector was fitted with {self.count} views of each input, and these inputs "
                f"have {self.fit(observation).count}. Use the monitor that was built with those "
                "views."
            )
        classes = candidates.classes.clip(max=observation.outputs.classes - 1)
        own = observation.outputs
        viewed = (
            replace(own, values=outputs.read(x, len(observation), own.kind).values)
            for x in observation.views.swapaxes(0, 1)
        )
        logs = [np.take_along_axis(x.log_probabilities, classes, axis=1) for x in viewed]
        mean = np.logaddexp.reduce([candidates.log_probabilities, *logs]) - np.log(self.width)
        return (np.stack([*logs, mean], axis=2) + FLOOR).clip(0)
