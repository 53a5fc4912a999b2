"""Opens the image or sound of a sample, and names its place if that fails."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from layerknn.core.errors import ArgumentError, Error
from layerknn.data import media
from layerknn.data.media import Depth
from layerknn.data.records import Sample


def picture(sample: Sample, depth: Depth | None = None) -> Image.Image:
    """As `media.picture`. The caller checks `depth`."""
    return _placed(sample, media.picture, depth)


def sound(sample: Sample) -> dict[str, Any]:
    """As `media.sound`."""
    return _placed(sample, media.sound)


def _placed(sample: Sample, opened: Callable[..., Any], *more: Any) -> Any:
    try:
        return opened(sample.value, *more)
    except ArgumentError as error:
        if sample.place == str(sample.value):
            raise
        raise Error(f"{sample.place}: ", error) from error
