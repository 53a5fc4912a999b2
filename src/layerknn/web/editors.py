"""What the pages need of each task. `page/editor.js` is the other half.

A page has a label as a class index or as a list of parts, each (start, end, class index). It has a
word's tag as files spell it, such as "B-PER".

In the app, every input gets as many doubtful parts as any other of its length, and no probability.
So a reviewer cannot tell a spot check from a doubtful input.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from layerknn.core import parts, spans, tasks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.parts import Part, parts_of
from layerknn.data.previews import Preview
from layerknn.detector.assessment import Assessment
from layerknn.detector.examples import examples_of, in_context
from layerknn.detector.guarantees import Budget, clauses
from layerknn.detector.summary import claim
from layerknn.journal.items import Item
from layerknn.repository import Repository
from layerknn.web import cards
from layerknn.web.cards import PageAudit, Pool
from layerknn.web.gallery import Gallery, still_stored

SET_SHOWN = 6
LEAST_DOUBTS, MOST_DOUBTS, WORDS_PER_DOUBT = 3, 9, 100
# A report has no spot checks to hide, so it shows the parts with this much doubt.
NOTABLE = 0.02
EXAMPLES_PER_SIDE = 2
FURTHER_TAGS = 4
Index = Callable[[int], int]
Rated = np.ndarray | None
WordArrays = Mapping[str, np.ndarray] | None
_RELOAD = "This is no answer for the run's task. Load the page again."


class Editor(ABC):
    """Gives a page the labels and the evidence of one task, and reads its answers."""

    one_class: ClassVar[bool] = False

    def __init__(self, repository: Repository, classes: Classes) -> None:
        self.repository, self.classes, self.task = repository, classes, tasks.task_of(classes)
        self.who = cards.answerer(repository)
        self._examples: dict[tuple[int, int], list[Any]] = {}

    @abstractmethod
    def read(self, label: Any, index: Index) -> Any:
        """The label that a page has sent. `index` gives the class for each of its numbers."""

    @abstractmethod
    def of_item(self, item: Item, pool: Pool, given: Sequence[int]) -> Any:
        """The evidence on a queued input. Any classes that are `given` lead its choices."""

    @abstractmethod
    def of_prediction(self, one: Assessment, pool: Pool, previews: bool) -> Any:
        """The evidence on one input of a report, which may be one without `previews`."""

    def members(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A position and a class for each class that each of the `labels` has."""
        rows, kinds = np.nonzero(parts.to_matrix(labels, self.classes.count))
        return rows, kinds

    def as_input(self, shown: dict[str, Any], text: str | None) -> dict[str, Any]:
        """An input's sample, from what its preview shows and its whole `text`."""
        return shown

    def as_row(self, gallery: Gallery, preview: Preview) -> dict[str, Any]:
        """A training row's sample."""
        return gallery.for_page(preview)

    def row_label(self, stored: Any) -> Any:
        """A label of `row_labels` or of the audit, as a page has it."""
        return stored

    def read_row_label(self, label: Any) -> Any:
        """A training row's label from a page, as `row_label` would give it."""
        return self.read(label, self.checked_class)

    @cached_property
    def row_labels(self) -> np.ndarray:
        """Those of all training rows."""
        return self.repository.labels

    def class_sizes(self) -> list[int]:
        """How many training rows each class has."""
        kinds = self._row_members[1]
        return np.bincount(kinds[kinds >= 0], minlength=self.classes.count).tolist()

    def checked_class(self, label: int) -> int:
        if label != UNKNOWN and not 0 <= label < self.classes.count:
            raise ArgumentError(f"There is no class {label}. Load the page again.")
        return label

    def stored(self, ids: Sequence[Any]) -> dict[Any, Any]:
        """The `row_labels` of these rows, without any that were removed since the search."""
        return still_stored(lambda x: self.row_labels[self.repository._positions(x)].tolist(), ids)

    def examples(self, kind: int, count: int) -> list[Any]:
        """The ids of a few rows of a class, which show what it means although none is near."""
        if (kind, count) not in self._examples:
            rows, kinds = self._row_members
            found = rows[kinds == kind]
            spread = found[:: len(found) // count or 1][:count]
            self._examples[kind, count] = self.repository.ids[spread].tolist()
        return self._examples[kind, count]

    def promises(self, budget: Budget | None) -> list[str]:
        """What a budget promises, in a manager's words. That is nothing if it accepts nothing."""
        if budget is None or (budget.threshold is None and not budget.asked.by_segment):
            return []

        def named(group: Sequence[int]) -> str:
            return " or ".join(f"“{self.classes.title(index)}”" for index in group)

        asked, task = budget.asked, self.classes.task
        where = " in each segment" if asked.by_segment else ""
        return [claim(x, task, named(x.classes)) + where for x in clauses(asked)]

    def pool(self, audit: pd.DataFrame | None) -> Pool:
        return Pool(audit, self.row_label)

    def suspects(self, audit: PageAudit, pool: Pool) -> list[dict[str, Any]]:
        """The most suspect rows, each with its neighbours in the layer that is most against it."""
        found = []
        for place, suspect in enumerate(audit.suspects.to_dict("records")):
            table = audit.table[place]
            ids, own, suggested = table.ids[0], suspect["label"], suspect["suggested_label"]
            labels = self.row_labels[self.repository._positions(ids.ravel())].reshape(ids.shape)
            support = self._siding(labels, suggested, own).sum(axis=1)
            layer = len(support) - 1 - int(support[::-1].argmax())
            found.append(
                {
                    "row": pool.number(suspect["id"], own),
                    "layer": layer,
                    "for": support.tolist(),
                    "against": self._siding(labels, own, suggested).sum(axis=1).tolist(),
                    "k": table.k,
                    **pool.nearest(table, layer, labels[layer]),
                }
            )
        return found

    @cached_property
    def _row_members(self) -> tuple[np.ndarray, np.ndarray]:
        return self.members(self.row_labels)

    def _siding(self, labels: np.ndarray, side: Any, other: Any) -> np.ndarray:
        """Which rows' `labels` speak for one label against the `other`."""
        return labels == side


class ClassEditor(Editor):
    """A short list of classes, the first ones with their most telling training rows."""

    one_class = True

    def read(self, label: Any, index: Index) -> int:
        if not isinstance(label, int):
            raise ArgumentError(_RELOAD)
        return index(label)

    def of_item(self, item: Item, pool: Pool, given: Sequence[int]) -> Any:
        unrated, count = is_unrated(item), self.classes.count
        answers = [] if item.problem or unrated else [item.prediction, item.second_opinion]
        offered = cards.short_list([*given, *answers], item.suggestions)
        if unrated and count <= cards.MOST_CHOICES:
            offered = list(dict.fromkeys([*given, *range(count)]))[: cards.MOST_CHOICES]
        if item.table is None:
            return {"choices": [{"class": label} for label in offered]}
        return {"choices": cards.choices(item.table, offered, pool, self.examples)}

    def of_prediction(self, one: Assessment, pool: Pool, previews: bool) -> Any:
        if one.problem[0]:
            first = range(self.classes.count)[: cards.LEAST_CHOICES]
            return {"choices": [{"class": label} for label in first]}
        order, prediction = np.argsort(-one.probabilities[0], kind="stable"), int(one.prediction[0])
        members = order[:0] if one.prediction_set is None else order[one.prediction_set[0][order]]
        likeliest = order[: cards.MOST_CHOICES].tolist()
        offered = cards.short_list([prediction, one.second_opinion[0]], likeliest, members)
        evidence = {
            "choices": cards.choices(one.table, offered, pool, self.examples if previews else None),
            **cards.trace(one.table, prediction, self.classes, pool, self.who),
        }
        if one.prediction_set is not None:
            evidence |= {"set": list(map(int, members[:SET_SHOWN])), "setSize": len(members)}
        return evidence

    def members(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(labels)), labels

    def row_label(self, stored: Any) -> int:
        return int(stored)


def is_unrated(item: Item) -> bool:
    """Whether nothing suggests a label, as in the first round of a pool."""
    return item.prediction == UNKNOWN and not (item.suggestions or item.problem)


class _PartsEditor(Editor):
    """The most doubtful parts, each with the nearest training rows for it and against it."""

    def read(self, label: Any, index: Index) -> parts.Parts:
        if not isinstance(label, list):
            raise ArgumentError(_RELOAD)
        found = frozenset(Part(start, end, index(kind)) for start, end, kind in label)
        self._check(found)
        return found

    def of_item(self, item: Item, pool: Pool, given: Sequence[int]) -> Any:
        count = LEAST_DOUBTS + (len(item.words["spans"]) // WORDS_PER_DOUBT if item.words else 0)
        evidence = self._evidence(item.parts, count, item.table, item.words, pool)
        for doubt in evidence["doubts"]:
            del doubt["likelihood"]
        return evidence

    def of_prediction(self, one: Assessment, pool: Pool, previews: bool) -> Any:
        if one.problem[0] or one._parts is None:
            return {}
        words = None if one._words is None else one._words[0]
        count = max(int((_doubt(one._parts[0]) >= NOTABLE).sum()), 1)
        return self._evidence(one._parts[0], count, one.table, words, pool)

    def _evidence(
        self, rated: Rated, count: int, table: NeighborTable | None, words: WordArrays, pool: Pool
    ) -> dict[str, Any]:
        doubts = []
        for part, probability in by_doubt(rated)[:count]:
            near = self.stored(cards.telling(self._neighbours(part, table, words)))
            sides: dict[bool, list[Any]] = {True: [], False: []}
            for key, label in near.items():
                sides[self._has(label, part.kind)].append((key, label))
            far = {} if sides[True] else self.stored(self.examples(part.kind, EXAMPLES_PER_SIDE))
            rows = {
                name: [pool.number(*row) for row in side[:EXAMPLES_PER_SIDE]]
                for name, side in (("for", [*sides[True], *far.items()]), ("against", sides[False]))
            }
            likelihood = cards.rounded(probability)
            doubts.append({"part": part, "likelihood": likelihood, "far": bool(far), **rows})
        return {"doubts": doubts}

    @abstractmethod
    def _check(self, label: parts.Parts) -> None:
        """Refuses parts that the task cannot have. The journal holds spans to their text."""

    @abstractmethod
    def _neighbours(self, part: Part, table: NeighborTable | None, words: WordArrays) -> np.ndarray:
        """The ids of the rows that bear on a part, (any, layers, k)."""

    @abstractmethod
    def _has(self, stored: Any, kind: int) -> bool:
        """Whether a row with this label is of the class."""


def _doubt(rated: np.ndarray) -> np.ndarray:
    """The probability that the model errs on each part."""
    return np.where(rated["prediction"], 1 - rated["probability"], rated["probability"])


def by_doubt(rated: Rated) -> list[tuple[Part, float]]:
    """The parts on which the model likeliest errs, in that order, with their probabilities."""
    if rated is None:
        return []
    ordered = rated[np.argsort(-_doubt(rated), kind="stable")][
        ["start", "end", "kind", "probability"]
    ]
    return [(Part(*row[:3]), row[3]) for row in ordered[:MOST_DOUBTS].tolist()]


class TagEditor(_PartsEditor):
    """A training row is an input with all its tags."""

    @cached_property
    def row_labels(self) -> np.ndarray:
        return examples_of(self.repository).labels

    def _evidence(
        self, rated: Rated, count: int, table: NeighborTable | None, words: WordArrays, pool: Pool
    ) -> dict[str, Any]:
        further = [part.kind for part, _ in by_doubt(rated)[: count + FURTHER_TAGS]]
        return super()._evidence(rated, count, table, words, pool) | {"likeliest": further}

    def _check(self, label: parts.Parts) -> None:
        if any(part.start or part.end for part in label):
            raise ArgumentError(_RELOAD)

    def _neighbours(self, part: Part, table: NeighborTable | None, words: WordArrays) -> np.ndarray:
        return np.empty((0, 0, 0)) if table is None else table.ids

    def _has(self, stored: Any, kind: int) -> bool:
        return Part(0, 0, kind) in parts_of(stored)

    def _siding(self, labels: np.ndarray, side: Any, other: Any) -> np.ndarray:
        contested = side ^ other
        return np.vectorize(lambda label: label & contested == side & contested, [bool])(labels)


class SpanEditor(_PartsEditor):
    """A training row is a word in its context, with the word's tag."""

    def as_input(self, shown: dict[str, Any], text: str | None) -> dict[str, Any]:
        # Offsets mean nothing in a text that was cut. No preview means that none is to be shown.
        return {"text": text} if shown and text is not None else {}

    def as_row(self, gallery: Gallery, preview: Preview) -> dict[str, Any]:
        if not isinstance(text := gallery.read(preview), str):
            return {}
        context = in_context(text)
        return {"text": "".join(context), "context": context}

    def row_label(self, stored: Any) -> str:
        return self._tag_names[stored]

    def read_row_label(self, label: Any) -> str:
        if label not in self._tag_names:
            raise ArgumentError(f"There is no tag {label!r:.60}. Drop that correction.")
        return label

    @cached_property
    def _tag_names(self) -> list[str]:
        return parts.tag_names(map(self.classes.spelling, range(self.classes.count)))

    @cached_property
    def _row_members(self) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(self.row_labels != parts.OUTSIDE)
        return rows, (self.row_labels[rows] - 1) // 2

    def _check(self, label: parts.Parts) -> None:
        if any(part.start >= part.end for part in label):
            raise ArgumentError("An entity must end after its start.")
        try:
            spans.check_apart((x.start, x.end, self.classes.title(x.kind)) for x in label)
        except ArgumentError as error:
            raise ArgumentError("In this answer ", error) from None

    def _neighbours(self, part: Part, table: NeighborTable | None, words: WordArrays) -> np.ndarray:
        if not words:
            return np.empty((0, 0, 0))
        starts, ends = words["spans"].T
        return words["ids"][(starts < part.end) & (ends > part.start)]

    def _has(self, stored: Any, kind: int) -> bool:
        return stored in (1 + 2 * kind, 2 + 2 * kind)


def editor_of(repository: Repository, classes: Classes) -> Editor:
    editors: dict[str, Callable[[Repository, Classes], Editor]]
    editors = {tasks.SINGLE: ClassEditor, tasks.MULTILABEL: TagEditor, tasks.ENTITIES: SpanEditor}
    return editors[classes.task](repository, classes)
