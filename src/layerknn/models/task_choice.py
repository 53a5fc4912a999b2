"""Which task a new run has, by its model and its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerknn.core import checks, tasks
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.tasks import MULTILABEL, SINGLE, TASKS
from layerknn.models.calling import Caller
from layerknn.models.options import BuildOptions
from layerknn.models.preprocessors import Preparer

_PROBLEM_TYPES = {
    "single_label_classification": (SINGLE,),
    "multi_label_classification": (MULTILABEL,),
}


def of_model(model: Caller | Preparer) -> Sequence[str]:
    """The tasks that a model may have, by what it declares."""
    if isinstance(model, Caller):
        return model.tasks
    return _PROBLEM_TYPES.get(model.adapted.task() or "", (SINGLE, MULTILABEL))


def chosen(model: Caller | Preparer, labels: Any, options: BuildOptions) -> str:
    """The task of the `options`, if nothing contradicts it, or else the one that is left."""
    labels = _telling(labels)
    asked, possible, fitting = options.task, of_model(model), tasks.allowed(labels)
    if asked is not None:
        checks.choice(asked, "task", TASKS)
    if isinstance(model, Caller) and model.absent and (asked or fitting[0]) != SINGLE:
        raise ArgumentError(
            "A run without a model needs one class for each input. Give a model for the task "
            f'"{asked or fitting[0]}".'
        )
    if asked is None:
        # One-hot rows and lists of one name are single labels, unless the model says otherwise.
        if SINGLE in possible and SINGLE in fitting:
            has_thresholds = options.model.thresholds is not None and len(fitting) > 1
            return MULTILABEL if has_thresholds and MULTILABEL in possible else SINGLE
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


def _telling(labels: Any) -> Any:
    """Of an array of numbers, the row that is least like a single label's is enough."""
    labels = checks.as_array(labels, "the labels") if hasattr(labels, "detach") else labels
    if not (isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf" and labels.size):
        return labels
    return labels[[abs(labels.reshape(len(labels), -1).sum(axis=1) - 1).argmax()]]
