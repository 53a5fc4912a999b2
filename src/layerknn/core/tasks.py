"""What a label is: one class, several tags, or the entities of a text."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from layerknn.core import checks, parts, samples, spans
from layerknn.core.classes import UNKNOWN, Classes, whole
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.parts import Part, Parts, parts_of
from layerknn.core.raw_labels import (
    NOTHING,
    SEPARATORS,
    as_list,
    has_named_columns,
    is_list,
    is_nothing,
    is_number,
    literal,
    ragged,
    rows_of,
    separated,
)
from layerknn.core.wording import loose

SINGLE, MULTILABEL, ENTITIES = TASKS = ("single", "multilabel", "entities")
Place = Callable[[int], str]
"""Names a row, by its position, for a message."""


def _sample(row: int) -> str:
    return f"Sample {row}"


@dataclass(frozen=True)
class Task(ABC):
    """Reads, compares and writes the labels of some `classes`.

    A label is a class index or a set of parts, and `labels` are an array with one for each input.
    Only entities need the `text`. Without it, they are not checked against its length.
    """

    classes: Classes
    name: ClassVar[str]

    @abstractmethod
    def read(
        self, labels: Any, count: int, texts: Sequence[Any] | None = None, place: Place = _sample
    ) -> np.ndarray:
        """`count` labels from any form that users give. Its own results pass unchanged."""

    @abstractmethod
    def one(self, label: Any, text: str | None = None) -> Any:
        """One label from any form: a user's, a cell or JSON values."""

    @abstractmethod
    def has(self, labels: np.ndarray, classes: Collection[int]) -> np.ndarray:
        """Whether each label has any of the `classes`."""

    @abstractmethod
    def misses(self, truth: np.ndarray, answer: np.ndarray, classes: Collection[int]) -> np.ndarray:
        """Whether each answer lacks something of the `classes` that is true."""

    @abstractmethod
    def public(self, labels: np.ndarray) -> Any:
        """The labels as an `Assessment` shows them."""

    @abstractmethod
    def to_json(self, label: Any) -> Any:
        """Plain values with the classes' names, which `one` reads back."""

    @abstractmethod
    def cell(self, label: Any, text: str | None = None) -> str | int:
        """What a table holds for a label, so that people can edit it and `one` reads it back."""

    @abstractmethod
    def title(self, label: Any, text: str | None = None) -> str:
        """A label for people to read."""

    def refuse(self, feature: object) -> None:
        """Refuses a `feature`, a part of a message, that needs one class for each input."""
        if self.name != SINGLE:
            raise ArgumentError(
                feature,
                " needs one class for each input, so it does not work with ",
                Option("task", self.name),
                ".",
            )


