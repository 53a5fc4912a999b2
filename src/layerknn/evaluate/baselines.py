"""The scores that the detector has to beat. Each gives more doubt to a more likely error.

A baseline that learns does so on other rows than those that it scores.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg, optimize, sparse, special

from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import NO_MODEL, Outputs
from layerknn.core.progress import progress
from layerknn.detector.assessment import Assessment
from layerknn.detector.evidence.gaussians import ClassGaussians
from layerknn.detector.guarantees import error_probability
from layerknn.detector.logit import MOST_VALIDATED
from layerknn.detector.model import EvidenceModel
from layerknn.detector.scorer import paper_features, paper_regression
from layerknn.evaluate.metrics import METRICS, Ranking
from layerknn.models.agreement import predictions_of
from layerknn.models.scores import favouring
from layerknn.repository import Repository

FOLDS = 5
# In plain letters, which every console can print.
DELTA = "Delta-KNN + RLog"
# These say nothing about a model that gives only a class.
OF_CONFIDENCE = (
    "softmax",
    "logit margin",
    "p-norm max-logit",
    "temperature scaling",
    "logits + class bias",
    "SM+DC+LU",
)
Split = tuple[np.ndarray, np.ndarray]
# A wider layer is hashed down to this many values, since its covariance would not fit in memory.
MAX_WIDTH = 2_048
_FITTED_AT_ONCE = 2**23
DELTA_K = 25
# The rivals that search compare every input with every row, so a larger repository is sampled.
MOST_ROWS = 100_000
_MOST_VALUES = 2**26
_BLOCK = 2**22
_LEAST_SQUARE = 1e-12


@dataclass(frozen=True, eq=False)
class LabelledPredictions:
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


def rival_outputs(outputs: Outputs, prediction: np.ndarray) -> Outputs:
    """The outputs that the baselines read, for the detector's `prediction`.

    All scores must judge the same predictions. Without a model those are the detector's own, so
    they are put just ahead in the logits of the rows.
    """
    if outputs.kind != NO_MODEL:
        return outputs
    return Outputs(favouring(outputs.log_probabilities, prediction), "logits")


def cross_validation(wrong: np.ndarray) -> list[Split]:
    """Five shuffled folds, with the errors spread evenly over them."""
    shuffled = np.random.default_rng(0).permutation(len(wrong))
    order = shuffled[np.argsort(wrong[shuffled], kind="stable")]
    scored = [order[fold::FOLDS] for fold in range(min(FOLDS, len(wrong)))]
    return [(np.setdiff1d(order, rows), rows) for rows in scored]


def softmax(trial: LabelledPredictions) -> np.ndarray:
    """1 − the model's confidence."""
    doubt = error_probability(np.exp(trial.outputs.log_probabilities), trial.outputs.prediction)
    # Equal confidences must tie, in whatever order their other classes were summed.
    digits, exponent = np.frexp(doubt)
    return np.ldexp(digits.round(10), exponent)


def logit_margin(trial: LabelledPredictions) -> np.ndarray:
    """The second largest logit less the largest."""
    second, first = np.partition(trial.outputs.log_probabilities, -2, axis=1)[:, -2:].T
    return second - first


def p_norm_max_logit(trial: LabelledPredictions) -> np.ndarray:
    """−max z / ‖z‖ₚ of the centred logits z, or softmax if better (Cattelan and Silva, 2024).

    As there, p is the best of 0 to 8 by AURC, and 0 means no division.
    """
    centred = (
        trial.outputs.log_probabilities - trial.outputs.log_probabilities.mean(axis=1)[:, None]
    )
    norms = [1, *(np.linalg.norm(centred, p, axis=1).clip(1e-30) for p in range(1, 9))]
    return _best_of(trial, [softmax(trial), *(-centred.max(axis=1) / norm for norm in norms)])


def delta_knn_with_margin(trial: LabelledPredictions, delta: np.ndarray) -> np.ndarray:
    """Δ-KNN plus the logit margin, in the best of ten proportions (Heng and Soh, 2025)."""
    delta, margin = (x / (x.std() or 1) for x in (delta, logit_margin(trial)))
    return _best_of(trial, [margin, *(delta + 2.0**power * margin for power in range(4, -5, -1))])


def _best_of(trial: LabelledPredictions, candidates: Sequence[np.ndarray]) -> np.ndarray:
    """The doubt with the lowest AURC on the rows to learn from, and of equals the first."""

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        rankings = (Ranking(doubt[known], trial.wrong[known]) for doubt in candidates)
        best = candidates[int(np.argmin([x.metrics(0)[METRICS.index("aurc")] for x in rankings]))]
        # Ranks, because another split may choose another candidate, which has another scale.
        return np.searchsorted(np.sort(best), best[scored])

    return trial.crossed(score)


