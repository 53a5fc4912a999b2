"""Pins what programs may rely on. Whoever changes data/public-api.txt also tells the changelog."""

import dataclasses
import inspect
import re
from pathlib import Path

import click

import layerknn as lk
from layerknn.cli import main
from layerknn.search.options import SearchOptions

HERE = Path(__file__).parent
PINNED = (HERE / "data" / "public-api.txt").read_text(encoding="utf-8").splitlines()
OPERATORS = ("__len__", "__getitem__", "__iter__")
ONLY_CONSTRUCTED = ("Answers", "LabelWords")
BUILT_IN = {*dir(Exception), "get", "items", "keys", "values"}
SET_BY_CONSTRUCTOR = {"Activations": ["outputs"], "Run": ["last_learn", "last_removal"]}


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters)).replace(repr(print), "print")


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*dir(kind), *(f.name for f in fields), *SET_BY_CONSTRUCTOR.get(kind.__name__, ())}
    return sorted(
        name
        for name in names
        if name in OPERATORS or not name.startswith("_")
        if name not in BUILT_IN
    )


def python_lines():
    for name in lk.__all__:
        value = getattr(lk, name)
        if not callable(value):
            yield f"lk.{name} = {value!r}"
            continue
        if not inspect.isclass(value):
            yield f"lk.{name}{signature(value)}"
            continue
        if name in ONLY_CONSTRUCTED:
            yield f"lk.{name}{signature(value.__init__)}"
            continue
        yield f"lk.{name}"
        for member in members(value):
            found = getattr(value, member, None)
            called = inspect.isfunction(found) or inspect.ismethod(found)
            yield f"lk.{name}.{member}{signature(found) if called else ''}"
    yield f"**search: {', '.join(SearchOptions.__annotations__)}"


def command_lines():
    for name, command in main.commands.items():
        usage = [p.name.upper() + "?" * (not p.required) for p in command.params if is_argument(p)]
        yield " ".join(["layerknn", name, *usage])
        for option in (p for p in command.params if not is_argument(p)):
            words = ["/".join([*option.opts, *option.secondary_opts])]
            if not option.is_flag:
                words.append("|".join(map(str, getattr(option.type, "choices", ["VALUE"]))))
            if isinstance(option.default, str | int | float) and not option.is_flag:
                words.append(f"default={option.default}")
            yield " ".join(["layerknn", name, *words, *["required"] * option.required])


def is_argument(parameter):
    return isinstance(parameter, click.Argument)


def test_the_public_surface_is_the_pinned_one():
    assert sorted([*python_lines(), *command_lines()]) == sorted(PINNED)


def test_the_reference_names_everything_public():
    docs = HERE.parent / "docs"
    api, commands = ((docs / x).read_text("utf-8") for x in ("api.md", "command-line.md"))
    flags = set(re.findall(r"--[a-z-]+", "\n".join(command_lines())))
    assert flags <= set(re.findall(r"--[a-z-]+", commands))
    names = set(re.findall(r"(?<![\w=\"'])[A-Za-z]\w*", "\n".join(python_lines())))
    assert names <= set(re.findall(r"\w+", api))
