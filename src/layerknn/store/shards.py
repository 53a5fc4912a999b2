"""Writes and maps the immutable `.npy` files of a shard."""

import hashlib
import io
import math
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from layerknn.core.errors import Error
from layerknn.core.files import SHARDS, create, create_folder
from layerknn.store.manifest import ALTERED, File, Shard, damaged
from layerknn.store.mapping import Mapping, mapped

FOLDER = SHARDS
PIECE_BYTES = 2**26


@dataclass(frozen=True)
class Rows:
    """Checked rows on their way into a shard. `layers` holds float32 (n, d) arrays.

    Rows that may have several classes have `tags`: a bit for each class, (n, bytes).
    """

    layers: list[np.ndarray]
    labels: np.ndarray
    ids: np.ndarray
    previews: Sequence[bytes]
    tags: np.ndarray | None = None

    def __getitem__(self, part: slice) -> "Rows":
        layers = [layer[part] for layer in self.layers]
        tags = None if self.tags is None else self.tags[part]
        return Rows(layers, self.labels[part], self.ids[part], self.previews[part], tags)


class ShardWriter:
    """Streams rows into new files. They mean nothing until a manifest lists them."""

    def __init__(self, folder: Path, widths: Sequence[int]) -> None:
        self.rows = 0
        self._folder = folder / FOLDER
        create_folder(self._folder, folder)
        self._widths = widths
        self._labels: list[np.ndarray] = []
        self._ids: list[np.ndarray] = []
        self._tags: list[np.ndarray] = []
        self._preview_sizes: list[int] = []
        self._stem = uuid.uuid4().hex

    def append(self, rows: Rows) -> None:
        for index, vectors in enumerate(rows.layers):
            self._extend(f"layer{index}", vectors.astype("<f4", copy=False))
        if any(rows.previews):
            self._extend("previews", np.frombuffer(b"".join(rows.previews), np.uint8))
        self._preview_sizes += map(len, rows.previews)
        self._labels.append(rows.labels)
        self._ids.append(rows.ids)
        self._tags += [] if rows.tags is None else [rows.tags]
        self.rows += len(rows.labels)

    def close(self) -> Shard:
        """Syncs the files and describes them."""
        files = {
            f"layer{index}": self._seal(f"layer{index}", "<f4", (self.rows, width))
            for index, width in enumerate(self._widths)
        }
        small = {"labels": np.concatenate(self._labels), "ids": np.concatenate(self._ids)}
        if self._tags:
            small["tags"] = np.concatenate(self._tags)
        if any(self._preview_sizes):
            files["previews"] = self._seal("previews", "|u1", (sum(self._preview_sizes),))
            small["preview_ends"] = np.cumsum(self._preview_sizes, dtype=np.int64)
        files |= {role: self.save(role, array) for role, array in small.items()}
        return Shard(self.rows, files)

    def save(self, role: str, array: np.ndarray) -> File:
        """Writes and syncs a whole file."""
        self._extend(role, array)
        return self._seal(role, array.dtype.str, array.shape)

    def _path(self, role: str) -> Path:
        return self._folder / f"{self._stem}.{role}.npy"

    def _extend(self, role: str, array: np.ndarray) -> None:
        create(self._path(role), self._folder.parent)
        with self._path(role).open("ab") as file:
            if not file.tell():
                # NumPy pads the header so that the first axis can grow without moving the data.
                file.write(_header(array.dtype.str, array.shape))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _seal(self, role: str, dtype: str, shape: tuple[int, ...]) -> File:
        path = self._path(role)
        with path.open("r+b") as file:
            file.write(_header(dtype, shape))
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return File(path.name, path.stat().st_size, digest)


def _header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


