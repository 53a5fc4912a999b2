"""A conditional logit with a ridge penalty, fitted by Newton's method.

The evidence model chooses among classes with it. Logistic regression is the case of two options.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import scipy

from layerknn.core.observation import PerInput
from layerknn.core.progress import progress

_Value = TypeVar("_Value", float, np.ndarray)
FOLDS = 5
# The first leaves the temperature alone free.
_STRENGTHS = (1e12, 1_000, 100, 30, 10, 3, 1, 0.3, 0.1)
_USUAL_MARGIN = 5  # Between a model's leading logits.
_CACHED = 2**19  # Feature values that are worked on at once, to stay in the cache.
_TOLERANCE = 0.01  # In nats, summed over all inputs.
_FREE, _LEAST_SCALE = 0.1, 0.02


MOST_VALIDATED = 10_000  # More inputs than this would hardly change the best strength.


# More tags or words than this would hardly change a fit, so they are `thinned` to it.
MOST_THINNED = 60_000


@dataclass(frozen=True, eq=False)
class Choices(PerInput):
    """The options of n inputs, each of which chooses one of m.

    Option j has the score `offset[j] + features[j] · weights + biases[group of j]`, and the softmax
    of the scores gives the options' probabilities.

    Attributes:
        offsets: The scores when every parameter is 0, (n, m).
        features: float32 of shape (n, m, f).
        groups: Which bias each option has, (n, m).
    """

    offsets: np.ndarray
    features: np.ndarray
    groups: np.ndarray

    def log_shares(self, parameters: np.ndarray) -> np.ndarray:
        """Scores the options, (n, m), by the f weights followed by the biases."""
        weights, biases = parameters[: self.features.shape[2]], parameters[self.features.shape[2] :]
        scores = self.offsets + np.einsum("nmf,f->nm", self.features, weights) + biases[self.groups]
        scores -= scores.max(axis=1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def fit_logit(
    choices: Choices,
    chosen: np.ndarray,
    penalties: np.ndarray,
    start: np.ndarray | None = None,
    counts: np.ndarray | None = None,
) -> np.ndarray:
    """Finds the parameters θ that minimise the summed log loss plus ½ Σ penalty · θ².

    Each input counts once, or as often as `counts` says.
    """
    parameters = np.zeros(len(penalties)) if start is None else start
    rows, times = np.arange(len(chosen)), np.ones(len(chosen)) if counts is None else counts

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_shares = choices.log_shares(point)
        return penalties @ point**2 / 2 - times @ log_shares[rows, chosen], log_shares

    value, log_shares = objective(parameters)
    for _ in range(50):
        gradient, hessian = _derivatives(choices, chosen, np.exp(log_shares), times, len(penalties))
        gradient += penalties * parameters
        # The relative term keeps the matrix positive definite despite float32 rounding.
        hessian[np.diag_indices_from(hessian)] += penalties + 1e-5 * hessian.diagonal()
        step = scipy.linalg.lu_solve(scipy.linalg.lu_factor(hessian), gradient)
        expected_gain = gradient @ step / 2
        for length in 0.5 ** np.arange(30):
            trial, log_shares = objective(parameters - length * step)
            if trial <= value - length * expected_gain / 5:
                break
        else:
            break
        parameters, value = parameters - length * step, trial
        if expected_gain < _TOLERANCE:
            break
    return parameters


def _derivatives(
    choices: Choices, chosen: np.ndarray, shares: np.ndarray, times: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and Hessian of the summed log loss."""
    n, m, f = choices.features.shape
    gradient, hessian = np.zeros(size), np.zeros((size, size))
    step = max(1, _CACHED // (m * f))
    for first in range(0, n, step):
        block = slice(first, first + step)
        p, features = shares[block].astype(np.float32), choices.features[block]
        centred = features - p[:, None] @ features
        gradient[:f] -= times[block] @ centred[np.arange(len(p)), chosen[block]]
        # Most options have next to no share, and so add nothing to the curvature.
        live = p > 1e-7
        root = np.sqrt((p * times[block, None].astype(np.float32))[live])
        scaled = centred[live] * root[:, None]
        hessian[:f, :f] += scaled.T @ scaled
        entries = (root, choices.groups[block][live], np.arange(len(root) + 1))
        hessian[f:, :f] += scipy.sparse.csc_array(entries, shape=(size - f, len(root))) @ scaled
    hessian[:f, f:] = hessian[f:, :f].T
    entries = (shares.ravel(), choices.groups.ravel(), np.arange(n + 1) * m)
    by_group = scipy.sparse.csr_array(entries, shape=(n, size - f))
    totals = times @ by_group
    gradient[f:] = totals - np.bincount(choices.groups[np.arange(n), chosen], times, size - f)
    hessian[f:, f:] = np.diag(totals) - (by_group.T @ (by_group * times[:, None])).toarray()
    return gradient, hessian


@dataclass(frozen=True, eq=False)
class _Fit:
    """The parameters, and each input's log shares by the fold that left it out, (n, m).

    The log shares are NaN for inputs that cross-validation did not use.
    """

    weights: np.ndarray
    biases: np.ndarray
    held_out: np.ndarray


def cross_validated(choices: Choices, chosen: np.ndarray, biases: int) -> _Fit:
    """The weights and the `biases` biases, under the penalty with the least held-out log loss.

    The first feature must be the offset itself, so that its weight is a temperature. That one is
    hardly penalised. The others are shrunk to 0 unless they do better on held-out inputs.
    """
    scales = np.append(spreads_of(choices), np.ones(biases))

    # Shuffled, since data is often sorted by class.
    sample = np.random.default_rng(0).permutation(len(chosen))[:MOST_VALIDATED]
    folds = [sample[number::FOLDS] for number in range(FOLDS)]
    fits = [np.zeros(len(scales))] * FOLDS
    trials = []
    with progress("Fitting", FOLDS * len(_STRENGTHS) + 1, "fits") as bar:
        for strength in _STRENGTHS:
            held_out = np.full(choices.offsets.shape, np.nan)
            for number, rows in enumerate(folds):
                known = np.setdiff1d(sample, rows)
                # From the same fold's last fit, Newton's method needs two or three steps.
                fits[number] = fit_logit(
                    choices[known], chosen[known], ridge_penalties(scales, strength), fits[number]
                )
                held_out[rows] = choices[rows].log_shares(fits[number])
                bar.update()
            losses = -held_out[sample, chosen[sample]]
            trials.append((losses, strength, np.mean(fits, axis=0), held_out))
            if len(trials) > 2 and losses.sum() > trials[-2][0].sum():
                break
        losses, strength, start, held_out = min(trials, key=lambda trial: trial[0].sum())
        gains = trials[0][0] - losses
        if gains.mean() <= gains.std() / np.sqrt(len(gains)):  # Within one standard error.
            _, strength, start, held_out = trials[0]
        bar.total = FOLDS * len(trials) + 1
        parameters = fit_logit(choices, chosen, ridge_penalties(scales, strength), start)
        bar.update()
    return _Fit(parameters[:-biases], parameters[-biases:], held_out)


def ridge_penalties(scales: np.ndarray, strength: float) -> np.ndarray:
    # Logits that lie close together, such as cosines, need a large weight to be calibrated.
    temperature = min(1, scales[0] / _USUAL_MARGIN) ** 2
    return np.append(temperature, strength * scales[1:] ** 2)


def spreads_of(choices: Choices) -> np.ndarray:
    """Each feature's root mean square difference between the best option and the next two."""
    leading = np.argsort(-choices.offsets, axis=1)[:, :3, None]
    features = np.take_along_axis(choices.features, leading, axis=1)
    spreads = np.sqrt(np.square(features[:, 1:] - features[:, :1], dtype=float).mean(axis=(0, 1)))
    return np.where(spreads > 0, spreads, 1.0)


def logistic(
    features: np.ndarray,
    truth: np.ndarray,
    counts: np.ndarray,
    strength: float,
    groups: np.ndarray | None = None,
    biases: int = 0,
) -> np.ndarray:
    """The weights, the intercept and the `biases` of `groups` that correct the first feature.

    That is a log odds, and its own weight is hardly penalised.
    """
    count, width = features.shape
    if not counts.any():
        return np.zeros(width + 1 + biases)
    centre = np.average(features, axis=0, weights=counts)
    # A feature that hardly varies here must not get a large weight, since it may vary later.
    scale = features.std(axis=0) + _LEAST_SCALE
    standard = np.zeros((count, 2, width), np.float32)
    standard[:, 1] = (features - centre) / scale
    offsets, members = np.zeros((count, 2)), np.zeros((count, 2), int)
    offsets[:, 1], members[:, 1] = features[:, 0], 1 if groups is None else 1 + groups
    # The bias of the answer "no" serves as the intercept, with the other sign.
    penalties = np.full(width + 1 + max(biases, 1), strength)
    penalties[[0, width]] = _FREE
    choices = Choices(offsets, standard, members)
    found = fit_logit(choices, truth.astype(int), penalties, counts=counts)
    weights, own = found[:width] / scale, found[width + 1 :]
    intercept = (0 if biases else own[0]) - found[width] - weights @ centre
    return np.concatenate([weights, [intercept], own[:biases]])


def corrected_odds(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The log odds for `features` along a last axis, by the weights and intercept of `logistic`."""
    return features[..., 0] + np.einsum("...f,f->...", features, weights[:-1]) + weights[-1]


def thinned(interest: np.ndarray, most: float, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """About `most` positions, drawn by their `interest`, and for how many each one stands."""
    if len(interest) <= most:
        return np.arange(len(interest)), np.ones(len(interest))
    # Half of the draws are even, so that no position stands for very many.
    chances = (most / 2 * (interest / interest.sum() + 1 / len(interest))).clip(max=1)
    kept = np.flatnonzero(np.random.default_rng(seed).random(len(chances)) < chances)
    return kept, 1 / chances[kept]


def towards(old: _Value, new: _Value, step: float) -> _Value:
    """That `step` of the way from the `old` parameters to the `new` ones."""
    return old + step * (new - old)
