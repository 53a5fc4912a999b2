"""The nearest training rows of some inputs at every layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerknn import checks
from layerknn.errors import ArgumentError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Origin:
    """The search that made a table. A detector's guarantees hold for one origin."""

    metric: str = "braycurtis"
    revision: str = ""
    approximate: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class NeighborTable:
    """The paper's Prediction Behavior Analysis Table. `Repository.search` returns one.

    Attributes:
        layers: The layers' names, in execution order.
        ids: The neighbours' ids, of shape (n, layers, k), nearest first.
        labels: Their class indices, of the same shape.
        distances: Their float32 distances, of the same shape.
    """

    layers: tuple[str, ...]
    ids: np.ndarray
    labels: np.ndarray
    distances: np.ndarray
    _origin: Origin = field(default=Origin(), kw_only=True)

    @property
    def k(self) -> int:
        """The number of neighbours per input and layer."""
        return self.ids.shape[2]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> Self:
        """The table of some inputs: a position, a slice, positions or a boolean mask."""
        return self._select(rows if isinstance(rows, slice) else checks.selection(rows, len(self)))

    def top(self, k: int) -> Self:
        """The table of the nearest `k` neighbours only."""
        if checks.whole_number(k, "k") > self.k:
            raise ArgumentError(f"The table has {self.k} neighbours. Search again with k={k}.")
        return self._select(np.s_[:, :, :k])

    def to_frame(self) -> "pd.DataFrame":
        """One row per neighbour: query, layer, rank (0 is the nearest), id, label and distance."""
        import pandas as pd

        query, layer, rank = np.indices(self.ids.shape).reshape(3, -1)
        return pd.DataFrame(
            {
                "query": query,
                "layer": pd.Categorical.from_codes(layer, pd.Index(self.layers), ordered=True),
                "rank": rank,
                "id": self.ids.ravel(),
                "label": self.labels.ravel(),
                "distance": self.distances.ravel(),
            }
        )

    def __repr__(self) -> str:
        return f"NeighborTable({len(self)} inputs, layers={self.layers}, k={self.k})"

    def _select(self, index: Any) -> Self:
        return replace(
            self, ids=self.ids[index], labels=self.labels[index], distances=self.distances[index]
        )


def concatenate(tables: Sequence[NeighborTable]) -> NeighborTable:
    """One table from the tables of successive batches of inputs."""
    return replace(
        tables[0],
        ids=np.concatenate([table.ids for table in tables]),
        labels=np.concatenate([table.labels for table in tables]),
        distances=np.concatenate([table.distances for table in tables]),
    )


def origin_of(table: NeighborTable) -> Origin:
    """The search that made `table`."""
    return table._origin  # noqa: SLF001 (the field is no part of the public class)


def checked(table: Any) -> NeighborTable:
    """`table`, if it is one."""
    if not isinstance(table, NeighborTable):
        raise ArgumentError(
            f"Expected a NeighborTable from Repository.search, not {type(table).__name__}."
        )
    return table
