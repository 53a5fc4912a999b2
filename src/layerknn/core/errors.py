"""The errors that layerknn raises, and what their messages share."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from itertools import takewhile
from traceback import walk_stack
from typing import Any

_MUTED = ContextVar("muted", default=False)


@dataclass(frozen=True)
class Option:
    """A part of a message that names an argument, which the command line shows as its flag."""

    name: str
    value: str | float | None = None

    def __str__(self) -> str:
        value = f'"{self.value}"' if isinstance(self.value, str) else self.shown
        return f"{self.name}={value}"

    @property
    def shown(self) -> str:
        return f"{self.value:g}" if isinstance(self.value, int | float) else self.value or ""


@dataclass(frozen=True)
class Either:
    """A part of a message that is worded differently for Python and for the command line."""

    python: str
    command_line: str

    def __str__(self) -> str:
        return self.python


class Message(Exception):
    """Text in `parts`: strings, which are shown as they are, `Option`s, `Either`s and messages."""

    def __init__(self, *parts: object) -> None:
        super().__init__("".join(map(str, parts)))
        self.parts: tuple[object, ...] = parts


class Error(Message):
    """Every refusal of layerknn. The message names the cause and the remedy.

    One that is about an argument is also a `ValueError`.
    """


class ArgumentError(Error, ValueError):
    """A refusal that is about an argument."""


class Notice(Message, UserWarning):
    """Every warning of layerknn."""


def warn(*parts: object) -> None:
    """Says what was assumed or left out, at the line of the program that called layerknn."""
    if _MUTED.get():
        return
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    ours = takewhile(lambda name: name.partition(".")[0] in ("layerknn", "contextlib"), modules)
    warnings.warn(Notice(*parts), stacklevel=len(list(ours)) + 1)


@contextmanager
def muted() -> Iterator[None]:
    """Silences `warn` in this thread alone, for a caller that words the outcome."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


def insist() -> None:
    """Lets our warnings pass any filter that has been set so far, as a command needs."""
    warnings.simplefilter("always", Notice)


def some(values: Iterable[object], most: int = 5) -> str:
    """The first few of `values`, for a message: `3, 7, "a" and 12 more`."""
    shown = [f'"{value}"' if isinstance(value, str) else str(value) for value in values]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def closest(name: str, known: Iterable[str]) -> str:
    """The few of `known` that are spelt most like `name`, for a message."""
    import difflib

    return some(difflib.get_close_matches(name, list(known), n=3, cutoff=0))


def require(module: str, extra: str) -> Any:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # The second is a system library that is missing.
        raise Error(
            f"This needs {module}, which cannot be imported ({error}). Install layerknn with its "
            f'"{extra}" extra: layerknn[{extra}].'
        ) from error
