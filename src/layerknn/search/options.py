"""The options of a search."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, some

LEAST_MEMORY = 2**24


class SearchOptions(TypedDict, total=False):
    """`Repository.search` describes them."""

    threads: int | None
    device: str | None
    approximate: bool
    client: Any
    memory: int | None


def check(options: Mapping[str, Any]) -> None:
    """Refuses unknown options, bad values and options that exclude one another."""
    known = SearchOptions.__annotations__
    if unknown := [name for name in options if name not in known]:
        raise ArgumentError(
            f"This method has no argument {some(unknown)}. The search options are "
            f"{some(known)}, and k is set by fit."
        )
    if not isinstance(approximate := options.get("approximate", False), bool | np.bool_):
        raise ArgumentError(f"approximate must be True or False, not {approximate!r}.")
    if (threads := options.get("threads")) is not None:
        checks.whole_number(threads, "threads")
    if (memory := options.get("memory")) is not None:
        checks.whole_number(memory, "memory, in bytes,", LEAST_MEMORY)
    if on_device(options) and (approximate or options.get("client") is not None or memory):
        raise ArgumentError(
            "A device searches exactly, on this machine and in tiles of its own size. Leave "
            "out either device, or approximate, client and memory."
        )


def on_device(options: Mapping[str, Any]) -> bool:
    """The name "cpu" means our kernels; `torch.device("cpu")` runs the GPU's code on the CPU."""
    return options.get("device") not in (None, "cpu")
