"""What adding, renaming and merging do to a run's classes, and which such requests are refused."""

import hashlib
import json
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.classes import UNKNOWN, Classes, Rename, distinct, is_unknown, key_of, whole
from layerknn.core.errors import ArgumentError, Either, some
from layerknn.core.tasks import task_of

_MERGING = Either("rename_classes", "layerknn rename-classes")


@dataclass(frozen=True)
class ClassChange:
    """The `classes` after a change, and the index among them of each earlier one, in `places`."""

    classes: Classes
    places: tuple[int, ...]

    @property
    def merges(self) -> bool:
        """Whether some classes have become one. Nothing else changes an index."""
        return len(set(self.places)) < len(self.places)

    @classmethod
    def adding(cls, classes: Classes, names: Any) -> Self:
        """Appends classes that the model lacks."""
        if np.isscalar(names):
            names = [names]
        if isinstance(names, Mapping | set | frozenset) or not isinstance(names, Iterable):
            raise ArgumentError(f"Give the new classes' names as a list, not {names!r:.60}.")
        new = [_checked_name(name) for name in names]
        for name in new:
            if (index := classes.today.parse(name)) not in (None, UNKNOWN) or _uses(classes, name):
                found = "several classes" if index is None else classes.phrase([index])
                raise ArgumentError(
                    f'"{name}" already stands for {found}. Choose another name, or change that '
                    "one with ",
                    _MERGING,
                    ".",
                )
        _check_new(new, new)
        if classes.count + len(new) > checks.MAX_CLASSES:
            raise ArgumentError(f"A run can have at most {checks.MAX_CLASSES:,} classes.")
        return cls._of(classes, [*_names(classes), *new], range(classes.count), {})

    @classmethod
    def renaming(cls, classes: Classes, asked: Any, recorded: Sequence[str], model: str) -> Self:
        """Renames all classes in `asked` at once, and merges those that then share a name.

        Args:
            recorded: The journal's names. One that the run lacks can be given to one of its own.
            model: The run's model key.
        """
        names, (own, foreign) = _names(classes), _requests(classes, asked, recorded)
        after = [own.get(index, name) for index, name in enumerate(distinct(names))]
        _check_new(list(dict.fromkeys(own.values())), [x for x in own.values() if x not in names])
        # A class that is merged into another leaves its place, and the other keeps its own.
        stays = {name: index for index, name in enumerate(after) if index not in own}
        heads = [stays.setdefault(name, index) for index, name in enumerate(after)]
        if len(set(heads)) < len(heads):
            task_of(classes).refuse("Merging classes")
        position = {head: place for place, head in enumerate(sorted(set(heads)))}
        if len({heads[index] for index in classes.columns or range(classes.count)}) < 2:
            raise ArgumentError(
                "That would make one class of all the model's, and a classifier needs two or more."
            )
        new, places = [own.get(x, names[x]) for x in position], [position[x] for x in heads]
        renamed = {head: own[head] for head in position if head in own}
        change = cls._of(classes, new, places, renamed, list(position))
        now, targets = change.classes, {}
        for name, target in foreign.items():
            if (index := now.today.parse(target)) is None or index == UNKNOWN:
                raise ArgumentError(
                    f'Only the journal has the class "{name}", so its new name must be one of the '
                    f"run's classes, but {now.today.problem(target)}"
                )
            targets[name] = index
        spelt, before = distinct(new), (*distinct(names), *targets)
        later = tuple(spelt[index] for index in (*places, *targets.values()))
        if before == later:
            return cls(classes, tuple(places))
        story = json.dumps([model, [x.key for x in classes.renames], before, later])
        step = Rename(hashlib.sha256(story.encode()).hexdigest()[:16], model, before, later)
        now = replace(now, renames=(*now.renames, step), former={**now.former, **targets})
        return replace(change, classes=now)

    @classmethod
    def _of(
        cls,
        old: Classes,
        names: list[str],
        places: Sequence[int],
        renamed: Mapping[int, str],
        kept: Sequence[int] | None = None,
    ) -> Self:
        """`kept` are the earlier classes that go on, and `renamed` has the new names of some."""
        if names == _names(old) and list(places) == list(range(old.count)):
            return cls(old, tuple(places))
        columns = tuple(places[index] for index in old.columns or range(old.count))
        new = Classes(len(names), tuple(names), None, columns, {}, old.renames, old.task)
        if old.thresholds:
            added = len(names) - old.count
            new = replace(new, thresholds=(*old.thresholds, *[0.5] * added))
        new = replace(new, values=_values(old, names, renamed, kept or range(old.count)))
        former = dict(old.former)
        for spellings in (map(samples.spelt, old.values or ()), distinct(_names(old))):
            former |= {name: index for index, name in enumerate(spellings)}
        gone = {name: places[index] for name, index in former.items() if not _uses(new, name)}
        return cls(replace(new, former=gone), tuple(places))


