"""The paper's Training Activation Repository: the public face of a run folder's rows."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.rows import StoredRows
from layerknn.run import RECIPE, RunFolder
from layerknn.search.options import SearchOptions
from layerknn.store import snapshot


class Repository:
    """The training set's activations and labels, in a folder. Use `create` or `open`.

    An object shows the folder as it was when opened, or last changed through that object, whatever
    other processes write. Every change is all or nothing.

    Example:
        >>> import layerknn as lk
        >>> repo = lk.Repository.create("run", metric="euclidean")
        >>> repo.add({"fc": [[0, 0], [0, 1], [5, 5]]}, labels=[0, 0, 1], ids=["a", "b", "c"])
        >>> repo.search({"fc": [[4, 5]]}, k=2).ids.tolist()
        [[['c', 'b']]]
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._rows = folder, folder.rows

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        metric: str = "braycurtis",
        *,
        class_names: Sequence[str] | None = None,
    ) -> Self:
        """Makes an empty repository in a new or empty folder.

        Args:
            metric: `braycurtis`, `euclidean`, `manhattan` or `cosine`.
            class_names: One name per class index.
        """
        return cls(RunFolder(StoredRows.create(path, metric, class_names, finished=True)))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Opens a repository. Its folder may be read-only."""
        return cls(RunFolder.open(path))

    @property
    def path(self) -> Path:
        """The folder."""
        return self._folder.path

    @property
    def metric(self) -> str:
        """The distance that `search` uses."""
        return self._rows.origin.metric

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers' names, in execution order. The first `add` sets them."""
        return tuple(self._rows.widths)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """One name per class index, if names were given."""
        return self._folder.class_names

    @property
    def ids(self) -> np.ndarray:
        """The rows' ids in training order, read-only."""
        return self._rows.ids

    @property
    def labels(self) -> np.ndarray:
        """The rows' class indices in training order, read-only."""
        return self._rows.labels

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Repository({str(self.path)!r}, {len(self)} rows, layers={self.layers})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the path and opens it, in place of a copy of every vector."""
        return type(self).open, (self.path,)

    def add(self, activations: Mapping[str, Any], labels: Any, ids: Any = None) -> None:
        """Appends rows.

        Args:
            activations: Maps each layer's name to an (n, d) array.
            labels: n class indices, or names if the classes have any.
                `UNKNOWN` marks a row of no known class.
            ids: n unique integers or strings. By default, a counter that is never reused.
        """
        with self._rows.transaction(self._folder.classes) as change:
            change.append(activations, checks.by_name(labels, self.class_names), ids)

    def relabel(self, ids: Any, labels: Any) -> None:
        """Gives the rows `ids` new `labels`, which are as for `add`."""
        with self._rows.transaction(self._folder.classes) as change:
            change.relabel(ids, checks.by_name(labels, self.class_names))

    def remove(self, ids: Any) -> None:
        """Deletes the rows `ids` from disk. Their shards are rewritten, so remove many at once."""
        with self._rows.transaction() as change:
            change.remove(ids)

    def condense(self, new_path: str | os.PathLike[str], fraction: float = 0.1) -> Self:
        """Writes a repository of a `fraction` of the rows in a new or empty folder, and opens it.

        The rows keep their ids, labels and previews. A detector has to be fitted again.
        """
        from layerknn.search import condensation

        count = max(1, round(checks.proportion(fraction, "fraction") * len(self)))
        if not len(self):
            raise ArgumentError("The repository has no rows to condense. Add some first.")
        state = self._rows.state
        with self._rows.successor(new_path) as change:
            condensation.copy(state, condensation.choose(state, count), change)
        return type(self).open(new_path)

    def verify(self) -> None:
        """Reads every committed file, and raises an `Error` that names any that are damaged."""
        snapshot.verify(self.path)

    def search(
        self,
        activations: Mapping[str, Any],
        k: int = 20,
        *,
        evidence: bool = False,
        threads: int | None = None,
        device: str | None = None,
        approximate: bool = False,
        client: Any = None,
        memory: int | None = None,
    ) -> NeighborTable:
        """Finds each input's `k` nearest rows in every layer.

        Args:
            activations: Maps each layer's name to an (n, d) array.
            evidence: Also measures how well the neighbours rebuild each input, and how near it is
                to each class's Gaussian. A detector that is fitted on such a table finds more
                errors, and needs such tables from then on.
            threads: How many threads to use. By default, one per CPU that the process may use.
            device: A torch device to search on, such as `"cuda"`. The table is the same.
            approximate: Looks only at the clusters near each input, enough of them to find about
                95% of the neighbours. The first call builds the index. Distances stay exact.
            client: A `dask.distributed.Client` whose workers see this folder at the same path.
                The table is the same. `threads` is then per task, and `memory` per worker.
            memory: The bytes that stored rows and work arrays may take up, mapped files included.
                By default, the machine's. A larger repository streams from disk.
        """
        options = SearchOptions(
            threads=threads, device=device, approximate=approximate, client=client, memory=memory
        )
        if not isinstance(evidence, bool | np.bool_):
            raise ArgumentError(f"evidence must be True or False, not {evidence!r}.")
        if not evidence and RECIPE in self._folder.metadata:
            # A monitor's detector needs the evidence, and has always taken plain tables.
            return self._rows.search_deferring(activations, k, options)
        return self._rows.search(activations, k, options, bool(evidence))

    def recall(self, activations: Mapping[str, Any], k: int = 20) -> dict[str, float]:
        """For each layer, the share of these inputs' neighbours that `approximate=True` finds."""
        found, exact = (self.search(activations, k, approximate=x) for x in (True, False))
        if not len(exact):
            raise ArgumentError("There are no inputs to measure the recall on. Give some.")
        # A row as near as the k-th is as good as the one that won the tie.
        shares = (found.distances <= exact.distances[:, :, -1:]).mean(axis=(0, 2))
        return dict(zip(self.layers, shares.tolist(), strict=True))


def folder_of(repository: Any) -> RunFolder:
    """The run folder behind `repository`, which has to be one."""
    if not isinstance(repository, Repository):
        raise ArgumentError(
            f"Expected a Repository, not {type(repository).__name__}. Pass monitor.repository or "
            "Repository.open(path)."
        )
    return repository._folder