class Single(Task):
    """Each input has one class."""

    name = SINGLE

    def read(
        self, labels: Any, count: int, texts: Sequence[Any] | None = None, place: Place = _sample
    ) -> np.ndarray:
        return self.classes.indices(labels, count)

    def one(self, label: Any, text: str | None = None) -> int:
        return self.classes.index(label)

    def has(self, labels: np.ndarray, classes: Collection[int]) -> np.ndarray:
        return np.isin(labels, list(classes))

    def misses(self, truth: np.ndarray, answer: np.ndarray, classes: Collection[int]) -> np.ndarray:
        return self.has(truth, classes) & (answer != truth)

    def public(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def to_json(self, label: Any) -> str | int:
        return self.classes.spelling(int(label))

    def cell(self, label: Any, text: str | None = None) -> str | int:
        return self.to_json(label)

    def title(self, label: Any, text: str | None = None) -> str:
        return self.classes.title(int(label))


class _OfParts(Task):
    """A task whose labels are sets of parts. An input that was not judged has `UNKNOWN`."""

    def read(
        self, labels: Any, count: int, texts: Sequence[Any] | None = None, place: Place = _sample
    ) -> np.ndarray:
        rows = self._rows(labels)
        checks.one_each(rows, count)
        found = np.empty(count, object)
        met: dict[int, Parts] = {}  # Equal rows of a table are one object.
        for row, (label, text) in enumerate(zip(rows, _texts(texts, count), strict=True)):
            try:
                if self.name == ENTITIES or id(label) not in met:
                    met[id(label)] = self.one(label, text)
                found[row] = met[id(label)]
            except ArgumentError as error:
                raise ArgumentError(f"{place(row)}: ", error) from None
        return found

    def has(self, labels: np.ndarray, classes: Collection[int]) -> np.ndarray:
        kinds = set(classes)
        return np.array([any(x.kind in kinds for x in parts_of(label)) for label in labels], bool)

    def misses(self, truth: np.ndarray, answer: np.ndarray, classes: Collection[int]) -> np.ndarray:
        pairs = zip(truth, answer, strict=True)
        lacking = (frozenset(parts_of(true)).difference(parts_of(given)) for true, given in pairs)
        return self.has(parts.column(lacking), classes)

    def cell(self, label: Any, text: str | None = None) -> str:
        if not isinstance(label, frozenset):
            return ""
        with suppress(ValueError):  # An odd name may not survive in the form for people.
            if self.one(typed := self._typed(label, text) or NOTHING, text) == label:
                return typed
        return json.dumps(self.to_json(label), ensure_ascii=False)

    @abstractmethod
    def _typed(self, label: Parts, text: str | None) -> str:
        """A label as people would type it."""

    def _rows(self, labels: Any) -> Sequence[Any]:
        if (rows := rows_of(labels)) is None:
            raise ArgumentError(f"Give the labels as a list with one each, not {labels!r:.60}.")
        return rows

    def _kind(self, given: Any, noun: str) -> int:
        if (index := self.classes.parse(given)) is None or index == UNKNOWN:
            raise ArgumentError(f"the {noun} {self.classes.problem(given)}")
        return index

    def _is_read(self, label: Any) -> bool:
        own = isinstance(label, frozenset) and all(isinstance(x, Part) for x in label)
        return own and all(0 <= x.kind < self.classes.count for x in label)


class Multilabel(_OfParts):
    """Each input has any number of tags."""

    name = MULTILABEL

    def one(self, label: Any, text: str | None = None) -> Parts:
        if self._is_read(label):
            return label
        if isinstance(label, str):
            label = self._of_cell(label)
        if isinstance(label, Mapping):
            return self._of_columns(label)
        if samples.is_gap(label):
            raise ArgumentError("the label is missing. For no tag, give an empty list.")
        label = label if is_list(label) else {label} if np.isscalar(label) else [label]
        given = as_list(label)
        if not isinstance(label, set | frozenset) and self._are_flags(given):
            return parts.tagged(np.flatnonzero(given))
        numbers = [x for x in given if isinstance(x, Real)]
        if len(set(numbers)) < len(numbers) or any(isinstance(x, bool) or x % 1 for x in numbers):
            raise ArgumentError(
                f"the label {given!r:.60} is neither a list of tags nor a zero or one for each of "
                f"the {self.classes.count} classes."
            )
        if numbers and self.classes.count == 2 and not isinstance(label, set | frozenset):
            raise _like_flags(label)
        return parts.tagged(self._kind(x, "tag") for x in given)

    def public(self, labels: np.ndarray) -> np.ndarray:
        return parts.to_matrix(labels, self.classes.count)

    def to_json(self, label: Any) -> list[str | int]:
        names = [self.classes.spelling(x.kind) for x in parts_of(label)]
        return list(map(str, names)) if self.classes.count == 2 else names

    def title(self, label: Any, text: str | None = None) -> str:
        return ", ".join(self.classes.title(x.kind) for x in parts_of(label)) or "no tag"

    def _typed(self, label: Parts, text: str | None) -> str:
        return "; ".join(map(str, self.to_json(label)))

    def _are_flags(self, values: Sequence[Any]) -> bool:
        return len(values) == self.classes.count and all(map(_is_flag, values))

    def _rows(self, labels: Any) -> Sequence[Any]:
        labels = ragged(labels)
        if getattr(labels, "ndim", 0) == 2 and not has_named_columns(labels):
            matrix = checks.as_array(labels, "the labels")
            is_plain = matrix.dtype.kind in "biuf" and matrix.shape[1] == self.classes.count
            if is_plain and np.isin(matrix, (0, 1)).all():
                return parts.from_matrix(matrix).tolist()
        return super()._rows(labels)

    def _of_cell(self, cell: str) -> Any:
        def is_known(name: str) -> bool:
            if "," in name and whole(name) is not None:  # Here 3,0 is two tags and no decimal.
                return False
            return self.classes.parse(name) not in (None, UNKNOWN)

        if is_known(cell):
            return {cell}
        if (spelt := literal(cell)) is not None:
            return spelt
        names = [] if is_nothing(cell) else separated(cell, is_known)
        are_flags = len(names) > len(set(names)) and set(names) <= {"0", "1"}
        if are_flags and self.classes.count == 2:
            raise _like_flags(cell)
        return list(map(int, names)) if are_flags else set(names)

    def _of_columns(self, flags: Mapping[Any, Any]) -> Parts:
        is_nameless = not (self.classes.names or self.classes.values)
        if is_nameless and len(flags) == self.classes.count and None in map(whole, map(str, flags)):
            kinds = dict(enumerate(flags.values()))
        else:
            kinds = {self._kind(name, "column"): flag for name, flag in flags.items()}
        if lacking := sorted(set(range(self.classes.count)) - set(kinds)):
            raise ArgumentError(f"the labels have no column for {self.classes.phrase(lacking)}.")
        if odd := [name for name, flag in flags.items() if not _is_flag(flag)]:
            raise ArgumentError(f"{some(odd[:1])} must be 0 or 1, not {flags[odd[0]]!r:.60}.")
        return parts.tagged(kind for kind, flag in kinds.items() if flag)


class Entities(_OfParts):
    """Each text has entities that do not overlap. The classes are their types."""

    name = ENTITIES

    def one(self, label: Any, text: str | None = None) -> Parts:
        if self._is_read(label) and (text is None or all(x.end <= len(text) for x in label)):
            return label
        if isinstance(label, str):
            label = spans.of_cell(label, text)
        found = frozenset(Part(*x[:2], self._kind(x[2], "type")) for x in spans.read(label, text))
        spans.check_apart((start, end, self.classes.title(kind)) for start, end, kind in found)
        return found

    def public(self, labels: np.ndarray) -> list[list[spans.GivenSpan]]:
        name = self.classes.name
        return [[(start, end, name(kind)) for start, end, kind in parts_of(x)] for x in labels]

    def to_json(self, label: Any) -> list[list[str | int]]:
        spelling = self.classes.spelling
        return [[int(start), int(end), spelling(kind)] for start, end, kind in parts_of(label)]

    def title(self, label: Any, text: str | None = None) -> str:
        shown = (
            f"{text[start:end] if text else f'{start} to {end}'} ({self.classes.title(kind)})"
            for start, end, kind in parts_of(label)
        )
        return ", ".join(shown) or "no entity"

    def _typed(self, label: Parts, text: str | None) -> str:
        named = ((x.start, x.end, self.classes.spelling(x.kind)) for x in parts_of(label))
        return spans.mentions(named, text or "")


def task_of(classes: Classes) -> Task:
    kinds: dict[str, Callable[[Classes], Task]]
    kinds = {SINGLE: Single, MULTILABEL: Multilabel, ENTITIES: Entities}
    return kinds[classes.task](classes)


def _texts(texts: Sequence[Any] | None, count: int) -> list[str | None]:
    return [None] * count if texts is None else [x if isinstance(x, str) else None for x in texts]


def _like_flags(label: Any) -> ArgumentError:
    """A batch or a row alone does not show which of the two forms its data has."""
    return ArgumentError(
        f"with two tags, the form of {label!r:.60} leaves open whether a 0 and a 1 are both tags "
        "or one. Give the tags' names, a set of indices, or a list with a zero or one for each."
    )


def _is_flag(value: Any) -> bool:
    return is_number(value) and value in (0, 1)


def allowed(labels: Any) -> tuple[str, ...]:
    """The tasks that some labels, as a user gave them, can be those of.

    One-hot rows and lists of one name allow two, and so do lists that are all empty.
    """
    if labels is None or not (rows := rows_of(labels)):
        return TASKS
    lists = [x for label in rows if (x := _entries(label)) is not None]
    if not lists or (all(map(_is_range, lists)) and all(isinstance(x, str) for x in rows)):
        return (SINGLE,)
    values = [value for given in lists for value in given]
    if not values:
        # Beside empty lists, any cells hold separated names or mentions.
        typed = [x for x in rows if isinstance(x, str) and _entries(x) is None]
        is_open = all(spans.spelt(x) is not None or spans.types_mentioned(x) for x in typed)
        return (MULTILABEL, ENTITIES) if is_open else (MULTILABEL,)
    if any(isinstance(x, Part) for x in values):
        return (ENTITIES,) if any(x.end for x in values) else (MULTILABEL,)
    are_tags = all(map(spans.is_tag, values)) or sum(
        x == "O" for x in values if isinstance(x, str)
    ) > len(lists)
    if any(spans.fields(x) for x in values) or (are_tags and max(map(len, lists)) > 1):
        return (ENTITIES,)
    return (SINGLE, MULTILABEL) if all(map(_is_one_class, lists)) else (MULTILABEL,)


def _entries(label: Any) -> list[Any] | None:
    label = literal(label) if isinstance(label, str) else label
    given = spans.entries(label)
    return list(label.values()) if given is None and isinstance(label, Mapping) else given


def _is_range(given: list[Any]) -> bool:
    """Whether a text that spells this list may name a class of values, such as "[0, 5]"."""
    return len(given) == 2 and all(isinstance(x, Real) for x in given) and given[0] < given[1]


def _is_one_class(given: list[Any]) -> bool:
    """Whether this is one name or index, or a row of shares as one-hot and soft labels have."""
    shares = all(isinstance(x, Real) and float(x) >= 0 for x in given)
    return len(given) == 1 or (shares and abs(sum(given) - 1) < 1e-2)


def settled(labels: Any, asked: str | None = None, model: Collection[str] = TASKS) -> str:
    """The task that was `asked` for, or else the only one that the labels and the `model` allow."""
    if asked is not None:
        checks.choice(asked, "task", TASKS)
        return asked
    own = allowed(labels)
    # A text may be a class's name, or a cell with several tags or with mentions.
    is_open = own == (SINGLE,) or all(isinstance(x, str) for x in rows_of(labels) or ())
    fitting = [task for task in own if task in model] or (list(model) if is_open else [])
    if len(fitting) == 1:
        return fitting[0]
    if not fitting:
        raise ArgumentError(
            f"The labels are those of the task {some(own)}, but the model's is {some(model)}. "
            "Give labels that fit the model, or say which task it is with ",
            Option("task", own[-1]),
            ".",
        )
    raise ArgumentError(
        "Neither the model nor the labels tell the task. Give ",
        Option("task", fitting[0]),
        " or ",
        Option("task", fitting[1]),
        ".",
    )


def names_in(labels: Any, task: str) -> list[str] | None:
    """The class names that labels of several parts show: their columns, or else in sorted order.

    None if they go by numbers.
    """
    rows = rows_of(labels) or ()
    if task == MULTILABEL and rows and isinstance(rows[0], Mapping):
        return list(rows[0]) if all(isinstance(name, str) for name in rows[0]) else None
    typed = "".join(x for x in rows if isinstance(x, str) and literal(x) is None)
    # One separator serves all, so a name may hold the commoner ones.
    separator = next((x for x in SEPARATORS if x in typed), SEPARATORS)
    spellings: dict[str, str] = {}
    for name in (name for label in rows for name in _names(label, task, separator)):
        if not isinstance(name, str):
            return None
        spellings.setdefault(loose(name), name)
    are_indices = all(whole(x) is not None and not re.match(r"0\d", x) for x in spellings.values())
    return None if are_indices else sorted(spellings.values())


def _names(label: Any, task: str, separator: str) -> list[Any]:
    if isinstance(label, str):
        cell, label = label, spans.spelt(label) if task == ENTITIES else literal(label)
        if label is None and task == ENTITIES:
            return spans.types_mentioned(cell)
        if label is None and not is_nothing(cell):
            return separated(cell, separators=separator)
    given = spans.entries(label) or []
    if task == ENTITIES:
        given = [
            spans.split_tag(x)[1] if isinstance(x, str) else (spans.fields(x) or {}).get("type")
            for x in given
        ]
    return [name for name in given if np.isscalar(name)]
