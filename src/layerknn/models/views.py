"""Changes of an input that keep its class. The model's outputs for them are evidence."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from PIL import ExifTags, Image

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, some
from layerknn.data.batches import Batch, arrays_of, batch_of, is_array
from layerknn.models.callers import calling
from layerknn.models.networks.frameworks import Expected

MOST_CHANNELS = 4


@dataclass(frozen=True)
class View:
    """`change` maps a batch's inputs to others. A view with a `name` is one of ours."""

    name: str | None
    change: Callable[[Any], Any]

    @classmethod
    def of(cls, view: Any, expected: Expected | None) -> Self:
        """The view for a name or a function. `expected` is what a network tells of its inputs."""
        name = view if isinstance(view, str) else None
        return cls(name, partial(NAMED[name], expected) if name else view)

    def __call__(self, batch: Batch) -> Batch:
        """The changed samples. The user's function gets a copy, which it may change in place."""
        inputs = batch.inputs if self.name else samples.copied(batch.inputs)
        with calling("A view", inputs):
            result = self.change(inputs)
        try:
            changed = batch_of(result, [0] * len(batch))
        except ArgumentError:
            changed = None
        if changed is None or len(changed) != len(batch):
            raise ArgumentError(
                f"For {len(batch)} samples a view returned {result!r:.60}. It must return as many "
                "samples, in the form that it was given."
            )
        return changed


def listed(views: Any) -> list[Any]:
    """The names and functions in the argument `views`."""
    found = [] if views is None else [views]
    if isinstance(views, Iterable) and not isinstance(views, str) and not callable(views):
        found = list(views)
    for view in found:
        if not (callable(view) or (isinstance(view, str) and view in NAMED)):
            raise ArgumentError(
                f"A view must be {some(NAMED)} or a function from a batch of inputs to changed "
                f"ones, not {view!r:.60}."
            )
    return found


def mirror(expected: Expected | None, inputs: Any) -> Any:
    """Swaps left and right in every image among `inputs`."""
    sides = [_sides(x, expected) for x in arrays_of(inputs) if is_array(x) and x.ndim > 3]
    found = []

    def mirrored(part: Any) -> Any:
        if isinstance(part, list) and all(isinstance(x, Image.Image) for x in part):
            found.append(part)
            return list(map(_mirrored_image, part))
        if isinstance(part, list) and all(is_array(x) and x.ndim in (2, 3) for x in part):
            return [mirrored(image[None])[0] for image in part]
        # Beside colour images, an array of three axes is only flipped if it is their mask.
        if not is_array(part) or part.ndim < 3:
            return part
        if part.ndim == 3 and sides and tuple(part.shape[1:]) not in sides:
            return part
        found.append(part)
        axis = part.ndim - 1 - (part.ndim > 3 and _channels_last(tuple(part.shape), expected))
        if hasattr(part, "flip"):
            return part.flip(axis)
        return part[(slice(None),) * axis + (slice(None, None, -1),)].copy()

    changed = samples.each(mirrored, inputs)
    if not found:
        raise ArgumentError(
            'The view "mirror" needs images, as PIL images or as arrays with a height and a width. '
            "For paths, flattened images or other samples, pass a function as the view."
        )
    return changed


def _mirrored_image(image: Image.Image) -> Image.Image:
    # A camera's note may say that the pixels lie on their side.
    sideways = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
    return image.transpose(Image.Transpose["FLIP_TOP_BOTTOM" if sideways else "FLIP_LEFT_RIGHT"])


def _sides(array: Any, expected: Expected | None) -> tuple[int, ...]:
    shape = tuple(array.shape)
    return shape[-3:-1] if _channels_last(shape, expected) else shape[-2:]


def _channels_last(shape: tuple[int, ...], expected: Expected | None) -> bool:
    """By the axis that is short, or that the model takes for channels, or else by its habit."""
    first, middle, last = shape[-3:]
    if (first <= MOST_CHANNELS) != (last <= MOST_CHANNELS):
        return last <= MOST_CHANNELS
    if expected and expected.image[1:] == (None, None) and expected.image[0] in (first, last):
        return first != expected.image[0]
    if (first == middle) != (middle == last):
        return first == middle
    if first != last and max(first, last) <= MOST_CHANNELS:
        return last < first
    return not (expected and expected.channels_first)


NAMED = {"mirror": mirror}
