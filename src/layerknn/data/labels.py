"""The labels that people type, in data files and in tables of corrections, and their columns."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Self

from layerknn.core.classes import CLASS_NAMES, UNKNOWN, Classes, is_unknown, key_of, whole
from layerknn.core.errors import ArgumentError, Error, Message, Option, some, warn
from layerknn.core.raw_labels import NOTHING, are_separated, literal
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE, Multilabel, allowed, task_of
from layerknn.core.wording import loose
from layerknn.data.records import Reading
from layerknn.data.schema import is_padded
from layerknn.data.tables.formats import as_json, nested, open_table, spelling
from layerknn.data.tables.table import Table, Text
from layerknn.data.tables.writers import restorer
from layerknn.data.words import ENTITY_KEYS

# In the audit's table, a copy of the labels as they were, which nobody edits.
AUDITED = "audited_label"
_REMEDY = Message("Correct the label, or build with ", CLASS_NAMES, ".")


def names_from(labels: Mapping[str, str], classes: int) -> list[str] | None:
    """The class names that training `labels` imply for a model with none. None for indices.

    Sorted order is how torchvision, Keras and scikit-learn number classes. That is only known
    when every class occurs.
    """
    known = [label for label in labels if not is_unknown(label)]
    numbers = list(map(whole, known))
    are_names = _are_codes(known) and len(known) == classes and set(numbers) != set(range(classes))
    if None not in numbers and not are_names:
        return None
    names = sorted(map(str, labels if len(labels) == classes else known))
    if len(names) != classes:
        raise Error(
            f"The model has {classes} classes without names, and the data has {len(names)} labels: "
            f"{some(names, 12)}. Correct the labels, or list the model's classes in its order "
            "with ",
            CLASS_NAMES,
            ".",
            " Or has the model no classification head?" * (classes >= 2 * len(names)),
        )
    warn(
        f"The model does not name its classes, so they are taken to be the labels in sorted order "
        f"({_order(names)}). If it was trained with another order, use ",
        CLASS_NAMES,
        ".",
    )
    return names


def warn_if_reordered(given: Sequence[str], own: Sequence[str]) -> None:
    """Names may replace the model's own, but its own in other places are probably a mistake."""
    known = set(map(key_of, own))
    pairs = zip(map(key_of, given), map(key_of, own), strict=False)
    if any(new != old and new in known for new, old in pairs):
        warn(
            CLASS_NAMES,
            f" has the model's own names in another order ({_order(given)}). The "
            f"model says {_order(own)}. Leave the option out unless the model is wrong.",
        )


def indices(labels: Mapping[str, str], classes: Classes) -> dict[str, int]:
    """The class index of each of a data file's `labels`, which maps them to their places."""
    found = {}
    for label, place in labels.items():
        if (index := classes.parse(str(label))) is None:
            raise Error(f"{place}: the label {classes.problem(label)} ", _REMEDY)
        found[label] = index
    check_numbers(labels, classes)
    warn_of_unknown(labels, classes)
    return found


def check_numbers(labels: Mapping[str, str], classes: Classes) -> None:
    """Where classes have names, no typed number silently passes for an index.

    `labels` map to their places. Each names a class, or is a cell with several parts.
    """
    if classes.task == ENTITIES:
        return
    if classes.task != SINGLE:
        task, tags = Multilabel(classes), dict[str, str]()
        for cell, place in labels.items():
            if literal(cell) is None and isinstance(own := task._of_cell(cell), set):
                tags |= {name: place for name in own if classes.parse(name) is not None}
        labels = tags
    named = set(
        map(key_of, [*(classes.names or ()), *map(str, classes.values or ()), *classes.former])
    )
    others = [label for label in labels if key_of(label) not in named]
    if classes.names and (numbers := [x for x in others if _is_index(x, classes)]):
        # One number among names is more likely a slip than an index.
        if len(others) < len(labels):
            raise Error(
                f'{labels[numbers[0]]}: the label "{numbers[0]}" is a number among names. Write '
                "all labels as names, or all as class indices."
            )
        warn(
            f"The labels are numbers, so they are read as class indices ({_order(classes.names)})."
        )


def _is_index(label: str, classes: Classes) -> bool:
    """Unless that is how layerknn itself writes the class, whose name is then shared."""
    index = classes.index(str(label))
    return index != UNKNOWN and str(classes.spelling(index)) != str(label)


def warn_of_unknown(labels: Mapping[str, str], classes: Classes) -> None:
    """People also write "unknown" where they have no label. `labels` maps each to its place."""
    for label, place in labels.items():
        if loose(label) == "unknown" and classes.parse(str(label)) == UNKNOWN:
            warn(
                f'{place}: the label "{label}" is read as "none of the classes", so that any '
                "answer to it is an error. If it means no label, delete such rows."
            )


