"""The scores that the detector has to beat. Each gives more doubt to a more likely error.

A baseline that learns does so on other rows than those that it scores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from layerknn.detect import paper
from layerknn.detect.judge import error_probability
from layerknn.evaluate.metrics import Ranking
from layerknn.outputs import Outputs
from layerknn.table import NeighborTable

FOLDS = 5
Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Trial:
    """Labelled predictions, and `splits`: pairs of rows to learn from and rows to score."""

    table: NeighborTable
    outputs: Outputs
    labels: np.ndarray
    splits: Sequence[Split]

    @property
    def wrong(self) -> np.ndarray:
        return self.outputs.prediction != self.labels

    def crossed(self, score: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`score(known, scored)` for every split, (n,). NaN for rows that no split scores."""
        doubt = np.full(len(self.labels), np.nan)
        for known, scored in self.splits:
            doubt[scored] = score(known, scored)
        return doubt


def cross_validation(wrong: np.ndarray) -> list[Split]:
    """Five shuffled folds, with the errors spread evenly over them."""
    shuffled = np.random.default_rng(0).permutation(len(wrong))
    order = shuffled[np.argsort(wrong[shuffled], kind="stable")]
    scored = [order[fold::FOLDS] for fold in range(min(FOLDS, len(wrong)))]
    return [(np.setdiff1d(order, rows), rows) for rows in scored]


def softmax(trial: Trial) -> np.ndarray:
    """1 − the model's confidence."""
    return error_probability(np.exp(trial.outputs.log_probabilities), trial.outputs.prediction)


def logit_margin(trial: Trial) -> np.ndarray:
    """The second largest logit less the largest."""
    second, first = np.partition(trial.outputs.log_probabilities, -2, axis=1)[:, -2:].T
    return second - first


def p_norm_max_logit(trial: Trial) -> np.ndarray:
    """−max z / ‖z‖ₚ of the centred logits z, with the best p up to 8 (Cattelan and Silva, 2024)."""
    centred = (
        trial.outputs.log_probabilities - trial.outputs.log_probabilities.mean(axis=1)[:, None]
    )
    candidates = [
        -centred.max(axis=1) / np.linalg.norm(centred, p, axis=1).clip(1e-30) for p in range(1, 9)
    ]

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        best = max(candidates, key=lambda doubt: Ranking(doubt[known], trial.wrong[known]).auroc())
        # Ranks, because another split may choose another p, which has another scale.
        return np.searchsorted(np.sort(best), best[scored])

    return trial.crossed(score)


def rescaled_logits(trial: Trial, biased: bool) -> np.ndarray:
    """Temperature scaling, with a bias for each class if `biased`, fitted by log loss."""
    logits, classes = trial.outputs.log_probabilities, trial.outputs.classes

    def log_shares(parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        return special.log_softmax(parameters[0] * values + parameters[1:], axis=1)

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        values, truth = logits[known], (np.arange(len(known)), trial.labels[known])

        def objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            # A standard normal prior keeps the bias of a class without samples finite.
            biases, logs = parameters[1:], log_shares(parameters, values)
            residuals = np.exp(logs)
            residuals[truth] -= 1
            gradient = np.append(np.vdot(residuals, values), biased * residuals.sum(0) + biases)
            return biases @ biases / 2 - logs[truth].sum(), gradient

        start = np.append(1.0, np.zeros(classes))
        found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", tol=1e-6)
        shares = np.exp(log_shares(found.x, logits[scored]))
        return error_probability(shares, trial.outputs.prediction[scored])

    return trial.crossed(score)


def credibility(trial: Trial) -> np.ndarray:
    """1 − Deep k-NN's p-value for the predicted class (Papernot and McDaniel, 2018).

    A class's nonconformity is the number of neighbours, at all layers, that have another label.
    """
    predicted, true = (
        (trial.table.labels != classes[:, None, None]).sum(axis=(1, 2))
        for classes in (trial.outputs.prediction, trial.labels)
    )
    return trial.crossed(
        lambda known, scored: np.searchsorted(np.sort(true[known]), predicted[scored]) / len(known)
    )


def regression(trial: Trial, features: np.ndarray) -> np.ndarray:
    """The probability of an error by the paper's logistic regression on `features`, (n, f)."""

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        weights, intercept = paper.regression(features[known], trial.wrong[known])
        return special.expit(features[scored] @ weights + intercept)

    return trial.crossed(score)


def scores(trial: Trial, mahalanobis: np.ndarray) -> dict[str, tuple[np.ndarray, bool]]:
    """Every baseline's doubt, and whether that is a probability."""
    features, layers = paper.features(trial.table, trial.outputs), len(trial.table.layers)
    return {
        "softmax": (softmax(trial), True),
        "logit margin": (logit_margin(trial), False),
        "p-norm max-logit": (p_norm_max_logit(trial), False),
        "temperature scaling": (rescaled_logits(trial, biased=False), True),
        "logits + class bias": (rescaled_logits(trial, biased=True), True),
        "Mahalanobis": (mahalanobis.min(axis=1), False),
        "Deep k-NN credibility": (credibility(trial), False),
        "DC": (regression(trial, features[:, 1 : 1 + layers]), True),
        "LU": (regression(trial, features[:, 1 + layers :]), True),
        "DC+LU": (regression(trial, features[:, 1:]), True),
        "SM+DC+LU": (regression(trial, features), True),
    }
