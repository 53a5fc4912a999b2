"""The life of a repository's folder: claiming it, locking it and clearing out leftovers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from layerknn.core.errors import Error, some
from layerknn.core.files import sync_folder, unfinished, writing_to
from layerknn.store import attachments, derived, mapping, shards
from layerknn.store import manifest as manifests
from layerknn.store.manifest import Manifest
from layerknn.store.snapshot import spans

LOCK = "write.lock"
PATIENCE_SECONDS = 30.0


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Holds the writers' lock. The system releases it if the process dies."""
    lock = filelock.FileLock(folder / LOCK, timeout=PATIENCE_SECONDS if wait else 0)
    with ExitStack() as stack:
        with writing_to(folder):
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
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if _resumable(folder, manifest):
            return
        with locked(folder):
            if not _resumable(folder, manifest):
                manifests.write(folder, manifest)
                sync_folder(folder.parent)


def _resumable(folder: Path, wanted: Manifest) -> bool:
    """True for the same unfinished build, false for an empty folder, and otherwise an error."""
    names = sorted(p.name for p in set(folder.iterdir()) - {folder / LOCK, *unfinished(folder)})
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


def sweep(folder: Path, manifest: Manifest, erasing: bool = False) -> None:
    """Deletes those of our files that `manifest` does not need.

    A file that a reader maps is left, unless the caller, who holds the lock, is `erasing` rows.
    """
    listed = {file.name for file in manifest.files}
    keys = {span.key for span in spans(manifest.shards)} | {derived.revision_key(manifest.revision)}
    leftovers = [
        *unfinished(folder, "*.json*"),
        *derived.stale(folder, keys),
        *(
            path
            for path in (folder / shards.FOLDER).glob("*")
            if manifests.SHARD_FILE.fullmatch(path.name) and path.name not in listed
        ),
    ]
    # A failure only costs space, and the next writer tries again.
    with suppress(OSError):
        if leftovers:
            # The manifest that no longer needs them must be durable before they go.
            sync_folder(folder)
        for path in leftovers:
            mapping.delete(path, erasing)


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