def gaussian_probes(trial: LabelledPredictions) -> np.ndarray:
    """The detector's own weighing of each layer's class Gaussians, without any neighbour."""
    observation = Observation(
        trial.table, trial.outputs, np.arange(len(trial.labels)), trial.labels
    )

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        if len(rows := np.random.default_rng(0).permutation(trial.of_classes(known))) < FOLDS:
            return softmax(trial)[scored]
        model = EvidenceModel.fit_classes(observation[rows[:MOST_VALIDATED]], [ClassGaussians])[0]
        parts = model.by_block(observation[scored])
        return np.concatenate([error_probability(y, x.outputs.prediction) for _, x, y in parts])

    return trial.crossed(score)


def rescaled_logits(trial: LabelledPredictions, biased: bool) -> np.ndarray:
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


def credibility(trial: LabelledPredictions) -> np.ndarray:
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


def regression(trial: LabelledPredictions, features: np.ndarray) -> np.ndarray:
    """The probability of an error by the paper's logistic regression on `features`, (n, f)."""

    def score(known: np.ndarray, scored: np.ndarray) -> np.ndarray:
        weights, intercept = paper_regression(features[known], trial.wrong[known])
        return special.expit(features[scored] @ weights + intercept)

    return trial.crossed(score)


def of_parts(result: Assessment, wrong: np.ndarray) -> dict[str, tuple[np.ndarray, bool]]:
    """As `scores`, for labels with several parts: what the model's own outputs say of errors."""
    assert result._parts is not None
    worst = [np.abs(x["prediction"] - x["confidence"]).max(initial=0) for x in result._parts]
    sizes = np.fromiter(map(len, result._answers.prediction), float)
    doubts = np.column_stack([1 - result.confidence, worst])
    odds = special.logit(doubts.clip(1e-7, 0.999))
    features, joined = np.column_stack([odds, np.log1p(sizes), sizes == 0]), np.empty(len(wrong))
    for known, scored in cross_validation(wrong):
        weights, intercept = paper_regression(features[known], wrong[known])
        joined[scored] = special.expit(features[scored] @ weights + intercept)
    return {
        "softmax": (doubts[:, 0], True),
        "least sure part": (doubts[:, 1], False),
        "both + number of parts": (joined, True),
    }


def wanted_layers(repository: Repository, classes: int) -> list[str]:
    """The layers whose vectors `from_vectors` reads."""
    layers = mahalanobis_layer(repository, classes), repository._output_layer(classes)
    return [layer for layer in layers if layer is not None]


def from_vectors(repository: Repository, observation: Observation) -> dict[str, np.ndarray]:
    """The doubts that compare the last layer before the output with the stored rows'."""
    classes, prediction = observation.outputs.own.classes, observation.outputs.prediction
    layer, output = mahalanobis_layer(repository, classes), repository._output_layer(classes)
    queries = observation.vectors[layer]
    number = observation.table.layers.index(layer)
    normalised = observation.evidence["gaussian_distances"][:, number, 0]
    found = {
        "Mahalanobis": mahalanobis_distances(repository, layer, queries).min(axis=1),
        "normalised Mahalanobis": normalised,
        "relative Mahalanobis": normalised - observation.evidence["background"][:, number],
        "trust score": trust(repository, layer, queries, prediction),
    }
    # A layer of the right width need not be the output.
    if (
        output
        and output in observation.vectors
        and (predictions_of(observation.vectors[output]) == prediction).mean() > 0.99
    ):
        found[DELTA] = delta_knn(repository, layer, output, queries)
    return found


