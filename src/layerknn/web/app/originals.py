"""More of an input than its preview holds: the whole text, or the file that it came from.

A path comes from the journal, never from a request. The file is decoded and encoded anew, so only
a picture or a sound can leave the machine this way.
"""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from layerknn.core.errors import Error, require
from layerknn.journal.items import Item
from layerknn.web.gallery import TINY_SIDE, address

SIDE = 900
SECONDS = 60


def with_whole_text(shown: dict[str, Any], item: Item) -> dict[str, Any]:
    """A preview that ends in an ellipsis was cut."""
    cut = shown.get("text", "")
    if not cut.endswith("…") or not item.source or not item.source.startswith(cut[:-1]):
        return shown
    return shown | {"text": item.source}


def with_file(shown: dict[str, Any], item: Item) -> dict[str, Any]:
    """The preview stands if the file is gone, unreadable, or newer than the record."""
    if not item.source or not ("image" in shown or "audio" in shown):
        return shown
    path = Path(item.source)
    with suppress(OSError, ValueError, RuntimeError, Error, Image.DecompressionBombError):
        if path.is_absolute() and path.is_file() and path.stat().st_mtime <= item.time:
            return shown | (_picture(path) if "image" in shown else _sound(path))
    return shown


def _picture(path: Path) -> dict[str, Any]:
    with Image.open(path) as image:
        # Eight bits would clip deeper images, whose previews are scaled instead.
        if image.mode.startswith(("I", "F")) or max(image.size) <= TINY_SIDE:
            return {}
        image.thumbnail((SIDE, SIDE))
        file = io.BytesIO()
        ImageOps.exif_transpose(image).convert("RGB").save(file, "JPEG", quality=92, subsampling=0)
    return {"image": address("image/jpeg", file.getvalue())}


def _sound(path: Path) -> dict[str, Any]:
    soundfile, file = require("soundfile", "audio"), io.BytesIO()
    with soundfile.SoundFile(path) as sound:
        samples = sound.read(SECONDS * sound.samplerate, always_2d=True)
        soundfile.write(file, samples.mean(axis=1), sound.samplerate, "PCM_16", format="WAV")
        kept = round(len(samples) / sound.samplerate, 1)
    return {"audio": address("audio/wav", file.getvalue()), "kept": kept}
