"""The part of a detector that is calibrated: the rules that keep its guarantees."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from layerknn.core.errors import muted
from layerknn.core.observation import UNASKED, Observation, were_asked
from layerknn.detector.admission import absent_classes
from layerknn.detector.calibration import REST, Grouping, rows_by_segment
from layerknn.detector.drift_reference import DriftReference
from layerknn.detector.forecast import ReviewCurve
from layerknn.detector.guarantees import Budget, Guarantees, Scores
from layerknn.detector.proof import Coverage
from layerknn.detector.schema import Share
from layerknn.detector.scorer import SampleCount, Scorer, Screen


@dataclass(frozen=True, eq=False)
class Fallback:
    """The rules that keep the budgets without a second model, and the share that it handles.

    Attributes:
        asked_share: The share of inputs that it is asked about.
        settled_share: The share of inputs that is accepted after that.
    """

    budget: Budget
    segment_budgets: dict[str, Budget] = field(default_factory=dict)
    asked_share: Share = 0.0
    settled_share: Share = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Policy:
    """Which answers are accepted, and which classes a prediction set holds.

    Attributes:
        asked: The guarantees that it was calibrated for.
        budget: The rule of all inputs together. Where there are `segment_budgets`, those decide,
            and its `missing` and `review_share` sum them up.
        segment_budgets: The rule of each large segment, and under `REST` that of all other
            inputs, if the calibration data had any.
        small_segments: Those in the calibration data that have no rule of their own.
        screen: Rules out the hardest inputs, whose labels went to fitting.
        drift: What the latest labelled data looked like.
        calibrated_samples: 0 where there were none, or the file does not say.
        estimated: Whether its rules come from `learn`, and so rest on the account, not on a proof.
        fallback: Judges the inputs for which a second model's reply is wanted and lacking.
    """

    asked: Guarantees = field(default_factory=Guarantees)
    budget: Budget | None = None
    segment_budgets: dict[str, Budget] = field(default_factory=dict)
    small_segments: tuple[str, ...] = ()
    screen: Screen | None = None
    coverage: Coverage | None = None
    curve: ReviewCurve | None = None
    drift: DriftReference | None = None
    calibrated_samples: SampleCount = 0
    estimated: bool = False
    fallback: Fallback | None = None

    def __post_init__(self) -> None:
        asked = self.asked
        if self.fallback and not self.fallback.budget.is_for(asked):
            raise ValueError("its budget without a second model is not the one asked for")
        if not all(asked.by_segment and x.is_for(asked) for x in self.segment_budgets.values()):
            raise ValueError("a segment's budget is not the one asked for")

    @property
    def budgets(self) -> list[Budget]:
        """The rule of all inputs, and those of the segments."""
        return [x for x in (self.budget, *self.segment_budgets.values()) if x]

    def budget_for(self, segment: str) -> Budget | None:
        """The rule for the inputs of a segment. Those without one have an empty name."""
        own = self.segment_budgets
        return own.get(segment, own.get(REST, self.budget))

    @property
    def unaided(self) -> Self:
        """The policy for inputs that have to do without the second model."""
        if not (spare := self.fallback):
            return self
        rules = spare.segment_budgets
        return replace(self, budget=spare.budget, segment_budgets=rules, fallback=None)

    def verdicts(self, scores: Scores, observation: Observation) -> np.ndarray:
        """Whether each answer is accepted.

        Replies make room in a budget, and so its threshold laxer. Where they fail to come, that
        threshold would break it.
        """
        segments, replies = observation.segment_names, observation.reply_codes
        accepted = self.accepts(scores, segments)
        if self.fallback:
            aided = (replies >= 0) | (replies == UNASKED)
            return np.where(aided, accepted, self.unaided.accepts(scores, segments))
        return accepted

    def falling_back_on(self, other: "Policy", scorer: Scorer, usual: Observation) -> Self:
        """With the rules of `other` for lacking replies, and the shares of these `usual` inputs.

        Drift is read from before the replies, or an outage would look like other inputs.
        """
        if not (self.budget and other.budget):
            return replace(self, fallback=None, drift=other.drift)
        spare = Fallback(other.budget, other.segment_budgets)
        policy, asked = replace(self, fallback=spare), were_asked(usual.reply_codes)
        rated = scorer.rated(usual)
        accepted = np.concatenate([policy.verdicts(y.scores(self.asked), x) for x, y in rated])
        shares = float(asked.mean()), float((asked & accepted).mean())
        return replace(
            self,
            budget=replace(self.budget, review_share=float(1 - accepted.mean())),
            fallback=Fallback(other.budget, other.segment_budgets, *shares),
            drift=other.drift,
        )

    def accepts(self, scores: Scores, segments: np.ndarray) -> np.ndarray:
        """Whether each answer is within the rule of its segment."""
        if self.budget and not self.segment_budgets:
            return self.budget.accepts(scores)
        accepted = np.zeros(len(segments), bool)
        for name, rows in rows_by_segment(segments).items():
            if budget := self.budget_for(name):
                accepted[rows] = budget.accepts(scores[rows])
        return accepted

    @property
    def missing(self) -> int:
        """About how many more calibration samples would prove every guarantee; 0 if all are."""
        return max((rule.missing for rule in (self.budget, self.coverage) if rule), default=0)

    @property
    def softmax_review_share(self) -> float | None:
        """The share to review by the model's own confidence, if that tells inputs apart.

        A model that gives only a class has one placeholder, which accepts all or none at any risk.
        """
        flat = self.curve and np.isin(self.curve.softmax_review_share, (0, 1)).all()
        return self.budget.softmax_review_share if self.budget and not flat else None

    def proved(self, scorer: Scorer, observation: Observation, asked: Guarantees) -> Self:
        """Finds the rules that keep `asked`, and warns of those that the data does not prove."""
        policy = self._proved(scorer, observation, asked)
        if scorer.reliability is None:
            return policy
        with muted():  # The summary says how it fares alone.
            alone = self._proved(scorer.unaided, observation, asked)
            return policy.falling_back_on(alone, scorer, observation)

    def _proved(self, scorer: Scorer, observation: Observation, asked: Guarantees) -> Self:
        [sample] = scorer.calibration_data(observation, [asked], self.screen)
        budget, curve, sets, forecast = None, self.curve, None, scorer.forecasts[asked.answer]
        own: dict[str, Budget] = {}
        small: tuple[str, ...] = ()
        if asked.by_segment:
            grouping = Grouping.of(observation.segment_names, asked, forecast, scorer.classes.count)
            own, small = grouping.budgets(sample, forecast), grouping.small
        if own:
            with muted():  # The segments have said what they lack.
                pooled, curve = sample.budget(forecast)
            budget = grouping.overall(pooled, own)
        elif asked.budgeted:
            budget, curve = sample.budget(forecast)
        if asked.coverage is not None:
            sets = replace(sample.coverage(), absent=absent_classes(observation))
        return replace(
            self,
            asked=asked,
            budget=budget,
            segment_budgets=own,
            small_segments=small,
            coverage=sets,
            curve=curve,
            drift=sample.drift(observation.table, scorer.ood),
            calibrated_samples=len(observation),
            estimated=False,
            fallback=None,
        )
