"""The detector: fitted on held-out data, calibrated on more, and then asked about predictions."""

import os
import warnings
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn import checks
from layerknn.detect import leaks, stored
from layerknn.detect import outputs as model_outputs
from layerknn.detect.assessment import Assessment
from layerknn.detect.budget import Budget, Forecast
from layerknn.detect.conformal import Coverage
from layerknn.detect.evidence import EvidenceModel
from layerknn.detect.ood import OodModel
from layerknn.detect.outputs import Outputs
from layerknn.detect.paper import PaperModel
from layerknn.errors import ArgumentError, some
from layerknn.table import NeighborTable, Origin, checked

METHODS: dict[str, type[EvidenceModel] | type[PaperModel]] = {
    "evidence": EvidenceModel,
    "paper": PaperModel,
}
LEAST_SAMPLES = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Detector:
    """Tells which predictions to distrust. Make one with `Detector.fit` or `Detector.load`.

    A detector never changes, and threads may share it.

    Attributes:
        method: `"evidence"` or `"paper"`.
        layers: The layers that it was fitted on.
        k: The number of neighbours that it needs.
        output_kind: `"logits"` or `"probabilities"`.
    """

    method: str
    layers: tuple[str, ...]
    k: int
    output_kind: str
    _classes: int
    _origin: Origin
    _model: EvidenceModel | PaperModel
    _ood: OodModel
    _forecast: Forecast
    _fitted_on: tuple[int, ...]
    _budget: Budget | None = None
    _coverage: Coverage | None = None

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
        if not isinstance(method, str) or method not in METHODS:
            raise ArgumentError(f"method must be one of {some(METHODS)}, not {method!r}.")
        said = read_outputs(table, outputs, output_kind)
        labels = checks.class_labels(labels, len(table), said.classes)
        if len(table) < LEAST_SAMPLES:
            raise ArgumentError(
                f"Fitting needs at least {LEAST_SAMPLES} held-out samples, and does well from "
                f"about 500. There are {len(table)}."
            )
        leaks.warn_if_training_data(table)
        model = METHODS[method].fit(table, said, labels)
        return cls(
            method=method,
            layers=tuple(table.layers),
            k=table.k,
            output_kind=said.kind,
            _classes=said.classes,
            _origin=table._origin,
            _model=model,
            _ood=OodModel.fit(table, said.log_probabilities, said.logits),
            _forecast=Forecast.of(error_probability(model.shares(table, said), said.prediction)),
            _fitted_on=leaks.sketch(table),
        )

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
        if max_risk is None and coverage is None:
            raise ArgumentError(
                "There is nothing to calibrate. Give max_risk=, coverage= or both, such as "
                "max_risk=0.02."
            )
        confidence_level = checks.proportion(confidence_level, "confidence_level")
        max_risk = None if max_risk is None else checks.proportion(max_risk, "max_risk")
        coverage = None if coverage is None else checks.proportion(coverage, "coverage")
        said = self._read(table, outputs)
        labels = checks.class_labels(labels, len(table), self._classes)
        if not len(table):
            raise ArgumentError("There are no samples to calibrate on. Give held-out data.")
        leaks.warn_if_training_data(table)
        leaks.warn_if_fitted_on(table, self._fitted_on)
        shares = self._model.shares(table, said)
        budget, sets = self._guarantees(table)
        if max_risk is not None:
            scores, wrong = error_probability(shares, said.prediction), said.prediction != labels
            budget = Budget.calibrate(self._forecast, scores, wrong, max_risk, confidence_level)
        if coverage is not None:
            sets = Coverage.calibrate(1 - shares[np.arange(len(labels)), labels], coverage)
        ood = self._ood
        if table._origin != self._origin:
            ood = ood.referred_to(table, said.log_probabilities, said.logits)
        return replace(self, _origin=table._origin, _ood=ood, _budget=budget, _coverage=sets)

    def assess(self, table: NeighborTable, outputs: Any) -> Assessment:
        """Judges the predictions in `outputs`, given the neighbours of the same inputs."""
        said = self._read(table, outputs)
        if table._origin != self._origin:
            same_rows = table._origin.revision == self._origin.revision
            changed = "search mode (exact or approximate)" if same_rows else "repository"
            effect = (
                "guarantees are void: `accepted` and `prediction_set` are None. Calibrate or fit"
                if self._budget or self._coverage
                else "error probabilities and p-values may be off. Fit"
            )
            warnings.warn(
                f"The {changed} has changed since the detector was fitted or calibrated, so its "
                f"{effect} it again.",
                stacklevel=2,
            )
        budget, sets = self._guarantees(table)
        shares = self._model.shares(table, said)
        errors = error_probability(shares, said.prediction)
        ood_score = self._ood.score(table, said.log_probabilities, said.logits)
        return Assessment(
            ids=np.arange(len(table)),
            prediction=said.prediction,
            confidence=said.confidence,
            error_probability=errors,
            second_opinion=shares.argmax(axis=1),
            ood_score=ood_score,
            ood_p_value=self._ood.p_value(ood_score),
            accepted=None if budget is None else budget.accepts(errors),
            prediction_set=None if sets is None else sets.sets(shares),
            table=table,
            _budget=budget,
            _coverage=sets,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file. After a crash or a full disk, the old file is still there."""
        content = {
            "method": self.method,
            "layers": self.layers,
            "k": self.k,
            "output_kind": self.output_kind,
            "classes": self._classes,
            "origin": asdict(self._origin),
            "budget": self._budget and asdict(self._budget),
            "coverage": self._coverage and asdict(self._coverage),
            "model": asdict(self._model),
            "forecast": asdict(self._forecast),
            "fitted_on": self._fitted_on,
            "ood": self._ood.to_json(),
        }
        stored.write(checks.absolute(path, "file"), content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. A damaged file, or one from a newer version, is an error."""
        return stored.read(checks.absolute(path, "file"), cls._from_json)

    def __repr__(self) -> str:
        risk = "" if self._budget is None else f", max_risk={self._budget.max_risk:g}"
        sets = "" if self._coverage is None else f", coverage={self._coverage.coverage:g}"
        return f"Detector({self.method!r}, layers={self.layers}, k={self.k}{risk}{sets})"

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> Self:
        layers, budget, sets = tuple(content["layers"]), content["budget"], content["coverage"]
        classes = checks.whole_number(content["classes"], "classes", 2, checks.MAX_CLASSES)
        origin, fitted_on = Origin(**content["origin"]), content["fitted_on"]
        names = (*layers, origin.metric, origin.revision)
        stored.require(all(isinstance(name, str) for name in names), "a name is not text")
        stored.require(isinstance(origin.approximate, bool), "its search mode is unknown")
        stored.require(content["output_kind"] in model_outputs.KINDS, "its output kind is unknown")
        return cls(
            method=content["method"],
            layers=layers,
            k=checks.whole_number(content["k"], "k", 1, checks.MAX_K),
            output_kind=content["output_kind"],
            _classes=classes,
            _origin=origin,
            _model=METHODS[content["method"]].from_json(content["model"], len(layers), classes),
            _ood=OodModel.from_json(content["ood"], len(layers)),
            _forecast=Forecast.from_json(content["forecast"]),
            _fitted_on=tuple(
                stored.numbers(fitted_on, len(fitted_on), least=0, most=2**32).astype(int).tolist()
            ),
            _budget=None if budget is None else Budget.from_json(budget),
            _coverage=None if sets is None else Coverage.from_json(sets),
        )

    def _guarantees(self, table: NeighborTable) -> tuple[Budget | None, Coverage | None]:
        return (self._budget, self._coverage) if table._origin == self._origin else (None, None)

    def _read(self, table: NeighborTable, outputs: Any) -> Outputs:
        """Checks that the table and the outputs are of the kind that the detector knows."""
        if tuple(checked(table).layers) != self.layers:
            raise ArgumentError(
                f"The detector was fitted on the layers {some(self.layers, 20)}, but the table has "
                f"{some(table.layers, 20)}. Search the same layers, or fit again."
            )
        if table._origin.metric != self._origin.metric:
            raise ArgumentError(
                f'The detector was fitted on the metric "{self._origin.metric}", but the table was '
                f'searched with "{table._origin.metric}". Use that repository, or fit again.'
            )
        if table.k != self.k:
            raise ArgumentError(
                f"The detector was fitted with k={self.k}, but the table has k={table.k}. "
                f"Search with k={self.k}, or fit again."
            )
        said = read_outputs(table, outputs, self.output_kind, self._classes)
        if model_outputs.look_like_probabilities(said):
            warnings.warn(
                "The detector was fitted on logits, but these outputs look like probabilities. "
                "Pass the same kind of output as for fitting.",
                stacklevel=3,
            )
        return said


def read_outputs(
    table: NeighborTable, outputs: Any, kind: str, classes: int | None = None
) -> Outputs:
    """The outputs for the inputs of `table`, checked against it and against `classes`."""
    said = model_outputs.read(outputs, len(checked(table)), kind)
    if classes not in (None, said.classes):
        raise ArgumentError(
            f"The detector was fitted on {classes} classes, but the outputs have {said.classes}. "
            "Pass the outputs of the same model, or fit again."
        )
    if (largest := table.labels.max(initial=0)) >= said.classes:
        raise ArgumentError(
            f"The repository has the label {largest}, but the outputs have only {said.classes} "
            "classes. Pass the model's score for every class, and number the labels from 0."
        )
    return said


def error_probability(shares: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """1 − the prediction's share, summed from the other classes so that tiny values survive."""
    others = np.arange(shares.shape[1]) != prediction[:, None]
    return np.minimum(shares.sum(axis=1, where=others), 1.0)
