"""What the command line says on standard error."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import click

from layerknn.cli.settings import flag
from layerknn.errors import Error

_NAMES = "layers|pool|class_names|max_risk|confidence_level|coverage|method|output_kind|device|k"
_ARGUMENT = re.compile(rf'(?<!\S)({_NAMES}|client)=(?:"(\w+)"|(\d))?')
_PHRASES = {
    "`accepted` and `prediction_set` are None": "assess gives no verdicts or sets",
    "Use lk.Repository.open, or make it with lk.Monitor.build": "Make a run with layerknn build",
}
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

    def option(match: re.Match[str]) -> str:
        name = "scheduler" if match[1] == "client" else match[1]
        return f"{flag(name)} {match[2] or match[3] or ''}".rstrip()

    for phrase, plain in _PHRASES.items():
        message = message.replace(phrase, plain)
    return _ARGUMENT.sub(option, message)
