"""What a framework tells about a model: the calls of one forward pass, and their tensors."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from math import prod
from typing import Any, Literal

from layerknn.data.batches import repeat_first
from layerknn.models.networks.flow import Origin

INPUT = ":input"
OUTPUT = ":output"
PROBE_SIZES = (5, 2)


@dataclass
class Spot:
    """A tensor that can be captured.

    Attributes:
        full_shape: Its shape in the probe, batch axis included; empty if it is no float tensor.
        channels_first: Whether channels come before the positions or after them.
        last_token: Whether it is a sequence of which the model uses the last token only.
        batch_axis: The axis that has one entry per sample, if there is one.
        frames: The entries that each sample has there, as when a video's frames are folded into
            the batch. `shape` is then one frame's.
    """

    name: str
    full_shape: tuple[int, ...]
    channels_first: bool = False
    origin: Origin = field(default_factory=Origin)
    last_token: bool = False
    batch_axis: int | None = None
    frames: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return tuple(size for axis, size in enumerate(self.full_shape) if axis != self.batch_axis)

    @property
    def size(self) -> int:
        """The number of values per sample."""
        return prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """Whether at most one axis is longer than 1."""
        return self.size == max(self.shape, default=1)


# A step computes new features or pools them. A finish, such as an activation or a normalisation,
# completes the step before it. A relay, such as dropout or a reshape, passes values on.
Role = Literal["step", "finish", "relay"]
_STEP = re.compile(r"Pool|Linear|Conv|LSTM|GRU|^Embedding(Bag)?$")
_RELAY = re.compile(r"Drop|Identity|[fF]latten|Permute|Reshape|View|Rearrange|Transpose|Quantize$")


def role_of(kind: str, ranks: Iterable[int]) -> Role:
    """A layer's role, from the name of its class and the number of axes of each of its weights."""
    if _STEP.search(kind) or ("Norm" not in kind and max(ranks, default=0) > 1):
        return "step"
    return "relay" if _RELAY.search(kind) else "finish"


class Channels:
    """Follows the channel axis from layers whose kind gives it away through those after them."""

    def __init__(self) -> None:
        self._length, self._first, self._adjacent = 0, False, False

    def come_first(
        self, shape: Sequence[int], known: bool | None, strides: Sequence[int] | None = None
    ) -> bool:
        """Whether the next tensor has its channels on axis 1, and not on the last axis."""
        if len(shape) < 3:
            return False
        if known is not None:
            axis = 1 if known else -1
            self._length, self._first = shape[axis], known
            self._adjacent = strides is not None and strides[axis] == 1
            return known
        if shape[1] == shape[-1] == self._length:
            # A transpose leaves the channels as near one another in memory as they were.
            return self._first if strides is None else (strides[-1] == 1) != self._adjacent
        return shape[-1] != self._length and (shape[1] == self._length or len(shape) > 3)


@dataclass
class Call:
    """One call of a layer. `role` counts only where it has no `children`."""

    output: Spot
    role: Role
    input: Spot | None = None
    children: list["Call"] = field(default_factory=list)
    sequential: bool = False


@dataclass
class Trace:
    """One forward pass.

    Attributes:
        spots: Every layer's tensor by name, in execution order.
        outputs: What the model returns, by the names that `parts` gives.
        path: For one of those names, the outermost calls that lead to it. The default layers are
            chosen from them.
        idle: The names of layers that were not called.
        masked: Whether the inputs say which tokens are padding.
    """

    spots: dict[str, Spot]
    outputs: dict[str, Spot]
    path: Callable[[str], list[Call]]
    idle: Sequence[str] = ()
    masked: bool = False


def parts(result: Any, is_tensor: Callable[[Any], bool], name: str = "") -> dict[str, Any]:
    """The tensors in a model's result by key or position, which are joined by dots if nested."""
    if is_tensor(result):
        return {name: result}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(result, Mapping):
        items = result.items()
    elif isinstance(result, tuple | list):
        items = zip(getattr(result, "_fields", range(len(result))), result, strict=True)
    elif is_dataclass(result):
        items = vars(result).items()
    elif hasattr(result, "logits"):
        items = [("logits", result.logits)]
    found: dict[str, Any] = {}
    for key, item in items:
        found |= parts(item, is_tensor, f"{name}.{key}" if name else str(key))
    return found


def with_batch_axes(run: Callable[[Any], Trace], inputs: Any) -> Trace:
    """Traces a few copies of one sample, and finds each tensor's batch axis.

    That is the axis whose length follows the number of copies. A second pass settles any doubt.
    """
    size, other_size = PROBE_SIZES
    trace = run(repeat_first(inputs, size))
    spots = [spot for spot in (*trace.spots.values(), *trace.outputs.values()) if spot.full_shape]
    if all(list(_axes(spot, size)) == [0] for spot in spots):
        for spot in spots:
            spot.batch_axis = 0
        return trace
    second = run(repeat_first(inputs, other_size))
    for ours, theirs in ((trace.spots, second.spots), (trace.outputs, second.outputs)):
        for name in ours.keys() & theirs.keys():
            spot, other = ours[name], theirs[name]
            axes = set(_axes(spot, size)) & set(_axes(other, other_size))
            if len(axes) == 1:
                spot.batch_axis = axes.pop()
            elif not axes and ours is trace.spots and len(spot.full_shape) > 1:
                frames, rest = spot.full_shape[0] // size, spot.full_shape[1:]
                if frames > 1 and other.full_shape == (frames * other_size, *rest):
                    spot.batch_axis, spot.frames = 0, frames
    return trace


def _axes(spot: Spot, length: int) -> Iterator[int]:
    return (axis for axis, size in enumerate(spot.full_shape) if size == length)
