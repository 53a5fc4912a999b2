"""How unlike the training data an input is."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.errors import Error
from layerknn.table import NeighborTable

FLOOR = 1e-6


def _signals(table: NeighborTable, log_probabilities: np.ndarray) -> np.ndarray:
    """Each layer's log neighbour distance, then the model's doubt: (n, layers + 1)."""
    distances = np.log(table.distances[:, :, :5].mean(axis=2, dtype=np.float64) + FLOOR)
    doubt = np.log(FLOOR - log_probabilities.max(axis=1).clip(max=0))
    return np.column_stack([distances, doubt])


@dataclass(frozen=True, eq=False)
class OodModel:
    """The mean of standardised signals, and its values on held-out inputs in ascending order."""

    centre: np.ndarray
    scale: np.ndarray
    reference: np.ndarray

    @classmethod
    def fit(
        cls, table: NeighborTable, log_probabilities: np.ndarray, logits: np.ndarray | None
    ) -> Self:
        """Learns what is usual from held-out inputs."""
        signals = _signals(table, log_probabilities)
        centre, scale = signals.mean(axis=0), signals.std(axis=0) + FLOOR
        return cls(centre, scale, np.sort(((signals - centre) / scale).mean(axis=1)))

    def score(
        self, table: NeighborTable, log_probabilities: np.ndarray, logits: np.ndarray | None
    ) -> np.ndarray:
        """One float64 per input; higher is less like the training data."""
        return ((_signals(table, log_probabilities) - self.centre) / self.scale).mean(axis=1)

    def p_value(self, scores: np.ndarray) -> np.ndarray:
        """(1 + held-out scores at least as high) / (their count + 1)."""
        count = len(self.reference)
        return (1 + count - np.searchsorted(self.reference, scores)) / (count + 1)

    def to_json(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        try:
            model = cls(**{name: np.array(stored[name], float) for name in cls.__annotations__})
        except (KeyError, TypeError, ValueError) as error:
            raise Error(
                "The detector's out-of-distribution part is damaged. Fit it again."
            ) from error
        return model
