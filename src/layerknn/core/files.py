"""Writes that a crash or a full disk cannot leave half done."""

import errno
import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from layerknn.core.errors import Error

PARTIAL = ".partial"
_PAUSES = (0.01, 0.05, 0.2, 0.5)
_UNSUPPORTED = {"EINVAL", "ENOTSUP", "EOPNOTSUPP", "ENOSYS", "EBADF", "EACCES", "EPERM"}


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns the operating system's refusal to write into an `Error` that names `path`."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the free space and the permissions there, and try again."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write. It replaces `path` atomically if the block succeeds."""
    if path.is_dir():
        raise Error(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if not path.parent.is_dir():
        raise Error(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with writing_to(path):
            # If one of these writers is still alive, its write is refused.
            for leftover in unfinished(path.parent, glob.escape(path.name)):
                with suppress(OSError):
                    leftover.unlink()
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            _replace(temporary, path)
            sync_folder(path.parent)
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def unfinished(folder: Path, pattern: str = "*") -> list[Path]:
    """What killed writers left in `folder` while `replacing` files whose names match `pattern`."""
    return list(folder.glob(f".{pattern}.{'[0-9a-f]' * 32}{PARTIAL}"))


def _replace(temporary: Path, path: Path) -> None:
    """Windows refuses for as long as a reader, or a virus scanner, has either file open."""
    for seconds in _PAUSES:
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(seconds)
    temporary.replace(path)


def sync_folder(folder: Path) -> None:
    """Makes the names in `folder` durable. Windows and some network file systems have no call."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _UNSUPPORTED:
            raise
