"""Holds neighbours' string ids as positions until somebody reads them.

In an array of strings every entry is as wide as the longest, at four bytes a character.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Picked:
    """Stands for `stored[positions]`. `stored` is the repository's own array, not a copy."""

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


def joined(parts: Sequence[Any]) -> Any:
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
