"""One class for each input. The other tasks change these examples where theirs differ."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.neighbours import Measuring, NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.outputs import Activations
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store.transaction import Transaction

if TYPE_CHECKING:
    from layerknn.data.previews import Original

Arrays = Mapping[str, np.ndarray]
Read = Callable[..., Observation]
"""Checks a table, outputs and `parts=`, as `Scorer.observe` does."""
_PREVIEWS_AT_ONCE = 4_096


class Content(NamedTuple):
    """All that is stored of some inputs, as `Examples.append` takes it."""

    vectors: Arrays
    labels: np.ndarray
    previews: Sequence[bytes] | None
    parts: Arrays


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of a repository as labelled inputs. Here, each row is one.

    Make a new one after the rows have changed.
    """

    repository: Repository
    classes: Classes
    observation: ClassVar[type[Observation]] = Observation

    @property
    def ids(self) -> np.ndarray:
        """The inputs' ids, in training order."""
        return self.repository.ids

    @property
    def labels(self) -> np.ndarray:
        """Their labels."""
        return self.repository.labels

    def labels_of(self, ids: Any) -> np.ndarray:
        return self.repository.labels[self.positions(ids)]

    def positions(self, ids: Any) -> np.ndarray:
        """Those of all rows of these inputs."""
        return self.repository._positions(ids)

    def row_ids(self, ids: Any) -> np.ndarray:
        return self.repository.ids[self.positions(ids)]

    def content(self, ids: Any) -> Content:
        repository, positions = self.repository, self.positions(ids)
        vectors = {layer: repository._vectors(layer, positions) for layer in repository.layers}
        previews = repository._snapshot.previews(positions) if repository._keeps_previews else None
        return Content(vectors, self.labels_of(ids), previews, {})

    def showing(self, ids: np.ndarray, originals: Mapping[int, "Original"]) -> dict[int, set[Any]]:
        """For each of the `originals` that can be compared, those of `ids` that show the same."""
        found: dict[int, set[Any]] = {}
        wanted = defaultdict(list)
        for key, original in originals.items():
            if payload := _payload(original.preview):
                wanted[payload].append(found.setdefault(key, set()))
        for first in range(0, len(ids) if wanted else 0, _PREVIEWS_AT_ONCE):
            some = ids[first : first + _PREVIEWS_AT_ONCE]
            for name, preview in zip(some.tolist(), self.repository._previews(some), strict=True):
                for names in wanted.get(_payload(preview), ()):
                    names.add(name)
        return found

    def split(self, layers: Arrays, texts: Sequence[str], shown: bool) -> tuple[Arrays, Arrays]:
        """The `vectors` and `parts` of captured inputs. These quote `texts` that may be `shown`."""
        return layers, {}

    def outputs(self, activations: Activations, texts: Sequence[str]) -> np.ndarray:
        """The outputs of captured inputs, as `observed` takes them."""
        return activations.outputs

    def append(
        self,
        change: Transaction,
        vectors: Arrays,
        labels: np.ndarray,
        ids: Any,
        previews: Sequence[bytes] | None = None,
        parts: Arrays | None = None,
    ) -> None:
        """Makes rows of labelled inputs. `vectors` and `parts` are as in an `Observation`."""
        change.append(vectors, labels, ids, previews)

    def relabel(self, change: Transaction, ids: Any, labels: Any) -> None:
        change.relabel(ids, labels)

    def remove(self, change: Transaction, ids: Any) -> None:
        change.remove(ids)

    def observed(
        self, table: NeighborTable, outputs: np.ndarray, parts: Arrays, read: Read
    ) -> Observation:
        """The observation of some inputs, from the `table` of their rows."""
        return read(table, outputs)

    def inputs_of(self, rows: np.ndarray, parts: Arrays) -> np.ndarray:
        """For each input, the stored one that has the `rows` which were matched with its own."""
        return rows

    def left_out(
        self,
        ids: Any,
        outputs: np.ndarray,
        k: int,
        search: SearchOptions,
        evidence: Measuring,
        read: Read,
    ) -> Observation:
        """Stored inputs with their labels, each as it would be observed if it were not stored."""
        table = self.repository._leave_one_out(k, self.positions(ids), search, evidence)
        found = self.observed(table, outputs, self._parts_of(ids), read)
        return replace(found, labels=self.labels_of(ids))

    def table_like(self, k: int, evidence: Measuring) -> NeighborTable:
        """A table of no inputs, with the shapes and the classes of those to come."""
        widths = self.repository._widths
        nothing = {layer: np.empty((0, width), np.float32) for layer, width in widths.items()}
        return self.repository._search(nothing, k, {}, evidence)

    def _parts_of(self, ids: Any) -> Arrays:
        """What `split` gave in `parts` for these stored inputs, as far as `observed` needs it."""
        return {}


def _payload(preview: bytes) -> bytes:
    """Without the header, whose version may differ."""
    return preview.partition(b"\n")[2]
