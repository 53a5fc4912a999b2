"""Lets each training row's nearest other rows vote on its label."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from layerknn.core.neighbours import NeighborTable

NEIGHBOURS = 50
# Of a row's neighbours in all layers, only the heaviest vote. This holds memory to 2 kB a row.
VOTERS = 256
RECOUNTS = 2
# Copies that disagree on their label have this say together, beside 1 for all other neighbours.
SAY_OF_COPIES = 0.5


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
