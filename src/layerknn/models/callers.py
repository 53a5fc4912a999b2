"""The models that are called and not traced: a function, a column of answers, or none.

The models of libraries follow the same `Caller`, and share these ways to call users' code.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError
from layerknn.core.outputs import NO_MODEL
from layerknn.core.process import shared
from layerknn.core.samples import SampleError
from layerknn.core.tasks import MULTILABEL, SINGLE, TASKS
from layerknn.data.batches import Batch
from layerknn.data.layout import ANSWER
from layerknn.models.networks.frameworks import ModelError, is_models_fault
from layerknn.models.scores import numbers

Layers = dict[str, np.ndarray]


class Independent(NamedTuple):
    """What a multi-label model says about a batch.

    Attributes:
        result: Its scores or its labels, in any form.
        stated: Its own labels, where they may be others than the scores suggest.
        gives: `"logits"` or `"probabilities"`, if it is known which the scores are.
    """

    layers: Layers
    result: Any
    stated: Any = None
    gives: str | None = None


class Caller:
    """A model that is only called. This one is a function from a batch of samples to a result.

    Attributes:
        framework: What kind of model it is, in messages and in the run folder.
        tasks: Those that it may be a model for, as far as that shows without a call.
        absent: Whether it only marks that there is no model.
        layered: Whether it gives layers of its own.
        takes: The form of table that it needs, as in `InputLayout.of`, or None for the user's form.
        answers: The columns in which a batch brings the model's result.
        learnt: What its fingerprint stands for, in a message.
        tolerance: By what share its scores may differ on another machine.
    """

    framework = "function"
    tasks: Sequence[str] = TASKS
    absent = False
    layered = False
    takes: str | None = None
    answers: Sequence[str] = ()
    learnt = "weights"
    tolerance = 5e-3

    def __init__(self, native: Any) -> None:
        self.native = native

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        """Its own layers, and its result in any form that `scores.parse` reads."""
        return {}, self.native(lent(batch.inputs))

    def independent(self, batch: Batch) -> Independent:
        """What it says as a multi-label model."""
        return Independent(*self(batch))

    def thresholds(self) -> tuple[float, ...] | None:
        """From which probability it gives each of several labels, if that is not a half."""
        return None

    def can_answer(self, batch: Batch) -> bool:
        """Whether the batch has what a call needs."""
        return True

    def stated(self, batch: Batch) -> Any:
        """Its own answers, where they may be other classes than those with the highest scores."""
        return None

    def classes(self) -> Sequence[Any] | None:
        """What it calls its classes, in the order of its scores, if it says."""
        return None

    def columns(self) -> Sequence[str] | None:
        """The names of the columns that it takes, if it says."""
        return None

    def fingerprint(self) -> str:
        """A digest of what it has learnt, or nothing if that cannot be read."""
        return ""


class Absent(Caller):
    """It is never called, and its outputs have no columns. The rows and their labels classify."""

    framework = NO_MODEL
    tasks = (SINGLE,)
    absent = True

    def __init__(self) -> None:
        super().__init__(None)

    def can_answer(self, batch: Batch) -> bool:
        return False


class Answers(Caller):
    """Stands for a model whose answers are a column of a data frame or a key of each batch.

    Pass it to `Monitor` as the model. Training data may lack these columns.

    Args:
        column: Holds each sample's class, its scores, its labels or its entities. For several
            labels it may also be a list of columns, with the scores of each.
        scores: The column with each answer's probability, or one column for each class in the order
            of the classes. Of two classes, one column may also hold the probability of either
            class. If each column's name contains a class's name, they are matched by name, and
            their order does not matter.
    """

    framework = "column"
    learnt = "columns of scores"

    def __init__(
        self, column: str | Sequence[str], scores: str | Sequence[str] | None = None
    ) -> None:
        super().__init__(None)
        first = column if isinstance(column, list | tuple) else [column]
        self.answers = [*first, *([scores] if isinstance(scores, str) else scores or ())]
        self.tasks = (SINGLE, MULTILABEL) if self.answers[1:] else self.tasks
        if not first:
            raise ArgumentError("Answers needs the name of a column.")

    def __repr__(self) -> str:
        return f"Answers({self.answers[0]!r}, {list(self.answers[1:])})"

    def can_answer(self, batch: Batch) -> bool:
        return ANSWER + self.answers[0] in batch.originals

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        answers, *scores = (self._column(batch, name) for name in self.answers)
        if len(scores) > 1:
            return {}, np.column_stack(list(map(numbers, scores)))
        if not scores:
            return {}, answers
        pairs = zip(np.asarray(answers, object), numbers(scores[0]), strict=True)
        return {}, [{"label": answer, "score": score} for answer, score in pairs]

    def independent(self, batch: Batch) -> Independent:
        answers, *scores = (self._column(batch, name) for name in self.answers)
        if not scores:
            return Independent({}, answers)
        return Independent({}, np.column_stack(list(map(numbers, scores))), answers)

    def stated(self, batch: Batch) -> Any:
        return self._column(batch, self.answers[0]) if len(self.answers) > 2 else None

    def fingerprint(self) -> str:
        """The answers cannot be probed. Only the number of their scores is known."""
        return f"{len(self.answers) - 1} scores"

    def _column(self, batch: Batch, name: str) -> Any:
        if (values := batch.originals.get(ANSWER + name)) is None:
            raise ArgumentError(
                f'The model\'s answers are expected in the column "{name}", which this data lacks. '
                "Pass a data frame or dictionaries that have it."
            )
        return values if isinstance(values, list) else checks.as_array(values, f'"{name}"')


def lent(inputs: Any) -> Any:
    """The inputs for code that may change an array, a table or a list in place."""
    return samples.each(lambda x: list(x) if isinstance(x, list) else samples.copied(x), inputs)


@contextmanager
def calling(who: str, inputs: Any) -> Iterator[None]:
    """Adds to an error in the user's code whose it was, and what it was given."""
    try:
        yield
    except Exception as error:
        if not is_models_fault(error):
            raise
        given = f"{type(inputs).__name__} of shape {tuple(getattr(inputs, 'shape', ()))}"
        if isinstance(inputs, list | tuple | dict):
            given = f"{type(inputs).__name__}, {inputs!r:.80}"
        raise ModelError(
            f"{who} failed on a batch of samples ({given}). It raised {type(error).__name__}: "
            f"{error}"
        ) from error


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Runs a torch module in evaluation mode and without gradients, and leaves it as it was."""

    @contextmanager
    def switched() -> Iterator[None]:
        training = [part for part in module.modules() if part.training]
        for part in training:
            part.training = False
        try:
            yield
        finally:
            for part in training:
                part.training = True

    with shared((evaluating, id(module)), switched), import_module("torch").no_grad():
        yield


def originals(batch: Batch, kind: str, who: str) -> Any:
    """The batch's texts, images or sounds, which `who` cannot do without."""
    if kind not in batch.originals:
        text = str(next(iter(batch.originals.get("text", ())), ""))
        is_named = text.lower().endswith(samples.SUFFIXES.get(kind, ()))
        if is_named and not os.path.isfile(text):  # noqa: PTH113 (a long name makes pathlib raise)
            raise SampleError(f"There is no file {text:.1000}. Check the working directory.")
        raise ArgumentError(
            f"{who} takes {kind} samples, and this batch has none. Pass a list of them, or add "
            f'them to each batch under the key "{kind}".'
        )
    return batch.originals[kind]


def texts(batch: Batch, who: str) -> list[list[str]]:
    """The batch's texts and, if it has pairs, their second texts."""
    first = originals(batch, "text", who)
    columns = [list(x) for x in (first, batch.originals.get("text_pair")) if x is not None]
    for text in (text for column in columns for text in column):
        if not isinstance(text, str):
            raise SampleError(f'{who} takes texts, but one is {text!r:.60}. Write "" for none.')
    return columns


def text_samples(columns: Sequence[Sequence[str]]) -> list[Any]:
    """What `texts` gave, as a list of texts or of pairs."""
    return list(columns[0] if len(columns) == 1 else zip(*columns, strict=True))
