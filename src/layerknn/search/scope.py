"""Which rows and layers a search covers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

EXACT = 1.0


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
