"""Files that other users cannot read, and that a crash or a full disk cannot leave half done.

Whatever is new belongs to its owner alone, or to the group too in a folder with the set-group-ID
bit, which is how a team marks its folder. A replaced file keeps its access. A new file in a run
gets that of the run's manifest, so a run that was opened up stays so, whatever the writer's umask.
"""

import errno
import glob
import os
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from layerknn.core.errors import Error

PARTIAL = ".partial"
MANIFEST, SHARDS = "manifest.json", "shards"
"""The names by which a run's folder is known."""
_ACL = "system.posix_acl_access"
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


def create(path: Path, run: Path | None = None) -> None:
    """Makes an empty file unless there is one. It is for `run`, or for the run that it lies in."""
    with suppress(FileExistsError):
        path.touch(_private(path.parent) & 0o666, exist_ok=False)
        if run := run or _run_of(path):
            _copy_access(run / MANIFEST, path, 0o600)


def create_folder(path: Path, run: Path | None = None) -> None:
    """Makes a folder unless there is one. `run` is the folder of the run that it is for."""
    if not path.is_dir():
        path.mkdir(_private(path.parent), exist_ok=True)
        if run:
            _copy_access(run / MANIFEST, path, 0o700)


def _run_of(path: Path) -> Path | None:
    return path.parent if (path.parent / SHARDS).is_dir() else None


def _private(folder: Path) -> int:
    return 0o770 if folder.stat().st_mode & stat.S_ISGID else 0o700


def _copy_access(source: Path, path: Path, least: int = 0) -> None:
    """Gives `path` the owner, group and permissions of `source`, as far as the system allows."""
    if os.name != "posix":
        return
    # There may be no source, and some file systems have no permissions.
    with suppress(OSError):
        wanted = source.stat()
        # Only root can give a file away, and it must, or it would lock the owner out.
        for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
        found, mode = path.stat(), wanted.st_mode & 0o777 | least
        if found.st_gid != wanted.st_gid:
            # Another group gets no more than everybody has.
            mode = mode & 0o707 | (mode & 0o007) << 3
        if stat.S_ISDIR(found.st_mode):
            mode |= (mode & 0o444) >> 2 | found.st_mode & stat.S_ISGID
        elif sys.platform == "linux":
            with suppress(OSError):
                os.setxattr(path, _ACL, os.getxattr(source, _ACL))
        path.chmod(mode)


@contextmanager
def replacing(path: Path, like: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path to write. It replaces `path` atomically if the block succeeds.

    The file gets the access of `like`, which by default is the file that it replaces.
    """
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
            temporary.touch(_private(path.parent) & 0o666, exist_ok=False)
            yield temporary
            with temporary.open("r+b") as file:
                if (like := like or path).exists():
                    _copy_access(like, temporary)
                elif run := _run_of(path):
                    _copy_access(run / MANIFEST, temporary)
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
