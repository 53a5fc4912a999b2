"""The public detector, which takes tables and arrays."""

import os
from typing import Any, Self

from layerknn import checks
from layerknn.detect.assessment import Assessment
from layerknn.detect.judge import Judge
from layerknn.observation import Observation
from layerknn.table import NeighborTable


class Detector:
    """Tells which predictions to distrust. Make one with `Detector.fit` or `Detector.load`.

    A detector never changes, and threads may share it.
    """

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    @property
    def method(self) -> str:
        """`"evidence"` or `"paper"`."""
        return self._judge.method

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers that it was fitted on."""
        return self._judge.layers

    @property
    def k(self) -> int:
        """The number of neighbours that it needs."""
        return self._judge.k

    @property
    def output_kind(self) -> str:
        """`"logits"` or `"probabilities"`."""
        return self._judge.output_kind

    @classmethod
    def fit(
        cls,
        table: NeighborTable,
        outputs: Any,
        labels: Any,
        method: str = "evidence",
        *,
        output_kind: str = "auto",
    ) -> Self:
        """Learns from labelled data that the model was not trained on.

        Args:
            table: The neighbours of n held-out inputs.
            outputs: The model's logits or probabilities for them, (n, classes), or a single
                column for a binary model.
            labels: Their true classes, (n,).
            method: `"evidence"` weighs each layer's support for each class. `"paper"` is the
                paper's regression on softmax, Decision Change and Layer Uncertainty.
            output_kind: `"logits"`, `"probabilities"`, or `"auto"` to tell from these outputs.
        """
        return cls(Judge.fit(Observation.of(table, outputs, output_kind, labels), method))

    def calibrate(
        self,
        table: NeighborTable,
        outputs: Any,
        labels: Any,
        max_risk: float | None = None,
        confidence_level: float = 0.9,
        coverage: float | None = None,
    ) -> Self:
        """Returns a detector with the same scores that also makes decisions.

        The guarantees assume that this data is separate from `fit`'s, and that it and later inputs
        are drawn independently from one distribution. A guarantee that this call leaves out is
        kept from an earlier call, unless the repository or the search mode has changed since.
        After such a change, this data also becomes the reference of `ood_p_value`.

        Args:
            table: The neighbours of n held-out inputs.
            outputs: The model's outputs for them.
            labels: Their true classes.
            max_risk: The highest error rate to allow among `accepted` predictions. If the data
                proves that for no threshold, this warns and nothing is accepted.
            confidence_level: The probability, over the calibration data, that `max_risk` is kept.
            coverage: The probability that `prediction_set` holds the true class.
        """
        seen = self._judge.observe(table, outputs, labels)
        return type(self)(self._judge.calibrate(seen, max_risk, confidence_level, coverage))

    def assess(self, table: NeighborTable, outputs: Any) -> Assessment:
        """Judges the predictions in `outputs`, given the neighbours of the same inputs."""
        return self._judge.assess(self._judge.observe(table, outputs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file. After a crash or a full disk, the old file is still there."""
        self._judge.save(checks.absolute(path, "file"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. A damaged file, or one from a newer version, is an error."""
        return cls(Judge.load(checks.absolute(path, "file")))

    def __repr__(self) -> str:
        budget, sets = self._judge.budget, self._judge.coverage
        risk = "" if budget is None else f", max_risk={budget.max_risk:g}"
        covers = "" if sets is None else f", coverage={sets.coverage:g}"
        return f"Detector({self.method!r}, layers={self.layers}, k={self.k}{risk}{covers})"


def judge_of(detector: Detector) -> Judge:
    """What `detector` has learnt."""
    return detector._judge  # noqa: SLF001 (the one way behind the public class)
