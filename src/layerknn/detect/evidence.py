"""The evidence model: the model's log-probabilities, corrected by each layer's neighbours.

A class's score is the model's log-probability, plus a weighted sum of features that say how closely
the class's training rows surround the input at each layer, plus a bias for the class. The weights
are shared by all classes, so every held-out input teaches them, right or wrong.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn.detect import logit, stored
from layerknn.detect.options import MOST, Options
from layerknn.detect.outputs import Outputs
from layerknn.table import NeighborTable

PER_LAYER = 4
# Beyond this many classes, the rarest share one bias: Newton's method is cubic in their number.
MOST_BIASES = 1_024
# In units. Without a bound, one layer would overrule everything for an input of unusual scale.
_WIDEST_GAP = 30
_BLOCK = 2**20


@dataclass(frozen=True, eq=False)
class EvidenceModel:
    """A conditional logit over the classes.

    Attributes:
        units: Each layer's usual gap between a neighbour's distance and the k-th's, (layers,).
        weights: Of the log-probability, then of each layer's features, (1 + 4 · layers,).
        biases: Of each class and, last, of "any other class", (classes + 1,).
    """

    units: np.ndarray
    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def fit(cls, table: NeighborTable, outputs: Outputs, labels: np.ndarray) -> Self:
        """Maximises the likelihood of the true classes, under a cross-validated ridge penalty."""
        units = _units(table.distances)
        parts, chosen = [], []
        for rows, options, choices in _blocks(table, outputs, units):
            parts.append(choices)
            chosen.append(np.take_along_axis(options.of_class, labels[rows, None], axis=1)[:, 0])
        choices = logit.concatenate(parts)
        del parts

        counts = np.append(np.bincount(labels, minlength=outputs.classes), len(labels))
        bias_of = np.argsort(-counts, kind="stable").argsort().clip(max=MOST_BIASES - 1)
        choices = replace(choices, groups=bias_of[choices.groups])
        weights, biases = logit.cross_validated(choices, np.concatenate(chosen), bias_of.max() + 1)
        return cls(units, weights, biases[bias_of])

    def shares(self, table: NeighborTable, outputs: Outputs) -> np.ndarray:
        """Each class's probability of being the true one, (n, classes)."""
        shares = np.empty_like(outputs.log_probabilities)
        parameters = np.append(self.weights, self.biases)
        for rows, options, choices in _blocks(table, outputs, self.units):
            log_shares = choices.log_shares(parameters)
            shares[rows] = options.class_shares(log_shares, outputs.log_probabilities[rows])
        return shares

    @classmethod
    def from_json(cls, content: dict[str, Any], layers: int, classes: int) -> Self:
        return cls(
            stored.numbers(content["units"], layers, least=1e-100),
            stored.numbers(content["weights"], 1 + PER_LAYER * layers),
            stored.numbers(content["biases"], classes + 1),
        )


def _units(distances: np.ndarray) -> np.ndarray:
    gaps = distances[:, :, -1] - distances.mean(axis=2, dtype=np.float64)
    # A median, which one far-off input cannot move. In a dead layer every gap is 0.
    return np.array([np.median(gap[gap > 0]) if (gap > 0).any() else 1.0 for gap in gaps.T])


def _blocks(
    table: NeighborTable, outputs: Outputs, units: np.ndarray
) -> Iterator[tuple[slice, Options, logit.Choices]]:
    """The options and their features, for a few rows at a time so that memory stays small."""
    step = max(1, _BLOCK // max(outputs.classes, len(units) * max(table.k, PER_LAYER * MOST)))
    for first in range(0, len(table), step):
        rows = slice(first, first + step)
        options = Options.choose(table.labels[rows], outputs.log_probabilities[rows])
        features = _features(table[rows], options, units)
        yield rows, options, logit.Choices(options.log_probabilities, features, options.classes)


def _features(table: NeighborTable, options: Options, units: np.ndarray) -> np.ndarray:
    """The log-probability and four features per layer: float32 of shape (n, m, 1 + 4 · layers).

    A neighbour's gap is how much nearer it is than the k-th, in `units`. For a class with v of the
    neighbours, whose largest gap is g and whose gaps sum to k · s, the features are ln(1 + g / 4),
    s, ln(1 + 50 s) and ln(1 + 2 v). All are 0 for a class without a neighbour.
    """
    (n, m), layers = options.classes.shape, len(units)
    rows = np.arange(n)[:, None, None]
    option = options.of_class[rows, table.labels]
    cells = ((rows * m + option) * layers + np.arange(layers)[:, None]).ravel()
    gaps = (table.distances[:, :, -1:] - table.distances) / units[:, None]
    np.minimum(gaps, _WIDEST_GAP, out=gaps)
    nearest = np.zeros(n * m * layers)
    np.maximum.at(nearest, cells, gaps.ravel())
    total = np.bincount(cells, gaps.ravel(), len(nearest)) / table.k
    votes = np.bincount(cells, minlength=len(nearest))
    per_layer = np.log1p(nearest / 4), total, np.log1p(50 * total), np.log1p(2 * votes)
    columns = [feature.reshape(n, m, layers) for feature in per_layer]
    features = np.concatenate(
        [options.log_probabilities[:, :, None], *columns], 2, dtype=np.float32
    )
    # A stray neighbour among the other classes is no evidence for all of them.
    features[:, MOST:, 1:] = 0
    return features
