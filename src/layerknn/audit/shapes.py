"""Judges each training row's label by the shapes of whole classes: their Gaussians without it."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from layerknn.core.classes import UNKNOWN
from layerknn.repository import Repository
from layerknn.search import gaussians, slots
from layerknn.search.gaussians import Gaussians

SAMPLE = 2_000
LEAST_ROWS = 5
# The shares of wrong labels that are tried, so that those labels do not flatten the estimates.
NOISES = np.array([0.003, 0.03, 0.1, 0.3])
_TEMPERATURES = np.geomspace(1 / 4, 1024, 25)
_BLOCK_VALUES = 2**17


class Shapes:
    """Each layer's Gaussians, at the temperature that fits a sample of the labels best.

    Copies with the same label count once: the first stands for them all.

    Args:
        classes: The labels that occur, in order.
        say: Each layer's weight.
        groups: A number for each row, which copies share.

    Attributes:
        shapeless: Which of `classes` have no Gaussian worth asking.
    """

    def __init__(
        self, rows: Repository, classes: np.ndarray, say: np.ndarray, groups: np.ndarray
    ) -> None:
        self._rows, self._classes, self._say = rows, classes, say / say.sum()
        labels = np.searchsorted(classes, rows.labels)
        keys = groups.astype(np.int64) * len(classes) + labels
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        self._stand_ins = firsts[inverse]
        self.shapeless = (np.bincount(labels[firsts]) < LEAST_ROWS) | (classes == UNKNOWN)
        if len(firsts) == len(rows):
            fitted = gaussians.of_every_layer(rows._snapshot)
        else:
            counted = self._stand_ins == np.arange(len(rows))
            chosen = gaussians.sample(np.where(counted, rows.labels, UNKNOWN))
            fitted = [
                Gaussians(chosen, **gaussians.fit(rows._snapshot, x, chosen)) for x in rows._widths
            ]
        self._layers = dict(zip(rows._widths, fitted, strict=True))
        sample = np.sort(np.random.default_rng(0).permutation(firsts)[:SAMPLE])
        self._temperatures = [self._temperature(layer, sample) for layer in self._layers]

    def shares(self, positions: np.ndarray) -> csr_array:
        """Each class's probability for these rows, as a weighted mean of the layers."""
        total = csr_array((len(positions), len(self._classes)))
        for layer, say, temperature in zip(
            self._layers, self._say, self._temperatures, strict=True
        ):
            classes, scores = self._scores(layer, self._stand_ins[positions])
            shares = say * softmax(scores / temperature, axis=1)
            owners, _ = kept = np.nonzero((classes != slots.EMPTY) & (shares > 1e-4))
            places = owners, np.searchsorted(self._classes, classes[kept])
            total += csr_array((shares[kept], places), shape=total.shape)
        return total

    def _scores(self, layer: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = -(-len(positions) * len(self._classes) // _BLOCK_VALUES)
        parts = [
            self._layers[layer].measure(self._rows._vectors(layer, block), block)
            for block in np.array_split(positions, count)
        ]
        classes = np.concatenate([part["gaussian_classes"] for part in parts])
        distances = np.concatenate([part["gaussian_distances"] for part in parts])
        return classes, np.where(classes == slots.EMPTY, -1e30, -distances / 2)

    def _temperature(self, layer: str, sample: np.ndarray) -> float:
        classes, scores = self._scores(layer, sample)
        own = classes == self._rows.labels[sample, None]

        def of_labels(temperature: float) -> np.ndarray:
            return (softmax(scores / temperature, axis=1) * own).sum(axis=1)

        return likeliest(_TEMPERATURES, of_labels, len(self._classes))


def likeliest(
    settings: np.ndarray, of_labels: Callable[[float], np.ndarray], classes: int
) -> float:
    """The first of `settings` under which the labels are most probable, if some are random."""
    noises = NOISES[:, None]
    fits = [np.log((1 - noises) * of_labels(x) + noises / classes).sum(1).max() for x in settings]
    return float(settings[np.argmax(np.round(fits, 3))])
