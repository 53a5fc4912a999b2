"""A run's classes: the one reader of labels, and the one place that names a class."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from layerknn.core import checks, parts, samples
from layerknn.core.errors import ArgumentError, Either, Option, closest, some
from layerknn.core.raw_labels import (
    has_parts,
    is_number,
    label_array,
    without_one_hot,
)
from layerknn.core.wording import loose

# Not −1 or −100, which often mean "unlabelled".
UNKNOWN = -2
"""The label of an input that belongs to none of the model's classes."""

# LABEL_3 is what Hugging Face calls a class that has no name, and 3.0 what pandas makes of 3.
_WHOLE = re.compile(r"(?:LABEL_)?([+-]?\d{1,18})(?:[.,]0)?", re.IGNORECASE)
CLASS_NAMES = Either("class_names", "--class-names")


@dataclass(frozen=True)
class Rename:
    """One call of `rename_classes`, as a run and its journals remember it.

    Attributes:
        key: Tells it from any other.
        model: The model key of the run that made it.
        before: The `distinct` names of the run's classes, and then of any that only a journal had.
        after: What each of those is called afterwards.
    """

    key: str
    model: str
    before: tuple[str, ...]
    after: tuple[str, ...]

    def applied(self, label: str, by_index: bool) -> str:
        """The new name of the class that `label` stood for, or else `label`."""
        known = self._classes
        readable = by_index or key_of(label) in known._loosely
        index = known.parse(label) if readable else None
        return label if index is None or index == UNKNOWN else self.after[index]

    @cached_property
    def _classes(self) -> "Classes":
        return Classes(len(self.before), self.before)


