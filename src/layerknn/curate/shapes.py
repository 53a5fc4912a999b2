"""Judges each training row's label by the shapes of whole classes: their Gaussians without it."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from layerknn.geometry import gaussians, slots
from layerknn.rows import StoredRows

SAMPLE = 2_000
# The shares of wrong labels that are tried, so that those labels do not flatten the estimates.
NOISES = np.array([0.003, 0.03, 0.1, 0.3])
_TEMPERATURES = np.geomspace(1 / 4, 1024, 25)


class Shapes:
    """Each layer's Gaussians, at the temperature that fits a sample of the labels best.

    Args:
        classes: The labels that occur, in order.
        say: Each layer's weight.
    """

    def __init__(self, rows: StoredRows, classes: np.ndarray, say: np.ndarray) -> None:
        self._rows, self._classes, self._say = rows, classes, say / say.sum()
        self._layers = dict(zip(rows.widths, gaussians.of_every_layer(rows.state), strict=True))
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:SAMPLE])
        self._temperatures = [self._temperature(layer, sample) for layer in self._layers]

    def shares(self, positions: np.ndarray) -> csr_array:
        """Each class's probability for these rows, as a weighted mean of the layers."""
        total = csr_array((len(positions), len(self._classes)))
        for layer, say, temperature in zip(
            self._layers, self._say, self._temperatures, strict=True
        ):
            classes, scores = self._scores(layer, positions)
            shares = say * softmax(scores / temperature, axis=1)
            owners, _ = kept = np.nonzero((classes != slots.EMPTY) & (shares > 1e-4))
            places = owners, np.searchsorted(self._classes, classes[kept])
            total += csr_array((shares[kept], places), shape=total.shape)
        return total

    def _scores(self, layer: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self._layers[layer].measure(self._rows.vectors(layer, positions), positions)
        classes = found["gaussian_classes"]
        return classes, np.where(classes == slots.EMPTY, -1e30, -found["gaussian_distances"] / 2)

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
