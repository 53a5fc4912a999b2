"""How unlike the training data an input is."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn import stored
from layerknn.observation import Observation
from layerknn.table import NeighborTable

NEAREST = 3
# Makes the layers whose neighbours agree best with the model stand out from the others.
SKILL_POWER = 4
DOUBT_WEIGHT = 1.5
_LEAST_DISTANCE = 1e-30
_LEAST_SPREAD = 1e-3


@dataclass(frozen=True, eq=False)
class OodModel:
    """Scores an input by three signals, each in standard deviations of the held-out data.

    - far: the mean over layers of the standardised log distance to the predicted class. It shows
      inputs of another kind altogether.
    - near: the same mean, weighted towards the layers that know the classes. Early layers find
      every plain image familiar, so they would hide a new class.
    - doubt: how low the largest logit is.

    The score is softplus(2·far − 2) + softplus(near) + 1.5·softplus(doubt). No term is negative,
    so a model's confidence about a strange input cannot cancel its distance.

    Attributes:
        typical: Each layer's mean held-out distance, (layers,).
        weights, offsets: The linear map to the three signals, (layers + 1, 3) and (3,).
        reference: The held-out scores in ascending order.
    """

    typical: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    reference: np.ndarray

    @classmethod
    def fit(
        cls, table: NeighborTable, log_probabilities: np.ndarray, logits: np.ndarray | None
    ) -> Self:
        """Learns what is usual from held-out inputs. It needs no unusual ones."""
        typical = np.maximum(_distances(table, log_probabilities).mean(axis=0), _LEAST_DISTANCE)
        features = _features(table, log_probabilities, logits, typical)
        agreement = _agrees(table, log_probabilities).mean(axis=(0, 2)) + 1e-6
        weights = np.zeros((len(typical) + 1, 3))
        weights[:-1, 0] = 1
        weights[:-1, 1] = (agreement / agreement.max()) ** SKILL_POWER
        weights[-1, 2] = 1
        weights /= np.maximum(features.std(axis=0), _LEAST_SPREAD)[:, None]
        # Layers that hardly vary must not be blown up a second time.
        weights /= np.maximum((features @ weights).std(axis=0), 1)
        model = cls(typical, weights, features.mean(axis=0) @ weights, np.empty(0))
        return model.referred_to(table, log_probabilities, logits)

    def referred_to(
        self, table: NeighborTable, log_probabilities: np.ndarray, logits: np.ndarray | None
    ) -> Self:
        """The same score, with p-values that compare with these held-out inputs."""
        return replace(self, reference=np.sort(self.score(table, log_probabilities, logits)))

    def score(
        self, table: NeighborTable, log_probabilities: np.ndarray, logits: np.ndarray | None
    ) -> np.ndarray:
        """One positive float64 per input; higher is less like the training data."""
        features = _features(table, log_probabilities, logits, self.typical)
        # A matrix product would round differently from one batch size to the next.
        far, near, doubt = ((features[:, :, None] * self.weights).sum(axis=1) - self.offsets).T
        return _softplus(2 * far - 2) + _softplus(near) + DOUBT_WEIGHT * _softplus(doubt)

    def p_value(self, scores: np.ndarray) -> np.ndarray:
        """(1 + held-out scores at least as high) / (their count + 1)."""
        count = len(self.reference)
        return (1 + count - np.searchsorted(self.reference, scores)) / (count + 1)

    def to_json(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int | None = None) -> Self:
        """Raises what `stored.read` reports as damage."""
        layers = layers or len(content["typical"])
        reference = stored.numbers(content["reference"], len(content["reference"]), least=0)
        stored.require(
            len(reference) and (np.diff(reference) >= 0).all(), "scores are out of order"
        )
        return cls(
            stored.numbers(content["typical"], layers, least=_LEAST_DISTANCE),
            stored.numbers(content["weights"], layers + 1, 3, least=0),
            stored.numbers(content["offsets"], 3),
            reference,
        )


def _agrees(table: NeighborTable, log_probabilities: np.ndarray) -> np.ndarray:
    return table.labels == log_probabilities.argmax(axis=1)[:, None, None]


def _distances(table: NeighborTable, log_probabilities: np.ndarray) -> np.ndarray:
    """The mean distance of the predicted class's nearest rows, (n, layers).

    Where the table holds too few of them, the k-th distance stands in for the rest.
    """
    capped = np.where(
        _agrees(table, log_probabilities), table.distances, table.distances[:, :, -1:]
    )
    return np.sort(capped, axis=2)[:, :, :NEAREST].mean(axis=2, dtype=np.float64)


def _features(
    table: NeighborTable,
    log_probabilities: np.ndarray,
    logits: np.ndarray | None,
    typical: np.ndarray,
) -> np.ndarray:
    """Each layer's log distance and then the negated largest logit, (n, layers + 1)."""
    if logits is None:
        # Probabilities fix the logits up to a constant, so take those whose mean is 0.
        largest = log_probabilities.max(axis=1) - log_probabilities.mean(axis=1)
    else:
        largest = logits.max(axis=1)
    # The floor keeps copies of training rows from swamping the spread.
    return np.column_stack(
        [np.log(_distances(table, log_probabilities) / typical + 0.01), -largest]
    )


def _softplus(values: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, values)


@dataclass(frozen=True, eq=False)
class Novelty:
    """Scores inputs, and compares the scores with those of held-out inputs of known classes."""

    model: OodModel

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        """Learns what is usual from held-out inputs. It needs no unusual ones."""
        return cls(OodModel.fit(*_parts(seen.known)))

    def referred_to(self, seen: Observation) -> Self:
        """The same score, with p-values that compare with these held-out inputs."""
        return type(self)(self.model.referred_to(*_parts(seen.known))) if len(seen.known) else self

    def score(self, seen: Observation) -> np.ndarray:
        """One positive float64 per input; higher is less like the training data."""
        return self.model.score(*_parts(seen))

    def p_value(self, scores: np.ndarray) -> np.ndarray:
        """(1 + held-out scores at least as high) / (their count + 1)."""
        return self.model.p_value(scores)

    def far(self, seen: Observation) -> np.ndarray:
        """Which inputs are far from all training data. `referred_to` does not move the limit."""
        return self.score(seen) > 10

    def to_json(self) -> dict[str, Any]:
        return self.model.to_json()

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int) -> Self:
        """Raises what `stored.read` reports as damage."""
        return cls(OodModel.from_json(content, layers))


def _parts(seen: Observation) -> tuple[Any, ...]:
    return seen.table, seen.outputs.log_probabilities, seen.outputs.logits
