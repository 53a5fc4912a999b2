"""Maps files, advises the system on their pages, and deletes each only when nobody maps it.

Windows refuses to delete a mapped file. A network file system deletes it, and a reader on another
machine then dies on its next read. So a reader holds a shared lock while its mapping lives,
and a file that is in use is left for the last mapping here, or else for a later writer.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

if os.name == "posix":
    import fcntl


class Mapping(mmap.mmap):
    """A whole file, read-only."""

    path: Path | None = None
    afterwards: Callable[[], object] | None = None

    def intact(self) -> bool:
        """False if the file has shrunk or its server has lost it: a read would kill the process."""
        try:
            return self.size() >= len(self)
        except OSError:
            return False

    def __del__(self) -> None:
        if self.afterwards is not None:
            self.close()
            self.afterwards()


_live: weakref.WeakValueDictionary[int, Mapping] = weakref.WeakValueDictionary()


def mapped(file: IO[bytes], path: Path | None = None) -> Mapping:
    """The mapping keeps a descriptor of its own, and with it the lock."""
    if os.name == "posix":
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    mapping = Mapping(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.path = path
    _live[id(mapping)] = mapping
    return mapping


def delete(path: Path, erasing: bool = False) -> str | None:
    """Deletes `path`, now or when this process lets go of it, or else returns what stands against.

    `erasing` rows waits for no lock.
    """
    try:
        with ExitStack() as stack:
            if os.name == "posix" and not erasing:
                _claim(path, stack)
            path.unlink(missing_ok=True)
    except OSError as error:
        live = (reference() for reference in _live.valuerefs())
        own = [m for m in live if m is not None and m.path == path and not m.closed]
        for mapping in own:
            mapping.afterwards = partial(delete, path, erasing)
        if not own:
            return str(error)
    return None


def _claim(path: Path, stack: ExitStack) -> None:
    """Raises `BlockingIOError` if a reader has the file."""
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        descriptor = os.open(path, os.O_RDWR)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass


def release(arrays: Iterable[np.ndarray]) -> None:
    """Takes the arrays' files out of this process's resident memory. They stay readable."""
    _advise(arrays, "MADV_DONTNEED")


def read_ahead(arrays: Iterable[np.ndarray], wanted: bool) -> None:
    """Says whether reading one page of the arrays' files should bring in those around it."""
    _advise(arrays, "MADV_NORMAL" if wanted else "MADV_RANDOM")


def _advise(arrays: Iterable[np.ndarray], advice: str) -> None:
    """Windows takes no advice, and pages the files out by itself."""
    if hasattr(mmap, advice):
        bases: list[object] = [array.base for array in arrays]
        for mapping in {base for base in bases if isinstance(base, mmap.mmap)}:
            mapping.madvise(getattr(mmap, advice))
