"""The public Python names, and the page that their docstrings make.

It reads the imported objects. A reader of source, such as mkdocstrings, would show private
constants and types in the signatures, where this shows the defaults' values.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Iterator
from textwrap import dedent, fill, indent
from typing import Any

import layerknn as lk

# Objects of all other classes come from functions, so their constructors are private.
CONSTRUCTED = ("Answers", "Chat", "Files", "LabelWords", "ModelOptions")
# Their members serve layerknn itself.
_ONLY_CONSTRUCTED = ("Answers", "LabelWords")
_OPERATORS = {"__len__": "len({})", "__getitem__": "{}[...]", "__iter__": "iter({})"}
_BUILT_IN = {*dir(Exception), "get", "items", "keys", "values"}
_SET_BY_CONSTRUCTOR = {"Activations": ["outputs"], "Run": ["last_learn", "last_removal"]}
_FIRST = ("Monitor", "Run", "Assessment", "Status")
_SEARCH = "The [search options](#search-options)."
_WIDTH = 80


@dataclasses.dataclass(frozen=True)
class Docstring:
    """A docstring in Google's style. An entry may be about several names, with commas between."""

    prose: str
    entries: dict[str, str]
    returns: str
    example: str

    @classmethod
    def of(cls, value: Any) -> "Docstring":
        # A dataclass without a docstring is given its signature as one.
        text = inspect.cleandoc(value.__doc__ or "")
        text = "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text
        prose, *rest = re.split(r"^(Args|Attributes|Returns|Example):\n", text, flags=re.M)
        sections = {x: dedent(body).strip() for x, body in zip(rest[::2], rest[1::2], strict=True)}
        listed = f"{sections.get('Args', '')}\n{sections.get('Attributes', '')}"
        entries = dict(re.findall(r"^([\w, ]+): (.*)", re.sub(r"\n +", " ", listed), re.M))
        return cls(prose.strip(), entries, sections.get("Returns", ""), sections.get("Example", ""))

    @property
    def listed(self) -> list[str]:
        """The names that have an entry."""
        return [name for names in self.entries for name in names.split(", ")]


def find(name: str) -> Any:
    """What a name such as `Monitor.fit` stands for. A field has no value of its own: None."""
    owner, _, member = name.partition(".")
    found = getattr(getattr(lk, owner), member, None) if member else getattr(lk, owner)
    return found if not member or _is_function(found) or _is_property(found) else None


def members(name: str) -> list[str]:
    """The public members of a public class, in the order of its source."""
    kind = find(name)
    if not inspect.isclass(kind) or name in _ONLY_CONSTRUCTED:
        return []
    fields = [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    found = dict.fromkeys([*fields, *_SET_BY_CONSTRUCTOR.get(name, ()), *vars(kind), *dir(kind)])
    return [x for x in found if x in _OPERATORS or not (x.startswith("_") or x in _BUILT_IN)]


def signature(name: str) -> inspect.Signature | None:
    """How `name` is called, without annotations. None if users do not call it."""
    if not (_is_function(value := find(name)) or name in CONSTRUCTED):
        return None
    given = inspect.signature(value).parameters.values()
    public = [x for x in given if x.name != "self" and not x.name.startswith("_")]
    return inspect.Signature([x.replace(annotation=x.empty) for x in public])


def spelt(code: object) -> str:
    """A signature or a parameter as it is typed."""
    return str(code).replace(repr(print), "print")


def faults() -> Iterator[str]:
    """What is public and not described, and what is described and does not exist."""
    for name in _names():
        if not callable(value := find(name)) and not _is_property(value):
            continue
        doc = Docstring.of(value)
        fields = [x for x in members(name) if find(f"{name}.{x}") is None]
        if not doc.prose:
            yield f"{name} has no docstring."
        for x in {*fields} - {*doc.listed} | {*_arguments(name)} - {*_described(name)}:
            yield f"{name} does not describe {x}."
        for x in {*doc.listed} - {*fields, *_arguments(name)}:
            yield f"{name} describes {x}, which it does not have."


def page() -> str:
    """The Markdown of every public name."""
    return "\n\n".join(block for name in _names() for block in _section(name) if block)


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) or inspect.ismethod(value)