def repeats(classes: Classes, asked: Any) -> bool:
    """Whether `asked` is the run's latest rename once more."""
    if not classes.renames or not isinstance(asked, Mapping):
        return False
    last = classes.renames[-1]
    done = {(key_of(x), key_of(y)) for x, y in zip(last.before, last.after, strict=True) if x != y}
    return done == {(key_of(str(x)), key_of(str(y))) for x, y in asked.items() if x != y}


def _names(classes: Classes) -> list[str]:
    """Classes without names are called by their indices."""
    return [str(classes.name(index)) for index in range(classes.count)]


def _uses(classes: Classes, name: str) -> bool:
    """Whether `name` is a name or value of one or more classes, but for case and spacing."""
    return key_of(name) in classes._loosely


def _go_by_numbers(classes: Classes) -> bool:
    """Whether a number stands for the class that is called so."""
    numerals = [(whole(name), index) for index, name in enumerate(_names(classes))]
    numerals = [pair for pair in numerals if pair[0] is not None]
    return classes._by_value or (bool(numerals) and all(x == index for x, index in numerals))


def _values(
    old: Classes, names: list[str], renamed: Mapping[int, str], kept: Sequence[int]
) -> list[str | float] | None:
    """What labels may call each class besides its name.

    A class that is called 4 stays the label 4 when a merge lowers its index.
    """
    numbered, before = _go_by_numbers(old), _names(old)

    def called(name: str) -> str | int:
        return number if numbered and (number := whole(name)) is not None else name

    values: list[str | float] = list(old.values or map(called, before))
    if numbered and not old._by_value:
        values = list(range(old.count))
    for index, name in renamed.items():
        if values[index] == before[index] or (numbered and whole(name) is not None):
            values[index] = called(name)
    values = [*(values[index] for index in kept), *map(called, names[len(kept) :])]
    indices = not old._by_value and all(x in (i, names[i]) for i, x in enumerate(values))
    return None if indices else values


def _requests(
    classes: Classes, asked: Any, recorded: Sequence[str]
) -> tuple[dict[int, str], dict[str, Any]]:
    """The new names of the run's classes by index, and of those that only the journal has."""
    if not isinstance(asked, Mapping):
        raise ArgumentError(
            f'Give the new names as a dictionary, like {{"old": "new"}}, not {asked!r:.60}.'
        )
    today, journal = classes.today, {key_of(name): name for name in recorded}
    own: dict[int, Any] = {}
    foreign: dict[str, Any] = {}
    for old, new in asked.items():
        if (index := today.parse(old)) is not None and index != UNKNOWN:
            if own.setdefault(index, new) != new:
                raise ArgumentError(f"There are two new names for {today.phrase([index])}.")
        elif (done := classes.parse(old)) not in (None, UNKNOWN) and done == today.parse(new):
            continue  # An earlier call did this.
        elif (key := key_of(str(old))) in journal and not _uses(today, str(old)):
            foreign[journal[key]] = new
        else:
            raise ArgumentError(f"Nothing was renamed, since {classes.problem(old)}")
    return {index: _new_name(today, new, own) for index, new in own.items()}, foreign


def _new_name(classes: Classes, given: Any, leaving: Collection[int]) -> str:
    """The name that `given` asks for. A merge takes the exact name of its class, or a number."""
    names, index = distinct(_names(classes)), classes.parse(given)
    if checks.is_whole(given) and index is not None and index != UNKNOWN:
        return names[index] if index not in leaving else str(classes.name(index))
    name = _checked_name(given)
    if _names(classes).count(name) == 1:
        return name
    alike = {i for i, x in enumerate(_names(classes)) if key_of(x) == key_of(name)}
    index = classes.parse(name)
    if taken := sorted({*alike, UNKNOWN if index is None else index} - {*leaving, UNKNOWN}):
        exact = classes.spelling(taken[0])
        raise ArgumentError(
            f'"{name}" already stands for {classes.phrase(taken)}. To merge with it, write '
            f"{some([exact])}. Otherwise choose another name."
        )
    return name


def _checked_name(given: Any) -> str:
    if not (isinstance(given, str) or checks.is_whole(given)):
        raise ArgumentError(f"A class's name must be a text or a whole number, not {given!r:.60}.")
    name = str(given).strip()
    kinds = {unicodedata.category(letter) for letter in name}
    if not kinds - {"Cf", "Zs"}:
        raise ArgumentError("A class's name cannot be empty.")
    if kinds & {"Cc", "Cs", "Zl", "Zp"}:
        raise ArgumentError(f"A class's name must be one line of plain text, not {name!r:.60}.")
    return name


def _check_new(names: Sequence[str], unused: Iterable[str]) -> None:
    """Refuses `names` that labels could not tell apart, and `unused` ones that mean no class."""
    if name := next(filter(is_unknown, unused), None):
        raise ArgumentError(
            f'"{name}" is the label of inputs that belong to no class. Choose another name.'
        )
    met: dict[str | int, str] = {}
    for name in names:
        if (key := key_of(name)) in met:
            raise ArgumentError(
                f'The names "{met[key]}" and "{name}" are the same, or differ only in case or '
                "spacing. Give each class once, in one spelling."
            )
        met[key] = name
