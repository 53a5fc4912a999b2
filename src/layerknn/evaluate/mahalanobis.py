"""Mahalanobis distance to the nearest class mean, with one covariance for all classes."""

import numpy as np
from scipy import linalg, sparse

from layerknn.rows import StoredRows

# A wider layer is hashed down to this many values, since its covariance would not fit in memory.
MAX_WIDTH = 2_048
_BLOCK = 2**23


def mahalanobis_layer(rows: StoredRows, classes: int) -> str:
    """The last stored layer before the model's output."""
    layers = list(rows.widths)
    ends_in_output = len(layers) > 1 and rows.widths[layers[-1]] in (1, classes)
    return layers[-2] if ends_in_output else layers[-1]


def distances(rows: StoredRows, layer: str, queries: np.ndarray) -> np.ndarray:
    """(x − μ)ᵀ Σ⁻¹ (x − μ) from each query to each stored class's mean, (n, stored classes)."""
    width = rows.widths[layer]
    narrow = min(width, MAX_WIDTH)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
    hashing = sparse.csr_array((signs, (np.arange(width), np.arange(width) % narrow)))

    _, classes, counts = np.unique(rows.labels, return_inverse=True, return_counts=True)
    means, scatter = np.zeros((len(counts), narrow)), np.zeros((narrow, narrow))
    # Sums about a stored row lose no digits on values such as 1000 ± 0.1.
    anchor = rows.vectors(layer, np.arange(1))
    step = max(1, _BLOCK // width)
    for first in range(0, len(classes), step):
        positions = np.arange(first, min(first + step, len(classes)))
        block = (rows.vectors(layer, positions) - anchor) @ hashing
        np.add.at(means, classes[positions], block)
        scatter += block.T @ block
    means /= counts[:, None]
    covariance = (scatter - means.T * counts @ means) / len(classes)

    variances, axes = linalg.eigh(covariance)
    # Dead units have no variance, and must not turn a tiny activation into an infinite distance.
    whitening = axes / np.sqrt(variances.clip(0) + 1e-6 * variances.mean().clip(1e-30))
    points, means = (queries - anchor) @ hashing @ whitening, means @ whitening
    return (points**2).sum(axis=1)[:, None] - 2 * points @ means.T + (means**2).sum(axis=1)
