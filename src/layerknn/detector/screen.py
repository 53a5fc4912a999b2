"""A first, rough model that rules out the hardest inputs, so that their labels are free to teach.

A proof only looks at inputs that could be accepted. Given those that the screen rules out, the
others are still independent draws from what it lets through, so a model that was fitted on the
former can be proved on the latter without any loss of exactness.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.observation import Observation
from layerknn.detector.guarantees import ANSWERS, Guarantees
from layerknn.detector.model import EvidenceModel
from layerknn.detector.rating import Rating

MOST_DOUBT = 0.3


@dataclass(frozen=True, eq=False)
class Screen:
    """Rules out an input if `model` gives its `answer` an error probability over `MOST_DOUBT`."""

    model: EvidenceModel
    answer: str

    def doubt(self, seen: Observation) -> np.ndarray:
        rating = Rating(self.model.all_shares(seen), seen.outputs.prediction, np.empty(0), None)
        return rating.scores(Guarantees(answer=self.answer)).doubt

    def rules_out(self, seen: Observation) -> np.ndarray:
        return self.doubt(seen) > MOST_DOUBT

    def to_json(self) -> dict[str, Any]:
        return {"model": self.model.to_json(), "answer": self.answer}

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        checks.choice(content["answer"], "answer", ANSWERS)
        return cls(EvidenceModel.from_json(content["model"], layers, classes), content["answer"])
