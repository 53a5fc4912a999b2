"""The stored format of a preview: one line of JSON, a newline, and a payload.

The header has `version` and `kind`. docs/report.md describes the kinds. No bytes, no preview.
"""

import io
import json
import wave
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from layerknn.core.errors import Error

# Only sounds need version 2, so release 1.0 reads the other previews as before.
VERSION = 2
SIDE = 64
CHARACTERS = 500
VALUES = 64
# Up to this many bytes, pixels are stored as they are: that is exact, and faster than JPEG.
RAW_BYTES = 32 * 32 * 3


@dataclass(frozen=True)
class Size:
    """How much of a sample a preview keeps. `rate` is a sound's values per second."""

    side: int
    characters: int
    seconds: int
    rate: int


SMALL = Size(SIDE, CHARACTERS, 3, 8_000)
MEDIUM = Size(128, 4_000, 6, 8_000)
"""For the inputs of a report, which may be many."""
LARGE = Size(384, 10_000, 20, 16_000)
"""For the few inputs that a person has to decide on."""


@dataclass(frozen=True, eq=False)
class Picture:
    """An image of at most `SIDE` pixels a side, unless it is a large preview.

    Attributes:
        pixels: uint8 of shape (height, width, 1 or 3).
        span: The model's input values that 0 and 255 stand for in each channel, (2, channels).
            None if the pixels are the colours themselves.
    """

    pixels: np.ndarray
    span: np.ndarray | None


@dataclass(frozen=True)
class Clip:
    """The start of a sound as a whole WAV file, and how long all of the sound is."""

    wav: bytes
    seconds: float

    def outline(self, points: int) -> tuple[list[float], float]:
        """The peak, from 0 to 1, in each of so many stretches of `wav`, and its seconds."""
        with wave.open(io.BytesIO(self.wav)) as reader:
            levels = np.frombuffer(reader.readframes(reader.getnframes()), np.uint8)
            stretches = np.array_split(np.abs(levels / 128 - 1), points)
            return [float(x.max(initial=0)) for x in stretches], len(levels) / reader.getframerate()


Sample = Picture | Clip | str | np.ndarray


def of_text(*texts: str, size: Size = SMALL) -> bytes:
    """The start of a text, or of each of a pair as two paragraphs."""
    most = size.characters // len(texts)
    shown = (text if len(text) <= most else text[: most - 1] + "…" for text in texts)
    return _packed("text", "\n\n".join(shown).encode(errors="replace"))


def of_sound(values: np.ndarray, seconds: float, size: Size = SMALL) -> bytes:
    """Mono `values` at the size's rate, in 8 bits and as loud as those allow."""
    values, file = values[: size.seconds * size.rate], io.BytesIO()
    levels = np.rint(128 + values * (127 / max(np.abs(values).max(), 1e-6)))
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 1, size.rate, len(values), "NONE", ""))
        writer.writeframes(levels.astype(np.uint8).tobytes())
    return _packed("audio", file.getvalue(), seconds=round(seconds, 3))


def of_numbers(rows: np.ndarray) -> list[bytes]:
    """The first values of each of the (n, d) rows."""
    header = _packed("numbers", b"")
    return [header + row.tobytes() for row in rows[:, :VALUES].astype("<f4")]


def of_tensors(images: np.ndarray, size: Size = SMALL) -> list[bytes]:
    """Model inputs of shape (n, 1 or 3, height, width), on whatever scale.

    Each channel is stretched over 0 to 255 and keeps its range, so nothing has to be known yet
    about how the data was normalised.
    """
    values = np.array(images, np.float32, order="C")
    if not np.isfinite(values).all():
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    low, high = values.min(axis=(2, 3)), values.max(axis=(2, 3))
    values -= low[:, :, None, None]
    values *= 255 / (high - low).clip(1e-30)[:, :, None, None]
    pixels = np.rint(values, out=values).astype(np.uint8).transpose(0, 2, 3, 1)
    spans = np.stack([low, high], axis=1).tolist()
    return [_of_pixels(one, size, span=span) for one, span in zip(pixels, spans, strict=True)]


def of_image(image: Image.Image, size: Size = SMALL) -> bytes:
    """An image in its own colours."""
    if image.mode.startswith(("I", "F")):  # Converting these to 8 bits would clip them.
        return of_tensors(np.asarray(image)[None, None], size)[0]
    plain = image if image.mode in ("L", "RGB") else image.convert("RGB")
    return _of_pixels(np.atleast_3d(np.asarray(_small(plain, size.side))), size)


def as_image(pixels: np.ndarray) -> Image.Image:
    """The grey or colour image of uint8 (height, width, 1 or 3)."""
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def read(preview: bytes) -> Sample | None:
    """What a preview holds. A damaged one, or one from a newer version, is an error."""
    if not preview:
        return None
    line, _, payload = preview.partition(b"\n")
    try:
        header = json.loads(line)
        if header["version"] > VERSION:
            raise Error("These previews come from a newer layerknn. Upgrade it to show them.")
        return _unpacked(header, payload)
    except (KeyError, TypeError, ValueError, OSError, EOFError, wave.Error) as error:
        raise Error(
            f"A stored preview is damaged ({error}). Build the repository again, or make the "
            "report without previews."
        ) from error


def _unpacked(header: dict[str, Any], payload: bytes) -> Sample:
    kind = header["kind"]
    if kind == "text":
        return payload.decode()
    if kind == "audio":
        with wave.open(io.BytesIO(payload)):
            return Clip(payload, float(header["seconds"]))
    if kind == "numbers":
        return np.frombuffer(payload, "<f4")
    height, width, channels = header["shape"]
    if kind not in ("pixels", "jpeg") or channels not in (1, 3) or min(height, width) < 1:
        raise ValueError(f"its header is {header!r:.80}")
    if kind == "jpeg":
        payload = Image.open(io.BytesIO(payload), formats=["JPEG"]).tobytes()
    pixels = np.frombuffer(payload, np.uint8).reshape(height, width, channels)
    if "span" not in header:
        return Picture(pixels, None)
    return Picture(pixels, np.asarray_chkfinite(header["span"], float).reshape(2, channels))


def _of_pixels(pixels: np.ndarray, size: Size, **header: Any) -> bytes:
    if pixels.size <= RAW_BYTES and max(pixels.shape) <= size.side:
        return _packed("pixels", pixels.tobytes(), shape=pixels.shape, **header)
    image, file = _small(as_image(pixels), size.side), io.BytesIO()
    image.save(file, "JPEG", quality=90)
    shape = image.height, image.width, pixels.shape[2]
    return _packed("jpeg", file.getvalue(), shape=shape, **header)


def _small(image: Image.Image, most: int) -> Image.Image:
    scale = min(1, most / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BOX, reducing_gap=2)


def _packed(kind: str, payload: bytes, **header: Any) -> bytes:
    version = VERSION if kind == "audio" else 1
    return json.dumps({"version": version, "kind": kind, **header}).encode() + b"\n" + payload


def is_text(preview: bytes) -> bool:
    """Whether `preview` holds a text. Nothing is decoded to find out."""
    return json.loads(preview.partition(b"\n")[0]).get("kind") == "text"
