"""The samples that a page or a figure can show: the inputs and the training rows."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from layerknn.report import colours, previews
from layerknn.report.previewer import Preview
from layerknn.report.previews import Picture, Sample
from layerknn.rows import StoredRows

# The normalisation is worked out from this many previews.
SURVEYED = 1_000
TINY_SIDE = 16


@dataclass(frozen=True, eq=False)
class Gallery:
    """Reads previews, with images in their true colours.

    Attributes:
        rows: Holds the training rows' previews. None shows none of them.
        inputs: The previews of the assessed inputs.
    """

    rows: StoredRows | None
    inputs: Sequence[Preview] | np.ndarray

    def stored(self, ids: Any) -> list[bytes]:
        """The previews of training rows. Those removed since the search have none."""
        ids = np.asarray(ids)
        found = np.full(len(ids), b"", object)
        if self.rows is not None and len(ids):
            present = np.isin(ids, self.rows.ids)
            found[present] = np.array(self.rows.previews(ids[present]), object)
        return found.tolist()

    def read(self, preview: Preview) -> Sample | None:
        """What a preview shows."""
        sample = previews.read(bytes(preview))
        if not isinstance(sample, Picture) or sample.span is None:
            return sample
        known = self._scales if sample.pixels.shape[2] in self._scales else colours.scales([sample])
        return Picture(colours.true_colours(sample, known), None)

    @cached_property
    def _scales(self) -> dict[int, colours.Scale]:
        """The training rows decide, so that an unusually dark input stays dark."""
        inputs = map(bytes, _spread(self.inputs))
        training = () if self.rows is None else self.stored(_spread(self.rows.ids))
        of_inputs, of_training = (colours.scales(map(previews.read, x)) for x in (inputs, training))
        return of_inputs | of_training


def for_page(sample: Sample) -> dict[str, Any]:
    """A sample as JSON: `image` holds a data address, `text` a text, `numbers` their texts."""
    if isinstance(sample, str):
        return {"text": sample}
    if isinstance(sample, np.ndarray):
        return {"numbers": " ".join(f"{value:.7g}" for value in sample.tolist())}
    image, file = previews.as_image(sample.pixels), io.BytesIO()
    lossless = is_tiny(sample)
    image.save(file, "WEBP", lossless=lossless, quality=20 if lossless else 80, method=1)
    return {"image": "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()}


def is_tiny(sample: Sample) -> bool:
    """Whether it is an image so small that each pixel has to be kept and shown as a square."""
    return isinstance(sample, Picture) and max(sample.pixels.shape) <= TINY_SIDE


def _spread(values: Any) -> Any:
    return values[:: 1 + len(values) // SURVEYED]
