"""The part of a detector that is fitted: from an observation to each class's probability."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from layerknn.core import outputs
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, some, warn
from layerknn.core.neighbours import Origin, checked
from layerknn.core.observation import Observation
from layerknn.detector.calibration import Sample
from layerknn.detector.drift import DriftReference
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import ANSWERS, Guarantees
from layerknn.detector.leaks import Sketch
from layerknn.detector.model import EvidenceModel
from layerknn.detector.ood import Novelty
from layerknn.detector.paper import PaperModel
from layerknn.detector.rating import Rating
from layerknn.detector.screen import Screen

LEAST_SAMPLES = 10
METHODS: dict[str, type[EvidenceModel] | type[PaperModel]] = {
    "evidence": EvidenceModel,
    "paper": PaperModel,
}
# Shares that are worked on at once.
_BLOCK = 2**21


@dataclass(frozen=True, eq=False, kw_only=True)
class Scorer:
    """Rates inputs. Its scores are calibrated for tables of one `origin`.

    Attributes:
        classes: Their names are those of the repository that it was fitted on.
        cautious: Whether it has the three rules of `Rating`, which format 1 lacks.
        forecasts: One for each of `ANSWERS`.
        fitted_samples: 0 where the file does not say.
    """

    method: str
    layers: tuple[str, ...]
    k: int
    output_kind: str
    classes: Classes
    origin: Origin
    model: EvidenceModel | PaperModel
    ood: Novelty
    cautious: bool = True
    forecasts: Mapping[str, Forecast]
    fitted_on: Sketch
    fitted_samples: int

    @classmethod
    def fit(cls, seen: Observation, usual: Observation, method: str) -> tuple[Self, DriftReference]:
        """Learns from `seen`, and tells what `usual`, its part that is random, looks like."""
        scorer = cls(
            method=method,
            layers=tuple(seen.table.layers),
            k=seen.table.k,
            output_kind=seen.outputs.kind,
            classes=Classes(seen.outputs.classes, seen.table._classes.names),
            origin=seen.table._origin,
            model=METHODS[method].fit(seen),
            ood=Novelty.fit(usual),
            forecasts={},
            fitted_on=Sketch.of(seen.table),
            fitted_samples=len(seen),
        )
        samples = Sample.of(scorer.rated(usual), [Guarantees(answer=x) for x in ANSWERS])
        forecasts = {x.asked.answer: Forecast.of(x.scores) for x in samples}
        return replace(scorer, forecasts=forecasts), samples[0].drift(usual.table, scorer.ood)

    def observe(self, table: Any, scores: Any, labels: Any = None) -> Observation:
        """Checks that the table and the outputs are of the kind that was fitted on."""
        if tuple(checked(table).layers) != self.layers:
            raise ArgumentError(
                f"The detector was fitted on the layers {some(self.layers, 20)}, but the table has "
                f"{some(table.layers, 20)}. Search the same layers, or fit again."
            )
        if (metric := table._origin.metric) != self.origin.metric:
            raise ArgumentError(
                f'The detector was fitted on the metric "{self.origin.metric}", but the table was '
                f'searched with "{metric}". Use that repository, or fit again.'
            )
        if table.k != self.k:
            raise ArgumentError(
                f"The detector was fitted with k={self.k}, but the table has k={table.k}. "
                f"Search with k={self.k}, or fit again."
            )
        seen = Observation.of(table, scores, self.output_kind, labels, self.classes.count)
        if outputs.look_like_probabilities(seen.outputs):
            warn(
                "The detector was fitted on logits, but these outputs look like probabilities. "
                "Pass the same kind of output as for fitting."
            )
        return seen

    def moved_to(self, seen: Observation) -> Self:
        """This scorer for the origin of `seen`.

        With fewer rows every input lies farther away, which does not make it a stranger.
        """
        ood, model = self.ood.referred_to(seen).admitting(seen), self.model
        if isinstance(model, EvidenceModel):
            model = model.admitting(seen)
        return replace(self, origin=seen.table._origin, model=model, ood=ood)

    def rated(
        self, seen: Observation, screen: Screen | None = None
    ) -> Iterator[tuple[Observation, Rating]]:
        """Rates `seen` in one block or more, each small enough for arrays over all classes."""
        step = max(1, _BLOCK // self.classes.count)
        for first in range(0, max(len(seen), 1), step):
            block = seen if len(seen) <= step else seen[first : first + step]
            shares, score = self.model.all_shares(block), self.ood.score(block)
            far = self.ood.far(block) if self.cautious else None
            screened = screen.rules_out(block) if screen else None
            yield block, Rating(shares, block.outputs.prediction, score, far, screened)
