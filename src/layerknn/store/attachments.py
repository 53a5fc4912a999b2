"""Files beside the manifest, such as the detector, that change in the same commit as the rows.

The new file is first written under a name that holds the digest of the new manifest. It counts from
the moment that manifest is in place, and whoever comes next gives it its proper name.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from layerknn.core.files import replacing, sync_folder
from layerknn.store import manifest as manifests
from layerknn.store.manifest import Manifest

DETECTOR = "detector.json"
_PENDING = re.compile(r"(?P<name>.+)\.(?P<digest>[0-9a-f]{32})\.pending")


def stage(
    folder: Path, writers: Mapping[str, Callable[[Path], object]], manifest: Manifest
) -> None:
    """Has each writer make the file that replaces its name once `manifest` is committed."""
    digest = manifests.digest(manifest)
    for name, write in writers.items():
        with replacing(folder / f"{name}.{digest}.pending", like=folder / name) as temporary:
            write(temporary)


def settle(folder: Path) -> None:
    """Renames the staged files that were committed, and deletes the rest. Needs the lock."""
    pending = _pending(folder)
    committed = manifests.digest(manifests.read(folder)) if pending else None
    for path, match in pending:
        # A reader may have renamed it meanwhile.
        with suppress(FileNotFoundError):
            if match["digest"] == committed:
                path.replace(folder / match["name"])
            else:
                path.unlink()
        sync_folder(folder)


def current(folder: Path, name: str) -> Path:
    """Where the committed file `name` is, if there is one. This finishes a killed writer's work."""
    for path, match in _pending(folder):
        if match["name"] == name and match["digest"] == manifests.digest(manifests.read(folder)):
            try:
                path.replace(folder / name)
            except OSError:
                if path.exists():
                    return path
    return folder / name


def _pending(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    return [(p, match) for p in folder.glob("*.pending") if (match := _PENDING.fullmatch(p.name))]
