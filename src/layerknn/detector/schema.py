"""Reads JSON as data classes whose annotations say what a file may hold.

msgspec checks types and plain numbers. The shapes of arrays depend on other entries, such as the
number of layers, so a second pass checks them.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
import numpy as np

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]

T = TypeVar("T")
# Fields that older files lack, with the JSON that stands for. A detector's digest must not change,
# so they are written only if they hold something else.
ADDED: dict[str, Any] = {
    "by_segment": False,
    "segment_column": None,
    "segment_budgets": {},
    "small_segments": [],
    "unrated": [],
    "meanings": [],
    "estimated": False,
    "ask_cost": 0.02,
    "reliability": None,
    "fallback": None,
    "task": "single",
}


class Array:
    """The annotation of an array: its shape, its bounds and its type in memory.

    An axis is a length or the name of one. The reader knows "layers" and "classes", a class may
    work out further ones in a method `_sizes`, and any other takes the length of its first array.
    In `_inner_sizes` it may give its entries other layers and classes.
    A whole number whose field has the name of a known axis must equal its length.
    """

    def __init__(
        self,
        *axes: int | str,
        least: float = -1e100,
        most: float = 1e100,
        ascending: bool = False,
        dtype: type = np.float64,
    ) -> None:
        self.axes, self.least, self.most = axes, least, most
        self.ascending, self.dtype = ascending, dtype

    def checked(self, array: np.ndarray, sizes: dict[str, int], place: str) -> np.ndarray:
        shape = tuple(
            axis if isinstance(axis, int) else sizes.setdefault(axis, array.size)
            for axis in self.axes
        )
        if array.shape != shape:
            raise ValueError(f"`{place}` has the shape {array.shape}, not {shape}")
        if not ((array >= self.least) & (array <= self.most)).all():
            raise ValueError(f"`{place}` has a number out of range")
        if self.ascending and (np.diff(array) < 0).any():
            raise ValueError(f"`{place}` is out of order")
        return array.astype(self.dtype)


def plain(value: Any) -> Any:
    """`value` as it will be read again: data classes become dictionaries, and arrays lists."""

    def encoded(part: Any) -> Any:
        return _entries(part) if is_dataclass(part) else part.tolist()

    def shortened(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in entries.items() if key not in ADDED or x != ADDED[key]}

    return json.loads(json.dumps(value, default=encoded, allow_nan=False), object_hook=shortened)


def read(content: Any, kind: type[T], **sizes: int) -> T:
    """The `kind` that `plain` made `content` of. Anything else raises a ValueError or TypeError."""
    content = {x: y for x, y in ADDED.items() if x in get_type_hints(kind)} | content
    return _checked(converted(content, kind), content, sizes, "$")


def converted(content: Any, kind: Any) -> Any:
    """`content` as a `kind`, whose arrays are still unchecked."""
    try:
        return msgspec.convert(content, kind, dec_hook=_decoded)
    except msgspec.ValidationError as error:
        raise ValueError(error) from error


def _decoded(kind: Any, content: Any) -> Any:
    """Makes an array, or a dictionary whose class has the `kinds` of its entries by name."""
    if kind is not np.ndarray:
        known = {name: own for name, own in kind.kinds.items() if name in content}
        return kind({name: converted(content[name], own) for name, own in known.items()})
    if (array := np.asarray(content)).dtype.kind not in "if":
        raise ValueError("Expected an array of numbers")
    return array


def _checked(value: Any, content: Any, sizes: Mapping[str, int], place: str) -> Any:
    if not is_dataclass(value) and not isinstance(value, dict):
        return value
    entries = value if isinstance(value, dict) else _entries(value)
    # A field's default is for new objects, and must not stand in for a lost entry.
    if odd := min((entries.keys() ^ content.keys()) - (entries.keys() & ADDED), default=None):
        raise ValueError(f"`{place}.{odd}` is {'missing' if odd in entries else 'unknown'}")
    inner = value._inner_sizes(**sizes) if hasattr(value, "_inner_sizes") else sizes
    found = {
        key: _checked(x, content.get(key, ADDED.get(key)), inner, f"{place}.{key}")
        for key, x in entries.items()
    }
    if isinstance(value, dict):
        return type(value)(found)
    for name in found.keys() & sizes.keys():
        if isinstance(found[name], int) and found[name] != sizes[name]:
            raise ValueError(f"`{place}.{name}` is not {sizes[name]}")
    own = {**sizes, **(value._sizes(**sizes) if hasattr(value, "_sizes") else {})}
    for name, hint in get_type_hints(type(value), include_extras=True).items():
        if isinstance(array := found.get(name), np.ndarray):
            found[name] = hint.__metadata__[0].checked(array, own, f"{place}.{name}")
    return replace(value, **found)  # type: ignore[type-var]


def _entries(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value)}
