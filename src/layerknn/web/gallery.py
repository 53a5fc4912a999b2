"""The samples that a page or a figure can show, with the normalisation of images undone."""

import base64
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from layerknn.core.errors import ArgumentError, Error
from layerknn.data import previews
from layerknn.data.previews import Clip, Picture, Preview, Shown
from layerknn.repository import Repository

# The normalisation is worked out from this many previews.
SURVEYED = 1_000
TINY_SIDE = 16
PEAKS = 40
# A table's row with categories is stored as a text, with one "name: value" on each line.
_FIELD = re.compile(r"([^:]{1,60}): ?(.{0,200})")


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


@dataclass(frozen=True, eq=False)
class Gallery:
    """Reads previews, with images in their true colours.

    Attributes:
        repository: Holds the training rows' previews. None shows none of them.
        inputs: The previews of the assessed inputs.
        feature_names: What the values of a row of numbers are called, if no repository says.
    """

    repository: Repository | None
    inputs: Sequence[Preview] | np.ndarray = ()
    feature_names: Sequence[str] | None = None

    def stored(self, ids: Any) -> list[bytes]:
        """The previews of training rows. Those removed since the search have none."""
        if self.repository is None:
            return [b""] * len(ids)
        found = still_stored(self.repository._previews, ids)
        return [found.get(key, b"") for key in ids]

    def read(self, preview: Preview) -> Shown | None:
        """What a preview shows."""
        sample = previews.read(bytes(preview))
        if not isinstance(sample, Picture) or sample.span is None:
            return sample
        known = self._scales if sample.pixels.shape[2] in self._scales else scales([sample])
        return Picture(true_colours(sample, known), None)

    def for_page(self, preview: Preview) -> dict[str, Any]:
        """A preview as JSON: `image` or `audio` is a data address, `fields` are pairs of texts."""
        sample = self.read(preview)
        if sample is None:
            return {}
        if isinstance(sample, str):
            # The last line of a row that was cut is not whole.
            lines = sample.splitlines()[: -1 if sample.endswith("…") else None]
            fields = list(map(_FIELD.fullmatch, lines))
            if len(fields) > 2 and all(fields):
                return {"fields": [found.groups() for found in fields if found]}
            return {"text": sample}
        if isinstance(sample, np.ndarray):
            names = self._names or [""] * len(sample)
            values = (f"{value:.7g}" for value in sample.tolist())
            return {"fields": list(zip(names, values, strict=False))}
        if isinstance(sample, Clip):
            peaks, kept = sample.outline(PEAKS)
            return {
                "audio": address("audio/wav", sample.wav),
                "seconds": round(sample.seconds, 1),
                "kept": round(kept, 1),
                "peaks": "".join(str(round(9 * peak)) for peak in peaks),
            }
        # Each pixel of a tiny image is kept, and shown as a square.
        tiny, file = max(sample.pixels.shape) <= TINY_SIDE, io.BytesIO()
        image = previews.as_image(sample.pixels)
        image.save(file, "WEBP", lossless=tiny, quality=20 if tiny else 80, method=1)
        return {"image": address("image/webp", file.getvalue()), **({"tiny": 1} if tiny else {})}

    def if_readable(self, preview: Preview) -> dict[str, Any]:
        """As `for_page`. A damaged preview shows as missing, so that it holds up nobody's work."""
        try:
            return self.for_page(preview)
        except Error:
            return {}

    @cached_property
    def _names(self) -> Sequence[str] | None:
        return self.feature_names if self.repository is None else self.repository._feature_names

    @cached_property
    def _scales(self) -> dict[int, Scale]:
        """The training rows decide, so that an unusually dark input stays dark."""
        inputs = map(bytes, _spread(self.inputs))
        training = () if self.repository is None else self.stored(_spread(self.repository.ids))
        of_inputs, of_training = (scales(map(previews.read, x)) for x in (inputs, training))
        return of_inputs | of_training


def still_stored(read: Callable[[Any], Sequence[Any]], ids: Any) -> dict[Any, Any]:
    """What `read` gives for each of these training rows, but for those removed since the search."""
    try:
        return dict(zip(ids, read(ids), strict=True)) if len(ids) else {}
    except ArgumentError:
        if len(ids) == 1:
            return {}
        return {x: y for key in ids for x, y in still_stored(read, [key]).items()}


def address(kind: str, content: bytes) -> str:
    """A file of the media type `kind`, as an address that holds it."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _spread(values: Any) -> Any:
    return values[:: 1 + len(values) // SURVEYED]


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
