"""The scores that the detector has to beat. Each gives more doubt to a more likely error.

A baseline that learns does so on other rows than those that it scores.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import optimize, special

from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import Outputs
from layerknn.core.progress import progress
from layerknn.detector import paper
from layerknn.detector.evidence.gaussians import ClassGaussians
from layerknn.detector.logit import MOST_VALIDATED
from layerknn.detector.model import EvidenceModel
from layerknn.detector.rating import error_probability
from layerknn.evaluate import mahalanobis, nearest
from layerknn.evaluate.metrics import METRICS, Ranking
from layerknn.repository import Repository

FOLDS = 5
# In plain letters, which every console can print.
DELTA = "Delta-KNN + RLog"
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

    def of_classes(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` that are not labelled `UNKNOWN`."""
        return rows[self.labels[rows] != UNKNOWN]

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
    doubt = error_probability(np.exp(trial.outputs.log_probabilities), trial.outputs.prediction)
    # Equal confidences must tie, in whatever order their other classes were summed.
    digits, exponent = np.frexp(doubt)
    return np.ldexp(digits.round(10), exponent)


def logit_margin(trial: Trial) -> np.ndarray:
    """The second largest logit less the largest."""
    second, first = np.partition(trial.outputs.log_probabilities, -2, axis=1)[:, -2:].T
    return second - first


def p_norm_max_logit(trial: Trial) -> np.ndarray:
    """−max z / ‖z‖ₚ of the centred logits z, or softmax if better (Cattelan and Silva, 2024).

    As there, p is the best of 0 to 8 by AURC, and 0 means no division.
    """
    centred = (
        trial.outputs.log_probabilities - trial.outputs.log_probabilities.mean(axis=1)[:, None]
    )
    norms = [1, *(np.linalg.norm(centred, p, axis=1).clip(1e-30) for p in range(1, 9))]
    return _best_of(trial, [softmax(trial), *(-centred.max(axis=1) / norm for norm in norms)])


def delta_knn_with_margin(trial: Trial, delta: np.ndarray) -> np.ndarray:
    """Δ-KNN plus the logit margin, in the best of ten proportions (Heng and Soh, 2025)."""
    delta, margin = (x / (x.std() or 1) for x in (delta, logit_margin(trial)))
    return _best_of(trial, [margin, *(delta + 2.0**power * margin for power in range(4, -5, -1))])


def _best_of(trial: Trial, candidates: Sequence[np.ndarray]) -> np.ndarray:
    """The doubt with the lowest AURC on the rows to learn from, and of equals the first."""

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        rankings = (Ranking(doubt[known], trial.wrong[known]) for doubt in candidates)
        best = candidates[int(np.argmin([x.metrics(0)[METRICS.index("aurc")] for x in rankings]))]
        # Ranks, because another split may choose another candidate, which has another scale.
        return np.searchsorted(np.sort(best), best[scored])

    return trial.crossed(score)


def gaussian_probes(trial: Trial) -> np.ndarray:
    """The detector's own weighing of each layer's class Gaussians, without any neighbour."""
    seen = Observation(trial.table, trial.outputs, np.arange(len(trial.labels)), trial.labels)

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        if len(rows := np.random.default_rng(0).permutation(trial.of_classes(known))) < FOLDS:
            return softmax(trial)[scored]
        model = EvidenceModel.fit_classes(seen[rows[:MOST_VALIDATED]], [ClassGaussians])[0]
        parts = model.by_block(seen[scored])
        return np.concatenate([error_probability(y, x.outputs.prediction) for _, x, y in parts])

    return trial.crossed(score)


def rescaled_logits(trial: Trial, biased: bool) -> np.ndarray:
    """Temperature scaling, with a bias for each class if `biased`, fitted by log loss."""
    logits, classes = trial.outputs.log_probabilities, trial.outputs.classes

    def log_shares(parameters: np.ndarray, values: np.ndarray) -> np.ndarray:
        return special.log_softmax(parameters[0] * values + parameters[1:], axis=1)

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        known = trial.of_classes(known)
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

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        usual = np.sort(true[trial.of_classes(known)])
        return np.searchsorted(usual, predicted[scored]) / max(len(usual), 1)

    return trial.crossed(score)


def regression(trial: Trial, features: np.ndarray) -> np.ndarray:
    """The probability of an error by the paper's logistic regression on `features`, (n, f)."""

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        weights, intercept = paper.regression(features[known], trial.wrong[known])
        return special.expit(features[scored] @ weights + intercept)

    return trial.crossed(score)


def wanted_layers(rows: Repository, classes: int) -> list[str]:
    """Those whose vectors `from_vectors` reads."""
    layers = mahalanobis.mahalanobis_layer(rows, classes), mahalanobis.output_layer(rows, classes)
    return [layer for layer in layers if layer is not None]


def from_vectors(rows: Repository, seen: Observation) -> dict[str, np.ndarray]:
    """The doubts that compare the last layer before the output with the stored rows'."""
    classes, prediction = seen.outputs.classes, seen.outputs.prediction
    layer, output = (
        mahalanobis.mahalanobis_layer(rows, classes),
        mahalanobis.output_layer(rows, classes),
    )
    queries = seen.vectors[layer]
    number = seen.table.layers.index(layer)
    normalised = seen.evidence["gaussian_distances"][:, number, 0]
    found = {
        "Mahalanobis": mahalanobis.distances(rows, layer, queries).min(axis=1),
        "normalised Mahalanobis": normalised,
        "relative Mahalanobis": normalised - seen.evidence["background"][:, number],
        "trust score": nearest.trust(rows, layer, queries, prediction),
    }
    # A layer of the right width need not be the output.
    if (
        output
        and output in seen.vectors
        and (nearest.predicted(seen.vectors[output]) == prediction).mean() > 0.99
    ):
        found[DELTA] = nearest.delta_knn(rows, layer, output, queries)
    return found


def scores(trial: Trial, measured: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, bool]]:
    """Every baseline's doubt, and whether that is a probability. `measured` is `from_vectors`'s."""
    features, layers = paper.features(trial.table, trial.outputs), len(trial.table.layers)
    scorers: dict[str, tuple[Callable[[Trial], np.ndarray], bool]] = {
        "softmax": (softmax, True),
        "logit margin": (logit_margin, False),
        "p-norm max-logit": (p_norm_max_logit, False),
        "temperature scaling": (partial(rescaled_logits, biased=False), True),
        "logits + class bias": (partial(rescaled_logits, biased=True), True),
        **{name: (partial(_measured, name, doubt), False) for name, doubt in measured.items()},
        "Gaussian probes": (gaussian_probes, True),
        "Deep k-NN credibility": (credibility, False),
        "DC": (partial(regression, features=features[:, 1 : 1 + layers]), True),
        "LU": (partial(regression, features=features[:, 1 + layers :]), True),
        "DC+LU": (partial(regression, features=features[:, 1:]), True),
        "SM+DC+LU": (partial(regression, features=features), True),
    }
    found = {}
    with progress("Scoring the baselines", len(scorers), "scores") as bar:
        for name, (scorer, is_probability) in scorers.items():
            found[name] = scorer(trial), is_probability
            bar.update()
    return found


def _measured(name: str, doubt: np.ndarray, trial: Trial) -> np.ndarray:
    return delta_knn_with_margin(trial, doubt) if name == DELTA else doubt
