"""Pins what programs may rely on. A line of data/public-api.txt may be extended, but never cut."""

import dataclasses
import inspect
import re
from pathlib import Path

import click
import pytest

import layerknn as lk
from layerknn.cli import main
from layerknn.search.options import SearchOptions

HERE = Path(__file__).parent
PINNED = (HERE / "data" / "public-api.txt").read_text(encoding="utf-8").splitlines()
OPERATORS = ("__len__", "__getitem__", "__iter__")
ONLY_CONSTRUCTED = ("Answers", "LabelWords")
SET_BY_CONSTRUCTOR = {"Activations": ["outputs"]}


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*vars(kind), *(f.name for f in fields), *SET_BY_CONSTRUCTOR.get(kind.__name__, ())}
    return sorted(name for name in names if name in OPERATORS or not name.startswith("_"))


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


def parts(line):
    """What a pinned line is about, what must keep its order, and what may come in any order."""
    if line.startswith("lk."):
        name, _, parameters = line.removesuffix(")").partition("(")
        ordered, _, named = parameters.replace("**", "*, **").partition("*, ")
        return name, re.findall(r"[^, ]+", ordered), set(re.findall(r"[^, *]+", named))
    if line.startswith("**"):
        return "**", [], set(re.findall(r"\w+", line))
    _, command, *words = line.split()
    if words and words[0].startswith("-"):
        return (command, words[0]), [], set(re.split("[ |]", " ".join(words)))
    return command, words, set()


@pytest.mark.parametrize("kind", ["lk.", "**", "layerknn "])
def test_what_release_1_offered_is_still_there(kind):
    now = {name: rest for name, *rest in map(parts, [*python_lines(), *command_lines()])}
    lines = (HERE / "data" / "release-1" / "public-api.txt").read_text("utf-8").splitlines()
    for name, ordered, named in (parts(line) for line in lines if line.startswith(kind)):
        assert now[name][0][: len(ordered)] == ordered, name
        assert now[name][1] >= named, name
        added = [*now[name][0][len(ordered) :], *(now[name][1] - named)]
        if kind == "lk.":
            assert all("=" in word or word == "search" for word in added), name
        else:
            assert not [word for word in added if word.isupper() and word[-1] != "?"], name
            assert "required" not in added, name


def test_the_reference_names_everything_public():
    docs = HERE.parent / "docs"
    api, commands = ((docs / x).read_text("utf-8") for x in ("api.md", "command-line.md"))
    flags = set(re.findall(r"--[a-z-]+", "\n".join(command_lines())))
    assert flags <= set(re.findall(r"--[a-z-]+", commands))
    names = set(re.findall(r"(?<![\w=\"'])[A-Za-z]\w*", "\n".join(python_lines())))
    assert names <= set(re.findall(r"\w+", api))
