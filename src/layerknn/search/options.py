"""What a search is asked for: the user's options, and the rows and layers that it covers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError, some

LEAST_MEMORY = 2**24
EXACT = 1.0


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


@dataclass(frozen=True)
class Scope:
    """What a search covers: some `slabs` by number, the same `rows` of each, and the layers.

    `shares` has each layer's share of cells to probe: `EXACT`, or 0 to leave the layer out.
    """

    slabs: Sequence[int]
    shares: Sequence[float]
    rows: slice | None = None

    def only(self, slab: int, layer: int) -> Self:
        shares = [share * (number == layer) for number, share in enumerate(self.shares)]
        return replace(self, slabs=[slab], shares=shares)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """The slab and layer of everything that is searched."""
        return ((slab, layer) for slab in self.slabs for layer, x in enumerate(self.shares) if x)
