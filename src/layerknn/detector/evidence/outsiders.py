"""The probability that an input belongs to none of the classes."""

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation

LEAST_KNOWN = 5
_MOST_VOTE = 0.99


def known_part(seen: Observation) -> Observation:
    """The inputs of the model's classes, of which there must be a few."""
    if len(known := seen.known) < min(LEAST_KNOWN, len(seen)):
        raise ArgumentError(
            f"{len(seen) - len(known)} of these {len(seen)} samples are labelled UNKNOWN. Add "
            "samples of the model's own classes."
        )
    return known


def unknown_vote(table: NeighborTable, skills: np.ndarray | None = None) -> np.ndarray:
    """The share of the neighbours that are labelled UNKNOWN, from 0 to 0.99, (n,).

    A neighbour counts with the square of how much nearer it is than the k-th, and a layer with its
    entry of `skills`.
    """
    if not (unknown := table.labels == UNKNOWN).any():
        return np.zeros(len(table))
    gaps = np.square(table.distances[:, :, -1:] - table.distances, dtype=np.float64)
    gaps += ~gaps.any(axis=2, keepdims=True)  # Where all are equally far, all count alike.
    shares = (gaps * unknown).sum(axis=2) / gaps.sum(axis=2)
    return _MOST_VOTE * np.average(shares, axis=1, weights=skills)


def unknown_share(vote: np.ndarray) -> np.ndarray:
    """The probability of UNKNOWN by the vote alone: 1% at a twentieth, and a half at a third."""
    odds = np.square(2 * vote / (1 - vote))
    return odds / (1 + odds)
