"""What a model has to provide whose layers cannot be traced, and how users' code is called."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, Error
from layerknn.core.process import shared
from layerknn.core.samples import SampleError
from layerknn.core.tasks import TASKS
from layerknn.data.batches import Batch
from layerknn.models.networks.frameworks import ModelError

MOST_DEPTHS = 6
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
        takes: The form of table that it needs, as in `Layout.of`, or None for the user's form.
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


def lent(inputs: Any) -> Any:
    """The inputs for code that may change an array, a table or a list in place."""
    return samples.each(lambda x: list(x) if isinstance(x, list) else samples.copied(x), inputs)


@contextmanager
def calling(who: str, inputs: Any) -> Iterator[None]:
    """Adds to an error in the user's code whose it was, and what it was given."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error | MemoryError) or "OutOfMemory" in type(error).__name__:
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


def depths(count: int) -> list[int]:
    """A few of `count` hidden states, evenly spread, with the last and without the embeddings."""
    return sorted({round(x) for x in np.linspace(count - 1, 0, MOST_DEPTHS, endpoint=False)} - {0})


def originals(batch: Batch, kind: str, who: str) -> Any:
    """The batch's texts, images or sounds, which `who` cannot do without."""
    if kind not in batch.originals:
        text = str(next(iter(batch.originals.get("text", ())), ""))
        if text.lower().endswith(samples.SUFFIXES.get(kind, ())) and not Path(text).is_file():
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
