"""What the command line says on standard error."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from layerknn.core.errors import Either, Error, Message, Option, insist
from layerknn.core.wording import flag

_FLAGS = {"client": "scheduler"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(message: str) -> None:
    """Says what is happening."""
    click.echo(printable(message), err=True)


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey."""
    return _CONTROL.sub("\ufffd", text)


def worded(part: object) -> str:
    """A message, or a part of one, with flags in place of Python's arguments."""
    if isinstance(part, Message):
        return "".join(map(worded, part.parts))
    if isinstance(part, Option):
        return f"{flag(_FLAGS.get(part.name, part.name))} {part.shown}".rstrip()
    return part.command_line if isinstance(part, Either) else str(part)


@contextmanager
def for_people() -> Iterator[None]:
    """Shows each warning once, and a refusal as its message, without a traceback."""
    shown = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if (text := worded(message)) not in shown:
            shown.add(text)
            note(f"Warning: {text}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show
        insist()
        try:
            yield
        except BrokenPipeError:  # click ends quietly, as `| head` expects.
            raise
        except (Error, OSError) as error:
            raise click.ClickException(printable(worded(error))) from error
