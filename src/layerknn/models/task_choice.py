"""Which task a new run has, by its model and its labels."""

from typing import Any

import numpy as np

from layerknn.core import checks, raw_labels, tasks
from layerknn.core.classes import checked_names
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.raw_labels import rows_of
from layerknn.core.tasks import ENTITIES, MULTILABEL, SINGLE, TASKS
from layerknn.models.callers import Caller
from layerknn.models.options import BuildOptions
from layerknn.models.preprocessors import Preparer


def known(model: Caller | Preparer, options: BuildOptions) -> str | None:
    """The task, if it is settled before any label is read."""
    if options.task is not None:
        checks.choice(options.task, "task", TASKS)
    return options.task or (model.tasks[0] if len(model.tasks) == 1 else None)


def own_names(model: Caller | Preparer) -> list[str]:
    """What a model calls its classes, if it says."""
    return list(map(str, model.classes() or ()))


def chosen(model: Caller | Preparer, labels: Any, options: BuildOptions) -> str:
    """The task of the `options`, if nothing contradicts it, or else the one that is left."""
    labels, names = _telling(labels), _names(model, options)
    rows = rows_of(labels) or ()
    typed = [label for label in rows if isinstance(label, str)]
    asked, possible, fitting = options.task, model.tasks, tasks.allowed(labels)
    # A class may have any name, also one that spells a list.
    if typed and len(typed) == len(rows) and (asked == SINGLE or names.issuperset(typed)):
        fitting = (SINGLE,)
    if isinstance(model, Caller) and model.absent and (asked or fitting[0]) != SINGLE:
        raise ArgumentError(
            "A run without a model needs one class for each input. Give a model for the task "
            f'"{asked or fitting[0]}".'
        )
    if asked is None:
        has_thresholds = options.model.thresholds is not None
        may_be_tags = MULTILABEL in possible and fitting != (ENTITIES,)
        if may_be_tags and raw_labels.are_separated(set(typed), names):
            # The name of one class often has a comma, and seldom another separator.
            is_plain = raw_labels.are_separated({x for x in typed if "," not in x}, names)
            if (
                SINGLE in possible
                and SINGLE in fitting
                and not (names or has_thresholds or is_plain)
            ):
                raise ArgumentError(
                    "Some labels list others, with commas between them. Give ",
                    Option("task", MULTILABEL),
                    " if those are several tags, or ",
                    Option("task", SINGLE),
                    " if they are classes of their own.",
                )
            return MULTILABEL
        if may_be_tags and has_thresholds and MULTILABEL in fitting:
            return MULTILABEL
        # One-hot rows and lists of one name are single labels, unless the model says otherwise.
        if SINGLE in possible and SINGLE in fitting:
            return SINGLE
        return tasks.settled(labels, None, possible)
    # A plain label may be a cell that lists several.
    fitting = TASKS if fitting == (SINGLE,) else fitting
    for whose, allowed in (("the model", possible), ("the labels", fitting)):
        if asked not in allowed:
            raise ArgumentError(
                Option("task", asked),
                f" does not fit {whose}, whose task is {' or '.join(some([x]) for x in allowed)}. "
                f"Leave it out, or change {whose}.",
            )
    return asked


def _names(model: Caller | Preparer, options: BuildOptions) -> set[str]:
    """What the user and the model call its classes."""
    given = () if options.class_names is None else checked_names(options.class_names)
    return {*own_names(model), *given}


def _telling(labels: Any) -> Any:
    """Of an array of numbers, the row that is least like a single label's is enough."""
    labels = checks.as_array(labels, "the labels") if hasattr(labels, "detach") else labels
    if not (isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf" and labels.size):
        return labels
    return labels[[abs(labels.reshape(len(labels), -1).sum(axis=1) - 1).argmax()]]