@dataclass(frozen=True)
class Classes:
    """The classes of a model in the order of its scores, or those of a run, which begin as these.

    Attributes:
        names: What people call them.
        values: What the model calls them, such as an estimator's `classes_`, unless those are the
            indices. If any is a number or a numeral, a number stands for that one and is no index.
        columns: The index of each of the model's classes, once a run's classes have changed.
        former: The index for each name or value that a rename has put out of use.
        renames: The run's renames, oldest first.
        task: What a label is, of `tasks.TASKS`. For entities, the classes are their types.
        thresholds: From which probability a multi-label model gives each tag. None stands for 0.5.
    """

    count: int
    names: Sequence[str] | None = None
    values: Sequence[str | float] | None = None
    columns: tuple[int, ...] | None = None
    former: Mapping[str, int] = field(default_factory=dict)
    renames: tuple[Rename, ...] = ()
    task: str = "single"
    thresholds: tuple[float, ...] | None = None

    @classmethod
    def named(cls, count: int, given: Any) -> Self:
        """So many classes, under the user's names if any are `given`."""
        names = None if given is None else checked_names(given)
        if names and len(names) != count:
            raise ArgumentError(
                f"The model has {count} classes, but ",
                CLASS_NAMES,
                f" has {len(names)} names. Give one per class, in the model's order.",
            )
        return cls(count, names)

    @classmethod
    def of(cls, values: Sequence[Any], given: Any) -> Self:
        """The classes that a model calls `values`, under the user's names if any are `given`."""
        own = [x.item() if isinstance(x, np.generic) else x for x in values]
        if len(own) < 2:
            raise ArgumentError(f"A classifier needs two classes or more, not only {some(own)}.")
        spelt, plain = list(map(samples.spelt, own)), own == list(range(len(own)))
        names = cls.named(len(own), given).names
        if names and set(names) == set(spelt) and names != spelt and not plain:
            raise ArgumentError(
                f"The model's classes are in the order {some(spelt)}, but ",
                CLASS_NAMES,
                f" has {some(names)}. Leave the names out.",
            )
        if plain:
            return cls(len(own), names or (spelt if isinstance(own[0], bool) else None))
        return cls(len(own), names or spelt, own if all(map(is_number, own)) else spelt)

    @cached_property
    def by_index(self) -> Self:
        """These classes for arrays of indices, in which a number is never the model's value."""
        return replace(self, values=None) if self._by_value else self

    @cached_property
    def today(self) -> Self:
        """These classes, for a label that must not be a former name."""
        return replace(self, former={}) if self.former else self

    def also_called(self, run: "Classes") -> Self:
        """A model's classes, which then also go by the names that a `run` has for them."""
        own = {index: place for place, index in reversed(list(enumerate(run.columns or ())))}
        names = {**run.former, **{name: index for index, name in enumerate(run.names or ())}}
        return replace(self, former={x: own[index] for x, index in names.items() if index in own})

    def parse(self, label: Any) -> int | None:
        """The index that `label` stands for, or `UNKNOWN`. None if it names no one class.

        A text is a name or a value, exactly or but for case, spacing and a number's spelling. Where
        no class is called by a number, digits are an index. What is left may be a former name, or a
        word for unknown.
        """
        if samples.is_gap(label) or not np.isscalar(label):
            return None
        if is_number(label):
            return self._of_number(label)
        text = samples.spelt(label)
        for spelt in (text, text.strip()):
            if spelt in self._exactly:
                return self._exactly[spelt]
        if (key := key_of(text)) in self._loosely:
            return self._loosely[key]
        if (number := whole(text)) is not None and not self._numerals:
            return self._of_number(number)
        if key in self._formerly:
            return self._formerly[key]
        return UNKNOWN if is_unknown(text) else None

    def index(self, label: Any) -> int:
        """As `parse`, but refuses a label that names no one class."""
        if (index := self.parse(label)) is None:
            raise ArgumentError(
                f"The label {self.problem(label)} Correct it, or label an input that belongs to "
                f'none of the classes "{self.spelling(UNKNOWN)}".'
            )
        return index

    def indices(self, labels: Any, count: int) -> np.ndarray:
        """The class index, or `UNKNOWN`, of `count` names, values, indices or one-hot rows."""
        return checked_indices(self.read(labels), count, self.count)

    def read(self, labels: Any) -> np.ndarray:
        """As `indices`, for a caller that goes on to check their number and range."""
        if labels is None:
            raise ArgumentError("Labels must be one class per sample, not None.")
        array = without_one_hot(label_array(labels), self.count)
        if array.dtype == object and array.ndim == 1:
            array = parts.column(map(_only, array, range(len(array))))
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim == 1 and (self._by_value or array.dtype.kind not in "biuf"):
            found: dict[Any, int] = {}
            for label in (listed := array.tolist()):
                if not np.isscalar(label) or label not in found:
                    found[label] = self.index(label)
            array = np.array([found[label] for label in listed], np.int64)
        return array

    def problem(self, label: Any) -> str:
        """Why `label` cannot be read, and which classes there are: the rest of a sentence."""
        label = label.item() if isinstance(label, np.generic) else label
        shown = f'"{label:.200}"' if isinstance(label, str) else f"{label!r:.200}"
        if isinstance(label, str) and key_of(label) in self._loosely:
            return f"{shown} fits several classes, so give its index."
        if (now := self._formerly.get(key_of(str(label)))) is not None:
            return f"{shown} is no longer a class. It is now {some([self.spelling(now)])}."
        known = [*(self.names or ()), *map(samples.spelt, self.values or ())]
        listed = self.values if self._by_value else self.names
        if isinstance(label, str) and known and self.count > 8:
            hint = f"The closest are {closest(label[:200], dict.fromkeys(known))}."
        elif listed:
            hint = f"They are {some(listed, 8)}."
        else:
            hint = f"They have no names, and their indices run from 0 to {self.count - 1}."
        whose = "the run's" if self.columns else "the model's"
        return f"{shown} is not one of {whose} classes. {hint}"

    def name(self, index: int) -> str | int:
        """A class's name, or its index if it has none."""
        return self.names[index] if self.names and 0 <= index < len(self.names) else int(index)

    def title(self, index: int) -> str:
        """A text for people that no other class has. `index` may be `UNKNOWN`."""
        if index == UNKNOWN:
            return "none of these"
        name = self.name(index)
        return f"{name} ({index})" if self._uses[name] > 1 else str(name)

    def spelling(self, index: int) -> str | int:
        """What a file holds for a class or `UNKNOWN`, so that `parse` reads it back."""
        if index == UNKNOWN:
            words = ("unknown", "(none of these)")
            return next((word for word in words if self.parse(word) == UNKNOWN), UNKNOWN)
        if self._uses[name := self.name(index)] < 2:
            return name
        return samples.spelt(self.values[index]) if self.values else int(index)

    def number(self, index: int) -> float | str:
        """The number that `parse` reads as this class: its index, or the model's own number.

        Where other classes are called by numerals, one without any keeps its spelling.
        """
        if index == UNKNOWN or not (self.values and self._by_value):
            return int(index)
        if not isinstance(value := self.values[index], str):
            return value
        number = whole(value)
        return (
            number if number is not None and self.parse(number) == index else self.spelling(index)
        )

    def phrase(self, indices: Collection[int]) -> str:
        """`class "fraud"` or `classes 3, 5`, for a message."""
        return f"{'class' if len(indices) == 1 else 'classes'} {some(map(self.name, indices))}"

    def _of_number(self, number: Any) -> int | None:
        if self._by_value:
            found = self._valued.get(number, self._valued.get(samples.spelt(number)))
            found = self._formerly.get(key_of(samples.spelt(number))) if found is None else found
        else:
            found = int(number) if 0 <= number < self.count and number == int(number) else None
        return UNKNOWN if found is None and number == UNKNOWN else found

    @cached_property
    def _by_value(self) -> bool:
        return any(not isinstance(x, str) or re.fullmatch(r"-?\d+", x) for x in self.values or ())

    @cached_property
    def _numerals(self) -> bool:
        return any(isinstance(key, int) for key in self._loosely)

    @cached_property
    def _valued(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.values or ())}

    @cached_property
    def _formerly(self) -> dict[str | int, int]:
        return {key_of(name): index for name, index in self.former.items()}

    @cached_property
    def _uses(self) -> Counter[str | int]:
        return Counter(self.names or ())

    @cached_property
    def _exactly(self) -> dict[str | int, int | None]:
        return self._called(str)

    @cached_property
    def _loosely(self) -> dict[str | int, int | None]:
        return self._called(key_of)

    def _called(self, spell: Callable[[str], str | int]) -> dict[str | int, int | None]:
        """Each spelling's class. Names win over values, and a shared spelling gives None."""
        found: dict[str | int, int | None] = {}
        for names in (map(samples.spelt, self.values or ()), self.names or ()):
            own: dict[str | int, int | None] = {}
            for index, name in enumerate(map(spell, names)):
                own[name] = None if name in own else index
            found |= own
        return found


