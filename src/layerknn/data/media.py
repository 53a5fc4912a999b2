"""Images and sounds in one form each, whether they come as objects, arrays or files.

Of an animation, the first frame is used, and floating-point images are refused. So is a FLAC file
that does not state its length, and an MP3 file that goes on beyond the length in its header, as
those do that were joined end to end, or that have a variable bit rate and no Xing header.
"""

import os
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Either, require, warn
from layerknn.core.samples import SampleError

PixelRange = Sequence[Sequence[float]]
USUAL_DEPTH = 16
MAX_SECONDS, MAX_RATE = 600, 384_000
# The convolutions of wav2vec2 and its kin need this much.
SHORTEST_SECONDS = 0.1
# What libsndfile gives as the frames of a file that does not count them.
_UNKNOWN_LENGTH = 2**63 - 1
# Tags at the end of an MP3 file are seldom longer.
_TAG_BYTES = 2_048
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_OTHER_DEPTH = Either("Convert them to 8 bits first.", "See --bit-depth.")


@dataclass
class Depth:
    """The stated range of images with over 8 bits a pixel, and the values that they hold.

    No file says how many of its bits are used, and one dark image proves nothing. The range is
    therefore stated once for all images, and `check` holds it against those read so far.
    """

    bits: int | None = None
    lowest: int = 0
    highest: int = 0

    def narrowed(self, values: np.ndarray) -> Image.Image:
        """An 8-bit image of `values`."""
        self.lowest = min(self.lowest, int(values.min()))
        self.highest = max(self.highest, int(values.max()))
        scaled = (values.astype(np.int64) << 8) >> (self.bits or USUAL_DEPTH)
        return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))

    def check(self) -> None:
        """Refuses images that would be cut off, and warns of those that are nearly black."""
        bits, used = self.bits or USUAL_DEPTH, self.highest.bit_length()
        stated = f"Images are read as {bits}-bit, with values from 0 to {2**bits - 1:,}"
        if self.lowest < 0:
            raise ArgumentError(f"{stated}, but some are negative. Convert them to 8 bits first.")
        if used > bits:
            raise ArgumentError(f"{stated}, but some use {used} bits. ", _OTHER_DEPTH)
        if 0 < used <= bits - 2:
            warn(f"{stated}, but these use only {used} bits, and are dark. ", _OTHER_DEPTH)


def open_image(file: Any) -> Image.Image:
    """Opens a file in one of `_FORMATS`. For some others, Pillow would run a program."""
    Image.init()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def picture(sample: Any, depth: Depth | None = None) -> Image.Image:
    """An image or an image file upright, as 8-bit RGB, with anything transparent on white."""
    if not isinstance(sample, str | os.PathLike | Image.Image):
        return pictures(checks.as_array(sample, "an image")[None], None)[0]
    depth = depth or Depth()
    try:
        with (
            nullcontext(sample) if isinstance(sample, Image.Image) else open_image(sample)
        ) as given:
            has_16_bits = re.search(";16[BL]", str(getattr(given, "tile", "")))
            image = ImageOps.exif_transpose(given)
        if image.mode == "F":
            raise ValueError("its floating-point pixels have no known range")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8.
            image = depth.narrowed(np.asarray(image))
        elif has_16_bits:  # Of a colour, Pillow keeps the upper byte.
            if depth.bits not in (None, USUAL_DEPTH):
                raise ValueError("a bit depth is for greyscale images; save colours in 8 bits")
            depth.highest = max(depth.highest, 256 * int(np.asarray(image)[..., :3].max()) + 255)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise _unreadable("image", sample, getattr(error, "strerror", None) or error) from error


def all_pictures(
    images: Any, span: PixelRange | None = None, bits: int | None = None
) -> list[Image.Image]:
    """`picture` of each of a list, whose files use so many `bits`, or `pictures` of an array."""
    if hasattr(images, "ndim"):
        return pictures(images, span)
    depth = Depth(bits)
    opened = [picture(image, depth) for image in images]
    depth.check()
    return opened


