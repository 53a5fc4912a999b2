"""The probability that an input belongs to none of the classes."""

import numpy as np

from layerknn.errors import ArgumentError
from layerknn.observation import Observation
from layerknn.table import NeighborTable
from layerknn.unknown import UNKNOWN

LEAST_KNOWN = 5


def known_part(seen: Observation) -> Observation:
    """The inputs of the model's classes, of which there must be a few."""
    if len(known := seen.known) < min(LEAST_KNOWN, len(seen)):
        raise ArgumentError(
            f"{len(seen) - len(known)} of these {len(seen)} samples are labelled UNKNOWN. Add "
            "samples of the model's own classes."
        )
    return known


def unknown_vote(table: NeighborTable) -> np.ndarray:
    """The share of the neighbours that are labelled UNKNOWN, the nearest counting most, (n,)."""
    weights = 1 / np.arange(1, table.k + 1) ** 2
    return ((table.labels == UNKNOWN) * weights).sum(axis=2).mean(axis=1) / weights.sum() * 0.999
