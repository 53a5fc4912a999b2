"""The nearest training rows of some inputs at every layer, and the paper's two measures of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final, Literal, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes, renumbered
from layerknn.core.errors import ArgumentError

if TYPE_CHECKING:
    import pandas as pd

_ARRAYS = ("ids", "labels", "distances")
Evidence = Mapping[str, np.ndarray]
"""What `search.geometry` measured. Every array has the shape (n, layers, ...)."""
WITHOUT_RIDGE: Final = "without ridge"
Measuring = bool | Literal["without ridge"]
"""Whether a search measures that. `WITHOUT_RIDGE` spares a detector what it would not read."""


@dataclass(frozen=True)
class Origin:
    """The search that made a table. A detector's guarantees hold for one origin."""

    metric: str = "braycurtis"
    revision: str = ""
    approximate: bool = False


@dataclass(frozen=True, eq=False)
class Picked:
    """Stands for the string ids `stored[positions]` until somebody reads them.

    In an array of strings every entry is as wide as the longest, at four bytes a character.
    `stored` is the repository's own array, not a copy.
    """

    stored: np.ndarray
    positions: np.ndarray

    def __getitem__(self, index: Any) -> "Picked":
        return Picked(self.stored, self.positions[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        used, places = self._distinct()
        return np.asarray(used[places], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Picked, self._distinct()

    def _distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that occur, no wider than they need be, and each entry's place among them."""
        used, places = np.unique(self.positions, return_inverse=True)
        return np.array(self.stored[used].tolist(), str), places.reshape(self.positions.shape)


def picked(stored: np.ndarray, positions: np.ndarray) -> Any:
    """The ids at `positions`, for a `Spelt` field."""
    return Picked(stored, positions.copy()) if stored.dtype.kind == "U" else stored[positions]


def _joined_ids(parts: Sequence[Any]) -> Any:
    """Ids that `picked` gave, one after the other."""
    if all(isinstance(part, Picked) and part.stored is parts[0].stored for part in parts):
        return Picked(parts[0].stored, np.concatenate([part.positions for part in parts]))
    return np.concatenate([np.asarray(part) for part in parts])


class Spelt:
    """The field `ids` of a dataclass. It may be given a `Picked`, and always reads as an array."""

    def __get__(self, owner: Any, _kind: type | None = None) -> np.ndarray:
        if owner is None:
            raise AttributeError("ids")  # Tells `dataclass` that there is no default.
        if isinstance(ids := vars(owner)["ids"], Picked):
            ids = vars(owner)["ids"] = np.asarray(ids)
        return ids

    def __set__(self, owner: Any, ids: Any) -> None:
        vars(owner)["ids"] = ids


@dataclass(frozen=True, eq=False, repr=False)
class NeighborTable:
    """The paper's Prediction Behavior Analysis Table. `Repository.search` returns one.

    Attributes:
        layers: The layers' names, in execution order.
        ids: The neighbours' ids, of shape (n, layers, k), nearest first.
        labels: Their class indices, or `UNKNOWN`, of the same shape.
        distances: Their float32 distances, of the same shape.
    """

    layers: tuple[str, ...]
    ids: Spelt = Spelt()
    labels: np.ndarray  # type: ignore[misc]  # `ids` has no default.
    distances: np.ndarray  # type: ignore[misc]
    _origin: Origin = field(default=Origin(), kw_only=True)
    _classes: Classes = field(default=Classes(checks.MAX_CLASSES), kw_only=True)
    # The repository's rows of each class, up to its last label.
    _counts: np.ndarray | None = field(default=None, kw_only=True)
    _evidence: Evidence | None = field(default=None, kw_only=True)

    @property
    def k(self) -> int:
        """The number of neighbours per input and layer."""
        return self.labels.shape[2]

    def __len__(self) -> int:
        """The number of inputs."""
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Self:
        """The table of some inputs. `rows` is a position, a slice, positions or a mask."""
        rows = rows if isinstance(rows, slice) else checks.selection(rows, len(self))
        held = self._evidence
        return self._select(rows, _evidence=held and {name: x[rows] for name, x in held.items()})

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

    def _select(self, index: Any, **more: Any) -> Self:
        return replace(self, **{name: vars(self)[name][index] for name in _ARRAYS}, **more)


def concatenate(tables: Sequence[NeighborTable]) -> NeighborTable:
    """One table from the tables of successive batches of inputs. It has evidence if all have."""
    parts = [found for table in tables if (found := table._evidence)]
    evidence = None
    if len(parts) == len(tables):
        evidence = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return replace(
        tables[0],
        _evidence=evidence,
        ids=_joined_ids([vars(table)["ids"] for table in tables]),
        labels=np.concatenate([table.labels for table in tables]),
        distances=np.concatenate([table.distances for table in tables]),
    )


def changed(table: NeighborTable, **fields: Any) -> NeighborTable:
    """`dataclasses.replace` that does not spell out string ids."""
    return replace(table, ids=vars(table)["ids"], **fields)


def relabelled(table: NeighborTable, places: np.ndarray) -> NeighborTable:
    """The table with each class at its entry of `places`, also in the evidence's `..._classes`."""
    evidence = {
        name: renumbered(x, places) if name.endswith("_classes") else x
        for name, x in (table._evidence or {}).items()
    }
    labels = renumbered(table.labels, places)
    return changed(table, labels=labels, _counts=None, _evidence=evidence or None)


def ids_at(table: NeighborTable, index: Any) -> np.ndarray:
    """`table.ids[index]` without spelling out all the other string ids."""
    return np.asarray(vars(table)["ids"][index])


def required_evidence(table: NeighborTable) -> Evidence:
    """What `search(..., evidence=True)` measured, for a detector that cannot do without."""
    if not table._evidence:
        raise ArgumentError(
            "The detector was fitted on a table with further evidence, and this table has only "
            "the neighbours. Search with evidence=True."
        )
    return table._evidence


def without_evidence(table: NeighborTable) -> NeighborTable:
    """The neighbours alone, which take a fraction of the memory."""
    return changed(table, _evidence=None)


def of_layers(table: NeighborTable, layers: Sequence[str]) -> NeighborTable:
    """The table of some of its layers."""
    index = np.s_[:, [table.layers.index(layer) for layer in layers]]
    evidence = {name: x[index] for name, x in (table._evidence or {}).items()}
    return table._select(index, layers=tuple(layers), _evidence=evidence or None)


def checked(table: Any) -> NeighborTable:
    """`table`, if it is one."""
    if not isinstance(table, NeighborTable):
        raise ArgumentError(
            f"Expected a NeighborTable from Repository.search, not {type(table).__name__}."
        )
    return table


def votes(labels: np.ndarray) -> np.ndarray:
    """For each neighbour, how many of the k along the last axis share its label."""
    rows = labels.reshape(-1, labels.shape[-1])
    rows = rows - rows.min(initial=0)  # UNKNOWN is negative, and counts as one more class.
    keys = rows + np.arange(len(rows))[:, None] * (rows.max(initial=0) + 1)
    _, group, sizes = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    return sizes[group].reshape(labels.shape)


def logits(table: NeighborTable) -> np.ndarray:
    """Logits from the rows alone, (n, classes), which a run without a model starts from.

    They are 8 s + ½ ln(1 + 20 v), where s is a class's raised score from the kernel ridge and v its
    share of the neighbours' votes, both as means over the layers. So they need no fitted weight.
    """
    if (count := table._classes.count) == checks.MAX_CLASSES:
        raise ArgumentError(
            "Outputs without columns do not tell how many classes there are. Give the repository "
            "class_names."
        )

    def mean_by_class(classes: np.ndarray, values: np.ndarray) -> np.ndarray:
        totals, named = np.zeros((len(table), count)), classes >= 0
        np.add.at(totals, (named.nonzero()[0], classes[named]), values[named])
        return totals / named.any(axis=2).sum(axis=1, keepdims=True).clip(1)

    gaps = closeness(table)
    found = np.log1p(20 * mean_by_class(table.labels, gaps / gaps.sum(axis=2, keepdims=True))) / 2
    if "ridge_classes" in (measured := table._evidence or {}):
        found += 8 * mean_by_class(measured["ridge_classes"], measured["ridge_raised"])
    return found


def closeness(table: NeighborTable) -> np.ndarray:
    """The square of how much nearer each neighbour is than the k-th, (n, layers, k)."""
    gaps = np.square(table.distances[:, :, -1:] - table.distances, dtype=np.float64)
    return gaps + ~gaps.any(axis=2, keepdims=True)  # Where all are equally far, all count alike.


def dominant_class(table: NeighborTable) -> np.ndarray:
    """The most frequent label, (n, layers). Of tied classes, the one with the nearest neighbour."""
    first_winner = votes(table.labels).argmax(axis=2, keepdims=True)
    return np.take_along_axis(table.labels, first_winner, axis=2)[:, :, 0]


def decision_change(table: NeighborTable) -> np.ndarray:
    """Whether the dominant class of the neighbours in `table` differs from the previous layer's.

    Returns booleans of shape (n, layers). The first column is false.
    """
    dominant = dominant_class(checked(table))
    return np.diff(dominant, axis=1, prepend=dominant[:, :1]) != 0


def layer_uncertainty(table: NeighborTable) -> np.ndarray:
    """The entropy of the neighbours' classes in `table`, −Σ p(c) ln p(c).

    Returns nats, of shape (n, layers).
    """
    # A class with share p has p·k neighbours, so the mean of −ln p over neighbours is the entropy.
    # Sorting fixes the order of the sum, so that equal splits tie exactly.
    counts = np.sort(votes(checked(table).labels), axis=2)
    return np.log(table.k / counts).mean(axis=2)


def at_unit_length(vectors: np.ndarray, least: float = 1e-30) -> np.ndarray:
    """The rows as cosines compare them. One shorter than `least` is divided by that instead."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(least)
