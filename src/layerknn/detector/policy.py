"""The part of a detector that is calibrated: the rules that keep its guarantees."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.errors import muted
from layerknn.core.observation import UNASKED, Observation, were_asked
from layerknn.core.outputs import NO_MODEL
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE
from layerknn.detector.calibration import CalibrationData
from layerknn.detector.drift import DriftReference
from layerknn.detector.forecast import ReviewCurve
from layerknn.detector.guarantees import NOTHING, Budget, Guarantees, Scores, parts
from layerknn.detector.leaks import absent_classes
from layerknn.detector.proof import Coverage
from layerknn.detector.schema import Share
from layerknn.detector.scorer import SampleCount, Scorer, Screen
from layerknn.detector.segments import REST, Grouping, phrase, rows_by_segment

_MOST_NAMED = 20
_MISSED = {
    SINGLE: "inputs of {} are accepted with a wrong answer",
    MULTILABEL: "inputs with a tag of {} are accepted without it",
    ENTITIES: "texts with an entity of {} are accepted with one missed",
}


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
        wanted = True, asked, len(parts(asked.class_risk)), len(asked.class_miss)
        if self.fallback:
            spare = self.unaided.budget
            if not spare or wanted[1:] != (
                spare.asked,
                len(spare.class_thresholds),
                len(spare.miss_thresholds),
            ):
                raise ValueError("its budget without a second model is not the one asked for")
        for x in self.segment_budgets.values():
            if (
                asked.by_segment,
                x.asked,
                len(x.class_thresholds),
                len(x.miss_thresholds),
            ) != wanted:
                raise ValueError("a segment's budget is not the one asked for")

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

    def proved(
        self,
        scorer: Scorer,
        observation: Observation,
        asked: Guarantees,
    ) -> Self:
        """Finds the rules that keep `asked`, and warns of those that the data does not prove."""
        policy = self._proved(scorer, observation, asked)
        if scorer.reliability is None:
            return policy
        alone = replace(scorer, reliability=None, forecasts=scorer.reliability.forecasts)
        with muted():  # The summary says how it fares alone.
            return policy.falling_back_on(
                self._proved(alone, observation, asked), scorer, observation
            )

    def _proved(self, scorer: Scorer, observation: Observation, asked: Guarantees) -> Self:
        classes = scorer.classes_of(observation.table)
        [sample] = CalibrationData.of(scorer.rated(observation, self.screen), [asked])
        budget, curve, sets, forecast = None, self.curve, None, scorer.forecasts[asked.answer]
        own: dict[str, Budget] = {}
        small: tuple[str, ...] = ()
        if asked.by_segment:
            grouping = Grouping.of(observation.segment_names, asked, forecast, classes.count)
            own, small = grouping.budgets(sample, forecast), grouping.small
        if own:
            with muted():  # The segments have said what they lack.
                pooled, curve = sample.budget(forecast, classes)
            budget = grouping.overall(pooled, own)
        elif asked.budgeted:
            budget, curve = sample.budget(forecast, classes)
        if asked.coverage is not None:
            sets = replace(sample.coverage(classes), absent=absent_classes(observation))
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


def summary_facts(scorer: Scorer, policy: Policy) -> dict[str, Any]:
    """Describes a detector for JSON. A value is None where it does not apply or is not known."""
    asked, budget = policy.asked, policy.budget
    groups = {"class_risk": asked.class_risk, "class_miss": asked.class_miss}
    return {
        "max_risk": asked.max_risk,
        "confidence_level": asked.confidence_level if budget or asked.coverage_by_class else None,
        "threshold": budget and budget.threshold,
        "coverage": asked.coverage,
        "answer": asked.answer,
        **{name: [x._asdict() for x in budgets] for name, budgets in groups.items()},
        "coverage_by_class": asked.coverage_by_class,
        **({"segments": _segment_facts(policy)} if asked.by_segment else {}),
        **({"second_model": _second_facts(scorer, policy)} if scorer.reliability else {}),
        "estimated": policy.estimated,
        "fitted_samples": scorer.fitted_samples or None,
        "calibrated_samples": policy.calibrated_samples or None,
        "missing_samples": policy.missing,
        "review_share": budget and budget.review_share,
        "softmax_review_share": policy.softmax_review_share,
    }


def _second_facts(scorer: Scorer, policy: Policy) -> dict[str, Any]:
    spare = policy.fallback
    return {
        "name": scorer.reliability and scorer.reliability.name,
        "ask_cost": policy.asked.ask_cost,
        "asked_share": spare and spare.asked_share,
        "settled_share": spare and spare.settled_share,
        "review_share_without": spare and spare.budget.review_share,
    }


def _segment_facts(policy: Policy) -> dict[str, Any]:
    """`shared` is the rule of small and new segments. It is None if no data has proven one."""
    rules = {
        name: {
            "threshold": x.threshold,
            "review_share": x.review_share,
            "missing_samples": x.missing,
        }
        for name, x in policy.segment_budgets.items()
    }
    shared = rules.pop(REST, None)
    small = list(policy.small_segments)
    return {"column": policy.asked.segment_column, "own": rules, "small": small, "shared": shared}


def summary_sentences(scorer: Scorer, policy: Policy) -> list[str]:
    """Describes a detector for people, a line for each fact."""
    lines, asked = [], policy.asked
    if scorer.fitted_samples:
        others = policy.calibrated_samples
        more = f", and calibrated on {others:,} others" if others else ""
        lines.append(f"It was fitted on {scorer.fitted_samples:,} samples{more}.")
    if scorer.classes.task != SINGLE:
        lines.append("An answer counts as wrong if any of its parts is wrong or missing.")
    if policy.screen:
        lines[-1] += " The hardest ones all went to fitting: such inputs always need review."
    if scorer.output_kind == NO_MODEL:
        lines.append("There is no model: it answers with the class that the rows make likeliest.")
    elif asked.answer == "corrected":
        lines.append("It answers with its second opinion, which may differ from the model's.")
    for old, new, _ in scorer.meanings:
        was, now = (scorer.classes.phrase([x]) for x in (old, new))
        lines.append(f"It has learnt that what looks like {was} now counts as {now}.")
    if policy.budget and policy.estimated:
        lines += _estimate_sentences(policy.budget, scorer.classes)
    elif policy.budget and policy.segment_budgets:
        lines += _segment_sentences(policy, policy.budget, scorer.classes)
    elif policy.budget:
        lines += _budget_sentences(policy.budget, scorer.classes, scorer.cautious)
        if policy.budget.threshold is not None and policy.softmax_review_share is not None:
            alone = (
                "overall budget alone" if asked.class_risk or asked.class_miss else "same budget"
            )
            own = "softmax, " * (scorer.classes.task == SINGLE) + "the model's own confidence"
            lines[-1] += (
                f" By {own}, the {alone} would take about {policy.softmax_review_share:.1%}."
            )
    if scorer.reliability:
        lines += _second_sentences(policy)
    if asked.by_segment and not policy.segment_budgets and policy.calibrated_samples:
        names = f": {phrase(policy.small_segments, _MOST_NAMED)}" if policy.small_segments else ""
        lines.append(
            f"No segment is large enough for a budget of its own, so all share one{names}."
        )
    if asked.coverage is not None:
        among, share = "inputs", _percent(asked.coverage)
        if asked.coverage_by_class:
            among = f"the inputs of each class, with {_percent(asked.confidence_level)} confidence"
        if policy.estimated:
            among, share = among.partition(",")[0], f"an estimated {share}"
        lines.append(f"Prediction sets hold the true class for {share} of {among}.")
    if policy.missing:
        lines.append(f"Proving everything takes about {policy.missing:,} more calibration samples.")
    return lines


def _second_sentences(policy: Policy) -> list[str]:
    if not (policy.budget and (spare := policy.fallback)):
        return ["It asks a second model about the inputs that may be wrong."]
    people = policy.budget.review_share or 0.0
    local = max(1 - people - spare.settled_share, 0)
    return [
        f"It asks a second model about {spare.asked_share:.1%} of inputs. The local model handles "
        f"{local:.1%}, the second model {spare.settled_share:.1%}, and people {people:.1%}.",
        f"Without the second model, people would handle {spare.budget.review_share or 0:.1%}.",
    ]


def _budget_sentences(budget: Budget, classes: Classes, cautious: bool) -> list[str]:
    asked, confidence = budget.asked, _percent(budget.confidence_level)
    if budget.threshold is None:
        what = "its budgets" if asked.max_risk is None else f"a risk of {_percent(asked.max_risk)}"
        return [f"It accepts nothing: no threshold proved {what}."]
    lines = []
    if asked.max_risk is not None:
        start, which = "", "the accepted answers"
        if asked.answer == "model" and not (asked.class_risk or asked.class_miss):
            most = min(budget.threshold, 0.5 if cautious else 1)
            start, which = f"It accepts error probabilities up to {most:.3g}. ", "those predictions"
        limit = _percent(asked.max_risk)
        lines.append(f"{start}At most {limit} of {which} are wrong, with {confidence} confidence.")
    for group, threshold in zip(parts(asked.class_risk), budget.class_thresholds, strict=True):
        which, limit = classes.phrase(group.classes), _percent(group.limit)
        lines.append(
            f"It accepts no answer of {which}: no threshold proved a risk of {limit}."
            if threshold == NOTHING
            else f"At most {limit} of the accepted answers of {which} are wrong."
        )
    for group in asked.class_miss:
        lines.append(f"At most {_percent(group.limit)} of the {_missed(group.classes, classes)}.")
    if asked.class_risk or asked.class_miss:
        lines.append(f"The budgets hold together with {confidence} confidence.")
    if budget.review_share is not None:
        lines.append(f"Expect to review about {budget.review_share:.1%} of inputs.")
    return lines


def _missed(group: tuple[int, ...], classes: Classes) -> str:
    """What a `class_miss` budget is a share of, and what it counts."""
    return _MISSED[classes.task].format(classes.phrase(group))


def _claims(asked: Guarantees, classes: Classes) -> list[str]:
    claims = [] if asked.max_risk is None else [(asked.max_risk, "accepted answers are wrong")]
    for group in asked.class_risk:
        which = classes.phrase(group.classes)
        claims.append((group.limit, f"accepted answers of {which} are wrong"))
    for group in asked.class_miss:
        claims.append((group.limit, _missed(group.classes, classes)))
    return [f"at most {_percent(limit)} of the {what}" for limit, what in claims]


def _estimate_sentences(budget: Budget, classes: Classes) -> list[str]:
    where = " in each segment" * budget.asked.by_segment
    lines = [f"It aims to keep this{where}: {x}." for x in _claims(budget.asked, classes)]
    lines.append(
        "Its thresholds are estimates from learn, not proofs. The account holds them to that, as "
        "long as inputs are recorded and their spot checks are answered."
    )
    if budget.review_share is not None:
        lines.append(f"Expect to review about {budget.review_share:.1%} of the usual inputs.")
    return lines


def _segment_sentences(policy: Policy, overall: Budget, classes: Classes) -> list[str]:
    asked, rules = policy.asked, policy.segment_budgets
    lines = [f"In each segment, {claim}." for claim in _claims(asked, classes)]
    lines.append(
        f"That holds for all segments together, and so overall, with "
        f"{_percent(asked.confidence_level)} confidence."
    )
    own = sorted(rules.keys() - {REST}, key=lambda x: (-(rules[x].review_share or 0), x))
    shares = [f'"{name}" {rules[name].review_share:.1%}' for name in own[:_MOST_NAMED]]
    shares += [f"and {len(own) - len(shares):,} more"] * (len(own) > len(shares))
    lines.append(f"The segments with a budget of their own need review for: {', '.join(shares)}.")
    others = "New segments and inputs without one"
    if REST in rules:
        small = f" with {phrase(policy.small_segments, _MOST_NAMED)}, for lack of samples"
        lines.append(
            f"{others} share one budget{small * bool(policy.small_segments)}. Together, they "
            f"need review for {rules[REST].review_share:.1%}."
        )
    elif overall.threshold is None:
        lines.append(f"{others} all need review: no threshold was proved for all data together.")
    else:
        lines.append(
            f"{others} get the threshold of all data together, which is not proven for them, "
            "since the calibration data had none."
        )
    return [*lines, f"Expect to review about {overall.review_share:.1%} of inputs."]


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