def as_they_are(labels: Iterable[str]) -> dict[str, int | str]:
    """Labels or answers of a model whose classes are not known yet: all numbers, or all names.

    Spellings that differ only in case and spacing are one class. "unknown" may be one too.
    """
    found: dict[str, int | str] = {}
    spellings: dict[str, str] = {}
    for label in labels:
        is_none = is_unknown(label) and loose(label) != "unknown"
        found[label] = UNKNOWN if is_none else spellings.setdefault(loose(label), str(label))
    if _are_codes(x for x in found if found[x] != UNKNOWN):
        return found
    numbers = {label: x if isinstance(x, int) else whole(x) for label, x in found.items()}
    return found if None in numbers.values() else {x: n or 0 for x, n in numbers.items()}


def _are_codes(labels: Iterable[str]) -> bool:
    """Whether labels are texts even if they are digits: the file says so, or a leading zero."""
    return any(isinstance(label, Text) or is_padded(label) for label in labels)


def are_placeholders(labels: Iterable[str], names: Sequence[str] | None) -> bool:
    """Whether every label is "unknown", which is then what the data says in place of labels."""
    return set(map(loose, labels)) == {"unknown"} and "unknown" not in map(loose, names or ())


def _order(names: Sequence[str]) -> str:
    shown = [f"{index} = {name}" for index, name in enumerate(names[:12])]
    return ", ".join(shown + ["..."] * (len(names) > len(shown)))


def read_corrections(
    path: Path,
    reading: Reading,
    stored_ids: Sequence[Any],
    stored_labels: Sequence[Any],
    classes: Classes,
) -> dict[int, Any]:
    """The label for each position in `stored_ids` that the table names.

    `classes` are those of the rows, so for entities they are the words' tags.
    """
    # The files that layerknn writes have the usual names, whatever the training data's were.
    wanted = {role: [reading.given(role) or role, *reading.names(role)] for role in ("id", "label")}
    positions = {str(name): position for position, name in enumerate(stored_ids)}
    restored = restorer(path)
    table = open_table(path, wanted.values(), reading.encoding, reading.sheet)
    ids, given = (
        table.column(wanted[role], "See ", Option(f"{role}_column"), ".") for role in wanted
    )
    task, audited = task_of(classes), table.find([AUDITED])

    def label_at(cells: Sequence[str], position: int) -> Any:
        listed = None if classes.task == SINGLE else nested(cells, position)
        cell = restored(cells[position].strip()) if listed is None else listed
        if cell == "":
            raise ArgumentError("the label is empty. Fill it in, or delete the row.")
        if classes.task == SINGLE and classes.parse(cell) is None:
            raise ArgumentError(f"the label {classes.problem(cell)} ", _REMEDY)
        return task.one(cell)

    rows, was, typed = [], {}, dict[str, str]()
    for number, cells in table:
        try:
            rows.append((number, cells[ids], label_at(cells, given)))
        except ArgumentError as error:
            raise table.error(number, error) from None
        typed.setdefault(restored(cells[given].strip()), f"{path}, row {number}")
        if audited is not None:
            with suppress(ArgumentError):
                was[number] = label_at(cells, audited)
    check_numbers(typed, classes)
    found: dict[int, Any] = {}
    undoing = []
    for number, name, label in rows:
        spellings = (restored(name), name, restored(name.strip()))
        position = next((positions[x] for x in spellings if x in positions), None)
        if position is None:
            raise table.error(
                number,
                f'the run has no id "{name:.200}". Its ids look like {some(list(positions)[:3])}. '
                "A spreadsheet may have changed it, as 007 to 7: import that column as text.",
            )
        if found.setdefault(position, label) != label:
            raise table.error(number, f'an earlier row gives "{name}" another label. Keep one.')
        if was.get(number) == label != stored_labels[position]:
            undoing.append(number)
    if undoing:
        raise Error(
            f"{path}: row {some(undoing, 20)} would undo a correction that was made since the "
            f'audit. Delete such rows, or to undo them, delete the column "{AUDITED}".'
        )
    return found


_WORDS = {"true": True, "yes": True, "x": True, "false": False, "no": False}
_NUMBER = re.compile(r"([01])([.,]0*)?(e\+?0+)?")
_GLIMPSE = 1_000


def usual_names(reading: Reading) -> list[str]:
    """The names that the one column of labels may have, best first."""
    names = reading.names("label")
    if reading.given("label") or reading.task == SINGLE:
        return names
    answers = set(map(loose, reading.intake.answers))
    further = ["tags"] if reading.task == MULTILABEL else ENTITY_KEYS
    further = [name for name in further if loose(name) not in answers]
    if reading.task == ENTITIES:  # A column `label` may then be about the whole text.
        return [*filter(None, [reading.settings.label_column]), *further, *names]
    return [*names, *further]


def is_prodigys(table: Table) -> bool:
    """Whether the annotation tool Prodigy has exported it."""
    return "_input_hash" in table.header


