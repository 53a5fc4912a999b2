"""Labels as users have them, before any classes are known: arrays, lists, tables and cells.

A list in one cell of a table is spelt as in JSON or Python, or as names with separators.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from layerknn.core import checks, parts, samples
from layerknn.core.wording import loose

NOTHING = "(none)"
"""Stands for no tag or no entity, since an empty cell of a sheet is a missing answer."""

SEPARATORS = ";|,\n"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# NumPy prints an array without commas, and pandas saves that.
_ARRAY = re.compile(rf"\[\s*(?:(?:{_QUOTED}|[\d.]+)\s+)+(?:{_QUOTED}|[\d.]+)\s*\]")
_BETWEEN_OBJECTS = re.compile(rf"({_QUOTED})|(?<=\}})\s+(?=\{{)")


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset) or getattr(value, "ndim", 0) > 0


def as_list(values: Any) -> list[Any]:
    """The entries of a list, a set, an array or a tensor, as plain values."""
    plain = values.tolist() if hasattr(values, "tolist") else values
    return [x.item() if getattr(x, "ndim", 1) == 0 else x for x in plain]


def is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_)


def has_parts(label: Any) -> bool:
    return is_list(label) or isinstance(label, Mapping)


def records_of(columns: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """A dictionary for each row of some `columns`."""
    rows = zip(*map(as_list, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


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
    listed = map(separated, set(cells).difference(classes))
    return any(len(found) > 1 and alone.issuperset(found) for found in listed)


def separated(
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


def label_array(labels: Any) -> np.ndarray:
    """Labels as an array. NumPy alone would turn numbers among names into strings.

    Lists that make no matrix of numbers are its entries, and so are a table's named rows.
    """
    if has_named_columns(labels) and not samples.is_one_hot(labels):
        return named_rows(labels)
    labels = ragged(labels)
    array = np.atleast_1d(checks.as_array(labels, "the labels"))
    return np.array(labels, object) if array.dtype.kind == "U" and np.ndim(labels) else array


def ragged(labels: Any) -> Any:
    """Lists of tags or entities as a 1-D object array, and a sparse matrix as a dense one.

    Any other labels stay as they are.
    """
    if samples.is_sparse(labels):
        return labels.toarray()
    if not isinstance(labels, list | tuple) or not any(map(has_parts, labels)):
        return labels
    rows = [x.tolist() if hasattr(x, "tolist") else x for x in labels]
    widths = {len(x) if isinstance(x, list | tuple) else 0 for x in rows}
    if len(widths) == 1 and 0 not in widths:
        is_plain = np.isscalar if widths == {1} else is_number
        if all(is_plain(x) for row in rows for x in row):
            return labels
    return parts.column(rows)


def without_index_lists(labels: np.ndarray) -> np.ndarray:
    """All of some data's labels, with sets for lists of indices, which cannot pass for flags."""
    if labels.dtype != object or labels.ndim != 1:
        return labels
    rows = [x.tolist() if isinstance(x, np.ndarray) else x for x in labels]
    if not all(map(_are_indices, rows)) or all(len(x) == 2 for x in rows):
        return labels
    return parts.column(map(set, rows))


def has_named_columns(labels: Any) -> bool:
    """Whether `labels` are a data frame with a column for each of several classes."""
    is_table = samples.is_frame(labels) and labels.shape[1] > 1
    return is_table and list(labels) != list(range(labels.shape[1]))


def named_rows(frame: Any) -> np.ndarray:
    """A dictionary for each row. Equal rows share one."""
    made = cache(lambda row: dict(zip(frame, row, strict=True)))
    rows = frame.itertuples(index=False, name=None)
    return parts.column(made(tuple(x if np.isscalar(x) else None for x in row)) for row in rows)


def without_one_hot(labels: np.ndarray, classes: int | None = None) -> np.ndarray:
    """Indices in place of one-hot rows. Any other labels stay as they are."""
    plain = samples.is_one_hot(labels) and np.isin(labels, (0, 1)).all()
    return labels.argmax(axis=1) if plain and classes in (None, labels.shape[1]) else labels


def _are_indices(row: Any) -> bool:
    numbers = isinstance(row, list | tuple) and all(type(x) is int for x in row)
    return numbers and len(set(row)) == len(row)


def rows_of(labels: Any) -> Sequence[Any] | None:
    """Each input's label, still in its own form. None if `labels` hold no such rows."""
    if isinstance(labels, list | tuple):
        return labels
    if isinstance(labels, Mapping):
        return records_of(labels) if labels and all(map(is_list, labels.values())) else None
    if samples.is_sparse(labels):
        return labels.toarray().tolist()
    if has_named_columns(labels):
        return named_rows(labels).tolist()
    if samples.is_frame(labels):
        return (labels.iloc[:, 0] if labels.shape[1] == 1 else labels.to_numpy()).tolist()
    if hasattr(labels, "ndim"):
        return as_list(labels) if labels.ndim else None
    return list(labels) if hasattr(labels, "__getitem__") and not np.isscalar(labels) else None
