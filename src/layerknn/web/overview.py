"""The figures and curves on a report's first page."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core.outputs import Outputs
from layerknn.detector.assessment import Assessment
from layerknn.detector.budget import Budget
from layerknn.evaluate import baselines
from layerknn.evaluate.comparison import layer_signal
from layerknn.evaluate.metrics import Ranking
from layerknn.models.scores import BARE_CONFIDENCE

# Of inputs that are like the held-out data, this share is called unlike it by chance.
UNLIKE_P = 0.01
CURVE_POINTS = 100
CLASSES_LISTED = 10


def unlike(result: Assessment) -> np.ndarray:
    """Which inputs are unlike the training data, (n,)."""
    return result.ood_p_value <= UNLIKE_P


def to_review(result: Assessment) -> np.ndarray:
    """Which predictions are outside the budget or, without one, more likely wrong than right."""
    return result.error_probability >= 0.5 if result.accepted is None else ~result.accepted


def is_scored(result: Assessment) -> bool:
    """False for a model that gives only a class, whose confidence is a placeholder."""
    return not np.allclose(result.confidence, BARE_CONFIDENCE, 0, 1e-6)


def promises(budget: Budget | None, classes: Sequence[str]) -> list[str]:
    """What the budget promises, in a manager's words. One that accepts nothing promises nothing."""
    if budget is None or budget.threshold is None:
        return []

    def named(group: Sequence[int]) -> str:
        return " or ".join(f"“{classes[index]}”" for index in group)

    asked = budget.asked
    limits = [(asked.max_risk, "the accepted answers are wrong")] if asked.max_risk else []
    limits += [(x, f"the answers accepted as {named(y)} are wrong") for y, x in asked.class_risk]
    limits += [(x, f"all {named(y)} are accepted as something else") for y, x in asked.class_miss]
    return [f"at most {100 * limit:g}% of {what}" for limit, what in limits]


def summary(
    result: Assessment, said: Outputs, labels: np.ndarray | None, classes: Sequence[str]
) -> dict[str, Any]:
    """Counts for any data, and for labelled data the errors and how well they were foreseen."""
    review, budget = to_review(result), result._background.budget

    def group(rows: np.ndarray, answers: np.ndarray = result.prediction) -> dict[str, Any]:
        return {
            "count": int(rows.sum()),
            "expected": float(result.error_probability[rows].sum()),
            "wrong": None if labels is None else int((answers != labels)[rows].sum()),
        }

    expected = pd.Series(result.error_probability).groupby(result.prediction).sum()
    return {
        "all": group(np.ones(len(result), bool)),
        "passed": group(~review, result.answer if budget else result.prediction),
        "review": group(review),
        "unlike": group(unlike(result)),
        "unlike_p": UNLIKE_P,
        "budget": budget,
        "promises": promises(budget, classes),
        "corrected": bool(budget and budget.asked.answer == "corrected"),
        "coverage": result._background.coverage,
        "histogram": np.histogram(result.error_probability, 20, (0, 1))[0].tolist(),
        "classes": [
            {"index": index, "review": int(review[rows].sum()), **group(rows)}
            for index in expected.nlargest(CLASSES_LISTED).index
            for rows in [result.prediction == index]
        ],
        "quality": None if labels is None else _quality(result, said, labels),
    }


def _quality(result: Assessment, said: Outputs, labels: np.ndarray) -> dict[str, Any] | None:
    wrong = result.prediction != labels
    if min(wrong.sum(), (~wrong).sum()) < 2:
        return None
    trial = baselines.Trial(result.table, said, labels, baselines.cross_validation(wrong))
    doubts = {"softmax": baselines.softmax(trial), "layerknn": result.error_probability}
    if not is_scored(result):
        del doubts["softmax"]
    return {
        "scores": {name: _curves(Ranking(doubt, wrong)) for name, doubt in doubts.items()},
        "layers": layer_signal(trial),
        "second_opinion": float((result.second_opinion == labels).mean()),
    }


def _curves(ranking: Ranking) -> dict[str, Any]:
    coverage, risk = ranking.risk_coverage()
    kept = np.unique(np.searchsorted(coverage, np.arange(1, CURVE_POINTS + 1) / CURVE_POINTS))
    return {
        "auroc": ranking.auroc(),
        "risk": np.column_stack([coverage, risk])[kept].tolist(),
        "reliability": np.column_stack(ranking.reliability()).tolist(),
    }
