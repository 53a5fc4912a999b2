"""Finds the training rows for which the other rows speak for another label."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import softmax

from layerknn.audit import cache, duplicates, opinions, tags
from layerknn.audit.duplicates import Yardstick, positions_in, sample_of
from layerknn.audit.opinions import LEAST_ROWS, Shapes, likeliest
from layerknn.core import parts
from layerknn.core.errors import ArgumentError
from layerknn.core.progress import progress
from layerknn.core.tasks import ENTITIES, MULTILABEL, task_of
from layerknn.detector.entities import places
from layerknn.repository import Repository, checked
from layerknn.search.options import SearchOptions

# Added to every share, so that a rival with a sliver of the support cannot condemn a label.
SMOOTHING = 0.005
FLAG_ABOVE = 0.95
RIVALS = 7
# The vote always keeps a part, since only it follows classes of any shape.
SAYS_OF_SHAPES = np.array([0, 0.25, 0.5, 0.75])
_BLOCK = 4_000
_KIND = "audit1"


def audit_labels(
    repo: Repository, *, device: str | None = None, approximate: bool = False
) -> pd.DataFrame:
    """Ranks the repository's rows by how likely their label is wrong, without retraining.

    Each row's nearest other rows vote with their labels, in every layer. Near neighbours count
    for more, and so do layers that sort the classes well. A group of copies counts once. The
    vote is joined with how well the row fits each class as a whole. The result is kept in the
    folder until its rows change.

    Args:
        repo: The training rows.
        device, approximate: As for `Repository.search`, which takes most of the time.

    Returns:
        Every row, most suspect first: `id`, `label`, `suggested_label` (the likeliest class),
        `suspicion` (from 0 to 1, and above 0.5 where another class is likelier than the label) and
        `flagged` (suspicion above 0.95). With several tags, both labels are lists of names. With
        entities, a row is a word: both are tags such as B-PER, and `text_id`, `start` and `end` say
        where the word is. The suspicion is no calibrated probability.

    Example:
        >>> import layerknn as lk
        >>> from sklearn.datasets import load_digits
        >>> x, y = load_digits(return_X_y=True)
        >>> y[0] = 7  # It is a 0.
        >>> repo = lk.Repository.create("run")
        >>> repo.add({"pixels": x[:300]}, y[:300])
        >>> lk.audit_labels(repo).loc[0, ["id", "label", "suggested_label"]].astype(int).tolist()
        [0, 7, 0]
    """
    repository = checked(repo)
    if len(repo) < 2:
        raise ArgumentError(
            f"An audit compares rows, but the repository has {len(repo)}. Add more."
        )
    search = SearchOptions(device=device, approximate=approximate)
    frame, classes = audit_rows(repository, np.arange(len(repository)), search), repository._classes
    if classes.task in (MULTILABEL, ENTITIES):
        for column in ("label", "suggested_label"):
            frame[column] = frame[column].map(task_of(repository._snapshot.row_classes).to_json)
    if classes.task == ENTITIES:
        frame["text_id"], frame["start"], frame["end"] = places(frame["id"].tolist())
    return frame


def audit_rows(
    repository: Repository,
    positions: np.ndarray,
    search: SearchOptions,
    groups: np.ndarray | None = None,
) -> pd.DataFrame:
    """`audit_labels` for the rows at `positions`. The other rows vote with their full weight.

    Copies share a number in `groups`. Without it they are found among the neighbours.
    """
    whole = len(positions) == len(repository)
    mode = search if whole else cache.at_hand(repository, _KIND)
    tagged, labels = repository._classes.task == MULTILABEL, repository.labels[positions]
    judge = tags.verdicts if tagged else partial(_verdicts, groups=groups)
    if mode is None or groups is not None:
        found = judge(repository, positions, search)
    else:
        everything = partial(judge, repository, np.arange(len(repository)), search)
        found = {
            x: y[positions] for x, y in cache.kept(repository, _KIND, mode, everything).items()
        }
    if tagged:
        labels = parts.from_matrix(repository._snapshot.tags_at(positions))
        found["suggested_label"] = parts.from_matrix(found["suggested_label"])
    frame = pd.DataFrame({"id": repository.ids[positions], "label": labels, **found})
    frame["flagged"] = frame["suspicion"] > FLAG_ABOVE
    return frame.sort_values("suspicion", ascending=False, kind="stable", ignore_index=True)


def _verdicts(
    repository: Repository, positions: np.ndarray, search: SearchOptions, groups: np.ndarray | None
) -> cache.Arrays:
    classes, labels, sizes = np.unique(repository.labels, return_inverse=True, return_counts=True)
    # Large blocks take memory, and pay only where each search reads many rows.
    step = min(_BLOCK, max(500, len(repository) // 20))
    blocks = np.array_split(positions, -(-len(positions) // step))
    k, sample = min(opinions.NEIGHBOURS, len(repository) - 1), sample_of(repository)
    table = repository._leave_one_out(k, sample, search)
    say, yardstick = (
        opinions.skills(table, repository.labels[sample]),
        Yardstick.of(table.distances, repository._origin.metric),
    )
    graphs, links = [], []
    with progress("Auditing", len(positions), "rows") as bar:
        for block in blocks:
            table = repository._leave_one_out(k, block, search)
            near = positions_in(repository, table)
            if groups is None:
                pairs = yardstick.pairs(
                    *(x[..., : duplicates.NEIGHBOURS] for x in (near, table.distances))
                )
                # The rows of a tiny class look like copies, and have only one another to vouch.
                first, second = labels[block[pairs.inputs]], labels[pairs.rows]
                counted = (first != second) | (sizes[first] >= LEAST_ROWS)
                inputs, partners = pairs.inputs[counted], pairs.rows[counted]
                links.append((block[inputs], partners))
                keys = np.arange(len(block))[:, None, None] * len(repository) + near
                copied = np.isin(keys, inputs * len(repository) + partners)
            else:
                copied = groups[near] == groups[block, None, None]
            graphs.append(opinions.graph(near, table.distances, say, copied, len(repository)))
            bar.update(len(block))
    if groups is None:
        groups = duplicates.linked_groups(
            len(repository), *map(np.concatenate, zip(*links, strict=True))
        )

    shapes = Shapes(repository, classes, say, groups)
    voted = opinions.count(graphs, blocks, labels, groups)
    each = [_contest(x, shapes.shares(b), labels[b]) for x, b in zip(voted, blocks, strict=True)]
    candidates, by_vote, by_shape = map(np.concatenate, zip(*each, strict=True))
    shapeless = shapes.shapeless[candidates]
    by_shape = np.where(shapeless | shapeless[:, :1], by_vote, by_shape)
    support = np.exp(_joined(by_vote, by_shape, len(classes)))
    best, rivals = support.argmax(axis=1), support[:, 1:]
    # An outvoted label is no less wrong for the support being split among several other classes.
    together = (rivals - SMOOTHING).clip(0).sum(axis=1) + SMOOTHING
    against = np.where(best > 0, together, rivals.max(axis=1))
    return {
        "suggested_label": classes[candidates[np.arange(len(best)), best]],
        "suspicion": against / (against + support[:, 0]),
    }


def _contest(voted: csr_array, shaped: csr_array, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's label and its strongest rivals, and their shares by the vote and by the shapes."""
    both = (voted + shaped).tocoo()
    rival = both.col != labels[both.row]
    owners, classes = both.row[rival], both.col[rival]
    order = np.lexsort((classes, -both.data[rival], owners))
    owners, classes = owners[order], classes[order]
    ranks = 1 + np.arange(len(owners)) - np.searchsorted(owners, owners)
    # A place that no rival takes repeats the label, with no share.
    candidates = np.repeat(labels[:, None], 1 + RIVALS, axis=1)
    candidates[owners[ranks <= RIVALS], ranks[ranks <= RIVALS]] = classes[ranks <= RIVALS]
    taken = (candidates != labels[:, None]) | (np.arange(1 + RIVALS) == 0)
    own = np.arange(len(labels))[:, None]
    return candidates, *(x[own, candidates].toarray() * taken for x in (voted, shaped))


def _joined(by_vote: np.ndarray, by_shape: np.ndarray, classes: int) -> np.ndarray:
    """The weighted mean of the two log shares that predicts the labels best."""
    vote, shape = np.log(by_vote + SMOOTHING), np.log(by_shape + SMOOTHING)
    some = slice(None, None, -(-len(vote) // 20_000))

    def of_labels(say: float) -> np.ndarray:
        return softmax((1 - say) * vote[some] + say * shape[some], axis=1)[:, 0]

    say = likeliest(SAYS_OF_SHAPES, of_labels, classes)
    return (1 - say) * vote + say * shape
