"""The paper's Training Activation Repository: joins the store and the search."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerknn import checks
from layerknn.capturing.recipe import RECIPE, Recipe
from layerknn.errors import ArgumentError, Error
from layerknn.search import metrics
from layerknn.store import folder as folders
from layerknn.store import snapshot
from layerknn.store.manifest import Manifest
from layerknn.store.snapshot import Snapshot
from layerknn.store.transaction import Transaction, transaction
from layerknn.table import NeighborTable, Origin, concatenate

if TYPE_CHECKING:
    from layerknn.engine import Engine


class Repository:
    """The training set's activations and labels, in a folder. Use `create` or `open`.

    An object shows the folder as it was when opened, or last changed through that object, whatever
    other processes write. Every change is all or nothing.
    """

    def __init__(self, state: Snapshot) -> None:
        self._state = state
        self._last_engine: Engine | None = None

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
        return cls._create(path, metric, class_names, finished=True)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Opens a repository. Its folder may be read-only."""
        state = snapshot.latest(checks.absolute(path, "folder"))
        if not state.manifest.finished:
            raise Error(
                f"The build in {state.folder} has not finished. Run the same build again to "
                "resume it."
            )
        return cls(state)

    @property
    def path(self) -> Path:
        """The folder."""
        return self._state.folder

    @property
    def metric(self) -> str:
        """The distance that `search` uses."""
        return self._state.manifest.metric

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers' names, in execution order. The first `add` sets them."""
        return tuple(self._widths)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """One name per class index, if names were given."""
        names = self._state.manifest.class_names
        return None if names is None else tuple(names)

    @property
    def ids(self) -> np.ndarray:
        """The rows' ids in training order, read-only."""
        return self._state.ids

    @property
    def labels(self) -> np.ndarray:
        """The rows' class indices in training order, read-only."""
        return self._state.labels

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return f"Repository({str(self.path)!r}, {len(self)} rows, layers={self.layers})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the path and opens it, in place of a copy of every vector."""
        return type(self).open, (self.path,)

    def add(self, activations: Mapping[str, Any], labels: Any, ids: Any = None) -> None:
        """Appends rows.

        Args:
            activations: Maps each layer's name to an (n, d) array.
            labels: n class indices.
            ids: n unique integers or strings. By default, a counter that is never reused.
        """
        with self._transaction(self._classes) as change:
            change.append(activations, labels, ids)

    def relabel(self, ids: Any, labels: Any) -> None:
        """Gives the rows `ids` the class indices `labels`."""
        with self._transaction(self._classes) as change:
            change.relabel(ids, labels)

    def remove(self, ids: Any) -> None:
        """Deletes the rows `ids` from disk. Their shards are rewritten, so remove many at once."""
        with self._transaction() as change:
            change.remove(ids)

    def condense(self, new_path: str | os.PathLike[str], fraction: float = 0.1) -> Self:
        """Writes a repository of a `fraction` of the rows in a new or empty folder, and opens it.

        The rows keep their ids, labels and previews. A detector has to be fitted again.
        """
        from layerknn import condensation

        count = max(1, round(checks.proportion(fraction, "fraction") * len(self)))
        if not len(self):
            raise ArgumentError("The repository has no rows to condense. Add some first.")
        state = self._state
        with self._building(new_path) as change:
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
        threads: int | None = None,
        device: str | None = None,
        approximate: bool = False,
        client: Any = None,
        memory: int | None = None,
    ) -> NeighborTable:
        """Finds each input's `k` nearest rows in every layer.

        Args:
            activations: Maps each layer's name to an (n, d) array.
            threads: How many threads to use. By default, one per CPU that the process may use.
            device: A torch device to search on, such as `"cuda"`. The table is the same.
            approximate: Looks only at the clusters near each input, enough of them to find about
                95% of the neighbours. The first call builds the index. Distances stay exact.
            client: A `dask.distributed.Client` whose workers see this folder at the same path.
                The table is the same. `threads` is then per task, and `memory` per worker.
            memory: The bytes that stored rows and work arrays may take up, mapped files included.
                By default, the machine's. A larger repository streams from disk.
        """
        from layerknn import routing

        options = routing.Options(threads, device, approximate, client, memory)
        engine = self._engine()
        state = engine.state
        k = checks.whole_number(k, "k", most=checks.MAX_K)
        if k > len(state):
            raise ArgumentError(
                f"k is {k}, but the repository has {len(state)} rows. Lower k or add rows."
            )
        keys = routing.search(engine, engine.queries(activations), k, options)
        positions, distances = engine.unpack(keys)
        origin = Origin(self.metric, state.manifest.revision, bool(approximate))
        neighbours = state.ids[positions], state.labels[positions], distances
        return NeighborTable(tuple(state.manifest.layers), *neighbours, _origin=origin)

    def recall(self, activations: Mapping[str, Any], k: int = 20) -> dict[str, float]:
        """For each layer, the share of these inputs' neighbours that `approximate=True` finds."""
        found, exact = (self.search(activations, k, approximate=x) for x in (True, False))
        if not len(exact):
            raise ArgumentError("There are no inputs to measure the recall on. Give some.")
        # A row as near as the k-th is as good as the one that won the tie.
        shares = (found.distances <= exact.distances[:, :, -1:]).mean(axis=(0, 2))
        return dict(zip(self.layers, shares.tolist(), strict=True))

    def _engine(self) -> "Engine":
        """The engine of the current state. It is imported late, since numba takes a while."""
        from layerknn.engine import Engine

        engine = self._last_engine
        if engine is None or engine.state is not self._state:
            engine = self._last_engine = Engine(self._state, engine)
        return engine

    def _prepare(self, client: Any = None) -> None:
        """Derives and saves what the first search would, so that a read-only copy has it."""
        if client is None:
            self._engine().prepare()
        else:
            self.search({x: self._vectors(x, [0]) for x in self.layers}, 1, client=client)

    @classmethod
    def _create(cls, path: Any, metric: str, class_names: Any, finished: bool) -> Self:
        folder = checks.absolute(path, "folder")
        names = None if class_names is None else checks.class_names(class_names)
        folders.create(folder, Manifest(metrics.checked(metric), names, finished))
        return cls(snapshot.latest(folder))

    @classmethod
    def _start_build(cls, path: Any, metric: str, class_names: Any = None) -> Self:
        """A new repository that is marked unfinished, or the unfinished one in `path`."""
        return cls._create(path, metric, class_names, finished=False)

    @contextmanager
    def _building(self, path: Any) -> Iterator[Transaction]:
        """Fills a new repository with this one's settings. After a failure there is none."""
        new = self._start_build(path, self.metric, self.class_names)
        if len(new):
            raise Error(f"{new.path} holds an unfinished build. Choose a new or empty folder.")
        try:
            with new._transaction() as change:
                change.succeed(self._state.manifest)
                yield change
                change.finish_build()
        except BaseException:
            new._discard()
            raise
        new._prepare()

    def _discard(self) -> None:
        folders.discard(self.path)

    @contextmanager
    def _transaction(self, classes: int | None = None) -> Iterator[Transaction]:
        change = None
        try:
            with transaction(self._state, classes) as change:
                yield change
        finally:
            if change is not None:
                self._state = change.base

    @property
    def _widths(self) -> dict[str, int]:
        return self._state.manifest.layers

    @property
    def _origin(self) -> Origin:
        return Origin(self.metric, self._state.manifest.revision)

    @property
    def _metadata(self) -> dict[str, Any]:
        return self._state.manifest.metadata

    @property
    def _classes(self) -> int:
        """The number of classes, by their names or by the model. Without either, the limit."""
        if self.class_names:
            return len(self.class_names)
        recipe = self._metadata.get(RECIPE)
        return Recipe.from_json(recipe).classes if recipe else checks.MAX_CLASSES

    def _update_metadata(self, **entries: Any) -> None:
        with self._transaction() as change:
            change.metadata.update(entries)

    def _positions(self, ids: Any) -> np.ndarray:
        return self._state.positions(np.asarray(ids))

    def _vectors(self, layer: str, positions: Any) -> np.ndarray:
        return self._state.vectors(layer, np.asarray(positions, np.int64))

    def _previews(self, ids: Any) -> list[bytes]:
        return self._state.previews(self._positions(ids))

    def _leave_one_out(self, k: int, positions: Any = None, **options: Any) -> NeighborTable:
        """The neighbours of stored rows among all the others."""
        if checks.whole_number(k, "k") >= len(self):
            raise ArgumentError(f"k is {k}, but each row has {len(self) - 1} others. Lower k.")
        positions = np.arange(len(self)) if positions is None else np.asarray(positions, np.int64)
        step = max(1, 2**26 // sum(self._widths.values()))
        tables = []
        for start in range(0, max(len(positions), 1), step):
            own = positions[start : start + step]
            queries = {layer: self._vectors(layer, own) for layer in self.layers}
            table = self.search(queries, k + 1, **options)
            # Among identical rows the row itself need not come first, or be there at all.
            is_self = table.ids == self.ids[own, None, None]
            others = np.argsort(is_self, axis=2, kind="stable")[:, :, :k]
            query, layer, _ = np.ix_(*map(np.arange, others.shape))
            tables.append(table._select((query, layer, others)))
        return concatenate(tables)
