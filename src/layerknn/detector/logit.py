"""A conditional logit with a ridge penalty, fitted by Newton's method.

Each input chooses one of m options. Option j has the score `offset[j] + features[j] · weights +
biases[class of j]`, and the scores' softmax gives the options' shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from scipy import linalg, sparse

from layerknn.core.progress import progress

FOLDS = 5
# The first leaves the temperature alone free.
_STRENGTHS = (1e12, 1_000, 100, 30, 10, 3, 1, 0.3, 0.1)
_USUAL_MARGIN = 5  # Between a model's leading logits.
MOST_VALIDATED = 10_000  # More inputs than this would hardly change the best strength.
_BLOCK = 2**19  # Feature values that are worked on at once, to stay in the cache.
_TOLERANCE = 0.01  # In nats, summed over all inputs.


@dataclass(frozen=True, eq=False)
class Choices:
    """The options of n inputs.

    Attributes:
        offsets: The scores when every parameter is 0, (n, m).
        features: float32 of shape (n, m, f).
        groups: Which bias each option has, (n, m).
    """

    offsets: np.ndarray
    features: np.ndarray
    groups: np.ndarray

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.offsets[rows], self.features[rows], self.groups[rows])

    def log_shares(self, parameters: np.ndarray) -> np.ndarray:
        """(n, m), for the f weights followed by the biases."""
        weights, biases = parameters[: self.features.shape[2]], parameters[self.features.shape[2] :]
        scores = self.offsets + np.einsum("nmf,f->nm", self.features, weights) + biases[self.groups]
        scores -= scores.max(axis=1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))

    def losses(self, parameters: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The negative log share of each input's chosen option, (n,)."""
        return -self.log_shares(parameters)[np.arange(len(chosen)), chosen]


def concatenate(parts: Sequence[Choices]) -> Choices:
    """The choices of successive batches of inputs, as one."""
    return Choices(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Choices)))


@dataclass(frozen=True, eq=False)
class Fitted:
    """The parameters, and each input's log shares by the fold that left it out, (n, m).

    The log shares are NaN for inputs that cross-validation did not use.
    """

    weights: np.ndarray
    biases: np.ndarray
    held_out: np.ndarray


def cross_validated(choices: Choices, chosen: np.ndarray, biases: int) -> Fitted:
    """The weights and the `biases` biases, under the penalty with the least held-out log loss.

    The first feature must be the offset itself, so that its weight is a temperature. That one is
    hardly penalised. The others are shrunk to 0 unless they do better on held-out inputs.
    """
    scales = np.append(_spreads(choices), np.ones(biases))

    def penalties(strength: float) -> np.ndarray:
        # Logits that lie close together, such as cosines, need a large weight to be calibrated.
        temperature = min(1, scales[0] / _USUAL_MARGIN) ** 2
        return np.append(temperature, strength * scales[1:] ** 2)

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
                fits[number] = fit(choices[known], chosen[known], penalties(strength), fits[number])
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
        parameters = fit(choices, chosen, penalties(strength), start)
        bar.update()
    return Fitted(parameters[:-biases], parameters[-biases:], held_out)


def _spreads(choices: Choices) -> np.ndarray:
    """Each feature's root mean square difference between the best option and the next two."""
    leading = np.argsort(-choices.offsets, axis=1)[:, :3, None]
    features = np.take_along_axis(choices.features, leading, axis=1)
    spreads = np.sqrt(np.square(features[:, 1:] - features[:, :1], dtype=float).mean(axis=(0, 1)))
    return np.where(spreads > 0, spreads, 1.0)


def fit(
    choices: Choices, chosen: np.ndarray, penalties: np.ndarray, start: np.ndarray | None = None
) -> np.ndarray:
    """The parameters θ that minimise the summed log loss plus ½ Σ penalty · θ²."""
    parameters = np.zeros(len(penalties)) if start is None else start
    rows = np.arange(len(chosen))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_shares = choices.log_shares(point)
        return penalties @ point**2 / 2 - log_shares[rows, chosen].sum(), log_shares

    value, log_shares = objective(parameters)
    for _ in range(50):
        gradient, hessian = _derivatives(choices, chosen, np.exp(log_shares), len(penalties))
        gradient += penalties * parameters
        # The relative term keeps the matrix positive definite despite float32 rounding.
        hessian[np.diag_indices_from(hessian)] += penalties + 1e-5 * hessian.diagonal()
        step = linalg.lu_solve(linalg.lu_factor(hessian), gradient)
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
    choices: Choices, chosen: np.ndarray, shares: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and Hessian of the summed log loss."""
    n, m, f = choices.features.shape
    gradient, hessian = np.zeros(size), np.zeros((size, size))
    step = max(1, _BLOCK // (m * f))
    for first in range(0, n, step):
        block = slice(first, first + step)
        p, features = shares[block].astype(np.float32), choices.features[block]
        centred = features - p[:, None] @ features
        gradient[:f] -= centred[np.arange(len(p)), chosen[block]].sum(axis=0, dtype=np.float64)
        # Most options have next to no share, and so add nothing to the curvature.
        live = p > 1e-7
        root = np.sqrt(p[live])
        scaled = centred[live] * root[:, None]
        hessian[:f, :f] += scaled.T @ scaled
        entries = (root, choices.groups[block][live], np.arange(len(root) + 1))
        hessian[f:, :f] += sparse.csc_array(entries, shape=(size - f, len(root))) @ scaled
    hessian[:f, f:] = hessian[f:, :f].T
    entries = (shares.ravel(), choices.groups.ravel(), np.arange(n + 1) * m)
    by_group = sparse.csr_array(entries, shape=(n, size - f))
    totals = by_group.sum(axis=0)
    gradient[f:] = totals - np.bincount(choices.groups[np.arange(n), chosen], minlength=size - f)
    hessian[f:, f:] = np.diag(totals) - (by_group.T @ by_group).toarray()
    return gradient, hessian
