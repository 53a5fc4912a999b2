"""Changes to a repository. Nothing shows until a commit replaces the manifest."""

import copy
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.class_changes import ClassChange
from layerknn.core.classes import UNKNOWN, checked_indices, renumbered
from layerknn.core.errors import ArgumentError, Error, some
from layerknn.core.files import create, sync_folder, writing_to
from layerknn.core.wording import in_bytes
from layerknn.store import attachments, shards
from layerknn.store import folder as folders
from layerknn.store import manifest as manifests
from layerknn.store.manifest import CLASSES, GROUPED, SHARD_ROWS, Manifest, Shard
from layerknn.store.shards import MappedShard, Rows, ShardWriter
from layerknn.store.snapshot import Snapshot, latest

MERGED_BYTES = 2**27


@contextmanager
def transaction(opened: Snapshot) -> Iterator["Transaction"]:
    """Changes the latest state under the lock, and commits if the block succeeds."""
    folder, building = opened.folder, not opened.manifest.finished
    with folders.locked(folder, wait=not building):
        base = latest(folder, opened)
        if building and base.manifest != opened.manifest:
            raise Error(f"Another process has built in {folder} meanwhile. Run the build again.")
        folders.sweep(folder, base.manifest)
        change = Transaction(base)
        try:
            yield change
            change.checkpoint()
        finally:
            with suppress(Error):
                folders.sweep(folder, manifests.read(folder))
            with suppress(Error, OSError):
                attachments.settle(folder)


