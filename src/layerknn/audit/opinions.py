"""Two opinions on each training row's label.

Its nearest other rows vote on it. The shapes of whole classes, which are their Gaussians without
the row, judge it too.

A vote weighs the square of how much nearer the voter is than the farthest neighbour, so that a
class of a few rows can hold its own. A layer counts by how far its votes agree with the labels,
which silences those that say nothing about the classes. The recounts keep wrong labels from
supporting each other. A class of under `LEAST_ROWS` rows has no useful shape, and is left to the
vote.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.repository import Repository
from layerknn.search.geometry import (
    NO_CLASS,
    Gaussians,
    fit_gaussians,
    fitting_rows,
    gaussian_evidence,
    gaussians_by_layer,
)

NEIGHBOURS = 50
# Of a row's neighbours in all layers, only the heaviest vote. This holds memory to 2 kB a row.
VOTERS = 256
RECOUNTS = 2
# Copies that disagree on their label have this say together, beside 1 for all other neighbours.
SAY_OF_COPIES = 0.5
SAMPLE = 2_000
LEAST_ROWS = 5
# The shares of wrong labels that are tried, so that those labels do not flatten the estimates.
NOISES = np.array([0.003, 0.03, 0.1, 0.3])
_TEMPERATURES = np.geomspace(1 / 4, 1024, 25)
_BLOCK_VALUES = 2**17


def skills(table: NeighborTable, labels: np.ndarray) -> np.ndarray:
    """By how much each layer's neighbours agree with `labels` more often than chance, (layers,)."""
    agreement = (_closeness(table.distances) * (table.labels == labels[:, None, None])).sum(axis=2)
    chance = np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
    return (agreement.mean(axis=0) - chance).clip(min=1e-3)


def graph(
    neighbours: np.ndarray, distances: np.ndarray, say: np.ndarray, copied: np.ndarray, rows: int
) -> csr_array:
    """The weight of each stored row in each of n votes, (n, rows).

    Args:
        neighbours, distances: Positions and distances, (n, layers, k).
        say: Each layer's weight.
        copied: Which neighbours are copies of the row. They take no weight from the others.
    """
    count = len(neighbours)
    # The constant gives tied neighbours a say where there is nothing else to go by.
    shares = _closeness(np.where(copied, distances[..., -1:], distances)) + 1e-6
    weights = (shares * say[:, None]).reshape(count, -1)
    order = np.where(copied.reshape(count, -1), -np.inf, -weights)
    heaviest = np.argsort(order, axis=1, kind="stable")[:, :VOTERS]
    voters = np.take_along_axis(neighbours.reshape(count, -1), heaviest, axis=1)
    weights = np.take_along_axis(weights, heaviest, axis=1).astype(np.float32)
    places = np.indices(weights.shape, np.int32)[0].ravel(), voters.ravel().astype(np.int32)
    return csr_array((weights.ravel(), places), shape=(count, rows))


def count(
    graphs: Sequence[csr_array],
    blocks: Sequence[np.ndarray],
    labels: np.ndarray,
    groups: np.ndarray,
) -> list[csr_array]:
    """Each class's share of the votes, for each block of rows. A group of copies counts once.

    `labels` number the classes from 0 without gaps, and `groups` is shared by copies. The vote is
    counted again with less weight on the voters that were outvoted themselves.
    """
    total, classes = len(labels), labels.max() + 1
    for weights, block in zip(graphs, blocks, strict=True):
        _silence_copies(weights, block, labels, groups)
    # Large classes are damped a little, or they would outvote a rare class on its own ground.
    base = 1 / np.bincount(labels)[labels] ** 0.25 / np.bincount(groups)[groups]
    trust, shares = np.ones(total), []
    for _ in range(1 + RECOUNTS):
        ballots = csr_array((trust * base, (np.arange(total), labels)), shape=(total, classes))
        shares = [_as_shares(weights @ ballots) for weights in graphs]
        for block, share in zip(blocks, shares, strict=True):
            own = share[np.arange(len(block)), labels[block]]
            trust[block] = (own / share.max(axis=1).toarray().clip(1e-30)).clip(min=1e-3)
    return shares


def _silence_copies(
    weights: csr_array, block: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> None:
    """A copy with the same label is no second opinion, unless other copies contradict it."""
    owners = np.repeat(np.arange(len(block)), np.diff(weights.indptr))
    copied = groups[weights.indices] == groups[block][owners]
    differs = copied & (labels[weights.indices] != labels[block][owners])
    disputed = np.bincount(owners, differs, len(block)) > 0
    others = np.bincount(owners, weights.data * ~copied, len(block))
    each = np.where(others > 0, others, 1) * np.where(disputed, SAY_OF_COPIES, 1e-9)
    weights.data[copied] = each[owners[copied]]


def _as_shares(votes: csr_array) -> csr_array:
    votes.data /= np.repeat(votes.sum(axis=1), np.diff(votes.indptr)).clip(1e-300)
    return votes


def _closeness(distances: np.ndarray) -> np.ndarray:
    """(farthest − distance)² along the last axis, as shares. All 0 where every distance ties."""
    gaps = np.square(distances[..., -1:] - distances, dtype=np.float64)
    totals = gaps.sum(axis=-1, keepdims=True)
    return gaps / np.where(totals > 0, totals, 1)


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
        self, repository: Repository, classes: np.ndarray, say: np.ndarray, groups: np.ndarray
    ) -> None:
        self._repository, self._classes, self._say = repository, classes, say / say.sum()
        labels = np.searchsorted(classes, repository.labels)
        keys = groups.astype(np.int64) * len(classes) + labels
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        self._stand_ins = firsts[inverse]
        self.shapeless = (np.bincount(labels[firsts]) < LEAST_ROWS) | (classes == UNKNOWN)
        if len(firsts) == len(repository):
            fitted = gaussians_by_layer(repository._snapshot)
        else:
            counted = self._stand_ins == np.arange(len(repository))
            chosen = fitting_rows(np.where(counted, repository.labels, UNKNOWN))
            fitted = [
                Gaussians(chosen, **fit_gaussians(repository._snapshot, x, chosen))
                for x in repository._widths
            ]
        self._layers = dict(zip(repository._widths, fitted, strict=True))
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
            owners, _ = kept = np.nonzero((classes != NO_CLASS) & (shares > 1e-4))
            places = owners, np.searchsorted(self._classes, classes[kept])
            total += csr_array((shares[kept], places), shape=total.shape)
        return total

    def _scores(self, layer: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = -(-len(positions) * len(self._classes) // _BLOCK_VALUES)
        parts = [
            gaussian_evidence([self._layers[layer]], [self._repository._vectors(layer, x)], x)
            for x in np.array_split(positions, count)
        ]
        classes = np.concatenate([part["gaussian_classes"][:, 0] for part in parts])
        distances = np.concatenate([part["gaussian_distances"][:, 0] for part in parts])
        return classes, np.where(classes == NO_CLASS, -1e30, -distances / 2)

    def _temperature(self, layer: str, sample: np.ndarray) -> float:
        classes, scores = self._scores(layer, sample)
        own = classes == self._repository.labels[sample, None]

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
