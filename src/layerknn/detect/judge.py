"""Observations in, an `Assessment` out: fitted on held-out data, and calibrated on more."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn import checks, outputs, stored
from layerknn.detect import leaks
from layerknn.detect.assessment import Assessment, Background
from layerknn.detect.budget import Budget, Forecast
from layerknn.detect.conformal import Coverage
from layerknn.detect.ood import OodModel
from layerknn.detect.paper import PaperModel
from layerknn.detect.weighing import EvidenceModel
from layerknn.errors import ArgumentError, Either, Option, some, warn
from layerknn.observation import Observation
from layerknn.run import RunFolder
from layerknn.table import Origin, checked, origin_of

METHODS: dict[str, type[EvidenceModel] | type[PaperModel]] = {
    "evidence": EvidenceModel,
    "paper": PaperModel,
}
LEAST_SAMPLES = 10
_NO_VERDICTS = Either(
    "`accepted` and `prediction_set` are None", "assess gives no verdicts or sets"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Judge:
    """What a `Detector` has learnt. Its guarantees hold for tables of one `origin`."""

    method: str
    layers: tuple[str, ...]
    k: int
    output_kind: str
    classes: int
    origin: Origin
    model: EvidenceModel | PaperModel
    ood: OodModel
    forecast: Forecast
    fitted_on: tuple[int, ...]
    budget: Budget | None = None
    coverage: Coverage | None = None

    @classmethod
    def fit(cls, seen: Observation, method: str) -> Self:
        checks.choice(method, "method", METHODS)
        table, said = seen.table, seen.outputs
        if len(seen) < LEAST_SAMPLES:
            raise ArgumentError(
                f"Fitting needs at least {LEAST_SAMPLES} held-out samples, and does well from "
                f"about 500. There are {len(seen)}."
            )
        leaks.warn_if_training_data(table)
        model = METHODS[method].fit(seen)
        return cls(
            method=method,
            layers=tuple(table.layers),
            k=table.k,
            output_kind=said.kind,
            classes=said.classes,
            origin=origin_of(table),
            model=model,
            ood=OodModel.fit(table, said.log_probabilities, said.logits),
            forecast=Forecast.of(error_probability(model.shares(seen), said.prediction)),
            fitted_on=leaks.sketch(table),
        )

    def observe(self, table: Any, scores: Any, labels: Any = None) -> Observation:
        """Checks that the table and the outputs are of the kind that was fitted on."""
        if tuple(checked(table).layers) != self.layers:
            raise ArgumentError(
                f"The detector was fitted on the layers {some(self.layers, 20)}, but the table has "
                f"{some(table.layers, 20)}. Search the same layers, or fit again."
            )
        if (metric := origin_of(table).metric) != self.origin.metric:
            raise ArgumentError(
                f'The detector was fitted on the metric "{self.origin.metric}", but the table was '
                f'searched with "{metric}". Use that repository, or fit again.'
            )
        if table.k != self.k:
            raise ArgumentError(
                f"The detector was fitted with k={self.k}, but the table has k={table.k}. "
                f"Search with k={self.k}, or fit again."
            )
        seen = Observation.of(table, scores, self.output_kind, labels, self.classes)
        if outputs.look_like_probabilities(seen.outputs):
            warn(
                "The detector was fitted on logits, but these outputs look like probabilities. "
                "Pass the same kind of output as for fitting.",
                stacklevel=3,
            )
        return seen

    def calibrate(
        self, seen: Observation, max_risk: Any, confidence_level: Any, coverage: Any
    ) -> Self:
        if max_risk is None and coverage is None:
            raise ArgumentError(
                "There is nothing to calibrate. Give ",
                Option("max_risk"),
                ", ",
                Option("coverage"),
                " or both, such as ",
                Option("max_risk", 0.02),
                ".",
            )
        check_guarantees(max_risk, confidence_level, coverage)
        if not len(seen):
            raise ArgumentError("There are no samples to calibrate on. Give held-out data.")
        table, said, origin = seen.table, seen.outputs, origin_of(seen.table)
        leaks.warn_if_training_data(table)
        leaks.warn_if_fitted_on(table, self.fitted_on)
        shares = self.model.shares(seen)
        budget, sets, ood = self.budget, self.coverage, self.ood
        if origin != self.origin:
            budget, sets = None, None
            ood = ood.referred_to(table, said.log_probabilities, said.logits)
        if max_risk is not None:
            scores, levels = (
                error_probability(shares, said.prediction),
                (max_risk, confidence_level),
            )
            budget = Budget.calibrate(self.forecast, scores, seen.wrong, *map(float, levels))
        if coverage is not None:
            sets = Coverage.calibrate(1 - shares[np.arange(len(seen)), seen.truth], float(coverage))
        return replace(self, origin=origin, ood=ood, budget=budget, coverage=sets)

    def assess(self, seen: Observation, folder: RunFolder | None = None) -> Assessment:
        """`folder` is the run that was searched, whose training examples the result can show."""
        said, budget, sets = seen.outputs, self.budget, self.coverage
        if (origin := origin_of(seen.table)) != self.origin:
            self._warn_of_change(origin)
            budget, sets = None, None
        shares = self.model.shares(seen)
        errors = error_probability(shares, said.prediction)
        ood_score = self.ood.score(seen.table, said.log_probabilities, said.logits)
        return Assessment(
            ids=seen.ids,
            prediction=said.prediction,
            confidence=said.confidence,
            error_probability=errors,
            second_opinion=shares.argmax(axis=1),
            ood_score=ood_score,
            ood_p_value=self.ood.p_value(ood_score),
            accepted=None if budget is None else budget.accepts(errors),
            prediction_set=None if sets is None else sets.sets(shares),
            table=seen.table,
            _background=Background(self.classes, budget, sets, folder, seen.previews),
        )

    def save(self, path: Path) -> None:
        plain = ("method", "layers", "k", "output_kind", "classes", "fitted_on")
        records = {x: getattr(self, x) for x in ("origin", "budget", "coverage", "forecast")}
        content = {
            **{name: getattr(self, name) for name in plain},
            **{name: record and asdict(record) for name, record in records.items()},
            "model": self.model.to_json(),
            "ood": self.ood.to_json(),
        }
        stored.write(path, content)

    @classmethod
    def load(cls, path: Path) -> Self:
        return stored.read(path, cls._from_json)

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> Self:
        layers, budget, sets = tuple(content["layers"]), content["budget"], content["coverage"]
        classes = checks.whole_number(content["classes"], "classes", 2, checks.MAX_CLASSES)
        origin, fitted_on = Origin(**content["origin"]), content["fitted_on"]
        names = (*layers, origin.metric, origin.revision)
        stored.require(all(isinstance(name, str) for name in names), "a name is not text")
        stored.require(isinstance(origin.approximate, bool), "its search mode is unknown")
        stored.require(content["output_kind"] in outputs.KINDS, "its output kind is unknown")
        return cls(
            method=content["method"],
            layers=layers,
            k=checks.whole_number(content["k"], "k", 1, checks.MAX_K),
            output_kind=content["output_kind"],
            classes=classes,
            origin=origin,
            model=METHODS[content["method"]].from_json(content["model"], len(layers), classes),
            ood=OodModel.from_json(content["ood"], len(layers)),
            forecast=Forecast.from_json(content["forecast"]),
            fitted_on=tuple(
                stored.numbers(fitted_on, len(fitted_on), least=0, most=2**32).astype(int).tolist()
            ),
            budget=None if budget is None else Budget.from_json(budget),
            coverage=None if sets is None else Coverage.from_json(sets),
        )

    def _warn_of_change(self, origin: Origin) -> None:
        same_rows = origin.revision == self.origin.revision
        changed = "search mode (exact or approximate)" if same_rows else "repository"
        effect: list[object] = ["error probabilities and p-values may be off. Fit"]
        if self.budget or self.coverage:
            effect = ["guarantees are void: ", _NO_VERDICTS, ". Calibrate or fit"]
        cause = f"The {changed} has changed since the detector was fitted or calibrated, so its "
        warn(cause, *effect, " it again.", stacklevel=4)


def check_guarantees(max_risk: Any, confidence_level: Any, coverage: Any) -> None:
    """Refuses a level that is no proportion."""
    checks.proportion(confidence_level, "confidence_level")
    for name, value in (("max_risk", max_risk), ("coverage", coverage)):
        if value is not None:
            checks.proportion(value, name)


def error_probability(shares: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """1 − the prediction's share, summed from the other classes so that tiny values survive."""
    others = np.arange(shares.shape[1]) != prediction[:, None]
    return np.minimum(shares.sum(axis=1, where=others), 1.0)
