"""The part of a detector that is calibrated: the rules that keep its guarantees."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.detector.budget import Budget
from layerknn.detector.calibration import Sample
from layerknn.detector.drift import DriftReference
from layerknn.detector.forecast import ReviewCurve
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.leaks import absent_classes, warn_if_classes_absent
from layerknn.detector.proof import Coverage
from layerknn.detector.scorer import SampleCount, Scorer, Screen


@dataclass(frozen=True, eq=False, kw_only=True)
class Policy:
    """Which answers are accepted, and which classes a prediction set holds.

    Attributes:
        asked: The guarantees that it was calibrated for.
        screen: Rules out the hardest inputs, whose labels went to fitting.
        drift: What the latest labelled data looked like.
        calibrated_samples: 0 where there were none, or the file does not say.
    """

    asked: Guarantees = field(default_factory=Guarantees)
    budget: Budget | None = None
    screen: Screen | None = None
    coverage: Coverage | None = None
    curve: ReviewCurve | None = None
    drift: DriftReference | None = None
    calibrated_samples: SampleCount = 0

    @property
    def missing(self) -> int:
        """About how many more calibration samples would prove every guarantee; 0 if all are."""
        return max((rule.missing for rule in (self.budget, self.coverage) if rule), default=0)

    def proved(
        self,
        scorer: Scorer,
        observation: Observation,
        asked: Guarantees,
        unanswered: np.ndarray | None,
    ) -> Self:
        """Finds the rules that keep `asked`, and warns of those that the data does not prove."""
        classes = scorer.classes_of(observation.table)
        warn_if_classes_absent(observation, classes, sets=asked.coverage is not None)
        [sample] = Sample.of(scorer.rated(observation, self.screen), [asked], unanswered)
        budget, curve, sets = None, self.curve, None
        if asked.budgeted:
            budget, curve = sample.budget(scorer.forecasts[asked.answer], classes)
        if asked.coverage is not None:
            sets = replace(sample.coverage(classes), absent=absent_classes(observation))
        return replace(
            self,
            asked=asked,
            budget=budget,
            coverage=sets,
            curve=curve,
            drift=sample.drift(observation.table, scorer.ood),
            calibrated_samples=len(observation),
        )