def scores(
    trial: LabelledPredictions, measured: Mapping[str, np.ndarray]
) -> dict[str, tuple[np.ndarray, bool]]:
    """Every baseline's doubt, and whether that is a probability. `measured` is `from_vectors`'s."""
    features, layers = paper_features(trial.table, trial.outputs), len(trial.table.layers)
    scorers: dict[str, tuple[Callable[[LabelledPredictions], np.ndarray], bool]] = {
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


def _measured(name: str, doubt: np.ndarray, trial: LabelledPredictions) -> np.ndarray:
    return delta_knn_with_margin(trial, doubt) if name == DELTA else doubt


def mahalanobis_layer(repository: Repository, classes: int) -> str:
    """The model's last stored layer before its output, or else the encoder's last."""
    layers = repository._own_layers or list(repository._widths)
    return layers[-2] if repository._output_layer(classes) else layers[-1]


def mahalanobis_distances(repository: Repository, layer: str, queries: np.ndarray) -> np.ndarray:
    """(x − μ)ᵀ Σ⁻¹ (x − μ) from each query to each stored class's mean, (n, stored classes)."""
    width = repository._widths[layer]
    narrow = min(width, MAX_WIDTH)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
    hashing = sparse.csr_array((signs, (np.arange(width), np.arange(width) % narrow)))

    known = np.flatnonzero(repository.labels != UNKNOWN)
    if not len(known):
        return np.zeros((len(queries), 1))
    _, classes, counts = np.unique(
        repository.labels[known], return_inverse=True, return_counts=True
    )
    means, scatter = np.zeros((len(counts), narrow)), np.zeros((narrow, narrow))
    # Sums about a stored row lose no digits on values such as 1000 ± 0.1.
    anchor = repository._vectors(layer, np.arange(1))
    step = max(1, _FITTED_AT_ONCE // width)
    with progress("Fitting Mahalanobis", len(known), "rows") as bar:
        for first in range(0, len(known), step):
            block = (repository._vectors(layer, known[first : first + step]) - anchor) @ hashing
            np.add.at(means, classes[first : first + step], block)
            scatter += block.T @ block
            bar.update(len(block))
    means /= counts[:, None]
    covariance = (scatter - means.T * counts @ means) / len(classes)

    variances, axes = linalg.eigh(covariance)
    # Dead units have no variance, and must not turn a tiny activation into an infinite distance.
    whitening = axes / np.sqrt(variances.clip(0) + 1e-6 * variances.mean().clip(1e-30))
    points, means = (queries - anchor) @ hashing @ whitening, means @ whitening
    return (points**2).sum(axis=1)[:, None] - 2 * points @ means.T + (means**2).sum(axis=1)


def trust(
    repository: Repository, layer: str, queries: np.ndarray, prediction: np.ndarray
) -> np.ndarray:
    """The distance to the predicted class over that to any other (Jiang and others, 2018).

    This is the reciprocal of their trust score, so it rises with doubt.
    """
    positions = _sample(repository, layer)
    positions = positions[np.argsort(repository.labels[positions], kind="stable")]
    classes, starts = np.unique(repository.labels[positions], return_index=True)
    points = repository._vectors(layer, positions)
    origin = points.mean(axis=0, dtype=np.float64).astype(np.float32)
    points -= origin
    unit = np.abs(points).max() or 1
    ratios = np.empty(len(queries))
    near = ((queries - origin) / unit).clip(-1e12, 1e12)
    for block, squares in _squared_distances(near, points / unit):
        nearest = np.minimum.reduceat(squares, starts, axis=1).clip(_LEAST_SQUARE)
        own = classes == prediction[block, None]
        predicted, other = (nearest.min(axis=1, where=x, initial=1e30) for x in (own, ~own))
        ratios[block] = np.sqrt(predicted, dtype=np.float64) / np.sqrt(other)
    return ratios


def delta_knn(repository: Repository, layer: str, output: str, queries: np.ndarray) -> np.ndarray:
    """How much nearer the rows that the model gets wrong are than the others (Heng and Soh, 2025).

    It is the difference of the mean log squared distances of unit vectors to the nearest 25 of
    each kind, and 0 if one kind is missing. The layer `output` holds the model's scores.
    """
    positions = _sample(repository, layer)
    blocks = np.array_split(positions, 1 + len(positions) * repository._widths[output] // _BLOCK)
    answers = np.concatenate([predictions_of(repository._vectors(output, x)) for x in blocks])
    right = answers == repository.labels[positions]
    doubt = np.zeros(len(queries))
    if right.all() or not right.any():
        return doubt
    for sign, chosen in (1, right), (-1, ~right):
        points, k = _unit(repository._vectors(layer, positions[chosen])), min(DELTA_K, chosen.sum())
        for block, squares in _squared_distances(_unit(queries), points):
            squares.partition(k - 1, axis=1)
            doubt[block] += sign * np.log(squares[:, :k].clip(_LEAST_SQUARE)).mean(axis=1)
    return doubt


def _sample(repository: Repository, layer: str) -> np.ndarray:
    most = min(MOST_ROWS, max(100, _MOST_VALUES // repository._widths[layer]))
    return np.sort(np.random.default_rng(0).permutation(len(repository))[:most])


def _unit(vectors: np.ndarray) -> np.ndarray:
    """A layer's squares may leave the range of float32, and a copy in float64 would be large."""
    lengths = np.sqrt(np.einsum("nw,nw->n", vectors, vectors, dtype=np.float64))
    return vectors / lengths.clip(1e-35).astype(np.float32)[:, None]


def _squared_distances(
    queries: np.ndarray, points: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    def extended(vectors: np.ndarray, order: int, factor: int) -> np.ndarray:
        ends = [np.square(vectors).sum(axis=1), np.ones(len(vectors))][::order]
        return np.column_stack([factor * vectors, *ends]).astype(np.float32)

    # |q − p|² = (−2q, |q|², 1) · (p, 1, |p|²), which is one matrix product.
    left, right = extended(queries, 1, -2), extended(points, -1, 1)
    step = max(1, _BLOCK // len(points))
    with progress("Searching for the rivals", len(queries)) as bar:
        for start in range(0, len(queries), step):
            block = slice(start, start + step)
            yield block, left[block] @ right.T
            bar.update(len(left[block]))
