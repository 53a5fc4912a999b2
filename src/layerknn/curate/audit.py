"""Finds the training rows whose neighbours speak for another label."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from layerknn.backends.options import SearchOptions
from layerknn.errors import ArgumentError
from layerknn.progress import progress
from layerknn.repository import Repository, folder_of
from layerknn.rows import StoredRows
from layerknn.table import NeighborTable

NEIGHBOURS = 50
# Of a row's neighbours in all layers, only the heaviest vote. This holds memory to 2 kB a row.
VOTERS = 256
RECOUNTS = 2
# Added to both shares, so that a rival with a sliver of the vote cannot condemn a label.
SMOOTHING = 0.005
FLAG_ABOVE = 0.95
_BLOCK = 2_000
_SAMPLE = 500


def audit_labels(
    repo: Repository, *, device: str | None = None, approximate: bool = False
) -> pd.DataFrame:
    """Ranks the repository's rows by how likely their label is wrong, without retraining.

    Each row's nearest other rows vote with their labels, in every layer. Near neighbours count
    for more, and so do layers that sort the classes well. The vote is then counted again with
    less weight on the voters that were outvoted themselves.

    Args:
        repo: The training rows.
        device, approximate: As for `Repository.search`, which takes most of the time.

    Returns:
        Every row, most suspect first: `id`, `label`, `suggested_label` (the vote's winner),
        `suspicion` (the strongest other class's share of its and the label's votes) and
        `flagged` (suspicion above 0.95).
    """
    rows = folder_of(repo).rows
    if len(repo) < 2:
        raise ArgumentError(
            f"An audit compares rows, but the repository has {len(repo)}. Add more."
        )
    return audit_rows(rows, np.arange(len(rows)), {"device": device, "approximate": approximate})


def audit_rows(rows: StoredRows, positions: np.ndarray, search: SearchOptions) -> pd.DataFrame:
    """`audit_labels` for the rows at `positions`. The other rows vote with their full weight."""
    classes, labels, sizes = np.unique(rows.labels, return_inverse=True, return_counts=True)
    blocks = np.array_split(positions, -(-len(positions) // _BLOCK))
    k = min(NEIGHBOURS, len(rows) - 1)
    sample = np.random.default_rng(0).permutation(len(rows))[:_SAMPLE]
    skills = _skills(rows.leave_one_out(k, sample, search), rows.labels[sample])
    graphs = []
    with progress("Auditing", len(positions), "rows") as bar:
        for block in blocks:
            graphs.append(_graph(rows, rows.leave_one_out(k, block, search), skills))
            bar.update(len(block))

    trust = np.ones(len(rows))
    for _ in range(1 + RECOUNTS):
        # Large classes are damped a little, or they would outvote a rare class on its own ground.
        ballots = csr_array((trust / sizes[labels] ** 0.25, (np.arange(len(rows)), labels)))
        counts = [_count(g @ ballots, labels[b]) for g, b in zip(graphs, blocks, strict=True)]
        own, rival, rival_class = map(np.concatenate, zip(*counts, strict=True))
        trust[positions] = (own / np.maximum(own, rival)).clip(min=1e-3)

    suspicion = (rival + SMOOTHING) / (own + rival + 2 * SMOOTHING)
    frame = pd.DataFrame(
        {
            "id": rows.ids[positions],
            "label": rows.labels[positions],
            "suggested_label": classes[np.where(rival > own, rival_class, labels[positions])],
            "suspicion": suspicion,
            "flagged": suspicion > FLAG_ABOVE,
        }
    )
    return frame.sort_values("suspicion", ascending=False, kind="stable", ignore_index=True)


def _closeness(distances: np.ndarray) -> np.ndarray:
    """(farthest − distance)² along the last axis, as shares. All 0 where every distance ties."""
    gaps = np.square(distances[..., -1:] - distances, dtype=np.float64)
    totals = gaps.sum(axis=-1, keepdims=True)
    return gaps / np.where(totals > 0, totals, 1)


def _skills(table: NeighborTable, labels: np.ndarray) -> np.ndarray:
    """By how much each layer's neighbours agree with `labels` more often than chance, (layers,)."""
    agreement = (_closeness(table.distances) * (table.labels == labels[:, None, None])).sum(axis=2)
    chance = np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
    return (agreement.mean(axis=0) - chance).clip(min=1e-3)


def _graph(rows: StoredRows, table: NeighborTable, skills: np.ndarray) -> csr_array:
    """The weight of each stored row in each of the table's votes, (len(table), len(rows))."""
    # The constant gives tied neighbours a say where there is nothing else to go by.
    weights = ((_closeness(table.distances) + 1e-6) * skills[:, None]).reshape(len(table), -1)
    heaviest = np.argsort(-weights, axis=1, kind="stable")[:, :VOTERS]
    voters = np.take_along_axis(table.ids.reshape(weights.shape), heaviest, axis=1)
    weights = np.take_along_axis(weights, heaviest, axis=1).astype(np.float32)
    owners, columns = np.indices(weights.shape)[0].ravel(), rows.positions(voters.ravel())
    places = owners.astype(np.int32), columns.astype(np.int32)
    return csr_array((weights.ravel(), places), shape=(len(table), len(rows)))


def _count(votes: csr_array, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's share of the votes for its own label, for the best other class, and that class."""
    totals, own = votes.sum(axis=1), votes[np.arange(len(labels)), labels]
    votes.data[votes.indices == np.repeat(labels, np.diff(votes.indptr))] = 0
    return own / totals, votes.max(axis=1).toarray() / totals, votes.argmax(axis=1)
