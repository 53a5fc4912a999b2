"""A folder of images or sounds, with a folder per class if they are labelled."""

import os
from collections.abc import Iterator
from pathlib import Path

from layerknn.core import samples as kinds
from layerknn.core.errors import Error, some, warn
from layerknn.data.records import Sample, Samples
from layerknn.data.settings import Kind

ENDINGS: dict[Kind, tuple[str, ...]] = {x: kinds.SUFFIXES[x] for x in ("image", "audio")}
SUFFIXES = (*ENDINGS["image"], *ENDINGS["audio"])
_CALLED = {"image": "images", "audio": "audio files"}
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")


def read(root: Path, labelled: bool | None, kind: Kind | None = None) -> Samples:
    """The files at any depth, sorted by path. The path is the id, its first part the label.

    They are of `kind` if the folder has any, and otherwise of the kind that it has most of.
    """
    files = list(_files(root, "", ())) if root.is_dir() else [root.name]
    folder = root if root.is_dir() else root.parent
    found = {x: [name for name in files if name.lower().endswith(ENDINGS[x])] for x in ENDINGS}
    if kind is None or not found.get(kind):
        kind = max(found, key=lambda x: len(found[x]))
    if not (names := found[kind]):
        raise Error(
            f"{root} holds no images or audio files. Their names end in {some(SUFFIXES, 20)}."
        )
    if others := [name for name in files if not name.lower().endswith(ENDINGS[kind])]:
        warn(f"{root}: left out {some(others)}, not named as {_CALLED[kind]}.")
    loose = [name for name in names if "/" not in name]
    labelled = not loose if labelled is None else labelled
    if labelled and loose:
        raise Error(
            f"{root}: {some(loose)} lie in no class folder, so they have no label. This command "
            f"needs a folder with one folder of {_CALLED[kind]} per class."
        )

    def samples() -> Iterator[Sample]:
        for name in names:
            # A name that is not valid Unicode could not be written to a result file.
            shown = os.fsencode(name).decode(errors="backslashreplace")
            label = shown.partition("/")[0] if labelled else None
            yield Sample(str(folder / shown), folder / name, label, shown)

    return Samples.scan(root, kind, samples)


def _files(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Follows links, except to a folder that it is already in."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if entry.is_dir():
            yield from _files(Path(entry), f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name
