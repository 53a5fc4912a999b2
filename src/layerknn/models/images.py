"""Prepares images for a model that brings no preprocessing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from layerknn.core.errors import Error, warn
from layerknn.data.records import Sample
from layerknn.data.settings import MAX_SIDE, Settings
from layerknn.models import placed
from layerknn.models.networks.expected import Expected
from layerknn.models.specs import Loaded

Transform = Callable[[Image.Image], Any]
# A model without a stated size gets the first image's, unless that looks like a camera's.
LARGEST_ASSUMED_SIDE = 1_024


def completed(settings: Settings, loaded: Loaded, first: Sample) -> Settings:
    """Fills in the size, channels and pixel range: from the model, or else the first image."""
    expected, image = loaded.model.expected(), placed.picture(first)
    shape = expected.image
    channels, size = (1, shape) if len(shape) == 2 else (None, (None, None))
    if len(shape) == 3:
        channels, size = (
            (shape[0], shape[1:]) if _channels_first(expected) else (shape[2], shape[:2])
        )
    height, width = settings.image_size or (size[0] or image.height, size[1] or image.width)
    largest = MAX_SIDE if settings.image_size or all(size) else LARGEST_ASSUMED_SIDE
    if max(height, width) > largest:
        raise Error("The model does not state the size of its images. Give it with --image-size.")
    channels = (
        settings.channels or channels or (1 if np.ptp(np.asarray(image), axis=2).max() == 0 else 3)
    )
    if channels not in (1, 3) or len(shape) not in (1, 2, 3):
        raise Error(f"The model takes arrays of shape {shape}, not images. Give them as an .npz.")
    if len(shape) == 1 and shape[0] not in (None, height * width * channels):
        raise Error(
            f"The model takes {shape[0]} values, not images of {height}×{width}×{channels}. "
            "See --image-size."
        )
    mean, std = settings.mean or [0.0], settings.std or [1.0]
    if max(len(mean), len(std)) > channels:
        raise Error("The model takes greyscale images. Give one number each for --mean and --std.")
    if expected.takes_bytes and (settings.mean or settings.std or settings.pixel_max == 1):
        raise Error("The model takes pixels as bytes. Leave out --pixel-max, --mean and --std.")
    pixel_max = settings.pixel_max or expected.pixel_max
    sized = settings.image_size or all(size) or (len(shape) == 1 and shape[0])
    if not (settings.pixel_max or settings.mean or settings.std):
        warn(
            f"The model brings no preprocessing, so it gets {height}×{width} "
            f"{'RGB' if channels == 3 else 'greyscale'} images with values from 0 to {pixel_max}. "
            "If it was trained on others, see --image-size, --pixel-max, --mean and --std."
        )
    elif not sized:
        warn(f"Images get the size of the first one, {height}×{width}. See --image-size.")
    return replace(settings, image_size=[height, width], channels=channels, pixel_max=pixel_max)


def plain_transform(settings: Settings, loaded: Loaded) -> Transform:
    """Resizes an image, and gives (pixel / 255 × pixel_max − mean) / std in the model's layout."""
    assert settings.image_size and settings.pixel_max
    (height, width), divisor = settings.image_size, np.float32(255 / settings.pixel_max)
    mean, std = (np.array(x, np.float32) for x in (settings.mean or [0], settings.std or [1]))
    expected = loaded.model.expected()
    axes, channels_first = len(expected.image), _channels_first(expected)

    def transform(image: Image.Image) -> np.ndarray:
        image = image.convert("L") if settings.channels == 1 else image
        pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
        if not expected.takes_bytes:
            pixels = (pixels / divisor - mean) / std
        pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
        return pixels.reshape({1: (-1,), 2: (height, width)}.get(axes, pixels.shape))

    return transform


def _channels_first(expected: Expected) -> bool:
    shape = expected.image
    if len(shape) == 3 and (shape[0] in (1, 3)) != (shape[2] in (1, 3)):
        return shape[0] in (1, 3)
    return expected.channels_first
