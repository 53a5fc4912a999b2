"""What a detector has learnt from and guarantees, as facts for JSON and as sentences."""

from typing import Any

from layerknn.core.classes import Classes
from layerknn.core.outputs import NO_MODEL
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE
from layerknn.core.wording import percent
from layerknn.detector.calibration import REST, segment_phrase
from layerknn.detector.guarantees import (
    NOTHING,
    Budget,
    ClassBudget,
    Clause,
    Guarantees,
    clauses,
    parts,
)
from layerknn.detector.policy import Policy
from layerknn.detector.scorer import Scorer

_MOST_NAMED = 20
_MISSED = {
    SINGLE: ("inputs of {}", "accepted as something else"),
    MULTILABEL: ("inputs with a tag of {}", "accepted without it"),
    ENTITIES: ("texts with an entity of {}", "accepted with one missed"),
}


def budget_words(kind: str, task: str, names: str) -> tuple[str, str]:
    """What a budget for the classes `names` is a share of, and what those are that it counts."""
    whole, fault = {
        "max_risk": ("accepted answers", "wrong"),
        "class_risk": ("answers accepted as {}", "wrong"),
        "class_miss": _MISSED[task],
    }[kind]
    return whole.format(names), fault


def claim(clause: Clause, task: str, names: str) -> str:
    """What a budget promises, such as: at most 5% of the accepted answers are wrong."""
    whole, fault = budget_words(clause.kind, task, names)
    return f"at most {percent(clause.limit)} of the {whole} are {fault}"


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
        names = (
            f": {segment_phrase(policy.small_segments, _MOST_NAMED)}"
            if policy.small_segments
            else ""
        )
        lines.append(
            f"No segment is large enough for a budget of its own, so all share one{names}."
        )
    if asked.coverage is not None:
        among, share = "inputs", percent(asked.coverage)
        if asked.coverage_by_class:
            among = f"the inputs of each class, with {percent(asked.confidence_level)} confidence"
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
    asked, confidence = budget.asked, percent(budget.confidence_level)
    if budget.threshold is None:
        what = "its budgets" if asked.max_risk is None else f"a risk of {percent(asked.max_risk)}"
        return [f"It accepts nothing: no threshold proved {what}."]
    lines = []
    if asked.max_risk is not None:
        start, which = "", "the accepted answers"
        if asked.answer == "model" and not (asked.class_risk or asked.class_miss):
            most = min(budget.threshold, 0.5 if cautious else 1)
            start, which = f"It accepts error probabilities up to {most:.3g}. ", "those predictions"
        limit = percent(asked.max_risk)
        lines.append(f"{start}At most {limit} of {which} are wrong, with {confidence} confidence.")
    for group, threshold in zip(parts(asked.class_risk), budget.class_thresholds, strict=True):
        which, limit = classes.phrase(group.classes), percent(group.limit)
        lines.append(
            f"It accepts no answer of {which}: no threshold proved a risk of {limit}."
            if threshold == NOTHING
            else _sentence("class_risk", group, classes)
        )
    lines += [_sentence("class_miss", group, classes) for group in asked.class_miss]
    if asked.class_risk or asked.class_miss:
        lines.append(f"The budgets hold together with {confidence} confidence.")
    if budget.review_share is not None:
        lines.append(f"Expect to review about {budget.review_share:.1%} of inputs.")
    return lines


def _claims(asked: Guarantees, classes: Classes) -> list[str]:
    return [claim(x, classes.task, classes.phrase(x.classes)) for x in clauses(asked)]


def _sentence(kind: str, group: ClassBudget, classes: Classes) -> str:
    words = claim(Clause(kind, *group), classes.task, classes.phrase(group.classes))
    return f"{words[0].upper()}{words[1:]}."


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
    lines = [f"In each segment, {x}." for x in _claims(asked, classes)]
    lines.append(
        f"That holds for all segments together, and so overall, with "
        f"{percent(asked.confidence_level)} confidence."
    )
    own = sorted(rules.keys() - {REST}, key=lambda x: (-(rules[x].review_share or 0), x))
    shares = [f'"{name}" {rules[name].review_share:.1%}' for name in own[:_MOST_NAMED]]
    shares += [f"and {len(own) - len(shares):,} more"] * (len(own) > len(shares))
    lines.append(f"The segments with a budget of their own need review for: {', '.join(shares)}.")
    others = "New segments and inputs without one"
    if REST in rules:
        small = f" with {segment_phrase(policy.small_segments, _MOST_NAMED)}, for lack of samples"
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
