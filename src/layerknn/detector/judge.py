"""Observations in, an `Assessment` out: fitted on held-out data, and calibrated on more."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks, neighbours, outputs
from layerknn.core.errors import ArgumentError, Either, some, warn
from layerknn.core.neighbours import Origin, checked, class_names_of, origin_of, with_evidence
from layerknn.core.observation import Observation
from layerknn.detector import absence, assessment, calibration, file, leaks, saving
from layerknn.detector.assessment import Assessment, Background
from layerknn.detector.budget import Budget
from layerknn.detector.calibration import Sample
from layerknn.detector.conformal import Coverage
from layerknn.detector.curve import ReviewCurve
from layerknn.detector.drift import DriftReference
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import ANSWERS, Guarantees
from layerknn.detector.leaks import Sketch
from layerknn.detector.model import EvidenceModel
from layerknn.detector.ood import Novelty
from layerknn.detector.paper import PaperModel
from layerknn.detector.probabilities import Probabilities
from layerknn.detector.rating import Rating
from layerknn.detector.saving import METHODS
from layerknn.detector.screen import Screen
from layerknn.run import RunFolder

LEAST_SAMPLES = 10
# Shares that are worked on at once.
_BLOCK = 2**21
_NO_VERDICTS = Either(
    "`accepted` and `prediction_set` are None", "assess gives no verdicts or sets"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Judge:
    """What a `Detector` has learnt. Its guarantees hold for tables of one `origin`.

    Attributes:
        cautious: Whether it has the three rules of `Rating`, which format 1 lacks.
        forecasts: One for each of `ANSWERS`.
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
    fitted_on: Sketch
    fitted_samples: int
    calibrated_samples: int = 0
    asked: Guarantees = field(default_factory=Guarantees)
    budget: Budget | None = None
    screen: Screen | None = None
    coverage: Coverage | None = None
    curve: ReviewCurve | None = None
    drift: DriftReference | None = None

    @classmethod
    def fit(
        cls, seen: Observation, method: str, usual: np.ndarray | None = None, vetted: bool = False
    ) -> Self:
        """Without guarantees.

        Args:
            usual: Marks the inputs that were drawn at random, if others were picked as hard.
            vetted: Whether the caller has already warned of data that is not held out.
        """
        checks.choice(method, "method", METHODS)
        if len(seen) < LEAST_SAMPLES:
            raise ArgumentError(
                f"Fitting needs at least {LEAST_SAMPLES} held-out samples, and does well from "
                f"about 500. There are {len(seen)}."
            )
        random = seen if usual is None or usual.sum() < LEAST_SAMPLES else seen[usual]
        if not vetted:
            leaks.warn_if_training_data(seen.table)
            absence.warn_of(absence.absent(seen), len(seen), class_names_of(seen.table), False)
        judge = cls(
            method=method,
            layers=tuple(seen.table.layers),
            k=seen.table.k,
            output_kind=seen.outputs.kind,
            classes=seen.outputs.classes,
            class_names=class_names_of(seen.table),
            origin=origin_of(seen.table),
            model=METHODS[method].fit(seen),
            ood=Novelty.fit(random),
            forecasts={},
            fitted_on=Sketch.of(seen.table),
            fitted_samples=len(seen),
        )
        samples = Sample.of(judge.rated(random), [Guarantees(answer=x) for x in ANSWERS])
        forecasts = {x.asked.answer: Forecast.of(x.scores) for x in samples}
        return replace(judge, forecasts=forecasts, drift=samples[0].drift(random.table, judge.ood))

    @property
    def forecast(self) -> Forecast:
        return self.forecasts[self.asked.answer]

    @property
    def needs_evidence(self) -> bool:
        """Whether its tables must be searched with `evidence=True`."""
        screen = self.screen is not None and self.screen.model.needs_evidence
        return self.model.needs_evidence or self.ood.measured or screen

    @property
    def missing(self) -> int:
        """About how many more calibration samples would prove every guarantee; 0 if all are."""
        return max((rule.missing for rule in (self.budget, self.coverage) if rule), default=0)

    @cached_property
    def digest(self) -> str:
        """Names this detector, also after it was saved and loaded."""
        return file.checksum(file.plain(saving.to_json(vars(self))))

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
        if self.needs_evidence:
            table = with_evidence(table)
        seen = Observation.of(table, scores, self.output_kind, labels, self.classes)
        if outputs.look_like_probabilities(seen.outputs):
            warn(
                "The detector was fitted on logits, but these outputs look like probabilities. "
                "Pass the same kind of output as for fitting."
            )
        return seen

    def calibrated(
        self,
        seen: Observation,
        asked: Guarantees,
        unanswered: np.ndarray | None = None,
        vetted: bool = False,
        screen: Screen | None = None,
    ) -> Self:
        """With rules that keep `asked`. It warns of those that `seen` does not prove.

        Args:
            unanswered: Marks the inputs that nobody labelled. They count as whatever is worst.
            vetted: As for `fit`.
            screen: Rules out those of `seen` that it was fitted on, and all inputs like them.
        """
        asked.require_any()
        if not len(seen):
            raise ArgumentError("There are no samples to calibrate on. Give held-out data.")
        if not vetted:
            leaks.warn_if_training_data(seen.table)
            leaks.warn_if_fitted_on(seen.table, self.fitted_on)
        new, absent = replace(self, asked=asked, budget=None, coverage=None), absence.absent(seen)
        if asked.budgeted:
            new = replace(new, screen=screen)
        if (origin := origin_of(seen.table)) != self.origin:
            # With fewer rows every input lies farther away, which does not make it a stranger.
            ood, model = self.ood.referred_to(seen).admitting(seen), self.model
            if isinstance(model, EvidenceModel):
                model = model.admitting(seen)
            new = replace(new, origin=origin, model=model, ood=ood, curve=None)
        names = class_names_of(seen.table) or self.class_names
        absence.warn_of(absent, len(seen), names, sets=asked.coverage is not None)
        [sample] = Sample.of(new.rated(seen), [asked], unanswered)
        if asked.budgeted:
            budget, curve = sample.budget(new.forecast, names)
            new = replace(new, budget=budget, curve=curve)
        if asked.coverage is not None:
            new = replace(new, coverage=replace(sample.coverage(names), absent=absent))
        return replace(new, calibrated_samples=len(seen), drift=sample.drift(seen.table, new.ood))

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
            said, scores = block.outputs, rating.scores(self.asked)
            part = Assessment(
                ids=block.ids,
                prediction=said.prediction,
                confidence=said.confidence,
                error_probability=rating.error_probability,
                second_opinion=rating.second_opinion,
                ood_score=rating.ood_score,
                ood_p_value=self.ood.p_value(rating.ood_score),
                answer=scores.answer,
                accepted=None if budget is None else budget.accepts(scores),
                prediction_set=None if sets is None else sets.sets(rating.set_scores()),
                table=neighbours.without_evidence(block.table),
                _background=Background(self.classes, budget, sets, folder, block.previews),
                _probabilities=Probabilities.of(rating.shares[:, :-1], said.prediction),
            )
            parts.append(part)
        return assessment.concatenate(parts)

    def save(self, path: Path) -> None:
        file.write(path, saving.to_json(vars(self)))

    @classmethod
    def load(cls, path: Path) -> Self:
        return file.read(path, lambda content: cls(**saving.from_json(content)))

    def rated(self, seen: Observation) -> Iterator[tuple[Observation, Rating]]:
        """At least one block, and each small enough for arrays over all classes."""
        step = max(1, _BLOCK // self.classes)
        for first in range(0, max(len(seen), 1), step):
            block = seen if len(seen) <= step else seen[first : first + step]
            shares, score = self.model.all_shares(block), self.ood.score(block)
            far = self.ood.far(block) if self.cautious else None
            screened = self.screen.rules_out(block) if self.screen else None
            yield block, Rating(shares, block.outputs.prediction, score, far, screened)

    def _warn_of_change(self, origin: Origin) -> None:
        same_rows = origin.revision == self.origin.revision
        changed = "search mode (exact or approximate)" if same_rows else "repository"
        effect: list[object] = ["error probabilities and p-values may be off. Fit"]
        if self.budget or self.coverage:
            effect = ["guarantees are void: ", _NO_VERDICTS, ". Calibrate or fit"]
        cause = f"The {changed} has changed since the detector was fitted or calibrated, so its "
        warn(cause, *effect, " it again.")
