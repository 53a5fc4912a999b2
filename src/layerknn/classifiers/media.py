"""Images and sounds in one form each, whether they come as objects, arrays or files."""

import os
from collections.abc import Sequence
from importlib import import_module
from math import gcd
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from layerknn import checks, samples
from layerknn.errors import ArgumentError, require

Span = Sequence[Sequence[float]]


def picture(sample: Any) -> Image.Image:
    """An image or an image file upright, as 8-bit RGB, with anything transparent on white."""
    try:
        if isinstance(sample, str | os.PathLike):
            with Image.open(sample) as file:
                image = ImageOps.exif_transpose(file)
        elif isinstance(sample, Image.Image):
            image = ImageOps.exif_transpose(sample)
        else:
            return pictures(checks.as_array(sample, "an image")[None], None)[0]
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits.
            return pictures(np.asarray(image)[None], None)[0]
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"Cannot read the image {sample!s:.200} ({error}).") from error


def all_pictures(images: Any, span: Span | None = None) -> list[Image.Image]:
    """`picture` of each of a list, or `pictures` of an array."""
    return pictures(images, span) if hasattr(images, "ndim") else list(map(picture, images))


def pictures(array: Any, span: Span | None) -> list[Image.Image]:
    """The images in an array. `span` has each channel's values for black and for white."""
    pixels = _channels_last(array).astype(np.float32)
    low, high = np.array(span or span_of(array), np.float32)
    scaled = np.nan_to_num((pixels - low) * (255 / (high - low))).clip(0, 255)
    colours = np.rint(scaled).astype(np.uint8)
    return [Image.fromarray(one) for one in colours.repeat(3 // colours.shape[3], axis=3)]


def span_of(array: Any) -> Span:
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
        soundfile = require("soundfile", "audio")
        try:
            with open(sample, "rb") as file:  # noqa: PTH123
                array, rate = soundfile.read(file, dtype="float32")
        except (OSError, soundfile.SoundFileError) as error:
            cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
            raise ArgumentError(
                f"Cannot read the audio file {sample} ({str(cause).rstrip('.')}). Replace it or "
                "remove it."
            ) from error
    elif samples.is_sound(sample):
        array, rate = checks.as_array(sample["array"], "a sound"), int(sample["sampling_rate"])
    else:
        raise ArgumentError(
            f'A sound is a path or {{"array": ..., "sampling_rate": ...}}, not {sample!r:.60}.'
        )
    if array.ndim not in (1, 2) or not array.size or rate < 1 or not np.isfinite(array).all():
        where = sample if isinstance(sample, str | os.PathLike) else f"of shape {array.shape}"
        raise ArgumentError(f"The audio {where} is empty or holds no valid sound.")
    if array.dtype.kind in "iu":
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
    resample = import_module("scipy.signal").resample_poly
    return resample(array, rate // gcd(rate, own), own // gcd(rate, own)).astype(np.float32)
