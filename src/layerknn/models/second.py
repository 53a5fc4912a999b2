"""A second, dearer model that is asked about some inputs. Of its result, only the class counts."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either
from layerknn.core.observation import NO_REPLY
from layerknn.data.batches import Batch, is_bare
from layerknn.data.layout import ANSWER, InputLayout
from layerknn.data.previews import Previewer
from layerknn.data.settings import Settings
from layerknn.models import scores, specs
from layerknn.models.callers import Answers, Caller
from layerknn.models.options import ModelOptions

ASK = Either("ask=", "--ask")
Reply = int | Exception
"""A class or `NO_REPLY`, or else why the call failed."""


class NotCalled(Exception):
    """The reply about an input for which no call was made. It says why."""


@dataclass(frozen=True)
class Setting:
    """What a second model may know of the run.

    Attributes:
        features: The names of a table's columns.
        examples: For an input's number, the previews and classes of the rows nearest to it.
    """

    classes: Classes
    layout: InputLayout
    previewer: Previewer
    features: Sequence[str]
    examples: Callable[[int], list[tuple[bytes, int]]]


Question = tuple[Batch, Sequence[int]]
"""Some inputs, and their numbers."""


class SecondModel:
    """What `ask=` becomes.

    Attributes:
        _name: For messages and the run folder. It holds no address, and nothing is loaded by it.
        _identity: Tells its kept replies from another model's. Only a digest of it is stored.
        _column: The column that has the replies already, if one does.
    """

    _name: str
    _identity = ""
    _column: str | None = None

    def _check(self) -> None:
        """Refuses a model that could never be called."""

    def _replies(self, questions: Iterable[Question], setting: Setting) -> Iterator[Reply]:
        """One for each input, in order."""
        raise NotImplementedError


class ReplyColumn(SecondModel):
    """Replies that come with the data."""

    def __init__(self, column: str) -> None:
        self._name, self._column = ANSWER + column, column


class Called(SecondModel):
    """A function, an estimator or a pipeline, which gets a batch at a time."""

    def __init__(self, caller: Caller, spec: str = "") -> None:
        self._caller, self._name = caller, "a function"
        self._identity = repr([spec, caller.fingerprint(), *_wording(caller.native)])

    def _replies(self, questions: Iterable[Question], setting: Setting) -> Iterator[Reply]:
        caller, own = self._caller, self._caller.classes()
        for batch, _ in questions:
            try:
                # A network's batches are as the user gave them, in whatever wrapping.
                if caller.takes or (setting.layout.form == "any" and is_bare(batch)):
                    layout = InputLayout.of(batch, caller.takes or "raw", caller.columns(), ())
                    batch = layout.conform(batch)
                found: Sequence[Reply] = classes_in(
                    caller(batch)[1], len(batch), setting.classes, own
                )
            except Warning:
                raise
            except Exception as error:  # Trying each input alone would pay for it twice.
                found = [error] * len(batch)
            yield from found


def load(given: Any) -> SecondModel | None:
    """The second model that a user has `given`."""
    if given is None or isinstance(given, SecondModel):
        if given:
            given._check()
        return given
    spec = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    found = specs.load(given, Settings(), ModelOptions())[0] if _is_model(given, spec) else None
    if isinstance(found, Answers):
        return ReplyColumn(found.answers[0])
    if not isinstance(found, Caller):
        raise ArgumentError(
            ASK,
            " takes a function from a batch of samples to their classes, ",
            Either('"column:NAME" or an lk.Chat', "as module:function, column:NAME or chat:MODEL"),
            f", not {given!r:.60}.",
        )
    return Called(found, spec)


def remembered(name: str) -> SecondModel | None:
    """What a run folder's `name` gives. Only a column, which runs no code and sends nothing."""
    return ReplyColumn(name.removeprefix(ANSWER)) if name.startswith(ANSWER) else None


def classes_in(
    result: Any, count: int, classes: Classes, own: Sequence[Any] | None = None
) -> list[int]:
    """The likeliest class, or `NO_REPLY`, for each of `count` samples in a model's `result`.

    `own` are the classes of its scores, if it lists them.
    """
    said = scores.parse(result, count)
    if said.keyed is not None:
        answers = [max(row, key=row.__getitem__, default=None) for row in said.keyed]
    elif said.scores is not None:
        widths = (len(own),) if own is not None else (classes.count, len(classes.columns or ()))
        if (width := said.scores.shape[1]) not in widths:
            raise ArgumentError(f"It returned {width} scores for {widths[0]} classes.")
        best, gaps = said.scores.argmax(axis=1).tolist(), np.isnan(said.scores).any(axis=1)
        if own is None:
            places = range(width) if width == classes.count else classes.columns or ()
            return [NO_REPLY if gap else places[x] for x, gap in zip(best, gaps, strict=True)]
        answers = [None if gap else own[x] for x, gap in zip(best, gaps, strict=True)]
    else:
        assert said.answers is not None
        answers = said.answers.tolist()
        if said.answers.dtype.kind == "f" and scores.width(said, classes) == 1:
            return [NO_REPLY if np.isnan(x) else int(x > 0.5) for x in answers]
    return [class_of(answer, classes) for answer in answers]


def class_of(answer: Any, classes: Classes) -> int:
    """The class that `answer` names, or `NO_REPLY`. An index is one from before any merge."""
    columns = classes.columns or ()
    if type(answer) is int and not classes.values and 0 <= answer < len(columns):
        return columns[answer]
    index = scores.index_of(answer, classes)
    return NO_REPLY if index is None else index


def _is_model(given: Any, spec: str) -> bool:
    """A bare name is more likely that of a hosted model than one to download."""
    return ":" in spec or not spec


def _wording(function: Any) -> list[str]:
    """The names and texts that a function is made of, such as its prompt and its model's name.

    Two functions that differ in none of them count as one.
    """
    if isinstance(function, partial):
        given = (*function.args, *function.keywords.values())
        return [*_wording(function.func), *(x for x in given if isinstance(x, str))]
    owner = getattr(function, "__self__", function)
    values = [*getattr(owner, "__dict__", {}).values()]
    if code := getattr(function, "__code__", None):
        values += [*code.co_names, *code.co_consts, *(function.__defaults__ or ())]
        values += [function.__globals__.get(name) for name in code.co_names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # A variable may not have been set yet.
                values.append(cell.cell_contents)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return [name, *(x for x in values if isinstance(x, str))]
