"""Observations in, an `Assessment` out: fitted on held-out data, and calibrated on more."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn import checks, outputs, stored
from layerknn import table as tables
from layerknn.detect import assessment, calibration, leaks, saving
from layerknn.detect.assessment import Assessment, Background
from layerknn.detect.budget import Budget, Scores
from layerknn.detect.calibration import Sample
from layerknn.detect.conformal import Coverage
from layerknn.detect.curve import ReviewCurve
from layerknn.detect.drift import DriftReference
from layerknn.detect.forecast import Forecast
from layerknn.detect.guarantees import ANSWERS, Guarantees
from layerknn.detect.ood import Novelty
from layerknn.detect.paper import PaperModel
from layerknn.detect.probabilities import Probabilities
from layerknn.detect.rating import Rating
from layerknn.detect.rating import error_probability as error_probability
from layerknn.detect.saving import METHODS as METHODS
from layerknn.detect.weighing import EvidenceModel
from layerknn.errors import ArgumentError, Either, some, warn
from layerknn.observation import Observation
from layerknn.run import RunFolder
from layerknn.table import Origin, checked, origin_of, with_evidence

LEAST_SAMPLES = 10
# Shares that are worked on at once.
_BLOCK = 2**21
_OF_SETS = {"coverage", "coverage_by_class"}
_NO_VERDICTS = Either(
    "`accepted` and `prediction_set` are None", "assess gives no verdicts or sets"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Judge:
    """What a `Detector` has learnt. Its guarantees hold for tables of one `origin`.

    Attributes:
        cautious: Whether it has the three rules of `Rating`, which format 1 lacks.
        forecasts: One for each of `ANSWERS`.
        fitted_on: The `leaks.sketch` of the fitting data.
        fitted_samples, calibrated_samples: 0 where there were none, or the file does not say.
        asked: The guarantees that it was last calibrated for.
        class_names: Those of the repository that it was fitted on, if that had any.
    """

    method: str
    layers: tuple[str, ...]
    k: int
    output_kind: str
    classes: int
    class_names: tuple[str, ...] | None = None
    origin: Origin
    model: EvidenceModel | PaperModel
    ood: Novelty
    cautious: bool = True
    forecasts: Mapping[str, Forecast]
    fitted_on: tuple[int, ...]
    fitted_samples: int
    calibrated_samples: int = 0
    asked: Guarantees = field(default_factory=Guarantees)
    budget: Budget | None = None
    coverage: Coverage | None = None
    curve: ReviewCurve | None = None
    drift: DriftReference | None = None

    @classmethod
    def fit(cls, seen: Observation, method: str, usual: np.ndarray | None = None) -> Self:
        """`usual` marks the inputs that were drawn at random, if others were picked as hard."""
        checks.choice(method, "method", METHODS)
        if len(seen) < LEAST_SAMPLES:
            raise ArgumentError(
                f"Fitting needs at least {LEAST_SAMPLES} held-out samples, and does well from "
                f"about 500. There are {len(seen)}."
            )
        leaks.warn_if_training_data(seen.table)
        random = seen if usual is None or usual.sum() < LEAST_SAMPLES else seen[usual]
        judge = cls(
            method=method,
            layers=tuple(seen.table.layers),
            k=seen.table.k,
            output_kind=seen.outputs.kind,
            classes=seen.outputs.classes,
            class_names=_names(seen),
            origin=origin_of(seen.table),
            model=METHODS[method].fit(seen),
            ood=Novelty.fit(random),
            forecasts={},
            fitted_on=leaks.sketch(seen.table),
            fitted_samples=len(seen),
        )
        scores: dict[str, list[Any]] = {answer: [] for answer in ANSWERS}
        errors = []
        for _, rating in judge.rated(random):
            errors.append(rating.error_probability)
            for answer, found in scores.items():
                found.append(rating.scores(Guarantees(answer=answer)))
        forecasts = {answer: Forecast.of(Scores.joined(found)) for answer, found in scores.items()}
        drift = judge.drift_reference(random, np.concatenate(errors))
        return replace(judge, forecasts=forecasts, drift=drift)

    @property
    def forecast(self) -> Forecast:
        return self.forecasts[self.asked.answer]

    @property
    def missing(self) -> int:
        """About how many more calibration samples would prove every guarantee; 0 if all are."""
        return max((rule.missing for rule in (self.budget, self.coverage) if rule), default=0)

    @cached_property
    def digest(self) -> str:
        """Names this detector, also after it was saved and loaded."""
        return stored.checksum(stored.plain(saving.to_json(vars(self))))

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
        if self.model.needs_evidence:
            table = with_evidence(table)
        seen = Observation.of(table, scores, self.output_kind, labels, self.classes)
        if outputs.look_like_probabilities(seen.outputs):
            warn(
                "The detector was fitted on logits, but these outputs look like probabilities. "
                "Pass the same kind of output as for fitting.",
                stacklevel=3,
            )
        return seen

    def calibrated(
        self, seen: Observation, asked: Guarantees, unanswered: np.ndarray | None = None
    ) -> Self:
        """With rules that keep `asked`. It warns of those that `seen` does not prove.

        `unanswered` marks inputs that nobody labelled. They count as whatever is worst.
        """
        asked.require_any()
        if not len(seen):
            raise ArgumentError("There are no samples to calibrate on. Give held-out data.")
        leaks.warn_if_training_data(seen.table)
        leaks.warn_if_fitted_on(seen.table, self.fitted_on)
        new, names = replace(self, asked=asked, budget=None, coverage=None), self.class_names
        if (origin := origin_of(seen.table)) != self.origin:
            new = replace(new, origin=origin, ood=self.ood.referred_to(seen), curve=None)
        sample, said = Sample.of(new.rated(seen), asked, unanswered), []
        if asked.budgeted:
            budget, curve, said = sample.budget(new.forecast, names)
            new = replace(new, budget=budget, curve=curve)
        if asked.coverage is not None:
            sets, more = sample.coverage(names)
            new, said = replace(new, coverage=sets), said + more
        for parts in said:
            warn(*parts, stacklevel=4)
        drift = new.drift_reference(seen, sample.error_probability)
        return replace(new, calibrated_samples=len(seen), drift=drift)

    def amended(self, seen: Observation, given: Mapping[str, Any]) -> Self:
        """Calibrated for a user's arguments, keeping what they leave out and is still valid.

        Budgets and coverage by class hold together, so they are proved together again.
        """
        same = origin_of(seen.table) == self.origin
        earlier = self.asked if same else Guarantees(answer=self.asked.answer)
        asked = earlier.amended(given, self.classes, self.class_names)
        named = {name for name, value in given.items() if value is not None} - {"confidence_level"}
        if not named:
            Guarantees().require_any()
        if not asked.coverage_by_class and same and self.budget and named == {"coverage"}:
            new = self.calibrated(seen, Guarantees(coverage=asked.coverage))
            return replace(new, asked=replace(earlier, coverage=asked.coverage), budget=self.budget)
        if not earlier.coverage_by_class and asked.budgeted and not named & _OF_SETS:
            new = self.calibrated(seen, replace(asked, coverage=None))
            return replace(new, asked=asked, coverage=self.coverage if same else None)
        return self.calibrated(seen, asked)

    def waiting(self, asked: Guarantees) -> Self:
        """Remembers `asked`, and keeps it without data by accepting nothing."""
        budget, sets = calibration.unproven(asked, self.classes, self.needed(asked))
        return replace(self, asked=asked, budget=budget, coverage=sets, calibrated_samples=0)

    def needed(self, asked: Guarantees) -> int:
        """About how many calibration samples make a proof likely, by the fitting data alone."""
        least = 0.5 / (self.fitted_samples or 1_000)
        return calibration.needed(asked, self.forecasts[asked.answer], self.classes, least)

    def review_curve(self) -> ReviewCurve:
        """From the calibration data, or else as forecast for as many samples as were fitted on."""
        samples, level = max(self.fitted_samples, 1_000), 1 - self.asked.confidence_level
        return self.curve or ReviewCurve.expected(self.forecast, samples, level)

    def assess(self, seen: Observation, folder: RunFolder | None = None) -> Assessment:
        """`folder` is the run that was searched, whose training examples the result can show."""
        budget, sets = self.budget, self.coverage
        if (origin := origin_of(seen.table)) != self.origin:
            self._warn_of_change(origin)
            budget, sets = None, None
        parts = []
        for block, rating in self.rated(seen):
            said, scores, ood_score = (
                block.outputs,
                rating.scores(self.asked),
                self.ood.score(block),
            )
            part = Assessment(
                ids=block.ids,
                prediction=said.prediction,
                confidence=said.confidence,
                error_probability=rating.error_probability,
                second_opinion=rating.second_opinion,
                ood_score=ood_score,
                ood_p_value=self.ood.p_value(ood_score),
                answer=scores.answer,
                accepted=None if budget is None else budget.accepts(scores),
                prediction_set=None if sets is None else sets.sets(rating.set_scores()),
                table=tables.without_evidence(block.table),
                _background=Background(self.classes, budget, sets, folder, block.previews),
                _probabilities=Probabilities.of(rating.shares[:, :-1], said.prediction),
            )
            parts.append(part)
        return assessment.concatenate(parts)

    def save(self, path: Path) -> None:
        stored.write(path, saving.to_json(vars(self)))

    @classmethod
    def load(cls, path: Path) -> Self:
        return stored.read(path, lambda content: cls(**saving.from_json(content)))

    def calibrate(self, seen: Observation, max_risk: Any, level: Any, coverage: Any) -> Self:
        given = {"max_risk": max_risk, "confidence_level": level, "coverage": coverage}
        return self.amended(seen, given)

    def rated(self, seen: Observation) -> Iterator[tuple[Observation, Rating]]:
        for block in self._blocks(seen):
            far = self.ood.far(block) if self.cautious else None
            yield block, Rating(self.model.all_shares(block), block.outputs.prediction, far)

    def _blocks(self, seen: Observation) -> Iterator[Observation]:
        """At least one, and each small enough for arrays over all classes."""
        step = max(1, _BLOCK // self.classes)
        if len(seen) <= step:
            return iter([seen])
        return (seen[first : first + step] for first in range(0, len(seen), step))

    def drift_reference(self, seen: Observation, errors: np.ndarray) -> DriftReference:
        found = [(x.outputs.prediction, self.ood.score(x)) for x in self._blocks(seen)]
        prediction, scores = map(np.concatenate, zip(*found, strict=True))
        p_values = self.ood.p_value(scores)
        return DriftReference.of(seen.table, prediction, errors, p_values, self.classes)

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


def _names(seen: Observation) -> tuple[str, ...] | None:
    return getattr(tables, "class_names_of", lambda _: None)(seen.table)
