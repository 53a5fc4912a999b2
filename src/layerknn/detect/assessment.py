"""What a detector says about some predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerknn import checks, measures
from layerknn.detect.budget import Budget
from layerknn.detect.conformal import Coverage
from layerknn.table import NeighborTable

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = (
    "prediction",
    "confidence",
    "error_probability",
    "second_opinion",
    "ood_score",
    "ood_p_value",
    "accepted",
    "prediction_set",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assessment:
    """The verdict on n predictions. `Detector.assess` and `Monitor.assess` return one.

    Attributes:
        ids: The inputs' own ids, or else their positions in the assessed data, (n,).
        prediction: The model's own class, (n,).
        confidence: The model's own probability of that class, (n,).
        error_probability: The calibrated probability that `prediction` is wrong, (n,) float64.
        second_opinion: The most likely class once the neighbours are weighed in, (n,).
        ood_score: Higher for inputs that are less like the training data, (n,).
        ood_p_value: (1 + held-out scores at least as high) / (their count + 1), (n,).
        accepted: Whether the prediction is within the error budget, (n,). `None` until the
            detector is calibrated with `max_risk`.
        prediction_set: Which classes are in the conformal set, (n, classes). `None` until the
            detector is calibrated with `coverage`.
        table: The neighbours that are the evidence.
    """

    ids: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    error_probability: np.ndarray
    second_opinion: np.ndarray
    ood_score: np.ndarray
    ood_p_value: np.ndarray
    accepted: np.ndarray | None
    prediction_set: np.ndarray | None
    table: NeighborTable
    # The guarantees behind `accepted` and `prediction_set`.
    _budget: Budget | None = None
    _coverage: Coverage | None = None
    # Whoever has the inputs and the training examples at hand can supply a richer notebook display.
    _display: Callable[["Assessment"], str] | None = None
    _previews: np.ndarray | None = None

    @cached_property
    def decision_change(self) -> np.ndarray:
        """Whether the neighbours' dominant class differs from the previous layer's, (n, layers)."""
        return measures.decision_change(self.table)

    @cached_property
    def layer_uncertainty(self) -> np.ndarray:
        """The entropy of the neighbours' classes in nats, (n, layers)."""
        return measures.layer_uncertainty(self.table)

    def __len__(self) -> int:
        return len(self.prediction)

    def __getitem__(self, rows: Any) -> Self:
        """The assessment of some inputs: a position, a slice, positions or a boolean mask."""
        rows = checks.selection(rows, len(self))
        selected: dict[str, Any] = {name: array[rows] for name, array in self._columns().items()}
        selected["_previews"] = None if self._previews is None else self._previews[rows]
        return replace(self, ids=self.ids[rows], table=self.table[rows], **selected)

    def to_frame(self) -> "pd.DataFrame":
        """One row per input, indexed by `ids`, with a column for each attribute that is not `None`.

        `prediction_set` holds lists of class indices. The paper's measures have a column per layer:
        `decision_change_LAYER` and `layer_uncertainty_LAYER`.
        """
        import pandas as pd

        columns: dict[str, Any] = self._columns()
        if self.prediction_set is not None:
            sets = [np.flatnonzero(row).tolist() for row in self.prediction_set]
            columns["prediction_set"] = pd.Series(sets, dtype=object)
        for measure in ("decision_change", "layer_uncertainty"):
            for layer, values in zip(self.table.layers, getattr(self, measure).T, strict=True):
                columns[f"{measure}_{layer}"] = values
        return pd.DataFrame(columns).set_axis(pd.Index(self.ids))

    def __repr__(self) -> str:
        accepted = "" if self.accepted is None else f", {self.accepted.sum()} accepted"
        errors = self.error_probability.sum()
        return f"Assessment({len(self)} inputs, {errors:.1f} errors expected{accepted})"

    def _repr_html_(self) -> str:
        if self._display is not None:
            return self._display(self)
        return f"<p>{self!r}</p>{self.to_frame().to_html(max_rows=20)}"

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: array for name in _COLUMNS if (array := getattr(self, name)) is not None}
