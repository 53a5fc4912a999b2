"""Lists in one cell of a table: spelt as in JSON or Python, or as names with separators."""

import ast
import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from layerknn.core.wording import loose

NOTHING = "(none)"
"""Stands for no tag or no entity, since an empty cell of a sheet is a missing answer."""

SEPARATORS = ";|,\n"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints an array without commas, and pandas saves that.
_ARRAY = re.compile(rf"\[\s*(?:(?:{_QUOTED}|[\d.]+)\s+)+(?:{_QUOTED}|[\d.]+)\s*\]")
_BETWEEN_OBJECTS = re.compile(rf"({_QUOTED})|(?<=\}})\s+(?=\{{)")


def is_nothing(cell: str) -> bool:
    return loose(cell.strip().strip("()")) in ("", "none", "none of these", "set")


def literal(cell: str) -> Any:
    """The list, tuple, set or dictionary that `cell` spells, or None."""
    if not (cell := cell.strip()).startswith(("[", "(", "{")):
        return None
    if _ARRAY.fullmatch(cell):
        cell = "[" + ",".join(re.findall(rf"{_QUOTED}|[\d.]+", cell)) + "]"
    if cell.startswith("[{'"):
        cell = _BETWEEN_OBJECTS.sub(lambda match: match[1] or ",", cell)
    readers: tuple[Callable[[str], Any], ...] = (json.loads, ast.literal_eval)
    for reader in readers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = reader(cell)
            return value if isinstance(value, list | tuple | set | dict) else None
    return None


def are_separated(cells: Collection[str], classes: Collection[str]) -> bool:
    """Whether a cell such as "a; b" is no class, and lists names that are labels by themselves."""
    alone = {*cells, *classes}
    listed = map(names, set(cells).difference(classes))
    return any(len(found) > 1 and alone.issuperset(found) for found in listed)


def names(
    cell: str, is_known: Callable[[str], bool] = lambda _: False, separators: str = SEPARATORS
) -> list[str]:
    """The names between the separators. A known name may hold some, and the longest wins."""
    if cell.lstrip().startswith("[") and cell.rstrip().endswith("]") and not is_known(cell):
        cell = cell.strip()[1:-1]
    pieces = re.split(f"([{re.escape(separators)}])", cell)
    found, first = [], 0
    while first < len(pieces):
        ends = range(min(len(pieces), first + 15), first + 1, -2)
        end = next((x for x in ends if is_known("".join(pieces[first:x]))), first + 1)
        found.append("".join(pieces[first:end]).strip())
        first = end + 1
    return [name for name in found if name]
