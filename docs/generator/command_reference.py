"""The page that the commands' help makes.

Nine commands take the same thirty options, which mkdocs-click would list for each of them.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from html import escape
from textwrap import dedent

import click

from layerknn.cli import main

# An option is listed once for all if so many commands have it, with the same help.
_SHARED = 4
# The characters that `layerknn --help` has for a command, in a terminal of 80.
_LISTED = 58
# The written beginning of the page describes these arguments.
_USUAL = ("DIR", "DATA")


def faults() -> Iterator[str]:
    """The commands, arguments and options that their help does not describe."""
    for name, command in main.commands.items():
        if not command.help:
            yield f"{name} has no help."
        if command.get_short_help_str(_LISTED).endswith("..."):
            yield f"{name} has a first sentence that the list of commands cuts short."
        for word in re.findall(r"[A-Z]+", " ".join(_usage(command)[1:])):
            if word not in _USUAL and not re.search(rf"\b{word}\b", command.help or ""):
                yield f"{name} does not describe {word}."
        for option in command.params:
            if isinstance(option, click.Option) and not option.help:
                yield f"{name} does not describe {option.opts[0]}."


def page() -> str:
    """The Markdown of every command."""
    counts = Counter(x for command in main.commands.values() for x in _options(command))
    shared = [option for option, count in counts.items() if count >= _SHARED]
    anchors = {option: _anchor(option, shared) for option in shared}
    blocks = []
    for name, command in main.commands.items():
        options = _options(command)
        blocks += [f"## {name}", f"```text\nlayerknn {name} {' '.join(_usage(command))}\n```"]
        blocks += _paragraphs(command.help or "")
        blocks += [f"`{x[0]}`\n:   {_plain(x[1])}" for x in options if x not in shared]
        if links := [f"[`{x[0].split()[0]}`](#{anchors[x]})" for x in options if x in shared]:
            blocks.append(f"Shared options: {', '.join(links)}")
        blocks += _paragraphs(command.epilog or "")
    blocks.append("## Shared options")
    blocks += [f"`{x[0]}`{{#{anchors[x]}}}\n:   {_plain(x[1])}" for x in shared]
    return "\n\n".join(blocks)


def _usage(command: click.Command) -> list[str]:
    return command.collect_usage_pieces(click.Context(command))


def _options(command: click.Command) -> list[tuple[str, str]]:
    """Each option's flags and its help, as `--help` shows them."""
    context = click.Context(command)
    options = [x for x in command.params if isinstance(x, click.Option)]
    return [record for x in options if (record := x.get_help_record(context))]


def _anchor(option: tuple[str, str], shared: list[tuple[str, str]]) -> str:
    """Commands may mean different things by one flag, so later meanings are numbered."""
    flag = option[0].split()[0]
    place = [x for x in shared if x[0].split()[0] == flag].index(option)
    return f"option{flag[1:]}" + f"-{place + 1}" * bool(place)


def _paragraphs(text: str) -> list[str]:
    """Click keeps the lines of a paragraph that begins with \\b, and so does the page."""
    return [
        f"```text\n{dedent(x[2:])}\n```" if x.startswith("\b\n") else _plain(x)
        for x in inspect.cleandoc(text).split("\n\n")
        if x
    ]


def _plain(text: str) -> str:
    """Help is no Markdown, so its signs stay text. Flags are set as code."""
    text = re.sub(r"[\\`*_\[\]]", r"\\\g<0>", escape(" ".join(text.split()), quote=False))
    return re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", text)
