"""A neighbour table as plain arrays, which can be cached."""

from collections.abc import Mapping, Sequence

import numpy as np

from layerknn.core.neighbours import NeighborTable


def to_arrays(table: NeighborTable) -> dict[str, np.ndarray]:
    """Everything but the layers' names and the origin, as arrays that need no pickle."""
    evidence = {f"evidence.{name}": x for name, x in (table._evidence or {}).items()}
    ids = table.ids if table.ids.dtype.kind in "iu" else np.array(table.ids.tolist(), str)
    return {
        "ids": ids.reshape(table.ids.shape),
        "labels": table.labels,
        "distances": table.distances,
        **evidence,
    }


def from_arrays(arrays: Mapping[str, np.ndarray], layers: Sequence[str]) -> NeighborTable:
    """The table that `to_arrays` took apart. Other entries of `arrays` are ignored."""
    evidence = {x.partition(".")[2]: arrays[x] for x in arrays if x.startswith("evidence.")}
    neighbours = (arrays[name] for name in ("ids", "labels", "distances"))
    return NeighborTable(tuple(layers), *neighbours, _evidence=evidence or None)
