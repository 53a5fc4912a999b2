"""The samples that a page or a figure can show: the inputs and the training rows."""

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, Error
from layerknn.data import previews
from layerknn.data.previewer import Preview
from layerknn.data.previews import Clip, Picture, Sample
from layerknn.repository import Repository
from layerknn.web import colours

# The normalisation is worked out from this many previews.
SURVEYED = 1_000
TINY_SIDE = 16
PEAKS = 40
MEMBERS = 5
# A table's row with categories is stored as a text, with one "name: value" on each line.
_FIELD = re.compile(r"([^:]{1,60}): ?(.{0,200})")


@dataclass(frozen=True, eq=False)
class Gallery:
    """Reads previews, with images in their true colours.

    Attributes:
        rows: Holds the training rows' previews. None shows none of them.
        inputs: The previews of the assessed inputs.
        feature_names: What the values of a row of numbers are called.
    """

    rows: Repository | None
    inputs: Sequence[Preview] | np.ndarray = ()
    feature_names: Sequence[str] | None = None
    _members: dict[int, list[Any]] = field(default_factory=dict, init=False)

    def members(self, label: int) -> list[Any]:
        """The ids of a few training rows that show what a class is."""
        if self.rows is not None and label not in self._members:
            found = np.flatnonzero(self.rows.labels == label)
            spread = found[:: len(found) // MEMBERS or 1][:MEMBERS]
            self._members[label] = self.rows.ids[spread].tolist()
        return self._members.get(label, [])

    def stored(self, ids: Any) -> list[bytes]:
        """The previews of training rows. Those removed since the search have none."""
        if self.rows is None or not len(ids):
            return [b""] * len(ids)
        try:
            return self.rows._previews(ids)
        except ArgumentError:
            return [b""] if len(ids) == 1 else [self.stored([key])[0] for key in ids]

    def read(self, preview: Preview) -> Sample | None:
        """What a preview shows."""
        sample = previews.read(bytes(preview))
        if not isinstance(sample, Picture) or sample.span is None:
            return sample
        known = self._scales if sample.pixels.shape[2] in self._scales else colours.scales([sample])
        return Picture(colours.true_colours(sample, known), None)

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
            names = self.feature_names or [""] * len(sample)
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
    def _scales(self) -> dict[int, colours.Scale]:
        """The training rows decide, so that an unusually dark input stays dark."""
        inputs = map(bytes, _spread(self.inputs))
        training = () if self.rows is None else self.stored(_spread(self.rows.ids))
        of_inputs, of_training = (colours.scales(map(previews.read, x)) for x in (inputs, training))
        return of_inputs | of_training


def address(kind: str, content: bytes) -> str:
    """A file of the media type `kind`, as an address that holds it."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _spread(values: Any) -> Any:
    return values[:: 1 + len(values) // SURVEYED]
