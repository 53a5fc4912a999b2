"""The sources of evidence about an input's class. Each is one file with one `Source`."""

from typing import Any, Protocol, Self

import numpy as np

from layerknn.evidence.candidates import Candidates
from layerknn.evidence.neighbours import Neighbours
from layerknn.observation import Observation


class Source(Protocol):
    """Says how strongly something speaks for each class. It is a frozen data class of arrays."""

    @property
    def width(self) -> int:
        """The number of features."""

    @classmethod
    def fit(cls, seen: Observation) -> Self:
        """Learns its scales from held-out inputs."""

    def features(self, seen: Observation, candidates: Candidates) -> np.ndarray:
        """For each input and candidate class, (n, m, width). The detector learns their weights."""

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int) -> Self:
        """Reads its fields from the detector's file."""


SOURCES: tuple[type[Source], ...] = (Neighbours,)
