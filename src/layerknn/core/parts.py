"""The parts of a label that has several: an input's tags, or a text's entities.

Such a label is a `frozenset` of parts, and those of n inputs are a 1-D object array. So they are
compared, sliced and joined as class indices are. The empty set is an answer like any other.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

OUTSIDE = 0
"""The tag of a word in no entity. Type t has the tags 1 + 2t (its first word) and 2 + 2t."""


class Part(NamedTuple):
    """The class `kind` of the code points from `start` up to `end`. For a tag, both are 0."""

    start: int
    end: int
    kind: int


Parts = frozenset[Part]


def column(values: Iterable[Any]) -> np.ndarray:
    """A 1-D object array, whatever the values' own lengths are."""
    return np.fromiter(values, object)


def parts_of(label: Any) -> list[Part]:
    """A label's parts in order. `UNKNOWN` has none."""
    return sorted(label) if isinstance(label, frozenset) else []


def tagged(kinds: Iterable[int]) -> Parts:
    """The label of an input with these tags."""
    return frozenset(Part(0, 0, int(kind)) for kind in kinds)


def from_matrix(matrix: np.ndarray) -> np.ndarray:
    """The labels of (n, classes) booleans. Equal rows share one set."""
    keys = [row.tobytes() for row in np.packbits(matrix.astype(bool), axis=1)]
    rows = dict(zip(keys, matrix, strict=True))
    labels = {key: tagged(np.flatnonzero(row)) for key, row in rows.items()}
    return column(labels[key] for key in keys)


def to_matrix(labels: np.ndarray, classes: int) -> np.ndarray:
    """(n, classes) booleans: whether each label has a part of each class."""
    matrix = np.zeros((len(labels), classes), bool)
    places = [(row, part.kind) for row, label in enumerate(labels) for part in parts_of(label)]
    matrix[tuple(np.array(places, np.int64).reshape(-1, 2).T)] = True
    return matrix


def entities_in(tags: np.ndarray) -> np.ndarray:
    """The first word, last word and kind of each entity in words with these `tags`, (n, 3).

    An inner tag that continues no entity of its type begins one, as in the CoNLL evaluation.
    """
    kinds, is_inner = np.divmod(tags.astype(np.int64) - 1, 2)
    inside, continues = tags != OUTSIDE, np.zeros(len(tags) + 1, bool)
    continues[1:-1] = inside[1:] & (is_inner[1:] == 1) & (kinds[1:] == kinds[:-1])
    first, last = (np.flatnonzero(inside & ~x) for x in (continues[:-1], continues[1:]))
    return np.column_stack([first, last, kinds[first]])


def from_tags(tags: np.ndarray, spans: np.ndarray) -> Parts:
    """The entities of one text, from its words' `tags` and their (words, 2) `spans`."""
    words, found = spans.tolist(), entities_in(tags).tolist()
    return frozenset(Part(words[first][0], words[last][1], kind) for first, last, kind in found)


def to_tags(label: Parts, spans: np.ndarray) -> np.ndarray:
    """The tags of one text's words. A word belongs to an entity that covers any of it."""
    tags = np.full(len(spans), OUTSIDE, np.int64)
    for start, end, kind in parts_of(label):
        words = np.flatnonzero((spans[:, 0] < end) & (spans[:, 1] > start) & (tags == OUTSIDE))
        tags[words] = 2 + 2 * kind
        tags[words[:1]] = 1 + 2 * kind
    return tags


def tag_names(types: Iterable[object]) -> list[str]:
    """What the words' tags are called, in their order: O, B-PER, I-PER and so on."""
    return ["O", *(f"{place}-{name}" for name in types for place in "BI")]
