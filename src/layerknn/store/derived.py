"""Arrays that speed up the search and can be made again from the shards.

A file is a JSON header, the arrays at aligned offsets, and a checksum. One that does not match its
checksum is made again, since wrong codes would silently lose neighbours.
"""

import hashlib
import io
import json
import math
import mmap
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from layerknn.files import PARTIAL, writing_to
from layerknn.store import paging

FOLDER = "derived"
_FILE = re.compile(r"(?P<key>[0-9a-f]{32})\.[\w.-]+")
_HEADER_BYTES = 4096
_ALIGNMENT = 64
_DIGEST_BYTES = 32
_SMALL_BYTES = 2**18
_RESIDENT_BYTES = 2**23

Layout = Mapping[str, tuple[str, tuple[int, ...]]]
"""The dtype and shape of each array."""
Pieces = Iterable[Mapping[str, np.ndarray]]
"""Successive parts of the arrays, along their first axis."""
Recipe = Callable[[], tuple[Layout, Pieces]]


def load(
    folder: Path, subject: str, kind: str, recipe: Recipe, costly: bool = False
) -> dict[str, np.ndarray]:
    """Read-only arrays, from their file or else from `recipe`.

    `subject` starts with the key of the span that they describe. Where the folder cannot be
    written, a nameless temporary file holds them for as long as they are in use. Small arrays
    are not saved unless they are `costly`.
    """
    name = f"{subject}.{kind}"
    path = folder / FOLDER / name
    with suppress(OSError, ValueError), path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if len(content) % _ALIGNMENT == _DIGEST_BYTES and (
            content[-_DIGEST_BYTES:] == _digest(name, content, len(content) - _DIGEST_BYTES)
        ):
            return _arrays(content)
    layout, pieces = recipe()
    if _offsets(layout)[1] < _SMALL_BYTES and not costly:
        return _arrays(_in_memory(layout, pieces))
    partial = path.with_name(f"{name}.{uuid.uuid4().hex}{PARTIAL}")
    unused = [(layout, pieces)]
    try:
        path.parent.mkdir(exist_ok=True)
        with partial.open("w+b") as file:
            content = _on_disk(name, file, *unused.pop())
        with suppress(OSError):
            partial.replace(path)
    except OSError:
        with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
            content = _on_disk(name, file, *(unused.pop() if unused else recipe()))
    finally:
        with suppress(OSError):
            partial.unlink()
    return _arrays(content)


def unsaved(recipe: Recipe) -> dict[str, np.ndarray]:
    """The read-only arrays of `recipe`, for vectors that no folder holds."""
    return _arrays(_in_memory(*recipe()))


def intact(arrays: Mapping[str, np.ndarray]) -> bool:
    """False if the arrays' file has shrunk since `load`: reading them would kill the process."""
    content = next((array.base for array in arrays.values()), None)
    return not isinstance(content, mmap.mmap) or content.size() >= len(content)


def stale(folder: Path, keys: set[str]) -> Iterator[Path]:
    """The derived files that are unfinished, or describe none of the spans `keys`."""
    for path in (folder / FOLDER).glob("*"):
        match = _FILE.fullmatch(path.name)
        if match and (match["key"] not in keys or path.suffix == PARTIAL):
            yield path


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
            offsets[name] += file.write(np.ascontiguousarray(array, layout[name][0]).tobytes())
    file.seek(end)
    file.write(bytes(_DIGEST_BYTES))
    file.flush()
    return end


def _in_memory(layout: Layout, pieces: Pieces) -> memoryview:
    file = io.BytesIO()
    _write(file, layout, pieces)
    return memoryview(file.getvalue())


def _on_disk(name: str, file: IO[bytes], layout: Layout, pieces: Pieces) -> mmap.mmap:
    end = _write(file, layout, pieces)
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    file.seek(end)
    file.write(_digest(name, content, end))
    return content


def _digest(name: str, content: mmap.mmap, end: int) -> bytes:
    """A hash of the sums of each 4 KB, which reads at the speed of memory."""
    digest = hashlib.sha256(name.encode() + content[:_HEADER_BYTES])
    for start in range(0, end, _RESIDENT_BYTES):
        words = np.ndarray(min(end - start, _RESIDENT_BYTES) // 8, np.uint64, content, start)
        digest.update(np.add.reduceat(words, np.arange(0, len(words), 512)).tobytes())
        paging.release([words])
    return digest.digest()


def _arrays(content: mmap.mmap | memoryview) -> dict[str, np.ndarray]:
    layout = json.loads(bytes(content[:_HEADER_BYTES]))
    offsets, _ = _offsets(layout)
    return {
        name: np.ndarray(shape, dtype, content, offsets[name])
        for name, (dtype, shape) in layout.items()
    }
