"""Mahalanobis distance to the nearest class mean, with one covariance for all classes."""

import numpy as np
from scipy import linalg, sparse

from layerknn.core.classes import UNKNOWN
from layerknn.core.progress import progress
from layerknn.repository import Repository

# A wider layer is hashed down to this many values, since its covariance would not fit in memory.
MAX_WIDTH = 2_048
_BLOCK = 2**23


def own_layers(rows: Repository) -> list[str]:
    """The layers of the model, and not of an encoder."""
    return [layer for layer in rows.layers if layer not in rows._encoded]


def output_layer(rows: Repository, classes: int) -> str | None:
    """The stored layer that, by its place and width, holds the model's outputs."""
    layers = own_layers(rows)
    return layers[-1] if len(layers) > 1 and rows._widths[layers[-1]] in (1, classes) else None


def mahalanobis_layer(rows: Repository, classes: int) -> str:
    """The model's last stored layer before its output, or else the encoder's last."""
    layers = own_layers(rows) or list(rows._widths)
    return layers[-2] if output_layer(rows, classes) else layers[-1]


def distances(rows: Repository, layer: str, queries: np.ndarray) -> np.ndarray:
    """(x − μ)ᵀ Σ⁻¹ (x − μ) from each query to each stored class's mean, (n, stored classes)."""
    width = rows._widths[layer]
    narrow = min(width, MAX_WIDTH)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
    hashing = sparse.csr_array((signs, (np.arange(width), np.arange(width) % narrow)))

    known = np.flatnonzero(rows.labels != UNKNOWN)
    if not len(known):
        return np.zeros((len(queries), 1))
    _, classes, counts = np.unique(rows.labels[known], return_inverse=True, return_counts=True)
    means, scatter = np.zeros((len(counts), narrow)), np.zeros((narrow, narrow))
    # Sums about a stored row lose no digits on values such as 1000 ± 0.1.
    anchor = rows._vectors(layer, np.arange(1))
    step = max(1, _BLOCK // width)
    with progress("Fitting Mahalanobis", len(known), "rows") as bar:
        for first in range(0, len(known), step):
            block = (rows._vectors(layer, known[first : first + step]) - anchor) @ hashing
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
