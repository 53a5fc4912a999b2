"""Pins what programs may rely on. Whoever changes data/public-api.txt also tells the changelog."""

from pathlib import Path

import click
import pytest

import layerknn as lk
from docs.generator import command_reference, python_reference
from docs.generator.python_reference import find, members, signature, spelt
from layerknn.cli import main
from layerknn.search.options import SearchOptions

HERE = Path(__file__).parent
PINNED = (HERE / "data" / "public-api.txt").read_text(encoding="utf-8").splitlines()


def python_lines():
    for name in lk.__all__:
        if not callable(find(name)):
            yield f"lk.{name} = {find(name)!r}"
            continue
        for each in [name, *(f"{name}.{member}" for member in sorted(members(name)))]:
            yield f"lk.{each}{spelt(signature(each) or '')}"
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


def test_everything_public_is_described():
    assert [*python_reference.faults(), *command_reference.faults()] == []


@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        ("Run.prepare", None, None, "Run.prepare has no docstring."),
        ("capture", " pool: ", " ", "capture does not describe pool."),
        ("Status", " tone: ", " ", "Status does not describe tone."),
        ("Chat", " prompt: ", " task: ", "Chat describes task, which it does not have."),
        ("Monitor.build", " metric: ", " ", "Monitor.from_labelled does not describe metric."),
    ],
)
def test_a_gap_in_a_docstring_is_noticed(name, old, new, fault, monkeypatch):
    value = getattr(find(name), "__func__", find(name))
    monkeypatch.setattr(value, "__doc__", old and value.__doc__.replace(old, new))
    assert fault in python_reference.faults()


def test_a_gap_in_the_help_is_noticed(monkeypatch):
    bare = click.Command("bare", params=[click.Argument(["file"]), click.Option(["--loud"])])
    monkeypatch.setitem(main.commands, "bare", bare)
    assert list(command_reference.faults()) == [
        "bare has no help.",
        "bare does not describe FILE.",
        "bare does not describe --loud.",
    ]


def test_the_reference_shows_everything_public():
    page = python_reference.page()
    for name in lk.__all__:
        assert f"{{#{name}}}" in page
        section = page[page.index(f"{{#{name}}}") :].split("\n## ")[0]
        inherited = members("Run") if name == "Monitor" else ()
        for member in {*members(name)} - {*inherited}:
            assert f"{{#{name}.{member.strip('_')}}}" in section or f"`{member}`" in section
    page = command_reference.page()
    for name, command in main.commands.items():
        section = page.split(f"## {name}\n")[1].split("\n## ")[0]
        for option in (x for x in command.params if not is_argument(x)):
            assert f"`{option.opts[0]}" in section
