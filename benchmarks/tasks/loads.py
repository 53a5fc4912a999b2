"""How much review whole answers need, by the detector and by the model's own confidence."""

from collections.abc import Sequence

import numpy as np

import layerknn as lk
from benchmarks.tasks.corpora import Corpus
from layerknn.evaluate import baselines
from layerknn.evaluate.metrics import METRICS, Ranking

HEADER = (
    "Wrong",
    "AUROC: own",
    "regression",
    "layerknn",
    "Budget",
    "Load: own",
    "regression",
    "layerknn",
    "corrected",
    "Proved load: own",
    "corrected",
    "wrong",
)


def are_wrong(answers: np.ndarray, corpus: Corpus) -> np.ndarray:
    """Whether each of an assessment's answers differs from the label in any part."""
    if answers.dtype == bool:
        return (answers != corpus.matrix).any(axis=1)
    return np.array([set(x) != set(y) for x, y in zip(answers, corpus.labels, strict=True)])


def least_load(doubt: np.ndarray, wrong: np.ndarray, budget: float) -> float:
    """The share to review at the best threshold in hindsight."""
    return 1 - Ranking(doubt, wrong).metrics(budget)[METRICS.index("coverage_at_risk")]


def figures(run: lk.Run, result: lk.Assessment, test: Corpus, budget: float) -> list[float]:
    """The columns of `HEADER`. The last three are NaN unless this is the run's proved budget."""
    own, rule = 1 - result.confidence, run.detector._policy.budget
    wrong, still = (are_wrong(answers, test) for answers in (result.prediction, result.answer))
    rival = baselines.of_parts(result, wrong)["both + number of parts"][0]
    errors = still[result.accepted].sum() / max(result.accepted.sum(), 1)
    proved = rule.softmax_review_share, 1 - result.accepted.mean(), errors
    return [
        wrong.mean(),
        *(Ranking(x, wrong).auroc() for x in (own, rival, result.error_probability)),
        budget,
        *(least_load(x, wrong, budget) for x in (own, rival, result.error_probability)),
        least_load(result.answer_error_probability, still, budget),
        *(proved if budget == rule.asked.max_risk else [np.nan] * 3),
    ]


def percent(runs: Sequence[Sequence[float]]) -> list[str]:
    """The mean of each column."""
    return ["" if np.isnan(mean) else f"{100 * mean:.1f}" for mean in np.mean(runs, axis=0)]
