"""Tells copies of a row from its ordinary neighbours.

A copy is far nearer than the row's other neighbours are. How much nearer that has to be depends on
the data: among rows that vary in few dimensions, close pairs also arise by chance.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

NEIGHBOURS = 20
# A copy is at most this share of the way to the farthest of those neighbours.
MOST_RATIO = 0.6
# Rows that are spread evenly have a pair so close by chance at about this rate.
CHANCE = 1e-4
# In a crowd of copies every neighbour is near, and from a tiny class every other row is far. So
# the way to the farthest neighbour is held between these shares of the usual one.
LEAST_REACH, MOST_REACH = 0.25, 1.5


@dataclass(frozen=True)
class Copies:
    """Inputs that are copies of rows.

    Attributes:
        inputs, rows: Positions in the table and in the repository.
        distances: A weighted mean over the layers in which the row is a neighbour of the input.
    """

    inputs: np.ndarray
    rows: np.ndarray
    distances: np.ndarray


@dataclass(frozen=True)
class Yardstick:
    """What is usual in one repository.

    Attributes:
        reach: In each layer, the median distance to the farthest neighbour.
        weights: Each layer's say, in proportion to the dimensions in which its rows vary.
        ratio: The limit for a copy's distance over the reach, as a weighted mean of the layers.
        power: Turns a distance into a length. The cosine distance is half the square of one.
    """

    reach: np.ndarray
    weights: np.ndarray
    ratio: float
    power: float

    @classmethod
    def of(cls, distances: np.ndarray, metric: str) -> Self:
        """From the distances of a sample of rows to their nearest others, (n, layers, k)."""
        power = 0.5 if metric == "cosine" else 1
        distances = distances[:, :, :NEIGHBOURS].astype(np.float64).clip(0) ** power
        reach, dimensions = np.zeros((2, distances.shape[1]))
        for layer, near in enumerate(distances.swapaxes(0, 1)):
            if len(near := near[near[:, -1] > 1e-3 * near[:, -1].max(initial=0)]):
                reach[layer] = np.median(near[:, -1])
                # Within a radius r lie r^dimensions rows. Copies hardly move the median of that.
                shares = near[:, :-1] / near[:, -1:]
                shares = shares[(shares > 1e-3) & (shares < 1)]
                dimensions[layer] = -1 / np.log2(np.median(shares)) if len(shares) else 0
        dimensions = dimensions.clip(0, 50) + 1e-9
        ratio = (CHANCE / NEIGHBOURS) ** (1 / max(dimensions.max(), 1))
        return cls(reach, dimensions / dimensions.sum(), min(max(ratio, 1e-4), MOST_RATIO), power)

    def pairs(self, neighbours: np.ndarray, distances: np.ndarray) -> Copies:
        """Among some inputs' `neighbours`, which are positions of shape (n, layers, k)."""
        lengths = distances.clip(0) ** self.power
        reach = lengths[:, :, -1].clip(LEAST_REACH * self.reach, MOST_REACH * self.reach)[..., None]
        ratios = np.divide(lengths, reach, np.zeros(distances.shape), where=reach > 0)
        # A row that is not among a layer's neighbours has a ratio of 1 there.
        gains = ((1 - ratios.clip(max=1)) * self.weights[:, None]).ravel()
        size = int(neighbours.max(initial=0)) + 1
        keys = np.arange(len(neighbours))[:, None, None] * size + neighbours
        unique, inverse = np.unique(keys.ravel(), return_inverse=True)
        close = 1 - np.bincount(inverse, gains, len(unique)) <= self.ratio
        weights = np.broadcast_to(self.weights[:, None], distances.shape).ravel()
        means = np.bincount(inverse, weights * distances.ravel()) / np.bincount(inverse, weights)
        return Copies(unique[close] // size, unique[close] % size, means[close])


def groups(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` rows, which those share that are linked through pairs."""
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(links, directed=False)[1]