class Transaction:
    """Collects changes to `base`, the last committed state."""

    def __init__(self, base: Snapshot) -> None:
        self.base = base
        self.erasing = False
        self._class_count = base.row_classes.count
        self.metadata = copy.deepcopy(base.manifest.metadata)
        self._folder = base.folder
        self._next = base.manifest
        self._shards = list(base.manifest.shards)
        self._writer: ShardWriter | None = None
        self._ids = [base.ids] if len(base) else []
        # So many of those arrays are known to share no id.
        self._checked_parts = len(self._ids)
        self._unchecked_ids = False
        self._appended = 0
        self._staged = base
        self._attached: dict[str, Callable[[Path], object]] = {}

    def append(
        self,
        activations: Any,
        labels: Any,
        ids: Any = None,
        previews: Sequence[bytes] | None = None,
        tags: np.ndarray | None = None,
    ) -> None:
        """Checks a batch of the user's rows and writes it. `tags` are (n, classes) booleans."""
        arrays = checks.layer_arrays(activations)
        widths = self._next.layers or {name: checks.width(array) for name, array in arrays.items()}
        checks.same_layers(arrays, widths, "the new rows")
        count = len(next(iter(arrays.values())))
        labels = self._checked_labels(labels, count)
        if not count:
            return
        ids = self._claim_ids(ids, count)
        self._next = replace(self._next, layers=widths)
        row_bytes = 4 * sum(widths.values())
        self._check_space(count * row_bytes)
        previews = previews or [b""] * count
        step = max(1, shards.PIECE_BYTES // row_bytes)
        for start in range(0, count, step):
            part = slice(start, start + step)
            first = self._appended + start
            layers = [checks.vectors(arrays[name][part], name, first) for name in widths]
            bits = None if tags is None else np.packbits(tags[part], axis=1)
            self._write([Rows(layers, labels[part], ids[part], previews[part], bits)])
        self._appended += count

    def reserve(self, widths: dict[str, int], labels: Any, ids: Any) -> tuple[np.ndarray, ...]:
        """The checked labels and ids of rows that another process will write. See `adopt`."""
        self._next = replace(self._next, layers=widths)
        return self._checked_labels(labels, len(labels)), self._claim_ids(ids, len(labels))

    def adopt(self, shard: Shard) -> None:
        """Appends a shard of reserved rows that another process has written into the folder."""
        self._close_shard()
        # Opening it proves that its files are here before a manifest lists them.
        MappedShard(self._folder, shard, self._widths)
        self._shards.append(shard)
        self._revise(shard)

    def relabel(self, ids: Any, labels: Any, tags: np.ndarray | None = None) -> None:
        """Gives rows new labels. Only their shards' label files are written again."""
        state = self.staged()
        positions = state.positions(checks.row_ids(ids))
        new = {"labels": self._checked_labels(labels, len(positions))}
        changed = new["labels"] != state.labels[positions]
        if tags is not None:
            new["tags"] = np.packbits(tags, axis=1)
            changed |= (tags != state.tags_at(positions)).any(axis=1)
        indices, rows = state.locate(positions[changed])
        for index in np.unique(indices):
            files = dict(self._shards[index].files)
            for role, values in new.items():
                updated = getattr(state.shards[index], role).copy()
                updated[rows[indices == index]] = values[changed][indices == index]
                with writing_to(self._folder):
                    files[role] = ShardWriter(self._folder, []).save(role, updated)
            self._shards[index] = replace(self._shards[index], files=files)
            self._revise(self._shards[index])

    def change_classes(self, change: ClassChange) -> None:
        """Gives the run other classes, and its rows their indices among those."""
        state, classes = self.staged(), change.classes
        entry = {name: x for name, x in asdict(classes).items() if name not in ("count", "names")}
        self.metadata[CLASSES] = entry | {"model_names": state.model_classes.names}
        self._next = replace(self._next, class_names=list(classes.names or ()))
        self._class_count = classes.count
        if change.merges:
            # Also where no row has such a label, since earlier tables and proofs no longer fit.
            self._move_revision([str(change.places)])
            if len(state):
                self.relabel(state.ids, renumbered(state.labels, change.places))

    def remove(self, ids: Any) -> None:
        """Writes the shards of some rows again without them, keeping the changes so far."""
        state = self.staged()
        positions = state.positions(checks.row_ids(ids))
        indices, rows = state.locate(positions)
        self._ids = [np.delete(state.ids, positions)] if len(positions) < len(state) else []
        self._checked_parts = len(self._ids)
        self._check_space(sum(self._shards[index].bytes for index in np.unique(indices)))
        with writing_to(self._folder):
            create(self._folder / folders.ERASING, self._folder)
        self._shards, self.erasing = [], True
        for index, mapped in enumerate(state.shards):
            if index in indices:
                kept = np.delete(np.arange(mapped.shard.rows), rows[indices == index])
                self._write(mapped.pieces(kept))
                self._revise(mapped.shard)
                self._close_shard()
            else:
                self._shards.append(mapped.shard)

    def clear(self) -> None:
        """Starts an unfinished build over."""
        self._next = replace(self._next, layers={}, next_id=0, revision="")
        self._shards, self._ids, self._writer, self._checked_parts = [], [], None, 0

    def group_rows(self, labels: int) -> None:
        """Says that an input has several rows, each of which has one of so many `labels`."""
        self.metadata[GROUPED], self._class_count = True, labels

    def succeed(self, original: Manifest) -> None:
        """Takes over another repository's metadata, and counts ids on from where it stopped."""
        self.metadata.update(original.metadata)
        self._next = replace(self._next, next_id=original.next_id)

    def finish_build(self) -> None:
        self._next = replace(self._next, finished=True)

    def restore(self, revision: str) -> None:
        """Says that the changes so far have brought back the rows of an earlier `revision`."""
        self._close_shard()
        self._next = replace(self._next, revision=revision)

    def attach(self, name: str, write: Callable[[Path], object]) -> None:
        """Replaces the file `name` in the commit, with what `write` puts at the path it gets."""
        self._attached[name] = write

    def checkpoint(self) -> None:
        """Commits the changes so far: syncs the new files, then replaces the manifest."""
        state = self.staged()
        if attached := self._attached:
            self._attached = {}
            attachments.stage(self._folder, attached, state.manifest)
        if state.manifest != self.base.manifest:
            manifests.write(self._folder, state.manifest)
            self.base = state

    def staged(self) -> Snapshot:
        """The state that a commit would give now, with its revision. It can be searched."""
        self._close_shard()
        self._check_unique_ids()
        with writing_to(self._folder):
            if self._shards != self._staged.manifest.shards:
                self._merge_small_shards()
                sync_folder(self._folder / shards.FOLDER)
                sync_folder(self._folder)
        # Through JSON, so that it equals what readers get.
        metadata = json.loads(json.dumps(self.metadata))
        self._next = replace(self._next, shards=list(self._shards), metadata=metadata)
        if self._next != self._staged.manifest:
            self._next = replace(self._next, version=manifests.VERSION)
            self._staged = Snapshot(self._folder, self._next, self._staged)
        return self._staged

    def _checked_labels(self, labels: Any, count: int) -> np.ndarray:
        labels = np.atleast_1d(checks.as_array(labels, "the labels"))
        unknown = labels == UNKNOWN
        known = np.where(unknown, 0, labels) if np.any(unknown) else labels
        known = checked_indices(known, count, self._class_count)
        return np.where(np.ravel(unknown), UNKNOWN, known)

    def _claim_ids(self, given: Any, count: int) -> np.ndarray:
        first = self._next.next_id
        if given is None and first + count >= 2**63:
            raise ArgumentError("The running counter of ids is used up. Pass ids=.")
        ids = np.arange(first, first + count) if given is None else checks.row_ids(given, count)
        if self._ids and ids.dtype.kind != self._ids[0].dtype.kind:
            raise ArgumentError(
                f"The repository's ids are like {some(self._ids[0][:3].tolist())}, and strings "
                "and integers cannot be mixed. Pass ids= of the same kind."
            )
        if ids.dtype.kind == "i":
            self._next = replace(self._next, next_id=max(first, int(ids.max(initial=-1)) + 1))
        self._ids.append(ids)
        self._unchecked_ids |= given is not None
        return ids

    def _check_unique_ids(self) -> None:
        """Sorts only the new ids, so that a small append to many rows stays quick."""
        if self._unchecked_ids:
            new = np.sort(np.concatenate(self._ids[self._checked_parts :]))
            near = (x[(x >= new[0]) & (x <= new[-1])] for x in self._ids[: self._checked_parts])
            taken = [x[new[np.searchsorted(new, x)] == x] for x in near]
            if any(map(len, taken)) or (new[1:] == new[:-1]).any():
                checks.row_ids(np.concatenate([*taken, new]))
        self._checked_parts, self._unchecked_ids = len(self._ids), False

    def _check_space(self, needed: int) -> None:
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise Error(
                f"This needs {in_bytes(needed)} in {self._folder}, where {in_bytes(free)} are "
                "free. Free some space, or store fewer or smaller layers."
            )

    def _write(self, pieces: Iterable[Rows]) -> None:
        with writing_to(self._folder):
            for rows in pieces:
                while len(rows.labels):
                    self._writer = self._writer or ShardWriter(self._folder, self._widths)
                    room = SHARD_ROWS - self._writer.rows
                    self._writer.append(rows[:room])
                    rows = rows[room:]
                    if self._writer.rows == SHARD_ROWS:
                        self._close_shard()

    @property
    def _widths(self) -> list[int]:
        return list(self._next.layers.values())

    def _close_shard(self) -> None:
        if self._writer:
            with writing_to(self._folder):
                self._shards.append(self._writer.close())
            self._writer = None
            self._revise(self._shards[-1])

    def _revise(self, shard: Shard) -> None:
        """Moves the revision on by content, so that the same changes give the same revision."""
        self._move_revision(sorted(file.sha256 for file in shard.files.values()))

    def _move_revision(self, content: list[str]) -> None:
        parts = [self._next.revision, *content]
        revision = hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
        self._next = replace(self._next, revision=revision)

    def _merge_small_shards(self) -> None:
        """Merges the last shards while they are of like size, so their count stays logarithmic."""
        count = rows = size = 0
        for shard in reversed(self._shards):
            too_large = rows + shard.rows > SHARD_ROWS or size + shard.bytes > MERGED_BYTES
            if too_large or (count and shard.rows >= 2 * rows):
                break
            count, rows, size = count + 1, rows + shard.rows, size + shard.bytes
        if count > 1:
            self._shards[-count:] = [
                shards.merged(self._folder, self._widths, self._shards[-count:])
            ]
