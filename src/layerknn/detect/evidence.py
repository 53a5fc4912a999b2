"""The evidence model: the model's log-probabilities, corrected by each layer's neighbours."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.detect import logit, stored
from layerknn.detect.outputs import Outputs
from layerknn.table import NeighborTable


def _choices(table: NeighborTable, outputs: Outputs) -> logit.Choices:
    n, classes = outputs.log_probabilities.shape
    member = table.labels[:, None] == np.arange(classes)[:, None, None]
    logs = np.log(np.maximum(table.distances, 1e-3 * table.distances[:, :, -1:] + 1e-30))
    closer = (member * (logs[:, :, -1:] - logs)[:, None]).max(axis=3)
    parts = [np.log1p(2 * member[..., :5].sum(3)), np.log1p(2 * member.sum(3)), 5 * closer]
    features = np.concatenate([outputs.log_probabilities[:, :, None], *parts], axis=2)
    groups = np.tile(np.arange(classes), (n, 1))
    return logit.Choices(outputs.log_probabilities, features.astype(np.float32), groups)


@dataclass(frozen=True, eq=False)
class EvidenceModel:
    parameters: np.ndarray

    @classmethod
    def fit(cls, table: NeighborTable, outputs: Outputs, labels: np.ndarray) -> Self:
        choices = _choices(table, outputs)
        penalties = np.full(choices.features.shape[2] + outputs.classes, 10.0)
        return cls(logit.fit(choices, labels, penalties))

    def shares(self, table: NeighborTable, outputs: Outputs) -> np.ndarray:
        return np.exp(_choices(table, outputs).log_shares(self.parameters))

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        return cls(stored.numbers(content["parameters"], 1 + 3 * layers + classes))
