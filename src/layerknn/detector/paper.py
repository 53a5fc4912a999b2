"""The paper's detector: a logistic regression on softmax, Decision Change and Layer Uncertainty."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from layerknn.core import measures
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Option
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import Outputs
from layerknn.detector import file
from layerknn.detector.evidence.outsiders import unknown_share, unknown_vote


def features(table: NeighborTable, outputs: Outputs) -> np.ndarray:
    """The confidence, then DC and LU for each layer: (n, 1 + 2 · layers)."""
    return np.column_stack(
        [outputs.confidence, measures.decision_change(table), measures.layer_uncertainty(table)]
    )


def regression(inputs: np.ndarray, wrong: np.ndarray) -> tuple[np.ndarray, float]:
    """The weights and intercept that give the log odds of an error.

    Errors are not weighted up, so the probabilities stay calibrated.
    """
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression(solver="newton-cholesky").fit(inputs, wrong)
    return fitted.coef_[0], float(fitted.intercept_[0])


@dataclass(frozen=True, eq=False)
class PaperModel:
    """The paper's SM+DC+LU regression."""

    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        wrong = seen.wrong
        if wrong.all() or not wrong.any():
            raise ArgumentError(
                Option("method", "paper"),
                " learns from both right and wrong predictions, but the model makes "
                f"{wrong.sum()} errors on these {len(wrong)} samples. Fit on more held-out data, "
                "or use ",
                Option("method", "evidence"),
                ".",
            )
        return cls(*regression(features(seen.table, seen.outputs), wrong))

    @property
    def needs_evidence(self) -> bool:
        return False

    def all_shares(self, seen: Observation) -> np.ndarray:
        """Each class's probability, and in a last column that of `UNKNOWN`. Each row sums to 1.

        The paper only says whether the prediction is wrong. That probability is divided among the
        other classes in proportion to the model's probability plus their share of the neighbours.
        """
        table, outputs = seen.table, seen.outputs
        log_odds = features(table, outputs) @ self.weights + self.intercept
        rows = np.arange(len(table))
        shares = np.exp(outputs.log_probabilities)
        voting = table.labels != UNKNOWN
        np.add.at(
            shares, (voting.nonzero()[0], table.labels[voting]), 1 / (len(table.layers) * table.k)
        )
        shares[rows, outputs.prediction] = 0
        shares /= shares.sum(axis=1, keepdims=True)
        shares *= special.expit(log_odds)[:, None]
        shares[rows, outputs.prediction] = special.expit(-log_odds)
        unknown = unknown_share(unknown_vote(table))
        return np.column_stack([shares * (1 - unknown[:, None]), unknown])

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        weights = file.numbers(content["weights"], 1 + 2 * layers)
        return cls(weights, float(file.numbers(content["intercept"])))
