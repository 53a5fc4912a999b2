"""What a framework tells about one forward pass: its calls, their tensors and their lineage."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from math import prod
from typing import Any, Literal

from layerknn.data.batches import repeat_first

INPUT = ":input"
OUTPUT = ":output"
PROBE_SIZES = (5, 2)
# What a tensor's values last went through. Scores end in one of the first three.
Ending = Literal["weights", "softmax", "sigmoid", "activation"]
_ENDINGS: dict[Ending, str] = {
    "softmax": "softmax",
    "sigmoid": "^sigmoid",
    "weights": "linear|dense|matmul|gemm|^(add|b)?mm$|einsum|conv(?!ert)|cdist|cosine",
    "activation": "elu|silu|swish|mish|tanh|norm|lstm|gru|rnn|embedding|attention",
}
_QUANTISING = re.compile(r"^qlinear|quantizelinear")
# A step computes new features or pools them. A finish, such as an activation or a normalisation,
# completes the step before it. A relay, such as dropout or a reshape, passes values on.
Role = Literal["step", "finish", "relay"]
_STEP = re.compile(r"Pool|Linear|Conv|LSTM|GRU|^Embedding(Bag)?$")
_RELAY = re.compile(r"Drop|Identity|[fF]latten|Permute|Reshape|View|Rearrange|Transpose|Quantize$")


@dataclass(frozen=True)
class Lineage:
    """Where a tensor comes from.

    Attributes:
        steps: A bit for each operation before it that does more than move or add values. The
            lowest stands for the model's inputs.
        weighted: Those of them that multiply by weights.
        channels: The axis of its channels, if an operation gave that away.
    """

    steps: int = 0
    weighted: int = 0
    ending: Ending | None = None
    channels: int | None = None

    @property
    def follows_inputs(self) -> bool:
        return bool(self.steps & 1)

    def leads_to(self, other: "Lineage") -> bool:
        """Whether `other` is computed from all that this one is."""
        return not self.steps & ~other.steps

    def weights_since(self, earlier: "Lineage") -> int:
        """How many multiplications by weights this one has had, and `earlier` has not."""
        return (self.weighted & ~earlier.weighted).bit_count()

    def channels_first(self, shape: Sequence[int]) -> bool | None:
        """The layout of a tensor whose shape fits both, if it is known."""
        if len(shape) < 3 or shape[1] != shape[-1] or self.channels not in (1, len(shape) - 1):
            return None
        return self.channels == 1


INPUTS = Lineage(steps=1)


class Flow:
    """Numbers the operations of one pass, and follows each tensor by the operations' names."""

    def __init__(self) -> None:
        self._steps, self._weighted = 1, 0

    def unknown(self) -> Lineage:
        """For a tensor that was made out of sight, and so may come from anything before it."""
        return Lineage(self._steps, self._weighted)

    def through(self, operation: str, given: Sequence[Lineage]) -> Lineage:
        """The lineage of an operation's results, without their channels."""
        name = _plain(operation)
        steps = weighted = 0
        for lineage in given:
            steps, weighted = steps | lineage.steps, weighted | lineage.weighted
        ending = next((kind for kind, names in _ENDINGS.items() if re.search(names, name)), None)
        if ending or "pool" in name:
            bit = 1 << self._steps.bit_length()
            steps, weighted = steps | bit, weighted | bit * (ending == "weights")
            self._steps, self._weighted = self._steps | bit, self._weighted | weighted
        latest = max(given, key=lambda lineage: lineage.steps, default=Lineage())
        return Lineage(steps, weighted, ending or latest.ending)


def channels_after(
    operation: str, shape: Sequence[int], given: Sequence[tuple[Lineage, Sequence[int]]]
) -> int | None:
    """The channel axis of a result of `shape`, for an operation that does not reorder axes."""
    name = _plain(operation)
    if re.search("conv(?!ert)", name):
        return 1
    if re.search("linear|embedding", name):
        return len(shape) - 1
    for lineage, before in given:
        axis = lineage.channels
        if axis is not None and len(before) == len(shape) > 2 and before[axis] == shape[axis]:
            return axis
    return len(shape) - 1 if re.search("layer_?norm|rms_?norm", name) else None


def _plain(operation: str) -> str:
    return _QUANTISING.sub("", operation.lower())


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
    lineage: Lineage = field(default_factory=Lineage)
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
class LayerCall:
    """One call of a layer. `role` counts only where it has no `children`."""

    output: Spot
    role: Role
    input: Spot | None = None
    children: list["LayerCall"] = field(default_factory=list)
    sequential: bool = False


@dataclass
class TracedPass:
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
    path: Callable[[str], list[LayerCall]]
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


def with_batch_axes(run: Callable[[Any], TracedPass], inputs: Any) -> TracedPass:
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


@dataclass(frozen=True)
class Node:
    """An operation of a model that is a flat graph, with no tree of modules to go by.

    Attributes:
        inputs: The keys of the tensors that it reads.
        outputs: Its float results by key.
        carried: The keys of its results that hold features but cannot be layers, such as the
            integers inside a quantised layer.
        given: Its first input, if that is no node's output but has a name to capture it by.
    """

    role: Role
    inputs: Sequence[Hashable]
    outputs: Mapping[Hashable, Spot]
    lineage: Lineage
    carried: Sequence[Hashable] = ()
    given: Spot | None = None


def main_path(
    nodes: Sequence[Node], start: Hashable, end: Hashable, scores: Lineage
) -> list[LayerCall]:
    """The tensors that everything passes through from the input `start` to the output `end`.

    The nodes between two of them, such as a residual block, count as one call. Masks and position
    tables go around every block, so only features count: tensors that come from `start` or from a
    step with a batch axis. Other heads, which do not lead to the `scores`, are left out.
    """
    stop = max((i + 1 for i, node in enumerate(nodes) if end in node.outputs), default=None)
    nodes = [node for node in nodes[:stop] if node.lineage.leads_to(scores)]
    last_use = {key: index for index, node in enumerate(nodes) for key in node.inputs}
    last_use[end] = len(nodes)
    live = {start}
    calls = []
    roles: set[Role] = set()
    for index, node in enumerate(nodes):
        per_sample = {key: s for key, s in node.outputs.items() if s.batch_axis is not None}
        begins = node.role == "step" and (per_sample or node.carried)
        if live.isdisjoint(node.inputs) and not begins:
            continue
        given = None if roles else node.given
        roles.add(node.role)
        made = {*node.outputs, *node.carried}
        live = {key for key in live | made if last_use.get(key, index) > index}
        if len(live) == 1 and live <= set(per_sample):
            role: Role = "step" if "step" in roles else "finish" if "finish" in roles else "relay"
            calls.append(LayerCall(per_sample[next(iter(live))], role, given))
            roles.clear()
    return calls
