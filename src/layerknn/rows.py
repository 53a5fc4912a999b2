"""The stored rows of one folder, as this process last saw them: joins the store and the search."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerknn.core import checks, stopwatch
from layerknn.core.errors import ArgumentError, Error
from layerknn.core.ids import picked
from layerknn.core.neighbours import (
    Classes,
    Deferred,
    Evidence,
    NeighborTable,
    Origin,
    changed,
    concatenate,
    evidence_of,
)
from layerknn.search import local_fit
from layerknn.search import options as search_options
from layerknn.search.geometry import Geometry
from layerknn.search.kernels import metrics
from layerknn.search.options import SearchOptions
from layerknn.store import folder as folders
from layerknn.store import snapshot
from layerknn.store.manifest import Manifest
from layerknn.store.snapshot import Snapshot
from layerknn.store.transaction import Transaction, transaction

if TYPE_CHECKING:
    from layerknn.search.engine import Engine


@dataclass(frozen=True)
class _Summaries:
    """What searches need to know about one state, worked out when it is first used."""

    state: Snapshot

    @cached_property
    def classes(self) -> Classes:
        names, labels = self.state.manifest.class_names, self.state.labels
        return Classes(None if names is None else tuple(names), np.bincount(labels[labels >= 0]))

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.state)


class StoredRows:
    """Reads, searches and changes the rows. `state` moves on with each change made here."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state
        self._engine: Engine | None = None
        self._summaries = _Summaries(state)

    @classmethod
    def create(cls, path: Any, metric: str, class_names: Any, finished: bool) -> Self:
        """No rows, in a new folder. Unless `finished`, those of an unfinished build there."""
        folder = checks.absolute(path, "folder")
        names = None if class_names is None else checks.class_names(class_names)
        folders.create(folder, Manifest(metrics.checked(metric), names, finished))
        return cls(snapshot.latest(folder))

    @classmethod
    def open(cls, path: Any) -> Self:
        return cls(snapshot.finished(checks.absolute(path, "folder")))

    @property
    def path(self) -> Path:
        return self.state.folder

    @property
    def widths(self) -> dict[str, int]:
        """Each layer's values per row, in execution order."""
        return self.state.manifest.layers

    @property
    def origin(self) -> Origin:
        """That of an exact search."""
        return Origin(self.state.manifest.metric, self.state.manifest.revision)

    @property
    def ids(self) -> np.ndarray:
        return self.state.ids

    @property
    def labels(self) -> np.ndarray:
        return self.state.labels

    def __len__(self) -> int:
        return len(self.state)

    def positions(self, ids: Any) -> np.ndarray:
        return self.state.positions(np.asarray(ids))

    def vectors(self, layer: str, positions: Any) -> np.ndarray:
        return self.state.vectors(layer, np.asarray(positions, np.int64))

    def previews(self, ids: Any) -> list[bytes]:
        return self.state.previews(self.positions(ids))

    def engine(self) -> "Engine":
        """The engine of the current state. It is imported late, since numba takes a while."""
        from layerknn.search.engine import Engine

        engine = self._engine
        if engine is None or engine.state is not self.state:
            engine = self._engine = Engine(self.state, engine)
        return engine

    def search(
        self, vectors: Mapping[str, Any], k: int, options: SearchOptions, evidence: bool = False
    ) -> NeighborTable:
        """The `k` nearest rows. With `evidence`, also what `layerknn.search.geometry` measures."""
        return self._search(self.engine(), vectors, k, options, evidence)

    def search_deferring(
        self, vectors: Mapping[str, Any], k: int, options: SearchOptions
    ) -> NeighborTable:
        """A plain table whose evidence can still be measured. It keeps `vectors` alive for that."""
        engine = self.engine()
        plain = self._search(engine, vectors, k, options, evidence=False)
        arrays = checks.layer_arrays(vectors)

        def measure(table: NeighborTable, rows: np.ndarray) -> Evidence:
            chosen = {layer: array[rows] for layer, array in arrays.items()}
            again = self._search(engine, chosen, table.k, options, evidence=True)
            if not options.get("approximate") and (again.distances != table.distances).any():
                raise ArgumentError(
                    "The detector needs further evidence, and the activations have been "
                    "overwritten since they were searched. Search with evidence=True."
                )
            return evidence_of(again) or {}

        return changed(plain, _evidence=Deferred(measure, np.arange(len(plain))))

    def leave_one_out(
        self, k: int, positions: Any, options: SearchOptions, evidence: bool = False
    ) -> NeighborTable:
        """What `search` would give for each of these stored rows if it were not stored."""
        if checks.whole_number(k, "k") >= len(self):
            raise ArgumentError(f"k is {k}, but each row has {len(self) - 1} others. Lower k.")
        engine, positions = self.engine(), np.asarray(positions, np.int64)
        step = max(1, 2**26 // sum(self.widths.values()))
        tables = []
        for start in range(0, max(len(positions), 1), step):
            own = positions[start : start + step]
            vectors = {layer: engine.state.vectors(layer, own) for layer in self.widths}
            tables.append(self._search(engine, vectors, k, options, evidence, own))
        return concatenate(tables)

    def _search(
        self,
        engine: "Engine",
        vectors: Mapping[str, Any],
        k: int,
        options: SearchOptions,
        evidence: bool,
        own: np.ndarray | None = None,
    ) -> NeighborTable:
        from layerknn.search import routing

        search_options.check(options)
        state, extra = engine.state, int(own is not None)
        k = checks.whole_number(k, "k", most=checks.MAX_K)
        if k > len(state):
            raise ArgumentError(
                f"k is {k}, but the repository has {len(state)} rows. Lower k or add rows."
            )
        queries = engine.queries(vectors)
        wanted = min((max(k, local_fit.NEIGHBOURS) if evidence else k) + extra, len(state))
        with stopwatch.spent("neighbours"):
            positions, distances = engine.unpack(routing.search(engine, queries, wanted, options))
        if own is not None:
            # Among identical rows the row itself need not come first, or be there at all.
            others = np.argsort(positions == own[:, None, None], axis=2, kind="stable")[:, :, :-1]
            positions, distances = (
                np.take_along_axis(x, others, 2) for x in (positions, distances)
            )
        nearest, about = positions[:, :, :k], self._about(state)
        return NeighborTable(
            tuple(state.manifest.layers),
            picked(state.ids, nearest),
            state.labels[nearest],
            np.ascontiguousarray(distances[:, :, :k]),
            _origin=Origin(
                engine.metric, state.manifest.revision, bool(options.get("approximate"))
            ),
            _classes=about.classes,
            _evidence=about.geometry.measure(queries, positions, own) if evidence else None,
        )

    def _about(self, state: Snapshot) -> "_Summaries":
        summaries = self._summaries
        if summaries.state is not state:
            summaries = self._summaries = _Summaries(state)
        return summaries

    def prepare(self, client: Any = None) -> None:
        """Derives and saves what the first search would, so that a read-only copy has it."""
        if client is None:
            self.engine().prepare()
        else:
            self.search({x: self.vectors(x, [0]) for x in self.widths}, 1, {"client": client})

    @contextmanager
    def transaction(self, classes: int | None = None) -> Iterator[Transaction]:
        change = None
        try:
            with transaction(self.state, classes) as change:
                yield change
        finally:
            if change is not None:
                self.state = change.base
                self._about(self.state)  # Lets go of the files that the change replaced.
                self._engine = self._engine and self.engine()

    @contextmanager
    def successor(self, path: Any) -> Iterator[Transaction]:
        """Fills a new folder that has this one's settings. After a failure there is none."""
        manifest = self.state.manifest
        new = self.create(path, manifest.metric, manifest.class_names, finished=False)
        if len(new):
            raise Error(f"{new.path} holds an unfinished build. Choose a new or empty folder.")
        try:
            with new.transaction() as change:
                change.succeed(manifest)
                yield change
                change.finish_build()
        except BaseException:
            folders.discard(new.path)
            raise
        new.prepare()