@dataclass(frozen=True)
class LabelColumns:
    """One column of labels, or a column for each tag.

    Attributes:
        several: Whether a label may have several parts.
        empty_is_none: Whether an empty cell means no tag or entity. It is a missing label in a
            table that has another way to say that, or that has no label at all.
    """

    table: Table
    positions: Sequence[int]
    several: bool = False
    empty_is_none: bool = False

    @classmethod
    def of(
        cls,
        table: Table,
        reading: Reading,
        needed: bool,
        others: Collection[int | None],
        all_known: bool,
    ) -> Self | None:
        """`others` are columns with another use, and the inputs' are among them if `all_known`."""
        names, given = usual_names(reading), reading.given("label")
        one = table.find(names)
        positions = [] if one is None else [one]
        if reading.task in (None, MULTILABEL) and not given:
            each = _of_classes(table, reading.intake.classes, others, needed and one is None)
            if not each and one is None and needed and all_known:
                each = _of_flags(table, others)
            positions = each if each and (one is None or one in each) else positions
        if not positions and (needed or given):
            also = ", or give each tag a column with its name in ", CLASS_NAMES
            remedy = Option("label_column"), *(also if reading.task == MULTILABEL else ())
            table.column(reading.names("label"), "Name the column with ", *remedy, ".")
        if not positions:
            return None
        found = cls(table, positions, reading.task != SINGLE)
        is_of_parts = reading.task in (MULTILABEL, ENTITIES) or len(positions) > 1
        return replace(found, empty_is_none=is_of_parts and found._leaves_none_empty())

    @cached_property
    def names(self) -> list[str]:
        """Those of the tags, if each has a column."""
        return [self.table.header[x] for x in self.positions] if len(self.positions) > 1 else []

    def is_complete(self) -> bool:
        """Whether every row has a label."""
        rows = (self.cells(cells) for _, cells in self.table)
        return self.empty_is_none or all(map(all, rows))

    def shown_task(self, classes: Classes | None) -> str | None:
        """The task that the first labels show, if they are lists."""
        cells = (self.cells(cells)[0] for _, cells in self.table)
        shown = allowed(first := list(islice(filter(None, cells), _GLIMPSE)))
        known = (classes.names or ()) if classes else ()
        if shown == (SINGLE,) and are_separated(first, known):
            return MULTILABEL
        return shown[0] if shown in ((MULTILABEL,), (ENTITIES,)) else None

    def label(self, number: int, cells: Sequence[str]) -> str:
        """One row's label as it is typed, or as JSON spells it. A missing one is empty."""
        own = self.cells(cells)
        if not self.names:
            return own[0] or ("[]" if self.empty_is_none else "")
        typed = dict(zip(self.names, own, strict=True))
        for name, cell in typed.items():
            if _flag(cell) is None and (cell or not self.empty_is_none):
                problem = f'the column "{name}" has "{cell:.60}". Write 1 or 0 there.'
                raise self.table.error(number, problem)
        return as_json([name for name, cell in typed.items() if _flag(cell)])

    def cells(self, cells: Sequence[str]) -> list[str]:
        """Those of a row that hold its label."""
        return [(spelling(cells, x) if self.several else cells[x]).strip() for x in self.positions]

    def _leaves_none_empty(self) -> bool:
        found = False
        for _, cells in self.table:
            for cell in filter(None, self.cells(cells)):
                if _flag(cell) is False if self.names else cell in ("[]", NOTHING):
                    return is_prodigys(self.table)  # It writes both.
                found = True
        return found


@lru_cache
def _flag(cell: str) -> bool | None:
    """Whether a cell says yes or no. None if it says neither."""
    number = _NUMBER.fullmatch(cell.lower())
    return number[1] == "1" if number else _WORDS.get(cell.lower())


def _of_classes(
    table: Table, classes: Classes | None, others: Collection[int | None], needed: bool
) -> list[int]:
    """The column of each class, if all have one."""
    if classes is None or not classes.names:
        return []
    known = set(map(loose, (*classes.names, *classes.former)))
    found: dict[int, int] = {}
    for position, name in enumerate(table.header):
        index = classes.parse(name) if loose(name) in known and position not in others else None
        if index not in (None, UNKNOWN) and found.setdefault(index or 0, position) != position:
            raise Error(f'{table.path} has two columns for the tag "{name}". Rename one.')
    lacking = [classes.name(x) for x in range(classes.count) if x not in found]
    if lacking and needed and len(found) > 1:
        raise Error(f"{table.path} has a column for each tag but {some(lacking)}. Add those.")
    return [] if lacking else sorted(found.values())


def _of_flags(table: Table, others: Collection[int | None]) -> list[int]:
    """The columns that hold nothing but yes and no, if there are several."""
    left = {x for x, name in enumerate(table.header) if name} - {*others, *table.index}
    filled = set()
    for _, cells in table:
        flags = {x: cells[x].strip() for x in left if nested(cells, x) is None}
        left = {x for x, flag in flags.items() if not flag or _flag(flag) is not None}
        filled |= {x for x in left if flags[x]}
    return sorted(left & filled) if len(left & filled) > 1 else []
