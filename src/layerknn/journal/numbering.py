"""Which class each of a journal's class numbers stands for, through all renames.

A number never changes, so a rename writes no record again. It changes the number's name, and after
a merge several numbers share one. The journal also keeps its renames, each with the names that it
had before. A reader applies those of its run's renames that the journal lacks, and the next writer
stores the result.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import msgspec
import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes, Rename, distinct, key_of
from layerknn.core.errors import Error, Option
from layerknn.core.tasks import SINGLE
from layerknn.journal.database import Connection, put
from layerknn.journal.payloads import Translation

_NAMES, _RENAMES, _TASK = "classes", "renames", "task"
_Steps = list[tuple[Rename, list[str]]]
"""Each rename, with the name that each number had before it."""


@dataclass(frozen=True, eq=False)
class Numbering:
    """A journal's class numbers, as one run sees them.

    Attributes:
        names: Each number's name.
        renames: Those that lead to the run's names, whichever run made them.
        behind: Whether it lacks any.
        changes: The settings that a writer has to store, with their values.
    """

    translation: Translation
    names: tuple[str, ...] = ()
    renames: tuple[Rename, ...] = ()
    behind: bool = False
    changes: tuple[tuple[str, str], ...] = ()

    def keep(self, connection: Connection) -> None:
        for name, value in self.changes:
            put(connection, name, value)


def read(connection: Connection, classes: Classes, model: str) -> Numbering:
    """The numbering for a run with these classes and this model key."""
    stored = connection.settings(_NAMES, _RENAMES, _TASK, "last_record")
    if (task := stored.get(_TASK, SINGLE)) == classes.task:
        return _of_names(stored, classes, model)
    if stored["last_record"]:
        raise Error(
            "This journal was begun with ",
            Option("task", task),
            ", and this run has ",
            Option("task", classes.task),
            ". Their labels cannot be compared, so give this run a journal of its own.",
        )
    found = _of_names(stored, classes, model)
    return replace(found, changes=(*found.changes, (_TASK, classes.task)))


def _of_names(stored: Mapping[str, str], classes: Classes, model: str) -> Numbering:
    known, history, names = stored[_NAMES], stored.get(_RENAMES, "[]"), classes.names
    if names is None:
        # They go by their index, which a run like this one may have made their name since.
        if classes.count == checks.MAX_CLASSES or not _began_as_numbers(known, history):
            return Numbering(Translation())
        names = list(map(str, range(classes.count)))
    return _between(known, history, tuple(names), classes.renames, model)


@lru_cache(maxsize=8)
def _began_as_numbers(stored: str, history: str) -> bool:
    steps = msgspec.json.decode(history, type=_Steps)
    return (steps[0][1] if steps else json.loads(stored))[:2] == ["0", "1"]


@lru_cache(maxsize=8)
def _between(
    stored: str, history: str, names: tuple[str, ...], renames: tuple[Rename, ...], model: str
) -> Numbering:
    known, steps, own = (
        json.loads(stored),
        msgspec.json.decode(history, type=_Steps),
        distinct(names),
    )
    taken = {rename.key for rename, _ in steps}
    pending = [rename for rename in renames if rename.key not in taken]
    for rename in pending:
        places, new = _matched(known, steps, rename.before)
        steps.append((rename, known := known + new))
        known = [x if y == UNKNOWN else rename.after[y] for x, y in zip(known, places, strict=True)]
    seen = len(steps) if pending else _seen(steps, own, renames, model)
    earlier = steps[seen][1] if seen < len(steps) else []
    to_run, new = _matched(earlier + known[len(earlier) :], steps, own)
    changes = {_NAMES: json.dumps(known + new)} if new or pending else {}
    if pending:
        changes[_RENAMES] = msgspec.json.encode(steps).decode()
    translation = Translation()
    if to_run != list(range(len(own))):
        numbers = {index: number for number, index in reversed(list(enumerate(to_run)))}
        translation = Translation(np.array([numbers[x] for x in range(len(own))]), np.array(to_run))
    every = tuple(rename for rename, _ in steps[:seen])
    return Numbering(translation, (*known, *new), every, bool(pending), tuple(changes.items()))


def _seen(steps: _Steps, own: Sequence[str], renames: Sequence[Rename], model: str) -> int:
    """How many `steps` come before the first that renamed these very classes without this run.

    A process may be in the middle of a call when another renames, or work on a copy of the run. It
    goes on by the names from before, since a swap would mislead it.
    """

    def begin_alike(names: Sequence[str]) -> bool:
        return all(x == y for x, y in zip(own, names, strict=False))

    for place, (rename, _) in enumerate(steps):
        unseen = rename.model == model and rename not in renames
        if unseen and begin_alike(rename.before) and not begin_alike(rename.after):
            return place
    return len(steps)


def _matched(known: list[str], steps: _Steps, own: Sequence[str]) -> tuple[list[int], list[str]]:
    """Each number's index in `own`, and the names in `own` that get the next numbers.

    A name that is spelt otherwise, but for case and spacing, is the same class. A number whose name
    is not in `own` goes by its former ones, which a retrained model may still use.
    """
    exactly = {name: index for index, name in enumerate(own)}
    uses = Counter(map(key_of, own))
    loosely = {key: index for index, name in enumerate(own) if uses[key := key_of(name)] == 1}
    places = [UNKNOWN] * len(known)
    for names in (known, *(names for _, names in reversed(steps))):
        for number, name in enumerate(names):
            if places[number] == UNKNOWN:
                places[number] = exactly.get(name, loosely.get(key_of(name), UNKNOWN))
    new = sorted(set(range(len(own))).difference(places))
    return places + new, [own[index] for index in new]
