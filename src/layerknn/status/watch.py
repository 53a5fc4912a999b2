"""A drift test for inputs that stream by, in constant memory."""

from collections.abc import Sequence

import numpy as np

from layerknn.core.classes import Classes
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift import DriftSignals
from layerknn.status.drift import Drift, explained, in_batch, reference_of


class DriftWatch:
    """Tests all the inputs that were added, as one batch."""

    def __init__(self, detector: Detector, class_names: Sequence[str] | None = None) -> None:
        self.reference = reference_of(detector)
        self._layers, self._classes = detector.layers, Classes(self.reference.classes, class_names)
        self._counts, self._size = np.zeros_like(self.reference.counts), 0

    def add(self, result: Assessment) -> None:
        self._counts += self.reference.count(DriftSignals.of_result(result))
        self._size += len(result)

    def found(self) -> Drift | None:
        return in_batch(self.reference, self._counts, self._size)

    def warning(self) -> str | None:
        """What to tell the user, if the inputs have drifted."""
        if (found := self.found()) is None:
            return None
        return " ".join(
            [
                "These inputs have drifted from the calibration data, so there may be more errors "
                "than expected, also among accepted answers.",
                *explained(found, self.reference, self._layers, self._classes).signs[:2],
                "Only labels can tell: see layerknn status.",
            ]
        )
