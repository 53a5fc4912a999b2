"""Chooses the rows of a smaller repository, and copies them."""

import numpy as np

from layerknn.progress import progress
from layerknn.store.snapshot import Snapshot
from layerknn.store.transaction import Transaction


def choose(state: Snapshot, count: int) -> np.ndarray:
    """The sorted positions of `count` random rows, with each class in its proportion."""
    order = np.random.default_rng(0).permutation(len(state))
    _, classes, sizes = np.unique(state.labels[order], return_inverse=True, return_counts=True)
    ranks = np.empty(len(order))
    ranks[np.argsort(classes, kind="stable")] = np.concatenate([np.arange(n) / n for n in sizes])
    return np.sort(order[np.argsort(ranks, kind="stable")[:count]])


def copy(state: Snapshot, positions: np.ndarray, change: Transaction) -> None:
    """Appends the rows at the sorted `positions`."""
    indices, rows = state.locate(positions)
    state.check_sizes()
    with progress("Copying", len(positions), "rows") as bar:
        for index in np.unique(indices):
            # A copy gets a new checksum, which would hide damage to the original for good.
            state.shards[index].verify()
            for piece in state.shards[index].pieces(rows[indices == index]):
                layers = dict(zip(state.manifest.layers, piece.layers, strict=True))
                change.append(layers, piece.labels, piece.ids, piece.previews)
                bar.update(len(piece.labels))
