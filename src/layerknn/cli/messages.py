"""What the command line says on standard error."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from layerknn.errors import Error

_ARGUMENT = re.compile(r"(?<![\w\"])(layers|pool|class_names|max_risk|coverage|device|k)=(?=(.?))")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(message: str) -> None:
    """Says what is happening."""
    click.echo(printable(message), err=True)


def warn(message: str) -> None:
    """Says what was assumed or left out."""
    warnings.warn(message, stacklevel=2)


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


@contextmanager
def for_people() -> Iterator[None]:
    """Shows each warning once, and a refusal as its message, without a traceback."""
    shown = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if (text := str(message)) not in shown:
            shown.add(text)
            note(f"Warning: {_with_options(text)}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except BrokenPipeError:  # click ends quietly, as `| head` expects.
            raise
        except (Error, OSError) as error:
            raise click.ClickException(printable(_with_options(str(error)))) from error


def _with_options(message: str) -> str:
    """The library's advice names arguments, such as `max_risk=`, which are options here."""
    return _ARGUMENT.sub(
        lambda match: f"--{match[1].replace('_', '-')}{'' if match[2] in ' .,' else ' '}", message
    )
