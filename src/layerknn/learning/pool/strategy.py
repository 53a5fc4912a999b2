"""How to finish a pool with the least work, and which inputs teach most."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from layerknn.detector import repeats
from layerknn.learning.pool import proof

# An input is judged together with so many neighbours, whose weights fall with the cosine.
_NEIGHBOURS, _SHARPNESS, _LEAST_SUPPORT = 10, 20, 0.02
# For each input to choose, so many are judged with their neighbours, and so many are clustered.
_JUDGED, _CLUSTERED = 15, 2
_BLOCK = 512


@dataclass(frozen=True)
class Plan:
    """People take over the `picks` most doubtful inputs, and then answer `draws` for the proof."""

    picks: int
    draws: int
    boldness: float

    @property
    def work(self) -> int:
        return self.picks + self.draws


def cheapest(doubts: np.ndarray, count: int, spare: int, lacking: float) -> Plan:
    """Takes the arguments of `proof.effort`, with the doubts in any order."""
    ordered, plans = np.sort(doubts), []
    for picks in {0, *np.geomspace(1, max(count, 1), 60).astype(int).tolist(), count}:
        if picks <= count:
            left = ordered[: math.ceil(len(ordered) * (1 - picks / max(count, 1)))]
            draws, boldness = proof.effort(left, count - picks, spare, lacking)
            plans.append(Plan(picks, math.ceil(draws), boldness))
    return min(plans, key=lambda plan: (plan.work, -plan.picks))


def typical(directions: np.ndarray, count: int) -> np.ndarray:
    """`count` of these unit vectors, each in the middle of one cluster of them."""
    order = np.argsort(_copies(directions), kind="stable")
    if count >= len(directions):
        return order
    clusters = _clustered(directions, count)
    gaps = np.linalg.norm(directions - clusters.cluster_centers_[clusters.labels_], axis=1)
    nearest = np.argsort(gaps, kind="stable")
    return _one_of_each(nearest, clusters.labels_[nearest], order, count)


def instructive(
    directions: np.ndarray, shares: np.ndarray, known: np.ndarray, labels: np.ndarray, count: int
) -> np.ndarray:
    """The `count` inputs whose answers would teach most. `known` are labelled directions.

    Those are the ones between two classes, where their neighbours are so too. An answer about an
    input that is merely odd would mend that one label alone.
    """
    judged = np.argsort(_margins(shares), kind="stable")[: _JUDGED * count]
    points = np.concatenate([directions, known])
    beliefs = np.zeros((len(points), shares.shape[1]), np.float32)
    beliefs[: len(shares)] = shares
    beliefs[len(shares) + np.arange(len(labels)), np.where(labels < 0, -1, labels)] = 1
    margins, k = [], min(_NEIGHBOURS, len(points) - 1)
    for rows in np.split(judged, range(_BLOCK, len(judged), _BLOCK)):
        cosines = directions[rows] @ points.T
        cosines[np.arange(len(rows)), rows] = -np.inf
        nearest = np.argpartition(cosines, -k)[:, -k:]
        weights = scipy.special.softmax(_SHARPNESS * np.take_along_axis(cosines, nearest, 1), 1)
        joint = shares[rows] * (np.einsum("nk,nkc->nc", weights, beliefs[nearest]) + _LEAST_SUPPORT)
        margins.append(_margins(joint / joint.sum(axis=1, keepdims=True)))
    order = judged[np.argsort(np.concatenate(margins), kind="stable")]
    order = order[np.argsort(_copies(directions[order]), kind="stable")][: _CLUSTERED * count]
    if count >= len(order):
        return order
    return _one_of_each(order, _clustered(directions[order], count).labels_, order, count)


def _margins(shares: np.ndarray) -> np.ndarray:
    second, first = np.partition(shares, -2, axis=1)[:, -2:].T
    return first - second


def _copies(directions: np.ndarray) -> np.ndarray:
    """How many copies of each come before it. One answer teaches as much as several would."""
    return repeats.ranks(repeats.inputs_by(repeats.projected(directions)))


def _clustered(directions: np.ndarray, count: int) -> Any:
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # Copies may leave fewer clusters than were asked for.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(count, n_init=1, max_iter=20, random_state=0).fit(directions)


def _one_of_each(
    rows: np.ndarray, clusters: np.ndarray, more: np.ndarray, count: int
) -> np.ndarray:
    """The first of `rows` in each cluster, and as many of `more` as it takes to have `count`."""
    first = rows[np.unique(clusters, return_index=True)[1]]
    return np.append(first, more[~np.isin(more, first)])[:count]
