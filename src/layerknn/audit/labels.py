"""Finds the training rows for which the other rows speak for another label.

A row's class gets two opinions. Its nearest other rows vote on it. The shapes of whole classes,
which are their Gaussians without the row, judge it too.

A vote weighs the square of how much nearer the voter is than the farthest neighbour, so that a
class of a few rows can hold its own. A layer counts by how far its votes agree with the labels,
which silences those that say nothing about the classes. The recounts keep wrong labels from
supporting each other. A class of under `LEAST_ROWS` rows has no useful shape, and is left to the
vote.

With several tags, what the other rows say about each goes into one logistic regression, which is
shared by the tags and is too small to learn any single label. A row is suspect if a label that
differs from its own in one tag would be likelier.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import expit, logit, logsumexp, softmax

from layerknn.audit import cache, duplicates
from layerknn.audit.duplicates import UsualDistances, positions_in, sample_of
from layerknn.core import parts
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.progress import progress
from layerknn.core.tasks import ENTITIES, MULTILABEL, task_of
from layerknn.detector.examples import places
from layerknn.detector.logit import MOST_THINNED, logistic, thinned
from layerknn.detector.multilabel import OF_LAYER, row_features
from layerknn.repository import Repository, checked
from layerknn.search.directions import fitting_rows
from layerknn.search.gaussians import Gaussians, fit_gaussians, gaussians_by_layer
from layerknn.search.geometry import NO_CLASS, gaussian_evidence
from layerknn.search.options import SearchOptions

# Added to every share, so that a rival with a sliver of the support cannot condemn a label.
SMOOTHING = 0.005
FLAG_ABOVE = 0.95
RIVALS = 7
# The vote always keeps a part, since only it follows classes of any shape.
SAYS_OF_SHAPES = np.array([0, 0.25, 0.5, 0.75])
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
_TAG_STRENGTH = 3.0
_TAG_BLOCK_VALUES = 2**23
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
    judge = _tag_verdicts if tagged else partial(_verdicts, groups=groups)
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
    k, sample = min(NEIGHBOURS, len(repository) - 1), sample_of(repository)
    table = repository._leave_one_out(k, sample, search)
    say = _skills(table, repository.labels[sample])
    usual = UsualDistances.of(table.distances, repository._origin.metric)
    graphs, links = [], []
    with progress("Auditing", len(positions), "rows") as bar:
        for block in blocks:
            table = repository._leave_one_out(k, block, search)
            near = positions_in(repository, table)
            if groups is None:
                pairs = usual.pairs(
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
            graphs.append(_vote_weights(near, table.distances, say, copied, len(repository)))
            bar.update(len(block))
    if groups is None:
        groups = duplicates.linked_groups(
            len(repository), *map(np.concatenate, zip(*links, strict=True))
        )

    shapes = Shapes(repository, classes, say, groups)
    voted = _vote_shares(graphs, blocks, labels, groups)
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

    say = _likeliest(SAYS_OF_SHAPES, of_labels, classes)
    return (1 - say) * vote + say * shape


def _skills(table: NeighborTable, labels: np.ndarray) -> np.ndarray:
    """By how much each layer's neighbours agree with `labels` more often than chance, (layers,)."""
    agreement = (_closeness(table.distances) * (table.labels == labels[:, None, None])).sum(axis=2)
    chance = np.square(np.unique(labels, return_counts=True)[1] / len(labels)).sum()
    return (agreement.mean(axis=0) - chance).clip(min=1e-3)


def _vote_weights(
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


def _vote_shares(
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

        return _likeliest(_TEMPERATURES, of_labels, len(self._classes))


def _likeliest(
    settings: np.ndarray, of_labels: Callable[[float], np.ndarray], classes: int
) -> float:
    """The first of `settings` under which the labels are most probable, if some are random."""
    noises = NOISES[:, None]
    fits = [np.log((1 - noises) * of_labels(x) + noises / classes).sum(1).max() for x in settings]
    return float(settings[np.argmax(np.round(fits, 3))])


def _tag_verdicts(
    repository: Repository, positions: np.ndarray, search: SearchOptions
) -> cache.Arrays:
    """The `suspicion` of these rows, and their `suggested_label` as booleans, (n, classes)."""
    state, count = repository._snapshot, repository._classes.count
    sample = sample_of(repository)
    usual = (state.tags_at(sample).sum(axis=0) + 0.5) / (len(sample) + 1)

    def blocks(rows: np.ndarray) -> list[np.ndarray]:
        values = len(rows) * count * OF_LAYER * len(repository.layers)
        return np.array_split(rows, min(-(-values // _TAG_BLOCK_VALUES), len(rows)))

    def features(rows: np.ndarray) -> np.ndarray:
        """The first is the log odds of the tag among all rows."""
        table = repository._leave_one_out(1, rows, search, evidence=True)
        prior = np.broadcast_to(logit(usual)[:, None], (len(rows), count, 1))
        return np.concatenate([prior, *row_features(table)], axis=2, dtype=np.float32)

    pairs = []
    for rows in blocks(sample):
        given = state.tags_at(rows)
        most = MOST_THINNED * len(rows) / len(sample)
        kept, times = thinned((given + usual).ravel(), most)
        pairs.append((features(rows).reshape(given.size, -1)[kept], given.ravel()[kept], times))
    seen, truth, times = map(np.concatenate, zip(*pairs, strict=True))
    weights = logistic(seen, truth, times, _TAG_STRENGTH)

    suggested, suspicion = [], []
    with progress("Auditing", len(positions), "rows") as bar:
        for rows in blocks(positions):
            found, given = features(rows), state.tags_at(rows)
            odds = found[:, :, 0] + found @ weights[:-1] + weights[-1]
            # People add a tag by mistake as often as they forget one, but there are more to add.
            against = np.where(given, np.log(usual / usual.sum()) - odds, odds)
            against -= ~given * np.log1p(given.sum(axis=1, keepdims=True))
            suggested.append(given ^ (against > 0))
            suspicion.append(expit(logsumexp(against, axis=1)))
            bar.update(len(rows))
    return {"suggested_label": np.concatenate(suggested), "suspicion": np.concatenate(suspicion)}
