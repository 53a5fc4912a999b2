"""The life of a repository's folder: claiming it, locking it and clearing out leftovers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

import filelock

from layerknn.core import files
from layerknn.core.errors import Error, some
from layerknn.store import attachments, derived, mapping, shards
from layerknn.store import manifest as manifests
from layerknn.store.manifest import Manifest
from layerknn.store.snapshot import spans

LOCK = "write.lock"
ERASING = "erasing"
"""An empty file that exists from a removal of rows until their files are gone."""
PATIENCE_SECONDS = 30.0


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Holds the writers' lock. The system releases it if the process dies."""
    path, timeout = folder / LOCK, PATIENCE_SECONDS if wait else 0
    with ExitStack() as stack:
        with files.writing_to(folder):
            files.create(path, folder)
            # Some releases of filelock would otherwise reset the permissions, and shut a team out.
            # Others raise a ValueError for a mode in which the owner cannot write.
            lock = filelock.FileLock(path, timeout, mode=path.stat().st_mode & 0o777 | 0o600)
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise Error(
                    f"Another writer is changing {folder}. Try again when it has finished."
                ) from None
            attachments.settle(folder)
        yield


def create(folder: Path, manifest: Manifest) -> None:
    """Commits an empty repository, unless `manifest` is of a build that can be resumed there."""
    with files.writing_to(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        files.create_folder(folder)
        if _resumable(folder, manifest):
            return
        with locked(folder):
            if not _resumable(folder, manifest):
                manifests.write(folder, manifest)
                files.sync_folder(folder.parent)


def _resumable(folder: Path, wanted: Manifest) -> bool:
    """True for the same unfinished build, false for an empty folder, and otherwise an error."""
    ours = {folder / LOCK, *files.unfinished(folder)}
    names = sorted(path.name for path in folder.iterdir() if path not in ours)
    if manifests.NAME in names:
        found = manifests.read(folder)
        if found.finished or wanted.finished:
            raise Error(f"{folder} already holds a repository. Open it, or choose another folder.")
        if (found.metric, found.class_names) != (wanted.metric, wanted.class_names):
            raise Error(
                f"{folder} holds an unfinished build with another metric or other class names. "
                "Resume it with the same ones, or delete the folder."
            )
        return True
    if names:
        raise Error(f"{folder} is not empty: it holds {some(names)}. Choose a new or empty folder.")
    return False


def sweep(folder: Path, manifest: Manifest, erasing: bool = False) -> str | None:
    """Deletes those of our files that `manifest` does not need. Returns why one stays, if one does.

    A file that a reader maps is left, unless rows are being erased: by the caller, who holds the
    lock, or by an earlier writer that did not get as far as this.
    """
    erasing = erasing or (folder / ERASING).exists()
    listed = {file.name for file in manifest.files}
    keys = {span.key for span in spans(manifest.shards)} | {derived.revision_key(manifest.revision)}
    old = [
        path
        for path in (folder / shards.FOLDER).glob("*")
        if manifests.SHARD_FILE.fullmatch(path.name) and path.name not in listed
    ]
    partials = files.unfinished(folder, "*" if erasing else "*.json*")
    try:
        if old:
            # The manifest that no longer needs them must be durable before they go.
            files.sync_folder(folder)
        # Derived files are looked for last, since a reader saves them while the shards are there.
        causes = {
            path: mapping.delete(path, erasing)
            for path in chain(old, partials, derived.stale(folder, keys))
        }
        if erasing and not any(path.exists() for path in causes):
            (folder / ERASING).unlink(missing_ok=True)
    except OSError as error:
        return str(error)
    return next(filter(None, causes.values()), None)


def finish_erasing(folder: Path) -> None:
    """Deletes the last files of removed rows, or refuses. Windows waits until none maps them."""
    if (folder / ERASING).exists():
        with locked(folder):
            if cause := sweep(folder, manifests.read(folder)):
                raise Error(
                    f"The rows are removed from {folder}, but files that held them cannot be "
                    f"deleted ({cause}). Close other programs that have the run open. The next "
                    "change to the run deletes the files, and so does repository.remove([])."
                )


def unfinish(folder: Path) -> None:
    """Makes a finished build one that can be resumed or discarded."""
    manifests.write(folder, replace(manifests.read(folder), finished=False))


def discard(folder: Path) -> None:
    """Deletes an unfinished build, and its folder if nothing else is in it."""
    with suppress(OSError, Error):
        with locked(folder, wait=False):
            found = manifests.read(folder)
            if found.finished:
                return
            empty = Manifest(found.metric, found.class_names, finished=False)
            if found.shards:
                manifests.write(folder, empty)
            sweep(folder, empty, erasing=True)
            for name in (shards.FOLDER, derived.FOLDER):
                with suppress(FileNotFoundError):
                    (folder / name).rmdir()
            (folder / manifests.NAME).unlink()
        (folder / LOCK).unlink(missing_ok=True)
        folder.rmdir()
