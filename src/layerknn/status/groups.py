"""Groups of similar unfamiliar inputs, in which a new class shows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.neighbours import at_unit_length
from layerknn.core.observation import Observation
from layerknn.data.previews import is_text, read
from layerknn.detector.assessment import Assessment
from layerknn.detector.drift_reference import KINDS, UNFAMILIAR, DriftReference, unfamiliar
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.repository import Repository
from layerknn.status.account import BudgetEvidence
from layerknn.status.drift import reference_of
from layerknn.status.history import History
from layerknn.status.rates import Verdicts

if TYPE_CHECKING:
    import pandas as pd

# Grouping takes the square of their number, so no more unfamiliar inputs than this are grouped.
MOST_INPUTS = 1_000
MOST_GROUPS, LEAST_SIZE, EXAMPLES = 10, 5, 8
# The stored rows that show how alike the members of a class are.
SAMPLE = 600
# A group may be looser than a known class by this part of the way to two different classes.
LOOSENESS = 0.4
LOOSEST = 0.7
_MOST_VALUES = 2_048
_READ_AT_ONCE = 100


@dataclass(frozen=True, eq=False)
class Group:
    """`members` are positions among the unfamiliar inputs, the most typical first."""

    members: np.ndarray
    prediction: int
    expected: float


def layers_of(repository: Repository) -> list[str]:
    """Those in which inputs are compared: an encoder's, or the last before the model's output."""
    classes = repository._classes
    output = repository._output_layer(len(classes.columns) if classes.columns else classes.count)
    return repository._encoded or [x for x in repository.layers if x != output][-2:]


def compared(vectors: np.ndarray, parts: Mapping[str, np.ndarray]) -> np.ndarray:
    """The inputs' `narrowed` vectors. A text whose rows are words has its strangest word's."""
    if "distances" not in parts:
        return narrowed(vectors)
    strangest = (
        words[near[:, :, 0].sum(axis=1).argmax()] if len(words) else words.sum(axis=0)
        for words, near in zip(vectors, parts["distances"], strict=True)
    )
    return narrowed(np.array([*strangest]))


def narrowed(vectors: np.ndarray) -> np.ndarray:
    """A seeded random choice of the values of a very wide layer."""
    width = vectors.shape[1]
    if width <= _MOST_VALUES:
        return vectors
    return vectors[:, np.random.default_rng(0).choice(width, _MOST_VALUES, replace=False)]


def find(
    repository: Repository,
    vectors: Mapping[str, np.ndarray],
    prediction: np.ndarray,
    among: float,
    reference: DriftReference,
    drifted: bool,
) -> list[Group]:
    """Joins unfamiliar inputs while they are about as alike as the members of a known class.

    Some usual inputs are always unfamiliar. So a group must be larger than is usual `among` so
    many inputs, and clearly so unless they have `drifted`. `vectors` are `compared` ones.
    """
    if len(prediction) < LEAST_SIZE:
        return []
    from scipy.cluster import hierarchy

    sample = np.sort(np.random.default_rng(0).permutation(len(repository))[:SAMPLE])
    stored = {layer: narrowed(repository._vectors(layer, sample)) for layer in vectors}
    centres = {layer: values.mean(axis=0) for layer, values in stored.items()}
    apart = _distances(vectors, centres)
    tree = hierarchy.linkage(apart[np.triu_indices(len(apart), 1)], "average")
    limit = _limit(_distances(stored, centres), repository.labels[sample])
    clusters, usual = hierarchy.fcluster(tree, limit, "distance"), _usual(reference)
    sizes, found = np.bincount(clusters), []
    # A group that holds half of a class's unfamiliar inputs would also hold half of its usual ones.
    each = among * usual[prediction] / np.bincount(prediction)[prediction]
    for cluster in np.argsort(-sizes, kind="stable")[: (sizes >= LEAST_SIZE).sum()]:
        members = np.flatnonzero(clusters == cluster)
        expected = float(each[members].sum())
        noise = np.sqrt((expected + 1) * (1 + among / reference.size))
        if len(members) > expected + (0 if drifted else 3 * noise):
            members = members[apart[np.ix_(members, members)].sum(axis=1).argsort(kind="stable")]
            found.append(Group(members, int(np.bincount(prediction[members]).argmax()), expected))
    return found[:MOST_GROUPS]


def _frame(
    groups: Sequence[Group],
    ids: Sequence[Any],
    texts: Sequence[Sequence[str]],
    classes: Classes,
) -> "pd.DataFrame":
    """`Status.unfamiliar`. `ids` are those of the unfamiliar inputs, and `texts` each group's."""
    import pandas as pd

    members = [[ids[member] for member in group.members] for group in groups]
    columns = {
        "size": np.array([len(x) for x in members], int),
        "expected": np.array([round(group.expected, 1) for group in groups], float),
        "prediction": pd.Series([classes.name(x.prediction) for x in groups], dtype=object),
        "examples": pd.Series([x[:EXAMPLES] for x in members], dtype=object),
        "texts": pd.Series([list(x) for x in texts], dtype=object),
        "ids": pd.Series(members, dtype=object),
    }
    return pd.DataFrame(columns).rename_axis("group")


