"""Arrays that speed up the search and can be made again from the shards.

A file is a JSON header, the arrays at aligned offsets, and a checksum. One that does not match its
checksum is made again, since wrong codes would silently lose neighbours.
"""

import hashlib
import io
import json
import math
import mmap
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from layerknn.core.files import PARTIAL, create, create_folder, writing_to
from layerknn.store import mapping

FOLDER = "derived"
_FILE = re.compile(r"(?P<key>[0-9a-f]{32})\.[\w.-]+")
_HEADER_BYTES = 4096
_ALIGNMENT = 64
_DIGEST_BYTES = 32
_SMALL_BYTES = 2**18
_RESIDENT_BYTES = 2**23
_ABANDONED_SECONDS = 3600

Arrays = Mapping[str, np.ndarray]
Layout = Mapping[str, tuple[str, tuple[int, ...]]]
"""The dtype and shape of each array."""
Pieces = Iterable[Arrays]
"""Successive parts of the arrays, along their first axis."""
Recipe = Callable[[], tuple[Layout, Pieces]]


def layout_of(arrays: Arrays) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The `Layout` of whole arrays."""
    return {name: (array.dtype.str, array.shape) for name, array in arrays.items()}


def load(
    folder: Path,
    subject: str,
    kind: str,
    recipe: Recipe,
    costly: bool = False,
    sources: Sequence[Path] = (),
) -> dict[str, np.ndarray]:
    """Read-only arrays, from their file or else from `recipe`.

    `subject` starts with the key of the span or revision that they describe. Where the folder
    cannot be written, a nameless temporary file holds them for as long as they are in use. Small
    arrays are not saved unless they are `costly`. Nor are any whose `sources` are gone, since a
    reader of an earlier state would otherwise put removed rows back into the folder.
    """
    name = f"{subject}.{kind}"
    path = folder / FOLDER / name
    if (content := _saved(path)) is not None:
        return _arrays(content)
    layout, pieces = recipe()
    if _offsets(layout)[1] < _SMALL_BYTES and not costly:
        return _arrays(_in_memory(layout, pieces))
    partial = path.with_name(f"{name}.{uuid.uuid4().hex}{PARTIAL}")
    unused = [(layout, pieces)]
    try:
        with suppress(OSError):
            create_folder(path.parent, folder)
            create(partial, folder)
            # A writer deletes the sources first, so it finds any file that gets past this line.
            for source in sources:
                source.stat()
            with partial.open("r+b") as file:
                _on_disk(name, file, *unused.pop()).close()
            _publish(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    if unused or (content := _saved(path)) is None:
        with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            content = _on_disk(name, file, *(unused.pop() if unused else recipe()))
    return _arrays(content)


def copied(
    folder: Path,
    subject: str,
    kind: str,
    make: Callable[[], Arrays],
    costly: bool = False,
    sources: Sequence[Path] = (),
) -> dict[str, np.ndarray]:
    """As `load`, for arrays that are made whole. Copies hold no file that a writer would delete."""

    def recipe() -> tuple[Layout, Pieces]:
        arrays = make()
        return layout_of(arrays), [arrays]

    found = load(folder, subject, kind, recipe, costly, sources)
    return {name: array.copy() for name, array in found.items()}


def unsaved(recipe: Recipe) -> dict[str, np.ndarray]:
    """The read-only arrays of `recipe`, for vectors that no folder holds."""
    return _arrays(_in_memory(*recipe()))


def intact(arrays: Arrays) -> bool:
    """False if the arrays' file has shrunk since `load`: reading them would kill the process."""
    content = next((array.base for array in arrays.values()), None)
    return not isinstance(content, mapping.Mapping) or content.intact()


def revision_key(revision: str) -> str:
    """The key of arrays that describe all rows and labels of one revision."""
    return hashlib.sha256(revision.encode()).hexdigest()[:32]


def stale(folder: Path, keys: set[str]) -> Iterator[Path]:
    """The derived files that were abandoned unfinished, or describe none of `keys`."""
    for path in (folder / FOLDER).glob("*"):
        if match := _FILE.fullmatch(path.name):
            with suppress(OSError):
                idle = time.time() - path.stat().st_mtime
                if match["key"] not in keys or (
                    path.suffix == PARTIAL and idle > _ABANDONED_SECONDS
                ):
                    yield path


def _saved(path: Path) -> mapping.Mapping | None:
    """The file at `path`, if it is there and sound. One that is not sound is deleted."""
    with suppress(OSError):
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) % _ALIGNMENT == _DIGEST_BYTES:
                content = mapping.mapped(file, path)
                if content[-_DIGEST_BYTES:] == _digest(path.name, content, size - _DIGEST_BYTES):
                    return content
                content.close()
        path.unlink()
    return None


def _publish(partial: Path, path: Path) -> None:
    """Names a finished file `path`, unless another process, which may map its own, came first."""
    try:
        os.link(partial, path)
    except OSError:  # The name is taken, or the file system has no hard links.
        if not path.exists():
            partial.rename(path)


def _offsets(layout: Layout) -> tuple[dict[str, int], int]:
    offsets, end = {}, _HEADER_BYTES
    for name, (dtype, shape) in layout.items():
        offsets[name] = end
        end += math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / _ALIGNMENT) * _ALIGNMENT
    return offsets, end


def _write(file: IO[bytes], layout: Layout, pieces: Pieces) -> int:
    offsets, end = _offsets(layout)
    file.write(json.dumps(layout).encode().ljust(_HEADER_BYTES))
    for piece in pieces:
        for name, array in piece.items():
            file.seek(offsets[name])
            offsets[name] += file.write(
                np.ascontiguousarray(array, layout[name][0]).reshape(-1).view("u1").data
            )
    file.seek(end)
    file.write(bytes(_DIGEST_BYTES))
    file.flush()
    return end


def _in_memory(layout: Layout, pieces: Pieces) -> memoryview:
    file = io.BytesIO()
    _write(file, layout, pieces)
    return memoryview(file.getvalue())


def _on_disk(name: str, file: IO[bytes], layout: Layout, pieces: Pieces) -> mapping.Mapping:
    end = _write(file, layout, pieces)
    content = mapping.mapped(file)
    file.seek(end)
    file.write(_digest(name, content, end))
    return content


def _digest(name: str, content: mmap.mmap, end: int) -> bytes:
    """A hash of the sums of each 4 KB, which reads at the speed of memory."""
    digest = hashlib.sha256(name.encode() + content[:_HEADER_BYTES])
    for start in range(0, end, _RESIDENT_BYTES):
        words = np.ndarray(min(end - start, _RESIDENT_BYTES) // 8, np.uint64, content, start)
        digest.update(np.add.reduceat(words, np.arange(0, len(words), 512)).tobytes())
        mapping.release([words])
    return digest.digest()


def _arrays(content: mmap.mmap | memoryview) -> dict[str, np.ndarray]:
    layout = json.loads(bytes(content[:_HEADER_BYTES]))
    offsets, _ = _offsets(layout)
    return {
        name: np.ndarray(shape, dtype, content, offsets[name])
        for name, (dtype, shape) in layout.items()
    }