def _is_property(value: Any) -> bool:
    return isinstance(value, property | functools.cached_property)


def _names() -> Iterator[str]:
    """All that has a heading: the public names, each before its own methods and properties."""
    for name in dict.fromkeys([*_FIRST, *lk.__all__]):
        yield name
        for member in members(name):
            if member in vars(find(name)) and find(f"{name}.{member}") is not None:
                yield f"{name}.{member}"


def _arguments(name: str) -> list[str]:
    return list(called.parameters) if (called := signature(name)) else []


def _described(name: str) -> list[str]:
    """The arguments that have an entry, that the prose quotes, or that others describe."""
    doc = Docstring.of(find(name))
    elsewhere = [x for names in _borrowed(name).values() for x in names]
    return [*doc.listed, *re.findall(r"`(\w+)[`=]", doc.prose), *elsewhere, "search"]


def _borrowed(name: str) -> dict[str, list[str]]:
    """For "the arguments are those of `build`", which of them each such function describes."""
    doc, found = Docstring.of(find(name)), {}
    said = re.search(
        r"arguments are those of ((?:`[\w.]+`(?: and )?)+)", " ".join(doc.prose.split())
    )
    left = [x for x in _arguments(name) if x not in [*doc.listed, "search"]]
    for other in re.findall(r"`(.+?)`", said[1]) if said else ():
        other = other if "." in other else f"{name.partition('.')[0]}.{other}"
        found[other] = [x for x in left if x in _arguments(other) and x in _described(other)]
        left = [x for x in left if x not in found[other]]
    return found


def _section(name: str) -> Iterator[str]:
    value, (owner, _, member) = find(name), name.partition(".")
    title = _OPERATORS[member].format(owner) if member in _OPERATORS else name
    # Markdown would read an operator's underscores as emphasis.
    yield f"{'###' if member else '##'} {title} {{#{name.replace('__', '')}}}"
    if not callable(value) and not _is_property(value):
        yield f"`lk.{name}` is {value!r}. See [Labels](#labels)."
        return
    if (called := signature(name)) and member not in _OPERATORS:
        on = "" if not member else f"{owner}."
        of_object = member and "self" in inspect.signature(value).parameters
        yield _code(_call(f"{on.lower() if of_object else f'lk.{on}'}{member or name}", called))
    doc = Docstring.of(value)
    entries = dict(doc.entries)
    entries |= {", ".join(x): f"As for `{other}`." for other, x in _borrowed(name).items() if x}
    entries |= {"**search": _SEARCH} if "search" in _arguments(name) else {}
    yield _linked(doc.prose, owner)
    for names, text in entries.items():
        yield f"`{names.replace(', ', '`, `')}`\n:   {_linked(text, owner)}"
    if doc.returns:
        yield f"Returns\n:   {_linked(' '.join(doc.returns.split()), owner)}"
    if doc.example:
        yield _code(doc.example, "pycon")


def _call(name: str, called: inspect.Signature) -> str:
    """One line, or else the parameters filled into indented ones."""
    if len(line := name + spelt(called)) <= _WIDTH:
        return line
    filled = fill(spelt(called)[1:-1], _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return f"{name}(\n{indent(filled, '    ')},\n)"


def _code(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"


def _linked(text: str, owner: str) -> str:
    """Links each quoted name that has a heading, and the `owner`'s methods that it refers to."""
    known = set(_names())

    def link(found: re.Match[str]) -> str:
        lead, name = found[1] or "", found[2]
        targets = [x for x in [f"{owner}.{name}"] * bool(lead) + [name] if x in known]
        return f"{lead}[`{name}`](#{targets[0]})" if targets else found[0]

    return re.sub(r"([Aa]s\sfor\s)?`([\w.]+)`", link, text)
