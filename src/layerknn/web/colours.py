"""Undoes the normalisation of images, from the ranges that their previews record."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from layerknn.data.previews import Picture


@dataclass(frozen=True, eq=False)
class Scale:
    """The input values of no and of full intensity, for each channel or for all."""

    black: Any
    white: Any
    bgr: bool = False

    @classmethod
    def normalised(cls, mean: Any, deviation: Any, bgr: bool = False) -> Self:
        """The scale of (intensity − mean) / deviation, for intensities from 0 to 1."""
        return cls(-np.divide(mean, deviation), np.subtract(1, mean) / deviation, bgr)

    def levels(self, values: np.ndarray) -> np.ndarray:
        """Input values as 8-bit levels, neither rounded nor clipped."""
        return 255 * (values - self.black) / np.maximum(self.white - self.black, 1e-30)


_SIGNED = Scale(-1, 1)
_COLOUR = (
    # ImageNet
    Scale.normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    # CLIP
    Scale.normalised([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
    # Caffe
    Scale.normalised(np.array([103.939, 116.779, 123.68]) / 255, 1 / 255, bgr=True),
)


def scales(samples: Iterable[Any]) -> dict[int, Scale]:
    """The scale of the pictures among `samples`, by their number of channels."""
    spans: dict[int, list[np.ndarray]] = {}
    for sample in samples:
        if isinstance(sample, Picture) and sample.span is not None:
            spans.setdefault(sample.span.shape[1], []).append(sample.span)
    return {channels: _scale(np.array(found)) for channels, found in spans.items()}


def true_colours(picture: Picture, known: dict[int, Scale]) -> np.ndarray:
    """The picture as it looked before it was normalised: uint8 (height, width, channels)."""
    if picture.span is None:
        return picture.pixels
    scale = known[picture.pixels.shape[2]]
    low, high = scale.levels(picture.span)
    pixels = np.rint(low + picture.pixels * ((high - low) / 255)).clip(0, 255).astype(np.uint8)
    return pixels[:, :, ::-1] if scale.bgr else pixels


def _scale(spans: np.ndarray) -> Scale:
    """`spans` holds each image's least and greatest value per channel: (n, 2, channels)."""
    # Only the normalisation that was used turns those values back into whole 8-bit levels.
    for scale in (*_COLOUR, _SIGNED) if spans.shape[2] == 3 else (_SIGNED,):
        levels = scale.levels(spans)
        if np.mean(np.abs(levels - levels.round().clip(0, 255)) < 0.02) > 0.9:
            return scale
    black, white = np.quantile(spans[:, 0], 0.02, axis=0), np.quantile(spans[:, 1], 0.98, axis=0)
    least, most = black.min(), white.max()
    if least >= -0.2 and most <= 1.2:  # Resizing overshoots a little.
        return Scale(0, 1)
    if least >= 0:
        return Scale(0, 255 if 32 < most <= 255 else most)
    # In a set of photographs, every channel reaches both of its ends somewhere.
    return Scale(black, white)
