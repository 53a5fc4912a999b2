"""One committed state of a repository, readable whatever writers do meanwhile."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Error, some
from layerknn.core.parts import tag_names
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.store import manifest as manifests
from layerknn.store import shards
from layerknn.store.manifest import (
    CLASSES,
    CLASSIFIER,
    GROUP_END,
    GROUPED,
    RECIPE,
    SHARD_ROWS,
    Manifest,
    Shard,
)
from layerknn.store.shards import MappedShard

T = TypeVar("T")


@dataclass(frozen=True)
class Span:
    """Consecutive shards that are searched as one. `key` names their vectors in derived data."""

    shards: range
    key: str


def spans(listed: list[Shard]) -> list[Span]:
    """Groups shards into spans of at most `SHARD_ROWS` rows.

    A tail of under an eighth of a span stays apart, so that a small append leaves the span's
    derived data valid.
    """
    found, start, left = [], 0, sum(shard.rows for shard in listed)
    while start < len(listed):
        stop, rows = start, 0
        while stop < len(listed) and rows + listed[stop].rows <= SHARD_ROWS and 8 * left > rows:
            rows, left, stop = rows + listed[stop].rows, left - listed[stop].rows, stop + 1
        names = "".join(shard.files["layer0"].name for shard in listed[start:stop])
        found.append(Span(range(start, stop), hashlib.sha256(names.encode()).hexdigest()[:32]))
        start = stop
    return found


class Snapshot:
    """The rows that one manifest lists. A row's position is its index in training order."""

    def __init__(self, folder: Path, manifest: Manifest, earlier: "Snapshot | None" = None) -> None:
        self.folder = folder
        self.manifest = manifest
        _allow_open_files(2 * len(manifest.files))
        known = (
            {mapped.shard.files["labels"]: mapped for mapped in earlier.shards} if earlier else {}
        )
        widths = list(manifest.layers.values())
        try:
            self.shards: list[MappedShard] = [
                known.get(shard.files["labels"]) or MappedShard(folder, shard, widths)
                for shard in manifest.shards
            ]
        except OSError as error:
            raise Error(f"Cannot read the repository in {folder}: {error}.") from error
        self.starts = np.cumsum([0, *(shard.rows for shard in manifest.shards)])
        self.spans = spans(manifest.shards)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def ids(self) -> np.ndarray:
        return _joined([shard.ids for shard in self.shards])

    @cached_property
    def labels(self) -> np.ndarray:
        return _joined([shard.labels for shard in self.shards])

    @cached_property
    def tags(self) -> np.ndarray | None:
        """A bit for each row and class, where rows may have several classes."""
        found = [shard.tags for shard in self.shards if shard.tags is not None]
        return _joined(found) if found else None

    def tags_at(self, positions: np.ndarray) -> np.ndarray:
        """Whether these rows have each class, along a further axis."""
        assert self.tags is not None
        return np.unpackbits(self.tags[positions], axis=-1, count=self.classes.count).view(bool)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """The number of each row's input, from 0, where an input has several rows."""
        if not self.manifest.metadata.get(GROUPED):
            return None
        return np.repeat(np.arange(len(self.group_starts) - 1), np.diff(self.group_starts))

    @cached_property
    def group_starts(self) -> np.ndarray:
        """The first row of each of those inputs, and last the number of rows."""
        # One at a time, since a million ids would take several times their memory as objects.
        inputs = (name.rpartition(GROUP_END)[0] for name in self.ids)
        return np.cumsum([0, *(sum(1 for _ in rows) for _, rows in groupby(inputs))])

    def with_rows_of_inputs(self, ids: Any) -> Any:
        """`ids` with an input's rows in place of its own id, unless that is a row's too."""
        if self.groups is None:
            return ids
        given = checks.row_ids(ids).astype(str)
        inputs = np.array([x.rpartition(GROUP_END)[0] for x in self.ids[self.group_starts[:-1]]])
        whole = np.isin(given, inputs) & ~np.isin(given, self.ids)
        return np.union1d(given[~whole], self.ids[np.isin(inputs, given[whole])[self.groups]])

    @cached_property
    def counts(self) -> np.ndarray:
        """The rows of each class, up to the last label."""
        return np.bincount(self.labels[self.labels >= 0])

    @cached_property
    def recipe(self) -> CaptureRecipe | None:
        """How the model is captured. A folder that was filled from arrays has none."""
        metadata = self.manifest.metadata
        return CaptureRecipe.from_json(metadata[RECIPE]) if RECIPE in metadata else None

    @cached_property
    def classes(self) -> Classes:
        """Today's classes, which are the model's until they are changed."""
        if (changed := self.manifest.metadata.get(CLASSES)) is None:
            return self.model_classes
        names = self.manifest.class_names or ()
        found = msgspec.convert(changed | {"count": len(names), "values": None}, Classes)
        return replace(found, names=tuple(names), values=changed["values"])

    @cached_property
    def row_classes(self) -> Classes:
        """What the rows' labels are indices of. The rows of one input are words with their tags."""
        return word_tags(self.classes) if self.manifest.metadata.get(GROUPED) else self.classes

    @cached_property
    def model_classes(self) -> Classes:
        """Counted by their names or by the model. Without either, they go up to the limit."""
        names, recipe = self.manifest.class_names, self.recipe
        count = len(names) if names else recipe.classes if recipe else checks.MAX_CLASSES
        if changed := self.manifest.metadata.get(CLASSES):
            names, count = changed["model_names"], len(changed["columns"])
        stored = self.manifest.metadata.get(CLASSIFIER, {})
        found = Classes(count, None if names is None else tuple(names), stored.get("values"))
        thresholds = tuple(stored.get("thresholds") or ()) or None
        return replace(found, task=stored.get("task", found.task), thresholds=thresholds)

    @cached_property
    def _id_order(self) -> np.ndarray:
        return np.argsort(self.ids, kind="stable")

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """The positions of `ids`, all of which must be stored."""
        found = np.zeros(ids.shape, np.int64)
        unknown = np.ones(ids.shape, bool)
        if len(self) and ids.dtype.kind == self.ids.dtype.kind:
            ranks = np.searchsorted(self.ids, ids, sorter=self._id_order)
            found = self._id_order[np.minimum(ranks, len(self) - 1)]
            unknown = self.ids[found] != ids
        if unknown.any():
            raise ArgumentError(
                f"The repository has no rows with the ids {some(ids[unknown].tolist())}. "
                f"Its ids look like {some(self.ids[:3].tolist())}."
            )
        return found

    def files(self, span: Span | None = None) -> list[Path]:
        """One file of vectors for each shard, or for each of `span`."""
        numbers = span.shards if span else range(len(self.shards))
        names = (self.manifest.shards[number].files["layer0"].name for number in numbers)
        return [self.folder / shards.FOLDER / name for name in names]

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each position, and its row there."""
        index = np.searchsorted(self.starts, positions, side="right") - 1
        return index, positions - self.starts[index]

    def vectors(self, layer: str, positions: np.ndarray) -> np.ndarray:
        """A copy of one layer's vectors at `positions`."""
        self.check_sizes()
        number = list(self.manifest.layers).index(layer)
        if len(self.shards) == 1:
            return self.shards[0].layers[number].take(positions, axis=0)
        indices, rows = self.locate(positions)
        vectors = np.empty((len(rows), self.manifest.layers[layer]), np.float32)
        for index in np.unique(indices):
            inside = np.flatnonzero(indices == index)
            # Through a piece that stays in cache, the rows pass main memory only once.
            for start in range(0, len(inside), step := max(1, 2**16 // vectors.shape[1])):
                piece = inside[start : start + step]
                vectors[piece] = self.shards[index].layers[number].take(rows[piece], axis=0)
        return vectors

    def previews(self, positions: np.ndarray) -> list[bytes]:
        self.check_sizes()
        return [self.shards[i].preview(row) for i, row in zip(*self.locate(positions), strict=True)]

    def check_sizes(self) -> None:
        for shard in self.shards:
            shard.check_sizes()


def word_tags(types: Classes) -> Classes:
    """The tags of words, for entities of these `types`."""
    names = tag_names(map(types.name, range(types.count)))
    return Classes(len(names), tuple(names))


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(arrays) if arrays else np.empty(0, np.int64)
    joined.flags.writeable = False
    return joined


def _allow_open_files(count: int) -> None:
    """Python keeps a descriptor per mapping, and a large repository outgrows the usual 1,024."""
    if os.name == "posix":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 2 * count:
            wanted = 2 * count if hard == resource.RLIM_INFINITY else min(2 * count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _on_latest(folder: Path, action: Callable[[Manifest], T]) -> T:
    """Runs `action` again if it failed because a commit took its files away."""
    manifest = manifests.read(folder)
    while True:
        try:
            return action(manifest)
        except Error:
            earlier, manifest = manifest, manifests.read(folder)
            if manifest == earlier:
                raise


def latest(folder: Path, earlier: Snapshot | None = None) -> Snapshot:
    """The state that `folder` is in now. It shares unchanged shards with `earlier`."""
    return _on_latest(folder, lambda manifest: Snapshot(folder, manifest, earlier))


def finished(folder: Path) -> Snapshot:
    """`latest`, unless the folder is still being built."""
    state = latest(folder)
    if not state.manifest.finished:
        raise Error(
            f"The build in {folder} has not finished. Run the same build again to resume it."
        )
    return state


def verify(folder: Path) -> None:
    """Reads every committed file, and names all that are damaged."""

    def check(manifest: Manifest) -> None:
        paths = {folder / shards.FOLDER / file.name: file for file in manifest.files}
        faults = [f"{p}: {cause}" for p, file in paths.items() if (cause := shards.fault(p, file))]
        if faults:
            raise Error(
                "The repository is damaged. Restore these files from a copy, or build it again.\n"
                + "\n".join(faults)
            )

    _on_latest(folder, check)