def pictures(array: Any, span: PixelRange | None) -> list[Image.Image]:
    """The images in an array. `span` has each channel's values for black and for white."""
    pixels = _channels_last(array).astype(np.float32)
    low, high = np.array(span or span_of(array), np.float32)
    scaled = np.nan_to_num((pixels - low) * (255 / (high - low))).clip(0, 255)
    colours = np.rint(scaled).astype(np.uint8)
    return [Image.fromarray(one) for one in colours.repeat(3 // colours.shape[3], axis=3)]


def span_of(array: Any) -> PixelRange:
    """The values of black and white in some images: a usual range, or else their extremes.

    The extremes undo a normalisation by means and deviations, since images reach black and white.
    """
    pixels = _channels_last(array)
    low, high = (f(pixels, axis=(0, 1, 2)).astype(float) for f in (np.nanmin, np.nanmax))
    if pixels.dtype == np.uint8 or (low.min() >= 0 and 100 < high.max() <= 255):
        return [[0], [255]]
    if low.min() >= 0:
        return [[0], [max(high.max(), 1)]]
    return [low.tolist(), np.maximum(high, low + 1e-6).tolist()]


def are_pictures(array: Any) -> bool:
    """Whether an array's shape is that of grey or colour images."""
    shape = tuple(getattr(array, "shape", ()))
    return len(shape) == 3 or (len(shape) == 4 and bool({shape[1], shape[3]} & {1, 3, 4}))


def _channels_last(array: Any) -> np.ndarray:
    array = checks.as_array(array, "the images")
    if not are_pictures(array) or array.dtype.kind not in "biuf":
        raise ArgumentError(f"Values of {array.dtype} and shape {array.shape[1:]} are no image.")
    if array.ndim == 3:
        return array[..., None]
    first = array.shape[1] in (1, 3, 4) and array.shape[3] not in (1, 3)
    array = array.transpose(0, 2, 3, 1) if first else array
    return array[..., :3]


def sound(sample: Any) -> dict[str, Any]:
    """A sound or a sound file as `{"array": mono float32 from −1 to 1, "sampling_rate": int}`."""
    if isinstance(sample, str | os.PathLike):
        array, rate = _read(sample)
    elif samples.is_sound(sample):
        array, rate = checks.as_array(sample["array"], "a sound"), int(sample["sampling_rate"])
    else:
        raise ArgumentError(
            f'A sound is a path or {{"array": ..., "sampling_rate": ...}}, not {sample!r:.60}.'
        )
    if array.ndim not in (1, 2) or not array.size or rate < 1 or not np.isfinite(array).all():
        raise SampleError(f"The audio of shape {array.shape} is empty or holds no valid sound.")
    if array.dtype.kind in "iu":
        if array.itemsize > 2 and 0 < max(-int(array.min()), int(array.max())) <= 2**15:
            warn(
                f"Sounds of {array.dtype} are read as 32-bit, but some use only 16 bits, and are "
                "nearly silent. Give them as int16, or as floats from −1 to 1."
            )
        half = 2 ** (8 * min(array.itemsize, 4) - 1)
        array = array / half - (array.dtype.kind == "u")
    if array.ndim == 2:
        array = array.mean(axis=int(np.argmin(array.shape)))
    return {"array": array.astype(np.float32), "sampling_rate": rate}


def resampled(sample: Any, rate: int) -> np.ndarray:
    """The values of a sound or a sound file at `rate` a second."""
    array, own = sound(sample).values()
    if own == rate:
        return array
    return import_module("scipy.signal").resample_poly(array, rate, own).astype(np.float32)


def features(extractor: Any, sample: Any) -> dict[str, np.ndarray]:
    """What a Hugging Face feature extractor makes of one sound, as a batch of one."""
    rate, most = extractor.sampling_rate, getattr(extractor, "n_samples", None)
    wave = resampled(sample, rate)
    if most and len(wave) > most:
        warn(f"Some sounds are cut to the model's {most / rate:g} seconds.")
    wave = np.pad(wave, (0, max(0, int(SHORTEST_SECONDS * rate) - len(wave))))
    return dict(extractor(wave, sampling_rate=rate, return_tensors="np"))


def _read(path: Any) -> tuple[np.ndarray, int]:
    """A file's values with its channels averaged, and their rate."""
    soundfile = require("soundfile", "audio")
    try:
        # Given a name, the library could not say that the file is missing.
        with Path(path).open("rb") as binary, soundfile.SoundFile(binary) as file:
            rate = file.samplerate
            if file.frames == _UNKNOWN_LENGTH:
                raise ValueError("it does not state its length, as when it was written to a pipe")
            if file.frames > MAX_SECONDS * rate or rate > MAX_RATE:
                raise ValueError(f"it is over the limit of {MAX_SECONDS} s or {MAX_RATE:,} Hz")
            # Telephone codecs such as GSM cannot seek, and then need the number of frames.
            channels = file.read(file.frames, dtype="float32", always_2d=True)
            # The library stops at an MP3 file's stated length, or at a guess from its first frame.
            unread = os.fstat(binary.fileno()).st_size - binary.tell()
            if file.format == "MP3" and unread > _TAG_BYTES:
                raise ValueError(
                    f"it goes on after the {len(channels) / rate:.1f} s that can be read, since "
                    "its header gives a wrong length or none; convert it to WAV"
                )
        if not len(channels) or not np.isfinite(channels).all():
            raise ValueError("it holds no sound, or values that are no numbers")
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        raise _unreadable("audio file", path, cause) from error
    return channels.mean(axis=1), rate


def _unreadable(what: str, sample: Any, cause: object) -> SampleError:
    said = f"Cannot read the {what} {sample!s:.1000} ({str(cause).rstrip('.')})"
    return SampleError(f"{said}. Replace it or remove it.")
