"""What a model tells about its inputs, for those who have to prepare them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Expected:
    """Shapes are one sample's, with None for a free length.

    Attributes:
        shapes: Each input's, as declared or as the first layer suggests.
        declared: Whether the model states them.
        whole_numbers: Whether it can be given integers of those shapes.
        image: An image's shape, if the input is one.
        channels_first: The framework's habit, where that shape does not tell.
        pixel_max: The value of a white pixel.
        takes_bytes: Whether an input has the type uint8.
    """

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    declared: bool = False
    whole_numbers: bool = True
    image: Shape = (None, None, None)
    channels_first: bool = True
    pixel_max: int = 1
    takes_bytes: bool = False
