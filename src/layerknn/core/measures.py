"""The paper's two measures: Decision Change and Layer Uncertainty."""

import numpy as np

from layerknn.core.neighbours import NeighborTable, checked


def votes(labels: np.ndarray) -> np.ndarray:
    """For each neighbour, how many of the k along the last axis share its label."""
    rows = labels.reshape(-1, labels.shape[-1])
    rows = rows - rows.min(initial=0)  # UNKNOWN is negative, and counts as one more class.
    keys = rows + np.arange(len(rows))[:, None] * (rows.max(initial=0) + 1)
    _, group, sizes = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    return sizes[group].reshape(labels.shape)


def dominant_class(table: NeighborTable) -> np.ndarray:
    """The most frequent label, (n, layers). Of tied classes, the one with the nearest neighbour."""
    first_winner = votes(table.labels).argmax(axis=2, keepdims=True)
    return np.take_along_axis(table.labels, first_winner, axis=2)[:, :, 0]


def decision_change(table: NeighborTable) -> np.ndarray:
    """Whether the neighbours' dominant class differs from the previous layer's.

    Returns booleans of shape (n, layers). The first column is false.
    """
    dominant = dominant_class(checked(table))
    return np.diff(dominant, axis=1, prepend=dominant[:, :1]) != 0


def layer_uncertainty(table: NeighborTable) -> np.ndarray:
    """The entropy of the neighbours' classes, −Σ p(c) ln p(c), in nats, of shape (n, layers)."""
    # A class with share p has p·k neighbours, so the mean of −ln p over neighbours is the entropy.
    # Sorting fixes the order of the sum, so that equal splits tie exactly.
    counts = np.sort(votes(checked(table).labels), axis=2)
    return np.log(table.k / counts).mean(axis=2)
