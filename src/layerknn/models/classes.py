"""A model's classes, and the labels that stand for them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Option, closest, some
from layerknn.data.streams import label_array

_NUMERAL = re.compile(r"-?\d+")


@dataclass(frozen=True)
class Classes:
    """The classes in the order of the model's scores.

    Attributes:
        names: What people call them.
        values: What the model calls them, such as an estimator's `classes_`, unless those are the
            indices. If any is a number or a numeral, a number stands for that one and is no index.
    """

    count: int
    names: Sequence[str] | None = None
    values: Sequence[str | float] | None = None

    @classmethod
    def of(cls, values: Sequence[Any], given: Any) -> Self:
        """The classes that a model calls `values`, under the user's names if any are `given`."""
        own = [x.item() if isinstance(x, np.generic) else x for x in values]
        if len(own) < 2:
            raise ArgumentError(f"A classifier needs two classes or more, not only {some(own)}.")
        spelt, plain = list(map(samples.spelt, own)), own == list(range(len(own)))
        names = named(given, len(own))
        if names and set(names) == set(spelt) and names != spelt and not plain:
            raise ArgumentError(
                f"The model's classes are in the order {some(spelt)}, but ",
                Option("class_names"),
                f" has {some(names)}. Leave the names out.",
            )
        if plain:
            return cls(len(own), names or (spelt if isinstance(own[0], bool) else None))
        return cls(len(own), names or spelt, own if all(map(_is_number, own)) else spelt)

    def indices(self, labels: Any, count: int) -> np.ndarray:
        """The class index, or `UNKNOWN`, of `count` names, values, indices or one-hot rows."""
        array = without_one_hot(label_array(labels), self.count)
        array = array[:, 0] if array.shape[1:] == (1,) else array
        numbered = array.dtype.kind in "biuf" and not self._by_value
        if array.ndim == 1 and not numbered and (self.names or self.values):
            array = self.find(array, self._refuse_label)
        return checks.class_labels(array, count, self.count)

    def find(self, labels: np.ndarray, refuse: Callable[[Any], Any]) -> np.ndarray:
        """Each label's index. One that is neither a name, a value nor a number goes to `refuse`."""
        found: dict[Any, Any] = {}
        for label in (listed := labels.tolist()):
            if samples.is_gap(label) or not np.isscalar(label):
                refuse(label)
            elif label not in found:
                index = self._index(label)
                found[label] = refuse(label) if index is None else index
        return np.array([found[label] for label in listed])

    def describe(self, label: Any) -> str:
        """Which classes there are, for the message about a `label` that is none of them."""
        known = [*(self.names or ()), *map(samples.spelt, self.values or ())]
        if isinstance(label, str) and known and self.count > 8:
            return f"The closest are {closest(label[:200], dict.fromkeys(known))}."
        listed = self.values if self._by_value else self.names
        return f"They are {some(listed, 8) if listed else f'0 to {self.count - 1}'}."

    def _index(self, label: Any) -> Any:
        if not _is_number(label):
            text = samples.spelt(label)
            unknown = UNKNOWN if text == str(UNKNOWN) else None  # In an array of strings.
            return self._named.get(text, self._named.get(samples.plainly(text), unknown))
        if not self._by_value:
            return label
        missing = UNKNOWN if label == UNKNOWN else None
        return self._valued.get(label, self._valued.get(samples.spelt(label), missing))

    @cached_property
    def _by_value(self) -> bool:
        return any(not isinstance(x, str) or _NUMERAL.fullmatch(x) for x in self.values or ())

    @cached_property
    def _valued(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.values or ())}

    @cached_property
    def _named(self) -> dict[str, int | None]:
        """A name that several classes share stands for none of them."""
        found: dict[str, int | None] = {}
        values = list(map(samples.spelt, self.values or ()))
        for spell in (samples.plainly, str):
            for names in (values, self.names or ()):
                own: dict[str, int | None] = {}
                for index, name in enumerate(map(spell, names)):
                    own[name] = None if name in own else index
                found |= own
        return found

    def _refuse_label(self, label: Any) -> None:
        raise ArgumentError(
            f"The label {label!r:.200} is not one of the model's classes. {self.describe(label)} "
            "Correct it, or label an input that belongs to none of them lk.UNKNOWN."
        )


def named(given: Any, count: int) -> list[str] | None:
    """The user's names for `count` classes, if there are any."""
    names = None if given is None else checks.class_names(given)
    if names and len(names) != count:
        raise ArgumentError(
            f"The model has {count} classes, but class_names has {len(names)} names. "
            "Give one per class, in the model's order."
        )
    return names


def without_one_hot(labels: np.ndarray, classes: int | None = None) -> np.ndarray:
    """Indices in place of one-hot rows. Any other labels stay as they are."""
    plain = samples.is_one_hot(labels) and np.isin(labels, (0, 1)).all()
    return labels.argmax(axis=1) if plain and classes in (None, labels.shape[1]) else labels


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)