def _distances(vectors: Mapping[str, np.ndarray], centres: Mapping[str, np.ndarray]) -> np.ndarray:
    """The cosine distances about the stored rows' centre, as a mean over the layers."""
    centred = [(values - centres[layer]).astype(np.float32) for layer, values in vectors.items()]
    units = np.hstack([at_unit_length(x) for x in centred])
    return (1 - units @ units.T / len(centred)).clip(0)


def _limit(apart: np.ndarray, labels: np.ndarray) -> float:
    same = labels[:, None] == labels
    within, between = apart[np.triu(same, 1)], apart[~same]
    if not len(within) or not len(between):
        return LOOSEST
    return min(float(within.mean() + LOOSENESS * (between.mean() - within.mean())), LOOSEST)


def _usual(reference: DriftReference) -> np.ndarray:
    """For each class, the share of usual inputs that is predicted as it and unfamiliar."""
    even = np.full(reference.classes, UNFAMILIAR / reference.classes)
    if not reference.layers:
        return even
    return (
        2 * reference.parts(reference.counts)[1][KINDS.index("unfamiliar")] / reference.size + even
    ) / 3


@dataclass(frozen=True, eq=False)
class Stranger:
    """An unfamiliar input of a batch. Those with the lowest `lot` are a random sample."""

    lot: float
    id: Any
    prediction: int
    vectors: dict[str, np.ndarray]
    preview: Any


def strangers(
    repository: Repository,
    observation: Observation,
    result: Assessment,
    random: np.random.Generator,
) -> Iterator[Stranger]:
    if not observation.vectors:
        return
    rows, layers = np.flatnonzero(unfamiliar(result.ood_p_value)), layers_of(repository)
    if not len(rows):
        return
    parts = {name: array[rows] for name, array in observation.parts.items()}
    vectors = {x: compared(observation.vectors[x][rows], parts) for x in layers}
    for place, (row, name) in enumerate(zip(rows, observation.ids[rows].tolist(), strict=True)):
        own = {layer: values[place].copy() for layer, values in vectors.items()}
        preview = b"" if observation.previews is None else observation.previews[row]
        yield Stranger(random.random(), name, result._leading[row], own, preview)


def of_batch(
    repository: Repository,
    strange: Sequence[Stranger],
    verdicts: Verdicts,
    reference: DriftReference,
    drifted: bool,
) -> dict[str, Any]:
    among = len(verdicts) * len(strange) / max(verdicts.unfamiliar.sum(), 1)
    vectors = {x: np.array([y.vectors[x] for y in strange]) for x in layers_of(repository)}
    predicted = np.array([one.prediction for one in strange], int)
    found = find(repository, vectors, predicted, among, reference, drifted)
    previews = [[bytes(strange[x].preview) for x in group.members[:EXAMPLES]] for group in found]
    texts = [[str(read(one)) for one in x if one and is_text(one)] for x in previews]
    table = _frame(found, [one.id for one in strange], texts, repository._classes)
    return {"unfamiliar": table, "previews": tuple(map(tuple, previews))}


def of_journal(
    repository: Repository,
    history: History,
    evidence: BudgetEvidence,
    verdicts: Verdicts,
    start: int,
    drifted: bool,
) -> dict[str, Any]:
    """Those from the position `start` on. An accepted input would give a spot check away."""
    journal, first = history.journal, evidence.positions.searchsorted(start)
    verdicts, own = verdicts[first:], evidence.records["number"][first:]
    rows = np.flatnonzero(verdicts.unfamiliar & ~verdicts.accepted & (verdicts.leading >= 0))
    among = len(verdicts) - (rows[-MOST_INPUTS] if len(rows) > MOST_INPUTS else 0)
    rows = rows[-MOST_INPUTS:]
    numbers = np.array(journal.observed(own[rows].tolist()), np.int64)
    rows = rows[own[rows].argsort()]
    predicted = verdicts.leading[rows[np.isin(own[rows], numbers)]]
    vectors = _compared_records(repository, journal, numbers.tolist())
    reference = reference_of(history.detector)
    found = find(repository, vectors, predicted, among, reference, drifted)
    records = [numbers[group.members].tolist() for group in found]
    items = [Queue(journal).items(x[:EXAMPLES], evidence=False) for x in records]
    ids = journal.ids([number for x in records for number in x])
    texts = [[x.source for x in group if x.source] for group in items]
    table = _frame(found, [ids.get(x) for x in numbers.tolist()], texts, repository._classes)
    return {
        "unfamiliar": table.assign(records=np.fromiter(records, object)),
        "previews": tuple(tuple(x.preview for x in group) for group in items),
    }


def _compared_records(
    repository: Repository, journal: Journal, numbers: Sequence[int]
) -> dict[str, np.ndarray]:
    """`compared` by layer. Few inputs are read at a time, since a text has many vectors."""
    found: dict[str, list[np.ndarray]] = {}
    for first in range(0, len(numbers), _READ_AT_ONCE):
        some = numbers[first : first + _READ_AT_ONCE]
        vectors, parts = journal.vectors(some)[1], journal.parts(some)
        for layer in layers_of(repository):
            found.setdefault(layer, []).append(compared(vectors[layer], parts))
    return {layer: np.concatenate(blocks) for layer, blocks in found.items()}
