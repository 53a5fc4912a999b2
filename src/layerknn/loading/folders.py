"""A folder of images, with a folder per class if they are labelled."""

import os
from collections.abc import Iterator
from pathlib import Path

from layerknn.errors import Error, some, warn
from layerknn.loading.samples import Sample, Samples

_ENDINGS = "jpg jpeg jfif png bmp gif tif tiff webp avif ppm pgm"
SUFFIXES = tuple(f".{ending}" for ending in _ENDINGS.split())
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")


def read(root: Path, labelled: bool | None) -> Samples:
    """The images at any depth, sorted by path. The path is the id, its first part the label."""
    files = list(_files(root, "", ())) if root.is_dir() else [root.name]
    folder = root if root.is_dir() else root.parent
    images = [name for name in files if name.lower().endswith(SUFFIXES)]
    if others := [name for name in files if not name.lower().endswith(SUFFIXES)]:
        warn(f"{root}: left out {some(others)}, not named as images.")
    if not images:
        raise Error(f"{root} holds no images. Their names end in {some(SUFFIXES, 20)}.")
    loose = [name for name in images if "/" not in name]
    labelled = not loose if labelled is None else labelled
    if labelled and loose:
        raise Error(
            f"{root}: {some(loose)} lie in no class folder, so they have no label. This command "
            "needs a folder with one folder of images per class."
        )

    def samples() -> Iterator[Sample]:
        for name in images:
            # A name that is not valid Unicode could not be written to a result file.
            shown = os.fsencode(name).decode(errors="backslashreplace")
            label = shown.partition("/")[0] if labelled else None
            yield Sample(str(folder / shown), folder / name, label, shown)

    return Samples.scan(root, "image", samples)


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
