"""What follows from the detector's shares for some inputs, before any guarantee."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from layerknn.detector.budget import NOTHING, Scores
from layerknn.detector.guarantees import Guarantees


@dataclass(frozen=True, eq=False)
class Rating:
    """The detector's view of n inputs.

    Attributes:
        shares: Each class's probability, and last that of `UNKNOWN`, (n, classes + 1).
        prediction: The model's own class.
        far: Which inputs are far from all training data. It is None for a detector of format 1,
            which also lacks the other two rules: that an answer more likely wrong than right is
            never accepted, and that a set is never empty.
        screened: Which inputs a `Screen` rules out, if there is one.
    """

    shares: np.ndarray
    prediction: np.ndarray
    ood_score: np.ndarray
    far: np.ndarray | None
    screened: np.ndarray | None = None

    @cached_property
    def second_opinion(self) -> np.ndarray:
        return self.shares[:, :-1].argmax(axis=1)

    @cached_property
    def error_probability(self) -> np.ndarray:
        return self._error_of(self.prediction)

    def scores(self, asked: Guarantees) -> Scores:
        answer, doubt = self.prediction, self.error_probability
        if asked.answer == "corrected":
            answer, doubt = self.second_opinion, self._error_of(self.second_opinion)
        if self.far is not None:
            doubt = np.where(self.far | (doubt > 0.5), np.inf, doubt)
        misses = np.empty((len(answer), len(asked.class_miss)))
        for number, group in enumerate(asked.class_miss):
            others = np.array(group.classes) != answer[:, None]
            mass = self.shares[:, group.classes].sum(axis=1, where=others)
            misses[:, number] = np.where(others.any(axis=1), mass, NOTHING)
        screened = np.zeros(len(answer), bool) if self.screened is None else self.screened
        return Scores(answer, doubt, misses, screened)

    def set_scores(self) -> np.ndarray:
        """How far each class is from being in a set, from 0 to 1, (n, classes)."""
        scores = 1 - self.shares[:, :-1]
        if self.far is not None:
            scores[np.arange(len(scores)), self.second_opinion] = 0
        return scores

    def _error_of(self, answer: np.ndarray) -> np.ndarray:
        known = error_probability(self.shares[:, :-1], answer)
        return np.minimum(known + self.shares[:, -1], 1.0)


def error_probability(shares: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """1 − the prediction's share, summed from the other classes so that tiny values survive."""
    others = np.arange(shares.shape[1]) != prediction[:, None]
    return np.minimum(shares.sum(axis=1, where=others), 1.0)
