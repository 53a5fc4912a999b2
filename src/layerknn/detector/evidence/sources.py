"""The sources of evidence about an input's class. Each is one file with one `Source`."""

from typing import Any, ClassVar, Protocol, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.evidence.candidates import Candidates
from layerknn.detector.evidence.gaussians import ClassGaussians
from layerknn.detector.evidence.local_fit import LocalFit
from layerknn.detector.evidence.neighbours import Neighbours
from layerknn.detector.evidence.views import Views


class Source(Protocol):
    """Says how strongly something speaks for each class. It is a frozen data class of arrays."""

    name: ClassVar[str]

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


MEASURED: tuple[type[Source], ...] = (LocalFit, ClassGaussians)
SOURCES: tuple[type[Source], ...] = (Neighbours, *MEASURED, Views)


def available(seen: Observation) -> list[type[Source]]:
    """The sources that these inputs have."""
    measured = MEASURED if seen.table._evidence else ()
    views = () if seen.views is None or not seen.views.shape[1] else (Views,)
    return [Neighbours, *measured, *views]
