"""Reads the labels that people type, in data files and in tables of corrections."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from layerknn.core.cells import literal
from layerknn.core.classes import UNKNOWN, Classes, is_unknown, key_of, whole
from layerknn.core.errors import ArgumentError, Either, Error, Message, Option, some, warn
from layerknn.core.tasks import ENTITIES, SINGLE, Multilabel, task_of
from layerknn.core.wording import loose
from layerknn.data.schema import is_padded
from layerknn.data.settings import Reading
from layerknn.data.tables.formats import DELIMITED, WORKBOOKS, nested, open_table
from layerknn.data.tables.table import Text
from layerknn.data.tables.writing import unguarded

_CLASS_NAMES = Either("class_names", "--class-names")
# In the audit's table, a copy of the labels as they were, which nobody edits.
AUDITED = "audited_label"
_REMEDY = Message("Correct the label, or build with ", _CLASS_NAMES, ".")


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
            _CLASS_NAMES,
            ".",
            " Or has the model no classification head?" * (classes >= 2 * len(names)),
        )
    warn(
        f"The model does not name its classes, so they are taken to be the labels in sorted order "
        f"({_order(names)}). If it was trained with another order, use ",
        _CLASS_NAMES,
        ".",
    )
    return names


def warn_if_reordered(given: Sequence[str], own: Sequence[str]) -> None:
    """Names may replace the model's own, but its own in other places are probably a mistake."""
    known = set(map(key_of, own))
    pairs = zip(map(key_of, given), map(key_of, own), strict=False)
    if any(new != old and new in known for new, old in pairs):
        warn(
            _CLASS_NAMES,
            f" has the model's own names in another order ({_order(given)}). The "
            f"model says {_order(own)}. Leave the option out unless the model is wrong.",
        )


def indices(labels: Mapping[str, str], classes: Classes) -> dict[str, int]:
    """The class index of each of a data file's `labels`, which maps them to their places."""
    found = placed(labels, classes)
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


def placed(labels: Mapping[str, str], classes: Classes, remedy: object = _REMEDY) -> dict[str, int]:
    """The class index of each of `labels`. A refusal names the label's place and the `remedy`."""
    found = {}
    for label, place in labels.items():
        if (index := classes.parse(str(label))) is None:
            raise Error(f"{place}: the label {classes.problem(label)} ", remedy)
        found[label] = index
    return found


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
    restored = unguarded if path.suffix.lower() in DELIMITED + WORKBOOKS else str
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
