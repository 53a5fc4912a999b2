"""Measures how far inputs are from the training data, in each layer and across the layers."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.detector import file

NEAREST = 3
# Makes the layers whose neighbours agree best with the model stand out from the others.
SKILL_POWER = 4
LEAST_DISTANCE = 1e-30
LEAST_SPREAD = 1e-3
_LEAST_SHRINKAGE = 0.02


def skills(seen: Observation) -> np.ndarray:
    """How well each layer knows the classes, from 0 to 1 for the best, (layers,)."""
    agreement = _agrees(seen).mean(axis=(0, 2)) + 1e-6
    return (agreement / agreement.max()) ** SKILL_POWER


def class_distances(seen: Observation) -> np.ndarray:
    """The mean distance of the predicted class's nearest rows, (n, layers).

    Where the table holds too few of them, the k-th distance stands in for the rest.
    """
    distances = seen.table.distances
    capped = np.where(_agrees(seen), distances, distances[:, :, -1:])
    return np.sort(capped, axis=2)[:, :, :NEAREST].mean(axis=2, dtype=np.float64)


def logarithm(distances: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """The floor keeps copies of training rows from swamping the spread."""
    return np.log(distances / typical + 0.01)


def are_copies(distances: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Which inputs lie on stored rows in every layer, up to rounding, by (n, layers) distances."""
    return (distances <= 1e-3 * typical).all(axis=1)


def largest_logit(seen: Observation) -> np.ndarray:
    """Probabilities fix the logits up to a constant, so for them it takes those whose mean is 0."""
    if (logits := seen.outputs.logits) is not None:
        return logits.max(axis=1)
    logs = seen.outputs.log_probabilities
    return logs.max(axis=1) - logs.mean(axis=1)


def measured(seen: Observation) -> np.ndarray:
    """Four values per layer from a table's further evidence, (n, 4 · layers). Higher is stranger.

    They are the logarithm of the local fit's residual; the Mahalanobis distance to the nearest
    class, less the one to all rows together, and less the one to the next class; and the weight of
    other classes than the predicted one in the local fit.
    """
    found = seen.evidence
    nearest, following = found["gaussian_distances"][:, :, :2].astype(np.float64).transpose(2, 0, 1)
    predicted = found["fit_classes"] == seen.outputs.prediction[:, None, None]
    return np.hstack(
        [
            np.log(found["residuals"].astype(np.float64) + 1e-4),
            nearest - found["background"],
            np.minimum(nearest - following, 0),
            1 - found["fit_weights"].sum(axis=2, where=predicted, dtype=np.float64),
        ]
    )


def _agrees(seen: Observation) -> np.ndarray:
    return seen.table.labels == seen.outputs.log_probabilities.argmax(axis=1)[:, None, None]


@dataclass(frozen=True, eq=False)
class Pattern:
    """A Gaussian of the layers' log mean distances, which go up and down together in usual inputs.

    It notices distances that are too small, and a layer that disagrees with the others.

    Attributes:
        typical: Each layer's usual mean distance, (layers,).
        centre, whitening: Standardise the logarithms, (layers,) and (layers, layers).
    """

    typical: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray

    @classmethod
    def fit(cls, table: NeighborTable) -> Self:
        means = table.distances.mean(axis=2, dtype=np.float64)
        typical = np.maximum(np.median(means, axis=0), LEAST_DISTANCE)
        logs = logarithm(means, typical)
        centre, spreads = logs.mean(axis=0), np.maximum(logs.std(axis=0), LEAST_SPREAD)
        standard = (logs - centre) / spreads
        variances, axes = np.linalg.eigh(standard.T @ standard / len(logs))
        shrinkage = _LEAST_SHRINKAGE + 2 * len(typical) / len(logs)
        return cls(typical, centre, axes / np.sqrt(variances + shrinkage) / spreads[:, None])

    def distances(self, table: NeighborTable) -> np.ndarray:
        """Each input's Mahalanobis distance, or 0 for a copy of a stored row."""
        logs = logarithm(table.distances.mean(axis=2, dtype=np.float64), self.typical)
        # A matrix product would round differently from one batch size to the next.
        standard = np.einsum("nl,lm->nm", logs - self.centre, self.whitening)
        copies = are_copies(table.distances[:, :, 0], self.typical)
        return np.where(copies, 0, np.sqrt(np.square(standard).sum(axis=1)))

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int) -> Self:
        return cls(
            file.numbers(content["typical"], layers, least=LEAST_DISTANCE),
            file.numbers(content["centre"], layers),
            file.numbers(content["whitening"], layers, layers),
        )
