"""A sample of the held-out data that `fit` saw, of which `learn` makes rows and lessons.

Its file has a `version` and the arrays of `HeldOut`. Each preview has a full stop appended there.
"""

import hashlib
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core import neighbours
from layerknn.core.errors import Error
from layerknn.core.files import replacing
from layerknn.core.neighbours import Measuring, NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.parts import Part, column
from layerknn.detector.examples import examples_of
from layerknn.journal.payloads import PARTS, are_stored, parts_in
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store import attachments
from layerknn.store.transaction import Transaction

FILE = "heldout.npz"
VERSION = 1
MOST_SAMPLES = 4_000
MOST_BYTES = 2**27
# The ids of its rows begin with the first, or lie between the second and its double.
PREFIX, FIRST_ID = "heldout-", -(10**15)
# NumPy drops the zero bytes that end a string.
_END = b"."
# The entries of `Observation.parts` that rows are made of. Their arrays have `PARTS` before that.
_STORED_PARTS = "spans", "contexts"
_OF_ROWS = "labels", "layer", "previews", "rows", PARTS
# In the file, an object array's entries are joined, and their lengths have this after its name.
_COUNTS = ".counts"


@dataclass(frozen=True)
class HeldOut:
    """The sample, in random order. It is empty for a run that has none.

    Attributes:
        arrays: `outputs`, any `views`, and either the `ids` of its rows, or else `labels`,
            `layer0`, `layer1`, ..., perhaps `previews` and parts, and any `rows` that `learn`
            made before.
        like: An id of the repository, for the kind of those of new rows.
    """

    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    like: int | str = 0

    def __len__(self) -> int:
        return len(self.arrays.get("outputs", ()))

    @cached_property
    def ids(self) -> np.ndarray:
        """Those that its rows have, or will have. They follow from the content."""
        if "ids" in self.arrays or not self:
            return self.arrays.get("ids", np.array([self.like])[:0])
        met: Counter[bytes] = Counter()
        found: list[int | str] = []
        for vector in self.arrays["layer0"]:
            met[content := vector.tobytes()] += 1
            digest = hashlib.sha256(content + str(met[content]).encode()).hexdigest()[:12]
            found.append(
                PREFIX + digest if isinstance(self.like, str) else FIRST_ID - int(digest, 16)
            )
        if "rows" in self.arrays:
            return np.where(are_held_out(self.arrays["rows"]), self.arrays["rows"], found)
        return np.array(found)

    def store(self, change: Transaction, repository: Repository) -> np.ndarray:
        """Adds those samples that are no rows yet, and returns their ids.

        The file then only names the rows, so removing one of those leaves no copy of it.
        """
        if "labels" not in self.arrays:
            return self.ids[:0]
        examples = examples_of(repository)
        new = np.setdiff1d(self.ids, examples.ids[are_held_out(examples.ids)])
        rows = np.flatnonzero(np.isin(self.ids, new))
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        vectors = {x: arrays[f"layer{place}"] for place, x in enumerate(repository.layers)}
        previews = [x.removesuffix(_END) for x in arrays.get("previews", np.empty(0)).tolist()]
        examples.append(
            change, vectors, arrays["labels"], self.ids[rows], previews, parts_in(arrays)
        )
        rest = {x: y for x, y in self.arrays.items() if not x.startswith(_OF_ROWS)}
        attach(change, rest | {"ids": self.ids})
        return self.ids[rows]

    def restore(self, change: Transaction, repository: Repository) -> None:
        """Takes the content of its rows back into the file, since `change` removes them."""
        if "ids" not in self.arrays:
            return
        vectors, labels, previews, parts = examples_of(repository).content(self.ids)
        arrays = {x: y for x, y in self.arrays.items() if x != "ids"}
        arrays |= {"rows": self.ids, **_row_arrays(vectors, labels, previews, parts)}
        attach(change, arrays)


def are_held_out(ids: np.ndarray) -> np.ndarray:
    """Which rows `learn` has made of held-out data."""
    if ids.dtype.kind == "i":
        return (ids <= FIRST_ID) & (ids > 2 * FIRST_ID)
    return np.strings.startswith(ids, PREFIX)


def apart(
    repository: Repository, table: NeighborTable, search: SearchOptions, evidence: Measuring
) -> tuple[NeighborTable, np.ndarray]:
    """Held-out data that is given again must not find its own rows. Also gives each one's id.

    Other inputs have the id of a training row there.
    """
    nearest = table.ids[:, 0, 0]
    again = are_held_out(nearest) & are_stored(table) if len(table) else np.zeros(0, bool)
    if again.any():
        positions = np.array([repository._positions([x])[0] for x in nearest[again].tolist()])
        others = repository._leave_one_out(table.k, positions, search, evidence)
        order = np.where(again, len(table) + again.cumsum() - 1, np.arange(len(table)))
        table = neighbours.concatenate([table, others])[order]
    return table, np.where(again, nearest, repository.ids[0])


