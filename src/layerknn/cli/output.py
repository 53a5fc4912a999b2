"""What a command says: results for people, scripts and files, and messages on standard error."""

import io
import json
import math
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from layerknn.core.errors import Either, Error, Message, Option, insist
from layerknn.core.wording import flag
from layerknn.data.tables import writers

if TYPE_CHECKING:
    import pandas as pd

Record = Mapping[str, Any]

LOADING = "Loading. That can take a minute, or longer if a model has to be downloaded."
_STDOUT = "layerknn.stdout"
_FLAGS = {"client": "scheduler"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@contextmanager
def reserved() -> Iterator[None]:
    """Sends to standard error whatever other code prints, such as the user's model."""
    click.get_current_context().meta[_STDOUT] = sys.stdout
    with redirect_stdout(sys.stderr):
        yield


def show(result: Any, as_json: bool, *lines: str) -> None:
    """Prints `result` as JSON, or else `lines`."""
    text = json.dumps(writers.finite(result), indent=2) if as_json else printable("\n".join(lines))
    click.echo(text, _stdout())


def say(text: str) -> None:
    """Prints what has no form in JSON."""
    show(None, False, text)


def table(rows: Sequence[Record]) -> str:
    """Aligned columns under their names, with numbers on the right."""
    columns = []
    for name in rows[0]:
        cells = [name, *(_shown(row[name]) for row in rows)]
        align = str.rjust if type(rows[-1][name]) in (int, float) else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def deliver(frames: Iterable["pd.DataFrame"], out: Path | None, as_json: bool) -> bool:
    """Streams all rows to `out`, or else to standard output unless a person is reading it.

    Returns whether standard output is still free for a summary.
    """
    stdout = _stdout()
    if out is not None:
        writers.write(frames, out)
    elif as_json:
        for index, record in enumerate(writers.records(frames)):
            stdout.write(f"{',' if index else '['}\n{json.dumps(writers.finite(record))}")
        stdout.write("\n]\n")
    elif stdout.isatty():
        for _ in frames:
            pass
    else:
        with redirect_stdout(stdout):
            pipe = click.open_file("-", "w", encoding="utf-8")
        with pipe:
            writers.delimited(frames, pipe, ",")
            pipe.flush()
    return out is not None or (not as_json and stdout.isatty())


def _stdout() -> IO[str]:
    return click.get_current_context().meta[_STDOUT]


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3f}"
    return " ".join(str(value).split())


def note(message: str) -> None:
    """Says what is happening."""
    click.echo(printable(message), err=True)


def aside(message: str) -> None:
    """A `note` for a person at a terminal, which a log can do without."""
    if sys.stderr and sys.stderr.isatty():
        note(message)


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
