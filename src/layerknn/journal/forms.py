"""The forms in which people see a journal's labels, and give them back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from layerknn.core import checks, raw_labels, samples
from layerknn.core.classes import UNKNOWN, Classes, Rename, distinct
from layerknn.core.errors import ArgumentError, warn
from layerknn.core.parts import column
from layerknn.core.raw_labels import rows_of, without_index_lists
from layerknn.core.tasks import SINGLE, task_of
from layerknn.data.labels import check_numbers
from layerknn.data.tables.formats import nested
from layerknn.journal.translation import Unread

if TYPE_CHECKING:
    import pandas as pd


class Given(NamedTuple):
    """A label as it was given.

    Attributes:
        place: Names it in a refusal.
        text: The one that stood beside it.
        renames: Those that came after its sheet was handed out.
    """

    label: Any
    place: str
    text: str | None = None
    renames: Sequence[Rename] = ()


@dataclass(frozen=True)
class Forms:
    """Those of single labels."""

    classes: Classes

    @property
    def instruction(self) -> str:
        """What to write into a sheet."""
        return (
            f'Put each input\'s class in the column "label", or "{self.classes.spelling(UNKNOWN)}" '
            "if it has none."
        )

    @property
    def choices(self) -> list[str]:
        """All that a cell can hold, if that is few enough to offer."""
        return [str(self.classes.spelling(x)) for x in (*range(self.classes.count), UNKNOWN)]

    def show(self, table: "pd.DataFrame", name: str) -> None:
        """Gives a column's labels the form that `Run.review` reads, and any names beside them."""
        classes, indices = self.classes, table[name].tolist()
        if not classes.names:
            return
        names = [classes.spelling(x) if x == UNKNOWN else classes.name(x) for x in indices]
        table.insert(list(table).index(name) + 1, f"{name}_name", np.array(names, object))
        if classes.values:
            numbers = list(map(classes.number, indices))
            # NumPy would make texts of the numbers beside a class that has only a name.
            mixed = any(isinstance(x, str) for x in numbers)
            table[name] = np.array(numbers, object if mixed else None if numbers else int)

    def rows(self, labels: Any, several: bool = True) -> list[Any]:
        """Each input's label, still unread. Unless there are `several`, it may stand alone."""
        if hasattr(labels, "columns") and labels.shape[1:] not in ((1,), (self.classes.count,)):
            raise ArgumentError("Give the labels as one column, and not as a whole table.")
        return as_list(labels, "labels")

    def cell(self, row: Sequence[str], position: int, restored: Callable[[str], str]) -> Any:
        """The label in a table's row, still unread."""
        return restored(row[position].strip())

    def of_reviewer(self, given: Sequence[Given]) -> list[Any]:
        """As `read`, for labels from Python about the queue, which shows today's names."""
        classes, labels = self.classes, [x.label for x in given]
        for label in labels if classes.former else ():
            if classes.today.parse(label) != classes.parse(label):
                raise ArgumentError(f"The label {classes.problem(label)} Nothing was stored.")
        return classes.indices(labels, len(labels)).tolist()

    def read(self, given: Sequence[Given], by_people: bool = True) -> list[Any]:
        """The labels, as far as they can be read before `Translation.checked`."""
        classes, known = self.classes, dict[tuple[type, str], int]()
        labels = [self._renamed(x.label, x.renames) for x in given]
        for label, one in zip(labels, given, strict=True):
            if (key := (type(label), str(label))) not in known:
                if (index := classes.parse(label)) is None:
                    raise ArgumentError(
                        f"{one.place}: the label {classes.problem(label)} Correct it, write "
                        f'"{classes.spelling(UNKNOWN)}" for an input of no known class, or leave '
                        "it empty. Nothing was stored."
                    )
                known[key] = index
        pairs = zip(labels[::-1], given[::-1], strict=True)
        if by_people:
            check_numbers({x.strip(): y.place for x, y in pairs if isinstance(x, str)}, classes)
        return [known[type(label), str(label)] for label in labels]

    def note_blanks(self, labels: Iterable[Any]) -> None:
        """Warns if those `labels` that are blank may have been meant as answers."""

    def _renamed(self, typed: Any, renames: Sequence[Rename]) -> Any:
        """Today's spelling of what `typed` meant before `renames`, or else `typed` itself."""
        if not renames:
            return typed
        classes, name = self.classes, typed
        for rename in renames:
            name = rename.applied(name, by_index=not classes._by_value)
        if name != typed and name in (names := distinct(classes.names or ())):
            return str(classes.spelling(names.index(name)))
        return typed if classes.parse(name) is None else name


