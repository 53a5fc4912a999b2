"""What a source of evidence is, and the candidate classes that it speaks for.

Each source is one file in this package, and is listed in `layerknn.detector.model`.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np

from layerknn.core.observation import Observation

MOST = 16
FROM_MODEL = 8


@dataclass(frozen=True, eq=False)
class Candidates:
    """The answers that each of n inputs chooses among.

    With up to 16 classes each class is a candidate. With more, they are the model's 8 most
    likely classes, the 8 others with the most neighbours, and last "any other class". The cost of
    the evidence model therefore hardly grows with the number of classes.

    Attributes:
        classes: Each candidate's class, (n, m). "Any other class" has the number of classes.
        log_probabilities: What the model gives each candidate, (n, m).
        of_class: Each class's candidate, (n, classes).
    """

    classes: np.ndarray
    log_probabilities: np.ndarray
    of_class: np.ndarray

    @classmethod
    def choose(cls, labels: np.ndarray, log_probabilities: np.ndarray) -> Self:
        """Chooses by the neighbours' labels, (n, layers, k), and the model's (n, classes)."""
        n, count = log_probabilities.shape
        if count <= MOST:
            every = np.arange(count)[None].repeat(n, axis=0)
            return cls(every, log_probabilities, every)
        rows = np.arange(n)[:, None]
        votes = np.bincount((rows[:, :, None] * count + labels)[labels >= 0], minlength=n * count)
        # The second term is under one vote, so it only breaks ties.
        merit = votes.reshape(n, count) + log_probabilities / 1_000
        merit[rows, np.argpartition(log_probabilities, -FROM_MODEL)[:, -FROM_MODEL:]] = np.inf
        chosen = np.sort(np.argpartition(merit, -MOST)[:, -MOST:])
        of_class = np.full((n, count), MOST, np.int8)
        of_class[rows, chosen] = np.arange(MOST)
        rest = np.exp(log_probabilities).sum(axis=1, where=of_class == MOST)
        return cls(
            np.column_stack([chosen, np.full(n, count)]),
            np.column_stack([log_probabilities[rows, chosen], np.log(rest)]),
            of_class,
        )

    def places(self, labels: np.ndarray) -> np.ndarray:
        """The candidate of each of `labels`, (n, ...), or m for a negative one such as UNKNOWN."""
        if self.of_class is self.classes:  # Each class is its own candidate.
            found = labels
        else:
            rows = np.arange(len(labels)).reshape(-1, *[1] * (labels.ndim - 1))
            found = self.of_class[rows, np.maximum(labels, 0)]
        return np.where(labels < 0, self.classes.shape[1], found)

    def gathered(self, classes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The `values` of `classes`, both (n, layers, slots), as (n, m, layers), or else 0."""
        (n, m), layers = self.classes.shape, classes.shape[1]
        spread = np.zeros((n, m + 1, layers), np.float32)
        spread[np.arange(n)[:, None, None], self.places(classes), np.arange(layers)[:, None]] = (
            values
        )
        return spread[:, :-1]

    def class_shares(self, log_shares: np.ndarray, log_probabilities: np.ndarray) -> np.ndarray:
        """Each class's share, (n, classes). The model's probabilities divide "any other class"."""
        change = log_shares - self.log_probabilities
        if self.of_class is not self.classes:
            change = change[np.arange(len(change))[:, None], self.of_class]
        return np.exp(np.minimum(log_probabilities + change, 0))  # Rounding must not exceed 1.


class Source(Protocol):
    """Says how strongly something speaks for each class.

    It is a frozen data class, and the detector's file holds its fields as `schema` describes.
    """

    name: ClassVar[str]

    @property
    def width(self) -> int:
        """The number of features."""

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        """Learns its scales from held-out inputs."""

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        """For each input and candidate class, (n, m, width). The detector learns their weights."""


@dataclass(frozen=True, eq=False)
class LayerSource:
    """The base of a source that has no scales to learn, and `per_layer` features for each layer."""

    per_layer: ClassVar[int]
    layers: int

    @property
    def width(self) -> int:
        return self.per_layer * self.layers

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        return cls(len(observation.table.layers))