class MappedShard:
    """A shard's arrays. The mappings keep them readable after a writer deletes the files."""

    def __init__(self, folder: Path, shard: Shard, widths: Sequence[int]) -> None:
        self.shard = shard
        self._folder = folder / FOLDER
        self._maps: dict[str, Mapping] = {}
        self.layers = [
            self._map(f"layer{index}", "<f4", (shard.rows, width))
            for index, width in enumerate(widths)
        ]
        self.labels = self._load("labels", "<i8")
        self.ids = self._load("ids", "<i8", "<U")
        self.tags = self._load("tags", "|u1", axes=2) if "tags" in shard.files else None
        self._preview_starts = np.zeros(shard.rows + 1, np.int64)
        self._previews = np.empty(0, np.uint8)
        if "previews" in shard.files:
            self._preview_starts[1:] = self._load("preview_ends", "<i8")
            self._previews = self._map("previews", "|u1", (int(self._preview_starts[-1]),))

    def preview(self, row: int) -> bytes:
        return self._previews[self._preview_starts[row] : self._preview_starts[row + 1]].tobytes()

    def pieces(self, rows: np.ndarray) -> Iterator[Rows]:
        """Copies of `rows`, a few at a time."""
        # A copy gets a new checksum, which would hide damage to the original for good.
        self.verify()
        step = max(1, PIECE_BYTES * self.shard.rows // self.shard.bytes)
        for start in range(0, len(rows), step):
            piece = rows[start : start + step]
            layers = [layer[piece] for layer in self.layers]
            previews = [self.preview(row) for row in piece]
            tags = None if self.tags is None else self.tags[piece]
            yield Rows(layers, self.labels[piece], self.ids[piece], previews, tags)

    def check_sizes(self) -> None:
        """Refuses a file that has shrunk since it was mapped: reading it would kill the process."""
        for role, mapping in self._maps.items():
            if not mapping.intact():
                path = self._folder / self.shard.files[role].name
                if path.exists():
                    raise damaged(path, "it was truncated")
                raise Error(
                    f"Rows were removed from {self._folder.parent} on another machine, and "
                    f"{path.name} went with them. Open the repository again."
                )

    def verify(self) -> None:
        for file in self.shard.files.values():
            if cause := fault(self._folder / file.name, file):
                raise damaged(self._folder / file.name, cause)

    def _open(self, role: str) -> BinaryIO:
        path = self._folder / self.shard.files[role].name
        if cause := fault(path, self.shard.files[role], thorough=False):
            raise damaged(path, cause)
        return path.open("rb")

    def _map(self, role: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        header = _header(dtype, shape)
        with self._open(role) as file:
            start = _data_start(file)
            size = start + math.prod(shape) * np.dtype(dtype).itemsize
            found = file.read(start)[10:].rstrip()
            if found != header[10:].rstrip() or start % 16 or size != self.shard.files[role].bytes:
                raise damaged(Path(file.name), f"it is not a {dtype} array of shape {shape}")
            self._maps[role] = mapped(file, Path(file.name))
        return np.ndarray(shape, dtype, self._maps[role], start)

    def _load(self, role: str, *dtypes: str, axes: int = 1) -> np.ndarray:
        with self._open(role) as file:
            content = file.read()
        if hashlib.sha256(content).hexdigest() != self.shard.files[role].sha256:
            raise damaged(Path(file.name), ALTERED)
        with suppress(ValueError, EOFError):
            array = np.load(io.BytesIO(content), allow_pickle=False)
            fits = array.ndim == axes and len(array) == self.shard.rows
            if fits and array.dtype.str.startswith(dtypes):
                return array
        raise damaged(Path(file.name), f"it does not hold {self.shard.rows} {role}")


def merged(folder: Path, widths: Sequence[int], group: Sequence[Shard]) -> Shard:
    """A new shard with the rows of those in `group`."""
    writer = ShardWriter(folder, widths)
    for shard in group:
        for piece in MappedShard(folder, shard, widths).pieces(np.arange(shard.rows)):
            writer.append(piece)
    return writer.close()


def _data_start(file: BinaryIO) -> int:
    start = 10 + int.from_bytes(file.read(10)[8:], "little")
    file.seek(0)
    return start


def fault(path: Path, file: File, thorough: bool = True) -> str | None:
    """What is wrong with the file at `path`, if anything. Only `thorough` reads it."""
    try:
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size != file.bytes:
                return f"it has {size:,} bytes in place of {file.bytes:,}"
            if thorough and hashlib.file_digest(stream, "sha256").hexdigest() != file.sha256:
                return ALTERED
    except FileNotFoundError:
        return "it is missing"
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    return None