class PartsForms(Forms):
    """Those of labels with several parts."""

    @property
    def instruction(self) -> str:
        return (
            'Fill in the column "label" in the form that "prediction" has, with all of an input\'s '
            f'parts, or with "{raw_labels.NOTHING}" if it has none.'
        )

    @property
    def choices(self) -> list[str]:
        return []

    def show(self, table: "pd.DataFrame", name: str) -> None:
        def shown(label: Any) -> list[Any]:
            return [tuple(x) if isinstance(x, list) else x for x in task.to_json(label)]

        task = task_of(self.classes)
        table[name] = column(shown(x) if isinstance(x, frozenset) else None for x in table[name])

    def rows(self, labels: Any, several: bool = True) -> list[Any]:
        if not several:
            return [labels]
        if (rows := rows_of(labels)) is None:
            raise ArgumentError(f"Give the labels as a list with one each, not {labels!r:.60}.")
        return without_index_lists(column(rows)).tolist()

    def cell(self, row: Sequence[str], position: int, restored: Callable[[str], str]) -> Any:
        listed = nested(row, position)
        return super().cell(row, position, restored) if listed is None else listed

    def of_reviewer(self, given: Sequence[Given]) -> list[Any]:
        return PartsForms(self.classes.today).read(given, by_people=False)

    def read(self, given: Sequence[Given], by_people: bool = True) -> list[Any]:
        if by_people:
            check_numbers(
                {x.label: x.place for x in given[::-1] if isinstance(x.label, str)}, self.classes
            )
        tasks = {x: task_of(self._before(x)) for x in {tuple(one.renames) for one in given}}
        return [Unread(x.label, tasks[tuple(x.renames)], x.place, x.text) for x in given]

    def note_blanks(self, labels: Iterable[Any]) -> None:
        typed = [label.strip() for label in labels if isinstance(label, str)]
        # Whoever has said "nothing" in so many words knows the difference.
        if "" in typed and not any(raw_labels.is_nothing(x.strip("[]")) for x in typed if x):
            warn(
                f"{typed.count(''):,} of the labels are empty, and an empty label is no answer. To "
                f'answer that an input has no tag or entity, write "{raw_labels.NOTHING}".'
            )

    def _before(self, renames: Sequence[Rename]) -> Classes:
        """The classes under their names before `renames`. No merge has changed their order."""
        classes = self.classes
        if not renames or not classes.names:
            return classes
        names = list(classes.names)
        for rename in reversed(renames):
            earlier = dict(zip(rename.after[::-1], rename.before[::-1], strict=True))
            names = [earlier.get(name, name) for name in names]
        today = {name: index for index, name in enumerate(classes.names)}
        return replace(classes, names=names, former={**classes.former, **today})


def forms_of(classes: Classes) -> Forms:
    return (Forms if classes.task == SINGLE else PartsForms)(classes)


def is_blank(label: Any) -> bool:
    """Whether `label` is no answer. An empty list is one."""
    return samples.is_gap(label) or (isinstance(label, str) and not label.strip())


def as_list(values: Any, name: str) -> list[Any]:
    """The values of one column, or a single value."""
    if isinstance(values, list | tuple):  # NumPy would make texts of numbers beside a text.
        return list(values)
    return np.atleast_1d(checks.as_array(values, f"the {name}")).tolist()


def one_for_each(
    numbers: Sequence[int], labels: Sequence[Any], refusal: Callable[[int, int], Exception]
) -> dict[int, Any]:
    """Each record's label. `refusal` gets the position of one that differs from an earlier one."""
    first: dict[int, int] = {}
    for row, number in enumerate(numbers):
        if labels[other := first.setdefault(number, row)] != labels[row]:
            raise refusal(row, other)
    return {number: labels[row] for number, row in first.items()}
