"""The errors that layerknn raises, and what their messages share."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class Error(Exception):
    """Every refusal of layerknn. The message names the cause and the remedy."""


class ArgumentError(Error, ValueError):
    """A refusal that is about an argument."""


def some(values: Iterable[object], most: int = 5) -> str:
    """The first few of `values`, for a message: `3, 7, "a" and 12 more`."""
    shown = [f'"{value}"' if isinstance(value, str) else str(value) for value in values]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def closest(name: str, known: Iterable[str]) -> str:
    """The few of `known` that are spelt most like `name`, for a message."""
    return some(difflib.get_close_matches(name, list(known), n=3, cutoff=0))


def require(module: str, extra: str) -> Any:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"This needs {module}, which cannot be imported ({error}). Install layerknn with its "
            f'"{extra}" extra: layerknn[{extra}].'
        ) from error
