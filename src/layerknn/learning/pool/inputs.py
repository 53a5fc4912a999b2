"""A pool's inputs with their vectors, in a repository of their own inside the run's folder.

So they are written, resumed, read and erased as rows are. Each keeps the `position` that it had in
the data, by which the journal knows it.

Two further layers hold each input's position and whether it has a problem, and the model's outputs
and views. A preview is a MessagePack list of the preview, source, digest, `is_file`, thumbnail,
cells in JSON, and problem. The metadata has the `Terms` under `pool`, the pool's `size` at first,
the run's own metadata under `run`, and `data_digest`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from layerknn.core import checks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError
from layerknn.core.outputs import Activations
from layerknn.data.previews import Original
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.payloads import storable
from layerknn.repository import Repository
from layerknn.store import manifest
from layerknn.store.transaction import Transaction

FOLDER, KEY = "pool", "pool"
# Two further layers. The second has the outputs for the input, and then those for its views.
_PLACE, _OUTPUTS = "pool: position and problem", "pool: outputs"
# float32 holds every position below this.
MOST_INPUTS = 2**24
_BLOCK = 4_096


@dataclass(frozen=True)
class Terms:
    """What a pool was begun with.

    Attributes:
        width, views: The number of the model's outputs, and of the views.
        source: A digest of its file or folder, if it came from one.
    """

    max_risk: float
    confidence_level: float
    seed: int
    ask_cost: float
    width: int = 0
    views: int = 0
    source: str = ""

    @classmethod
    def checked(cls, max_risk: Any, confidence_level: Any, seed: Any, ask_cost: Any) -> Self:
        level = checks.proportion(confidence_level, "confidence_level")
        cost = Guarantees().amended(Classes(2, None), ask_cost=ask_cost).ask_cost
        whole = checks.whole_number(seed, "seed", 0)
        return cls(checks.proportion(max_risk, "max_risk"), level, whole, cost)


@dataclass(frozen=True, eq=False)
class PoolInputs:
    """Those that have not been erased. Methods take their `rows`, which count them from 0."""

    store: Repository

    @classmethod
    def of(cls, run: Path) -> Self | None:
        """None for a run that did not begin with a pool."""
        return cls(Repository.open(run / FOLDER)) if exist(run) else None

    def __len__(self) -> int:
        return len(self.store)

    @cached_property
    def terms(self) -> Terms:
        return Terms(**self.store._metadata[KEY])

    @property
    def size(self) -> int:
        """How many there were at first."""
        return self.store._metadata["size"]

    @cached_property
    def positions(self) -> np.ndarray:
        """In ascending order."""
        return self._places[:, 0].astype(np.int64)

    @cached_property
    def readable(self) -> np.ndarray:
        """The others have no vectors, and need a person."""
        return self._places[:, 1] == 0

    def rows_of(self, positions: np.ndarray) -> np.ndarray:
        """−1 for an input that was erased."""
        rows = np.full(self.size, -1)
        rows[self.positions] = np.arange(len(self))
        return rows[positions]

    def vectors(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        layers = (x for x in self.store.layers if x not in (_PLACE, _OUTPUTS))
        return {layer: self.store._vectors(layer, rows) for layer in layers}

    def outputs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The model's `outputs`, and any `views`."""
        width, views = self.terms.width, self.terms.views
        if not width:
            return {"outputs": np.empty((len(rows), 0), np.float32)}
        both = self.store._vectors(_OUTPUTS, rows).reshape(len(rows), 1 + views, width)
        return {"outputs": both[:, 0]} | ({"views": both[:, 1:]} if views else {})

    def originals(self, rows: np.ndarray) -> Iterator[tuple[Original, str]]:
        """Each input itself, and its problem."""
        for start in range(0, len(rows), _BLOCK):
            for packed in self.store._snapshot.previews(rows[start : start + _BLOCK]):
                *parts, cells, problem = msgspec.msgpack.decode(packed)
                yield Original(*parts, cells=json.loads(cells)), problem  # type: ignore[misc]

    @cached_property
    def _places(self) -> np.ndarray:
        return self.store._vectors(_PLACE, np.arange(len(self)))


def exist(run: Path) -> bool:
    return (run / FOLDER / manifest.NAME).exists()


def append(
    change: Transaction,
    first: int,
    ids: Any,
    found: Activations | str,
    originals: Sequence[Original],
    widths: Mapping[str, int],
) -> None:
    """Stores inputs from the position `first` on, with their activations or else their problem."""
    count, terms = len(originals), Terms(**change.metadata[KEY])
    if first + count > MOST_INPUTS:
        raise ArgumentError(f"A pool holds {MOST_INPUTS:,} inputs at most. Label it in parts.")
    problem, outputs = "", np.zeros((count, 1 + terms.views, terms.width), np.float32)
    if isinstance(found, str):
        problem, layers = found, {x: np.zeros((count, y), np.float32) for x, y in widths.items()}
    else:
        layers, outputs[:, 0] = {x: found[x] for x in widths}, found.outputs
        outputs[:, 1:] = found.views if terms.views else 0
    positions = np.arange(first, first + count)
    layers[_PLACE] = np.column_stack([positions, np.full(count, bool(problem))])
    if terms.width:
        # A logit may be −inf.
        most = checks.MAX_MAGNITUDE / 2
        layers[_OUTPUTS] = outputs.reshape(count, -1).clip(-most, most)
    packed = [_packed(x, problem) for x in originals]
    change.append(layers, np.full(count, UNKNOWN), positions if ids is None else ids, packed)
    change.metadata["size"] = first + count


def _packed(one: Original, problem: str) -> bytes:
    source, cells = one.source and storable(one.source), json.dumps(one.cells)
    parts = one.preview, source, one.digest, one.is_file, one.thumbnail
    return msgspec.msgpack.encode((*parts, cells, problem))
