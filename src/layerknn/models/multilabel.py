"""A multi-label model's answers in any form, as a logit for each label.

A function may return scores, scores by name, zeros and ones, or lists of names, and a column may
hold lists or separated names. Scores are probabilities if all that the build sees lie from 0 to 1.
Labels without scores get placeholders. A model that does not name its labels has them in the order
of the labels' columns, or else sorted, as `MultiLabelBinarizer` has.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from layerknn.core import checks, parts, raw_labels, samples, tasks
from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.outputs import Activations
from layerknn.core.raw_labels import as_list, is_list, rows_of
from layerknn.data.batches import Batch
from layerknn.models import opaque, scores
from layerknn.models.callers import Caller, Independent, calling
from layerknn.models.opaque import Opaque
from layerknn.models.options import BuildOptions
from layerknn.models.scores import ScoreScale, checked_thresholds

# The probability that stands for a label that a model without scores has not given.
BARE_ABSENCE = 0.01
ResultRows = np.ndarray | list[Any]
"""A matrix of numbers, or else what the model said about each sample."""


@dataclass(frozen=True)
class Labeller(Opaque):
    """A multi-label model that is called and not traced."""

    scale: ScoreScale = field(default_factory=ScoreScale)

    @classmethod
    def planned(
        cls, caller: Caller, sample: Batch, names: Callable[[], list[str]], options: BuildOptions
    ) -> tuple[Self, np.ndarray]:
        """As `Opaque.tried`. `names` gives those in the labels."""
        batches = opaque.few_batches(caller, sample, options)
        results = [_asked(caller, batch) for batch in batches]
        rows = [row for result in results for row in result.result]
        classes = _classes(caller, rows, sample.labels, names, options.class_names)
        imposed = checked_thresholds(options.model.thresholds, classes)
        thresholds = imposed or caller.thresholds()
        classes = replace(classes, thresholds=thresholds)
        read = [_read(x, classes, caller.answers) for x in results]
        values = np.concatenate([np.empty((0, classes.count)), *(x for x, _, _ in read)])
        problems = [problem for _, _, found in read for problem in found.values()]
        if opaque.are_many(len(problems), len(rows)):
            raise ArgumentError(problems[0])
        known = values[~np.isnan(values)]
        gives = results[0].gives if results else None
        bare = gives is None and bool(np.isin(known, (0, 1)).all()) and len(caller.answers) < 2
        if bare and imposed:
            raise ArgumentError(
                "The model gives labels without scores, so ",
                Option("thresholds"),
                " has no effect. Leave it out, or have the model return its scores.",
            )
        are_shares = gives == "probabilities" if gives else ((known >= 0) & (known <= 1)).all()
        scale = ScoreScale(bool(are_shares), thresholds, imposed is not None)
        own = results[0].layers if results else {}
        widths, standardiser = opaque.widths_of(own, sample, options)
        recipe = opaque.recipe_of(caller, widths, classes.count, options)
        model = cls(caller, classes, recipe, standardiser, bare, scale=scale)
        logits = [model._logits(*found)[0] for found in read]
        return model, np.concatenate([values[:0], *logits])

    def __call__(self, batch: Batch) -> Activations:
        said = _asked(self.caller, batch)
        logits, problems = self._logits(*_read(said, self.classes, self.caller.answers))
        return self._activations(batch, said.layers, logits, problems)

    def _logits(
        self, values: np.ndarray, stated: np.ndarray | None, problems: dict[int, str]
    ) -> tuple[np.ndarray, dict[int, str]]:
        if self.bare:
            values = np.select(
                [values == 1, values == 0], [scores.BARE_CONFIDENCE, BARE_ABSENCE], values
            )
        logits = self.scale.logits(values, stated)
        for row in np.flatnonzero(np.isnan(logits).any(axis=1)).tolist():
            shown = some(values[row].round(3).tolist())
            problems.setdefault(row, f"The model's scores are not as at the build: {shown}.")
        logits[list(problems)] = np.nan
        return logits, problems


def named(count: int, own: Sequence[Any] | None, given: Any, names: Callable[[], Any]) -> Classes:
    """The `count` labels of a model: by `given` names, its `own` or the `names` in the data."""
    if count < 2:
        raise ArgumentError(
            "The model has a single score, and a multi-label model has one for each of several "
            "labels. For one label, give the classes 0 and 1 with ",
            Option("task", tasks.SINGLE),
            ".",
        )
    if own is not None or given is not None:
        found = Classes.named(count, given) if own is None else Classes.of(own, given)
    elif (known := names()) and len(known) != count:
        raise ArgumentError(
            f"The model has {count} scores per sample, and the data has {len(known)} labels: "
            f"{some(known, 8)}. List the model's labels in its order with ",
            Option("class_names"),
            ".",
        )
    else:
        found = Classes(count, known or None)
    return replace(found, task=tasks.MULTILABEL)


def _classes(
    caller: Caller, rows: list[Any], labels: Any, names: Callable[[], list[str]], given: Any
) -> Classes:
    """The labels of a model that has said `rows`."""
    if (own := caller.classes()) is not None:
        return named(len(own), own, given, names)
    if not caller.answers[1:] and (width := _width(rows)):
        return named(width, None, given, names)
    if given is not None:
        return named(len(checked_names(given)), None, given, names)
    known, keyed = names(), [list(x) for x in map(_keyed, rows) if x]
    if keyed and all(keys == keyed[0] for keys in keyed) and len(keyed[0]) >= max(len(known), 2):
        # Beside rows of zeros and ones, only the model tells the labels' order.
        return named(len(keyed[0]), None if len(known) == len(keyed[0]) else keyed[0], None, names)
    said = [] if caller.answers[1:] else tasks.names_in(keyed or rows, tasks.MULTILABEL) or []
    if known:
        known = scores.with_unlabelled(known, said)
        return named(len(known), None, known, names)
    if said or not (width := _width(list(rows_of(labels) or ()))):
        raise ArgumentError(
            "Neither the model nor the data list all labels in their order. Give them with ",
            Option("class_names"),
            ".",
        )
    return named(width, None, None, names)


def _width(rows: list[Any]) -> int | None:
    """The length of the rows, if they are all scores or flags, and no lists of indices."""
    lists = [as_list(x) if is_list(x) else [x] for x in rows if not samples.is_gap(x)]
    lengths = set(map(len, lists))
    return lengths.pop() if len(lengths) == 1 and all(map(_are_scores, lists)) else None


def _are_scores(values: list[Any]) -> bool:
    return all(isinstance(x, float) or (isinstance(x, Real) and x in (0, 1)) for x in values)


def _asked(caller: Caller, batch: Batch) -> Independent:
    """What the model says, with its result as `ResultRows`."""
    with calling("The model", batch.inputs):
        said = caller.independent(batch)
    return said._replace(result=_rows(said.result, len(batch)))


def _rows(result: Any, count: int) -> ResultRows:
    given = result = getattr(result, "logits", result)
    if samples.is_frame(result) and all(isinstance(name, str) for name in result):
        result = result.to_dict("records")
    elif isinstance(result, list) and result and all(getattr(x, "ndim", 0) == 2 for x in result):
        result = np.column_stack([x[:, -1] for x in result])  # As scikit-learn's `predict_proba`.
    elif hasattr(result, "ndim"):
        result = result.toarray() if samples.is_sparse(result) else checks.as_array(result, "it")
        if result.dtype.kind not in "biuf":
            result = result.tolist()
        elif count == 1 and result.ndim == 1 and len(result) > 1:
            result = result[None]  # The function squeezed the batch axis away.
    is_matrix = isinstance(result, np.ndarray) and result.ndim == 2
    if not (is_matrix or isinstance(result, list | tuple)) or len(result) != count:
        shown = f"an array of shape {tuple(given.shape)}" if hasattr(given, "shape") else given
        raise ArgumentError(
            f"For {count} samples the model returned {shown!s:.60}. A multi-label model must "
            f"return scores or zeros and ones of shape ({count}, labels), or lists of names."
        )
    if is_matrix:
        return result
    return [(raw_labels.literal(x) or x) if isinstance(x, str) else x for x in result]


def _read(
    said: Independent, classes: Classes, titles: Sequence[str]
) -> tuple[np.ndarray, np.ndarray | None, dict[int, str]]:
    """The scores, the model's own decisions if it states any, and each row's problem."""
    rows, stated = said.result, said.stated
    if len(titles) == classes.count:  # The first column holds no answers, but scores too.
        rows, stated = np.column_stack([scores.numbers(stated), rows]), None
    if titles[1:] and rows.shape[1] == classes.count:
        rows = rows[:, scores.order(titles[-classes.count :], classes)]
    values, problems = _values(rows, classes)
    if stated is None:
        return values, None, problems
    flags, more = _values(_rows(stated, len(values)), classes)
    return values, flags > 0, problems | more


def _values(rows: ResultRows, classes: Classes) -> tuple[np.ndarray, dict[int, str]]:
    """A score or a flag for each label. A row with a problem is NaN."""
    if isinstance(rows, np.ndarray):
        if rows.shape[1] != classes.count:
            raise ArgumentError(
                f"The model gives {rows.shape[1]} scores per sample, but there are {classes.count} "
                "labels. It must give one for each."
            )
        return rows.astype(np.float64), {}
    values, problems = np.full((len(rows), classes.count), np.nan), {}
    for place, row in enumerate(rows):
        try:
            values[place] = _of_one(row, classes)
        except ArgumentError as error:
            problems[place] = f"The model's answer cannot be read: {error}"
    return values, problems


def _of_one(row: Any, classes: Classes) -> Any:
    if keyed := _keyed(row):
        found = np.zeros(classes.count)
        values = scores.numbers(list(keyed.values()))
        found[scores.indices(np.fromiter(keyed, object), classes)] = values
        if len(keyed) < classes.count and ((values < 0) | (values > 1)).any():
            raise ArgumentError(
                f"{row!r:.60} has neither probabilities nor a score for each label."
            )
        return found
    listed = as_list(row) if is_list(row) and not isinstance(row, set) else []
    if len(listed) == classes.count and _are_scores(listed):
        return listed
    label = tasks.task_of(classes).one([] if isinstance(row, Mapping) else row)
    return parts.to_matrix(parts.column([label]), classes.count)[0]


def _keyed(row: Any) -> Mapping[Any, Any] | None:
    return scores.keyed(row) if scores.is_keyed(row) else None