def distinct(names: Sequence[str]) -> list[str]:
    """Classes may share a name, as ImageNet's two cranes do. The later ones get their count."""
    met: Counter[str] = Counter()
    found = []
    for name in names:
        met[name] += 1
        found.append(name if met[name] == 1 else f"{name}\t{met[name]}")
    return found


def renumbered(labels: np.ndarray, places: Sequence[int] | np.ndarray) -> np.ndarray:
    """Each label's entry of `places`. Negative labels, such as `UNKNOWN`, stay as they are."""
    return np.where(labels < 0, labels, np.asarray(places, labels.dtype)[labels.clip(0)])


def key_of(label: str) -> str | int:
    """Equal for two spellings of one label."""
    number = whole(label)
    return loose(label) if number is None else number


def whole(label: str) -> int | None:
    """The whole number that `label` spells, if it spells one."""
    return int(match[1]) if (match := _WHOLE.fullmatch(label.strip())) else None


def is_unknown(label: str) -> bool:
    """Whether `label` is a word for `UNKNOWN`, unless a class is called so."""
    return key_of(label.strip().strip("()")) in (UNKNOWN, "unknown", "none of these")


def _only(label: Any, row: int) -> Any:
    """The one class in a label that may be a list."""
    if not has_parts(label):
        return label
    if len(label) != 1 or isinstance(label, Mapping):
        raise _not_single(row, f"the label {label!r:.60}")
    return next(iter(label))


def _not_single(row: int, what: str) -> ArgumentError:
    return ArgumentError(
        f"Sample {row} has {what}, where one class is needed. For a multi-label model, build with ",
        Option("task", "multilabel"),
        ".",
    )


def checked_indices(labels: Any, count: int, classes: int | None = None) -> np.ndarray:
    """`count` class indices as int64, each `UNKNOWN` or below `classes` where that is known."""
    array = checks.as_array(labels, "the labels")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) > 1).any():
        raise _not_single((array.sum(axis=1) > 1).argmax(), "several tags")
    if array.ndim != 1:
        advice = " For one-hot labels, pass labels.argmax(1)." * samples.is_one_hot(array)
        raise ArgumentError(
            f"Labels must be one class index per sample, but their shape is {array.shape}.{advice}"
        )
    checks.one_each(array, count)
    if array.dtype == object:
        array = checks.as_array(array.tolist(), "the labels")
    if array.dtype.kind not in "biuf":
        raise ArgumentError(
            f"Labels must be class indices, not values like {some(array[:3].tolist())}. "
            "Number the classes as the model does, and pass their names as ",
            Option("class_names"),
            ".",
        )
    limit = checks.MAX_CLASSES if classes is None else classes
    values = array.astype(np.float64)
    indices = (values >= 0) & (values < limit) & (values == np.floor(values))
    wrong = ~indices & (values != UNKNOWN)
    if wrong.any():
        raise ArgumentError(
            f"Labels must be class indices from 0 to {limit - 1}, but they include "
            f"{some(np.unique(array[wrong]).tolist())} (first at sample {wrong.argmax()}). "
            "Correct those samples or leave them out. An input that belongs to none of the classes "
            f"has the label lk.UNKNOWN, which is {UNKNOWN}."
        )
    return array.astype(np.int64)


def checked_names(names: Any) -> list[str]:
    """One name per class index, from a sequence or from a mapping like `id2label`."""
    if isinstance(names, Mapping) and set(names) == set(range(len(names))):
        names = [names[index] for index in range(len(names))]
    if (
        isinstance(names, str | Mapping | set)
        or not isinstance(names, Collection)
        or not len(names)
    ):
        raise ArgumentError("class_names must be a list with one name per class, in class order.")
    return [str(name) for name in names]