class Reservoir:
    """Draws a random sample of bounded size from blocks of labelled inputs as they stream by."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._kept: dict[str, np.ndarray] = {}
        self._seen = 0

    def tap(self, observation: Observation, rows: np.ndarray | None = None) -> Observation:
        """Takes its share of a block with every layer's vectors, and returns it without them.

        `rows` are the ids that `apart` gave.
        """
        content = observation.vectors, observation.truth, observation.previews, observation.parts
        arrays = {
            "draws": self._random.random(len(observation)),
            "positions": self._seen + np.arange(len(observation)),
            **_output_arrays(observation.outputs.values, observation.views),
            **_row_arrays(*content),
        }
        if rows is not None:
            arrays["rows"] = rows
        # A text without words would have no rows. The others must not keep their block in memory.
        arrays = {name: _copied(x[~observation.blank]) for name, x in arrays.items()}
        if self._kept:
            arrays = {name: np.concatenate([self._kept[name], x]) for name, x in arrays.items()}
        self._kept, self._seen = _lowest_draws(arrays), self._seen + len(observation)
        parts = {name: x for name, x in observation.parts.items() if name != "contexts"}
        return replace(observation, vectors={}, previews=None, parts=parts)

    def restrict(self, counted: np.ndarray) -> None:
        """Keeps only those that `counted` marks, among all the inputs that streamed by."""
        rows = counted[self._kept["positions"]]
        self._kept = {name: array[rows] for name, array in self._kept.items()}

    def save(self, repository: Repository) -> None:
        _write(repository, self._kept)


def save_stored(
    repository: Repository, outputs: np.ndarray, views: np.ndarray | None = None
) -> None:
    """For rows that the model was not trained on, whose vectors and labels are stored already."""
    ids = examples_of(repository).ids
    names = ids if ids.dtype.kind == "i" else np.array(ids.tolist(), str)
    draws = np.random.default_rng(0).random(len(ids))
    _write(
        repository,
        _lowest_draws({"draws": draws, "ids": names, **_output_arrays(outputs, views)}),
    )


def load(repository: Repository) -> HeldOut:
    path = attachments.current(repository.path, FILE)
    try:
        with np.load(path) as file:
            arrays = dict(file)
        if arrays.pop("version") > VERSION:
            raise Error(f"{path} comes from a newer layerknn. Upgrade layerknn.")
        arrays.pop("detector", None)  # Release 2 named one.
        for name in [x.removesuffix(_COUNTS) for x in arrays if x.endswith(_COUNTS)]:
            each = np.split(arrays[name], arrays.pop(name + _COUNTS).cumsum())[:-1]
            labels = (frozenset(map(Part._make, parts.tolist())) for parts in each)
            arrays[name] = column(labels if name == "labels" else each)
    except FileNotFoundError:
        return HeldOut()
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise Error(f"{path} is damaged ({error}). Restore it, delete it or fit again.") from error
    return HeldOut(arrays, repository.ids[0].item() if len(repository) else 0)


def keep_only(repository: Repository, kept: HeldOut, rows: np.ndarray) -> None:
    """Replaces the file at once, with the samples that `rows` marks."""
    _write(repository, {name: array[rows] for name, array in kept.arrays.items()})


def attach(change: Transaction, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces the file in the commit of `change`."""
    change.attach(FILE, partial(_save, arrays))


def _output_arrays(outputs: np.ndarray, views: np.ndarray | None) -> dict[str, np.ndarray]:
    return {"outputs": outputs} | ({} if views is None else {"views": views})


def _row_arrays(
    vectors: Mapping[str, np.ndarray],
    labels: np.ndarray,
    previews: Any,
    parts: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    arrays = {"labels": labels, **{f"layer{place}": x for place, x in enumerate(vectors.values())}}
    if previews is not None:
        arrays["previews"] = np.array([x + _END for x in previews], bytes)
    return arrays | {PARTS + name: parts[name] for name in _STORED_PARTS if name in parts}


def _copied(array: np.ndarray) -> np.ndarray:
    return column(x.copy() for x in array) if array.dtype == object else array


def _lowest_draws(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    order, sizes = np.argsort(arrays["draws"]), np.zeros(len(arrays["draws"]), np.int64)
    for array in arrays.values():
        sizes += array[:1].nbytes
        if array.dtype == object:
            sizes += np.fromiter((getattr(x, "nbytes", 0) for x in array), np.int64)
    rows = order[sizes[order].cumsum() <= MOST_BYTES][:MOST_SAMPLES]
    return {name: array[rows] for name, array in arrays.items()}


def _write(repository: Repository, arrays: Mapping[str, np.ndarray]) -> None:
    content = {name: array for name, array in arrays.items() if name not in ("draws", "positions")}
    with replacing(repository.path / FILE) as temporary:
        _save(content, temporary)


def _save(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    plain = dict(arrays)
    for name in [x for x in arrays if arrays[x].dtype == object]:
        each = list(arrays[name])
        if name == "labels":
            each = [np.array(sorted(x), np.int64).reshape(-1, len(Part._fields)) for x in each]
        plain[name] = np.concatenate(each or [np.empty(0)])
        plain[name + _COUNTS] = np.fromiter(map(len, each), np.int64)
    with path.open("wb") as file:
        np.savez(file, **plain, version=VERSION)  # type: ignore[arg-type]
