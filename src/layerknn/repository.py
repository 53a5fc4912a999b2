"""The paper's Training Activation Repository. It joins the store and the search."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.core.neighbours import Measuring, NeighborTable, Origin
from layerknn.core.observation import first_classes
from layerknn.core.parts import to_matrix
from layerknn.core.raw_labels import rows_of
from layerknn.core.tasks import MULTILABEL, task_of
from layerknn.data.settings import KEY as SETTINGS
from layerknn.data.settings import Settings
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.search import lookup
from layerknn.search.engine import Engine
from layerknn.search.kernels import metrics
from layerknn.search.options import SearchOptions
from layerknn.store import attachments, snapshot
from layerknn.store import folder as folders
from layerknn.store import manifest as manifests
from layerknn.store.manifest import CLASSES, CLASSIFIER, FEATURE_NAMES, PREVIEWS, RECIPE, Manifest
from layerknn.store.snapshot import Snapshot
from layerknn.store.transaction import Transaction, transaction

_MODEL_KEY = "model_key"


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

    def __init__(self, state: Snapshot) -> None:
        self._snapshot = state
        self._last_engine: Engine | None = None

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        metric: str = "braycurtis",
        *,
        class_names: Sequence[str] | None = None,
    ) -> Self:
        """Makes an empty repository in the new or empty folder `path`.

        Args:
            metric: `braycurtis`, `euclidean`, `manhattan` or `cosine`.
            class_names: One name per class index.
        """
        return cls._begin(path, metric, class_names, finished=True)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Opens the repository in the folder `path`, which may be read-only."""
        return cls(snapshot.finished(checks.absolute(path, "folder")))

    @property
    def path(self) -> Path:
        """The folder."""
        return self._snapshot.folder

    @property
    def metric(self) -> str:
        """The distance that `search` uses."""
        return self._origin.metric

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers' names, in execution order. The first `add` sets them."""
        return tuple(self._widths)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """One name per class index, if names were given or the classes were changed since."""
        names = self._snapshot.manifest.class_names
        return None if names is None else tuple(names)

    @property
    def ids(self) -> np.ndarray:
        """The rows' ids in training order, read-only.

        With entities a row is a word, and `"17#4-9"` is the characters 4 to 9 of the text 17.
        """
        return self._snapshot.ids

    @property
    def labels(self) -> np.ndarray:
        """The rows' class indices in training order, read-only.

        With several tags, it is a row's first, or `UNKNOWN`. With entities, it is a word's tag: 0
        for O, and 1 + 2t and 2 + 2t for B and I of the type t.
        """
        return self._snapshot.labels

    def __len__(self) -> int:
        """The number of rows."""
        return len(self._snapshot)

    def __repr__(self) -> str:
        return f"Repository({str(self.path)!r}, {len(self)} rows, layers={self.layers})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the path and opens it, in place of a copy of every vector."""
        return type(self).open, (self.path,)

    def add(self, activations: Mapping[str, Any], labels: Any, ids: Any = None) -> None:
        """Appends rows.

        A repository has at most 1,024 layers of 4,194,304 values each, and 1,000,000 classes. A
        value is at most 10³⁰ in magnitude, and an id has at most 1,024 characters.

        Args:
            activations: Maps each layer's name to an (n, d) array.
            labels: n class indices, or names if the classes have any. `UNKNOWN` marks a row of no
                known class. Several tags may have any form that `Monitor.build` takes.
            ids: n unique integers or strings. By default they count from 0 and are never reused, so
                after one build an id is the position in the training data.
        """
        if self._snapshot.groups is not None:
            task_of(self._classes).refuse("Repository.add")
        with self._transaction() as change:
            own, tags = self._read(labels)
            change.append(activations, own, ids, tags=tags)

    def relabel(self, ids: Any, labels: Any) -> None:
        """Gives the rows `ids` new `labels`, as for `add`. A word takes a tag such as B-PER."""
        with self._transaction() as change:
            change.relabel(ids, *self._read(labels))

    def remove(self, ids: Any) -> None:
        """Deletes the rows `ids` from disk. Their shards are rewritten, so remove many at once.

        In a run of entities, the id of a text stands for all of its words.
        """
        with self._transaction() as change:
            change.remove(change.base.with_rows_of_inputs(ids))
            self._forget_samples(change)

    def condense(self, new_path: str | os.PathLike[str], fraction: float = 0.1) -> Self:
        """Writes a `fraction` of the rows to the new or empty folder `new_path`, and opens that.

        The rows keep their ids, labels and previews. A detector has to be fitted again.
        """
        from layerknn.search import condensation

        task_of(self._classes).refuse("condense")
        count = max(1, round(checks.proportion(fraction, "fraction") * len(self)))
        if not len(self):
            raise ArgumentError("The repository has no rows to condense. Add some first.")
        condensation.condense(self._snapshot, checks.absolute(new_path, "folder"), count)
        condensed = type(self).open(new_path)
        condensed._prepare()
        return condensed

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
            k: At most 10,000, and at most the number of rows.
            evidence: Also measures how well the neighbours rebuild each input, and how near it is
                to each class's Gaussian. A detector that is fitted on such a table finds more
                errors, and needs such tables from then on.
            threads: How many threads to use. By default, one per CPU that the process may use.
                Several threads or forked processes may search at once. Torch's number of threads is
                left alone, but NumPy's BLAS is briefly held to one. Ctrl-C stops a search within a
                second.
            device: A torch device to search on, such as `"cuda"`. The table is the same. `"cpu"`
                means layerknn's own kernels, which are the default. The search needs float64, so
                Apple's `mps` is refused. A device cannot be combined with the three options below.
            approximate: Looks only at the clusters near each input, enough of them to find about
                95% of the neighbours. The first call builds the index. Distances stay exact.
            client: A `dask.distributed.Client` whose workers see this folder at the same path.
                The table is the same. `threads` is then per task, and `memory` per worker.
            memory: The bytes that stored rows and work arrays may take up, mapped files included,
                and at least 16 MiB. A larger repository streams from disk. The default is the
                machine's memory or the container's limit, and for a worker half of its limit. It
                does not count the inputs, the result, the ids and labels, or Python itself. Work
                arrays never take more than about 512 MB.
        """
        options = SearchOptions(
            threads=threads, device=device, approximate=approximate, client=client, memory=memory
        )
        if not isinstance(evidence, bool | np.bool_):
            raise ArgumentError(f"evidence must be True or False, not {evidence!r}.")
        return self._search(activations, k, options, bool(evidence))

    def recall(self, activations: Mapping[str, Any], k: int = 20) -> dict[str, float]:
        """For each layer, the share of these inputs' neighbours that `approximate=True` finds.

        Args:
            activations, k: As for `search`.
        """
        found, exact = (self.search(activations, k, approximate=x) for x in (True, False))
        if not len(exact):
            raise ArgumentError("There are no inputs to measure the recall on. Give some.")
        # A row as near as the k-th is as good as the one that won the tie.
        shares = (found.distances <= exact.distances[:, :, -1:]).mean(axis=(0, 2))
        return dict(zip(self.layers, shares.tolist(), strict=True))

    @classmethod
    def _begin(cls, path: Any, metric: str, class_names: Any, finished: bool) -> Self:
        """No rows, in a new folder. Unless `finished`, those of an unfinished build there."""
        place = checks.absolute(path, "folder")
        names = None if class_names is None else checked_names(class_names)
        folders.create(place, Manifest(metrics.checked(metric), names, finished))
        return cls(snapshot.latest(place))

    @property
    def _widths(self) -> dict[str, int]:
        """Each layer's values per row, in execution order."""
        return self._snapshot.manifest.layers

    @property
    def _origin(self) -> Origin:
        """The origin of an exact search."""
        return Origin(self._snapshot.manifest.metric, self._snapshot.manifest.revision)

    @property
    def _metadata(self) -> dict[str, Any]:
        return self._snapshot.manifest.metadata

    @property
    def _recipe(self) -> CaptureRecipe | None:
        return self._snapshot.recipe

    @property
    def _settings(self) -> Settings:
        """How the model and the data files are loaded."""
        return Settings.from_metadata(self._metadata, self.path)

    @property
    def _keeps_previews(self) -> bool:
        return bool(self._metadata.get(PREVIEWS))

    @property
    def _feature_names(self) -> list[str] | None:
        return self._metadata.get(FEATURE_NAMES)

    @property
    def _encoded(self) -> list[str]:
        """The encoder's layers. A model's own may be called `encoder` too."""
        encoder = self._metadata.get(CLASSIFIER, {}).get("encoder", {})
        return [layer for layer, _ in encoder.get("widths", ())]

    @property
    def _own_layers(self) -> list[str]:
        """The layers of the model, and not of an encoder."""
        return [layer for layer in self.layers if layer not in self._encoded]

    def _output_layer(self, classes: int) -> str | None:
        """The layer that, by its place and width, holds the model's outputs."""
        own = self._own_layers
        return own[-1] if len(own) > 1 and self._widths[own[-1]] in (1, classes) else None

    @property
    def _classes(self) -> Classes:
        return self._snapshot.classes

    @property
    def _detector_file(self) -> Path | None:
        """The detector that is committed beside the rows, if there is one."""
        file = attachments.current(self.path, attachments.DETECTOR)
        return file if file.exists() else None

    @property
    def _model_key(self) -> str:
        """Equal for runs whose vectors and outputs of one input are the same."""
        of_the_model = map(self._metadata.get, (RECIPE, "probe", CLASSIFIER))
        described = json.dumps([[*self._widths.items()], *of_the_model], sort_keys=True)
        return self._metadata.get(_MODEL_KEY) or hashlib.sha256(described.encode()).hexdigest()[:16]

    def _read(self, labels: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """A user's labels of rows, and their tags where a row may have several."""
        classes = self._snapshot.row_classes.by_index
        if classes.task != MULTILABEL:
            return classes.read(labels), None
        read = task_of(classes).read(labels, len(rows_of(labels) or ()))
        return first_classes(read), to_matrix(read, classes.count)

    def _forget_samples(self, change: Transaction) -> None:
        """Clears a probe of release 2.0, which may hold words of the rows that `change` removes."""
        from layerknn.data.schema import Schema
        from layerknn.models.probe import without_samples

        stored = self._metadata.get(CLASSIFIER)
        if stored and (probe := without_samples(stored["probe"])) != stored["probe"]:
            change.metadata[_MODEL_KEY] = self._model_key  # The journal goes on knowing the model.
            change.metadata[CLASSIFIER] = {**stored, "probe": probe}
            if SETTINGS not in change.metadata:  # Only the probe knew the types of the columns.
                schema = Schema.stored(Settings(), stored["probe"]["description"])
                change.metadata.update(schema.into(Settings()).to_metadata())
            warn(
                f"{self.path} checked its model on words or rows of the training data. They are "
                "deleted too, so it no longer notices a changed function. Build it again for that."
            )

    def _check_current(self) -> None:
        """Refuses to go on from rows or classes that another writer has changed."""
        now = manifests.read(self.path)
        if now.metadata.get(CLASSES) != self._metadata.get(CLASSES):
            raise self._overtaken("classes")
        if now.revision != self._origin.revision:
            raise self._overtaken("rows")

    def _overtaken(self, what: str) -> Error:
        return Error(
            f"Another writer has changed the {what} in {self.path} meanwhile. Repeat this step."
        )

    def _positions(self, ids: Any) -> np.ndarray:
        return self._snapshot.positions(np.asarray(ids))

    def _vectors(self, layer: str, positions: Any) -> np.ndarray:
        return self._snapshot.vectors(layer, np.asarray(positions, np.int64))

    def _previews(self, ids: Any) -> list[bytes]:
        return self._snapshot.previews(self._positions(ids))

    def _engine(self) -> Engine:
        """The engine of the current state. Another thread may replace both meanwhile."""
        state, engine = self._snapshot, self._last_engine
        if engine is None or engine.state is not state:
            engine = self._last_engine = Engine(state, engine)
        return engine

    def _search(
        self,
        vectors: Mapping[str, Any],
        k: int,
        options: SearchOptions,
        evidence: Measuring = False,
    ) -> NeighborTable:
        """`search` with its options in one piece."""
        return lookup.table(self._engine(), vectors, k, options, evidence)

    def _leave_one_out(
        self, k: int, positions: Any, options: SearchOptions, evidence: Measuring = False
    ) -> NeighborTable:
        """What `search` would give for each of these stored rows if it were not stored."""
        positions = np.asarray(positions, np.int64)
        return lookup.leave_one_out(self._engine(), positions, k, options, evidence)

    def _prepare(self, client: Any = None) -> None:
        """Derives and saves what the first search would, so that a read-only copy has it."""
        if client is None:
            self._engine().prepare()
        else:
            self._search({x: self._vectors(x, [0]) for x in self._widths}, 1, {"client": client})

    @contextmanager
    def _transaction(self) -> Iterator[Transaction]:
        change = None
        try:
            with transaction(self._snapshot) as change:
                # The caller's labels would mean other classes.
                if change.base.classes.renames != self._classes.renames:
                    raise self._overtaken("classes")
                yield change
        finally:
            if change is not None:
                self._snapshot = change.base
                # Lets go of the files that the change replaced.
                self._last_engine = self._last_engine and self._engine()
        if change.erasing:
            folders.finish_erasing(self.path)


def checked(repository: Any) -> Repository:
    """`repository`, if it is one."""
    if not isinstance(repository, Repository):
        raise ArgumentError(
            f"Expected a Repository, not {type(repository).__name__}. Pass monitor.repository or "
            "Repository.open(path)."
        )
    return repository
