"""Chooses the rows of a smaller repository, and copies them.

Every row is classified by a vote of the chosen rows among its neighbours:

    score(c) = Σ over layers of ½ ln(½ + the votes for class c),   p = softmax(score)

Rows are added greedily, those first that raise Σ ln p(label) most. In the last layer all rows vote,
chosen or not. It stands in for the model's outputs, which the detector has anyway, so the choice
goes to rows that tell what the outputs do not.

More than `BLOCK_ROWS` rows are condensed in blocks, so the time grows in proportion to their
number.
"""

from pathlib import Path

import numpy as np

from layerknn.core.errors import Error
from layerknn.core.progress import progress
from layerknn.search.kernels import cpu
from layerknn.search.kernels.compilation import kernel
from layerknn.search.kernels.metrics import POSITION
from layerknn.search.kernels.slabs import Slab
from layerknn.search.kernels.workers import Workers
from layerknn.store import folder as folders
from layerknn.store.manifest import Manifest
from layerknn.store.snapshot import Snapshot, latest
from layerknn.store.transaction import Transaction, transaction

BLOCK_ROWS = 2**16
"""More rows than this are dealt into blocks that are condensed apart, so the cost stays linear."""
_BLOCK_VALUES = 2**28
_VOTERS = 10
_MOST_CANDIDATES = 20
_RANDOM_SHARE = 0.1
_ROUNDS = 20
_PRIOR = 0.5
_WEIGHT = 0.5


def condense(state: Snapshot, folder: Path, count: int) -> None:
    """Fills a new folder with `count` rows and the same settings. After a failure there is none."""
    manifest = state.manifest
    folders.create(folder, Manifest(manifest.metric, manifest.class_names, finished=False))
    if len(empty := latest(folder)):
        raise Error(f"{folder} holds an unfinished build. Choose a new or empty folder.")
    try:
        with transaction(empty) as change:
            change.succeed(manifest)
            _copy(state, choose(state, count), change)
            change.finish_build()
    except BaseException:
        folders.discard(folder)
        raise


def choose(state: Snapshot, count: int) -> np.ndarray:
    """The sorted positions of `count` rows. The same rows give the same choice."""
    order = stratified(state.labels)[: _MOST_CANDIDATES * count]
    widths = state.manifest.layers
    blocks = -(-len(order) // min(BLOCK_ROWS, _BLOCK_VALUES // max(widths.values())))
    chosen = []
    with Workers(None) as workers, progress("Condensing", blocks * len(widths), "layers") as bar:
        for number in range(blocks):
            block, quota = order[number::blocks], len(range(number, count, blocks))
            # About `_VOTERS` of these neighbours will be chosen.
            k = min(_VOTERS * len(block) // quota, len(block) - 1)
            graph = np.empty((len(block), len(widths), k), np.int32)
            for index, layer in enumerate(widths):
                graph[:, index] = _neighbours(state, layer, block, k, workers)
                bar.update()
            chosen.append(block[_greedy(graph, state.labels[block], quota)])
    return np.sort(np.concatenate(chosen))


def stratified(labels: np.ndarray) -> np.ndarray:
    """A seeded random order that starts with one row of each class, and keeps their proportions."""
    order = np.random.default_rng(0).permutation(len(labels))
    _, sizes = np.unique(labels, return_counts=True)
    by_class = order[np.argsort(labels[order], kind="stable")]
    shares = np.concatenate([np.arange(size) / size for size in sizes])
    # Random ties keep rows that are dealt in turn from getting one class each.
    return by_class[np.lexsort((order, shares))]


def _neighbours(
    state: Snapshot, layer: str, block: np.ndarray, k: int, workers: Workers
) -> np.ndarray:
    """For each row of `block`, the `k` nearest others there, (rows, k)."""
    vectors = state.vectors(layer, block)
    index = cpu.index(Slab.of(layer, vectors), state.manifest.metric, workers)
    found = cpu.search([[index]], [vectors], k + 1, workers)[:, 0] & POSITION
    others = np.argsort(found == np.arange(len(block))[:, None], axis=1, kind="stable")[:, :k]
    return np.take_along_axis(found, others, axis=1)


def _greedy(graph: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """A mask of `count` rows. It starts from the first few, which hold every class."""
    random, (present, classes) = np.random.default_rng(0), np.unique(labels, return_inverse=True)
    chosen = np.arange(len(labels)) < min(max(len(present), _RANDOM_SHARE * count), count)
    votes = np.linspace(1.5, 0.25, graph.shape[2])  # Nearer neighbours count for more.
    for rounds in range(_ROUNDS, 0, -1):
        gains = _gains(graph, votes, classes, len(present), chosen)
        # Like rows have like gains. Half of them sit each round out, so that not all come at once.
        resting = random.random(len(labels)) < 0.5
        chosen[np.lexsort((-gains, resting, chosen))[: (count - chosen.sum()) // rounds]] = True
    return chosen


@kernel
def _gains(
    graph: np.ndarray, votes: np.ndarray, labels: np.ndarray, classes: int, chosen: np.ndarray
) -> np.ndarray:
    """What choosing each row would add to Σ ln p(label), to first order in the scores."""
    rows, layers, k = graph.shape
    voting = max(layers - 1, 1)
    gains, tally = np.zeros(rows), np.empty((layers, k * layers + 1))
    # A row's own class and its neighbours' get slots, so that the work is the same for any number.
    slot, owner = np.zeros(classes, np.int64), np.full(classes, -1)
    for row in range(rows):
        slot[labels[row]], owner[labels[row]], used = 0, row, 1
        tally[:, 0] = _PRIOR
        for layer in range(layers):
            for rank in range(k):
                other = graph[row, layer, rank]
                label = labels[other]
                if owner[label] != row:
                    slot[label], owner[label] = used, row
                    tally[:, used] = _PRIOR
                    used += 1
                tally[layer, slot[label]] += votes[rank] * (chosen[other] or layer == voting)
        scores = np.zeros(used)
        for layer in range(layers):
            for place in range(used):
                scores[place] += _WEIGHT * np.log(tally[layer, place] / _PRIOR)
        top = scores.max()
        shares = np.exp(scores - top)
        residuals = -shares / (shares.sum() + (classes - used) * np.exp(-top))
        residuals[0] += 1
        for layer in range(voting):
            for place in range(used):
                tally[layer, place] = residuals[place] * np.log1p(1 / tally[layer, place])
            for rank in range(k):
                other = graph[row, layer, rank]
                gains[other] += votes[rank] * tally[layer, slot[labels[other]]]
    return gains


def _copy(state: Snapshot, positions: np.ndarray, change: Transaction) -> None:
    """Appends the rows at the sorted `positions`."""
    indices, rows = state.locate(positions)
    state.check_sizes()
    with progress("Copying", len(positions), "rows") as bar:
        for index in np.unique(indices):
            for piece in state.shards[index].pieces(rows[indices == index]):
                layers = dict(zip(state.manifest.layers, piece.layers, strict=True))
                change.append(layers, piece.labels, piece.ids, piece.previews)
                bar.update(len(piece.labels))
