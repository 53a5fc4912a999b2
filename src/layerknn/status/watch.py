"""A drift test for inputs that stream by, in constant memory."""

import numpy as np

from layerknn.detect.assessment import Assessment
from layerknn.detect.drift import Signs
from layerknn.detect.guarantees import Names
from layerknn.detect.judge import Judge
from layerknn.status import drifting, places
from layerknn.status.drifting import Drift


class DriftWatch:
    """Tests all the inputs that were added, as one batch."""

    def __init__(self, judge: Judge, class_names: Names = None) -> None:
        self.reference = drifting.reference_of(judge)
        self._layers, self._names = judge.layers, class_names
        self._counts, self._size = np.zeros_like(self.reference.counts), 0

    def add(self, result: Assessment) -> None:
        self._counts += self.reference.count(Signs.of_result(result))
        self._size += len(result)

    def found(self) -> Drift | None:
        return drifting.in_batch(self.reference, self._counts, self._size)

    def warning(self) -> str | None:
        """What to tell the user, if the inputs have drifted."""
        if (found := self.found()) is None:
            return None
        return " ".join(
            [
                "These inputs have drifted from the calibration data, so there may be more errors "
                "than expected, also among accepted answers.",
                *places.of(found, self.reference, self._layers, self._names).signs[:2],
                "Only labels can tell: see layerknn status.",
            ]
        )
