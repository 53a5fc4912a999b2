"""Describes one run of an ONNX graph, from the values of all its tensors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layerknn.models.networks.flow import INPUTS, Flow, Origin, channels_after
from layerknn.models.networks.graph import Node, main_path
from layerknn.models.networks.onnx_files import onnx
from layerknn.models.networks.padding import token_mask
from layerknn.models.networks.pooling import reduce_tokens
from layerknn.models.networks.trace import OUTPUT, Call, Channels, Role, Spot, Trace

_RECURRENT = re.compile(r"LSTM|GRU|RNN")
_WEIGHTED = re.compile(r"Gemm|MatMul|Einsum|Attention|Embed|LSTM|GRU|RNN")
_RELAYS = ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_READS_QUANTISED = re.compile(r"^QLinear|^QGemm|^DequantizeLinear")
_KEEPS_SCALE = {*_RELAYS, "MaxPool"} - {"Cast"}
_QUANTISED = (np.int8, np.uint8, np.int32)


def trace(graph: Any, values: dict[str, Any], inputs: Sequence[str], count: int) -> Trace:
    """`values` come from `count` copies of one sample."""
    tables = {weight.name for weight in graph.initializer if len(weight.dims) == 2}
    origins = dict.fromkeys(inputs, INPUTS)
    flow, channels, nodes, spots = Flow(), Channels(), [], {}
    for node in graph.node:
        kind = node.op_type
        if kind in ("DequantizeLinear", "Cast") and node.input[0] in tables:
            tables.update(node.output)
        embeds = kind == "Gather" and node.input[0] in tables
        slides = "Conv" in kind or "Pool" in kind
        role: Role = "relay" if kind in _RELAYS else "finish"
        first = None
        if embeds or slides or _WEIGHTED.search(kind):
            role, first = "step", slides
        given = [(origins[x], _shape(values[x])) for x in node.input if x in origins]
        origin = flow.through(kind, [known for known, _ in given])
        # A branch or a loop reads tensors that are not among its inputs.
        origin = flow.unknown() if kind in ("If", "Loop", "Scan") else origin
        outputs: dict[Any, Spot] = {}
        carried = []
        for name in filter(None, node.output):
            value = values[name]
            origins[name] = replace(origin, channels=_channels(node, _shape(value), given, first))
            spot = spots[name] = _spot(name, value, count, origins[name], channels, first)
            if spot.full_shape:
                # Recurrent nodes have an axis for their directions, which later nodes fold away.
                outputs[name] = replace(spot, batch_axis=None) if _RECURRENT.search(kind) else spot
            elif len(_shape(value)) > 1 and value.dtype in _QUANTISED and count in value.shape:
                carried.append(name)
        reads = () if kind in ("Shape", "Size") else node.input
        nodes.append(Node(role, reads, outputs, origin, carried))
    results = {x.name: replace(spots.get(x.name, Spot("", ())), name=OUTPUT) for x in graph.output}
    for spot in results.values():
        spot.batch_axis = spot.batch_axis if spot.frames == 1 else None
    start = next((name for name in inputs if is_float(values[name])), "mask")
    mask = token_mask({name: values[name] for name in inputs})

    def path(part: str) -> list[Call]:
        calls = main_path(nodes, None if "mask" in start else start, part, results[part].origin)
        return _with_last_tokens(calls, values, values[part], mask)

    # Only the sequences that may be a head's are needed later.
    widths = {spot.full_shape[-1:] for spot in results.values()}
    values = {name: x for name, x in values.items() if name in results or _shape(x)[-1:] in widths}
    return Trace(spots, results, path, masked=mask is not None)


def scales(graph: Any) -> dict[str, tuple[float, float]]:
    """The scale and zero point of each tensor that passes between quantised operators."""
    numbers = {x.name: x for x in graph.initializer if np.prod(x.dims) == 1}
    made = {name: node for node in graph.node for name in node.output}
    found = {}
    for node in reversed(graph.node):
        if _READS_QUANTISED.search(node.op_type):
            # These take a tensor, its scale and its zero point in a row.
            for name, *rest in zip(node.input, node.input[1:], node.input[2:], strict=False):
                if name in made and all(x in numbers for x in rest):
                    scale, zero = (onnx.numpy_helper.to_array(numbers[x]).item() for x in rest)
                    found[name] = (scale, zero)
        elif node.op_type in _KEEPS_SCALE and node.output[0] in found and node.input[0] in made:
            found[node.input[0]] = found[node.output[0]]
    # Where a float tensor stands right beside it, that one serves.
    return {name: x for name, x in found.items() if made[name].op_type != "QuantizeLinear"}


def is_float(value: Any) -> bool:
    """Whether `value` is a floating-point tensor."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _with_last_tokens(calls: list[Call], values: Any, scores: np.ndarray, mask: Any) -> list[Call]:
    """A decoder's head scores every token, and the model keeps the last."""
    for index in reversed(range(1, len(calls))):
        tokens = values.get(calls[index].output.name)
        if tokens is None or tokens.ndim != 3 or tokens.shape[::2] != scores.shape:
            continue
        if np.array_equal(reduce_tokens(np, tokens, mask, last=True), scores):
            head = max((i for i in range(1, index + 1) if calls[i].role == "step"), default=index)
            given = max((i for i in range(head) if calls[i].role != "relay"), default=head)
            for call in calls[given : index + 1]:
                call.output.last_token = len(call.output.shape) == 2
            return calls[: index + 1]
    return calls


def _channels(node: Any, shape: Sequence[int], given: Any, first: bool | None) -> int | None:
    if first is not None:
        return 1 if first else len(shape) - 1
    if node.op_type == "Transpose":
        order = next((list(x.ints) for x in node.attribute if x.name == "perm"), [])
        return next((order.index(x.channels) for x, _ in given if x.channels in order), None)
    return None if node.op_type == "Reshape" else channels_after(node.op_type, shape, given)


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _spot(
    name: str, value: Any, count: int, origin: Origin, channels: Channels, first: bool | None
) -> Spot:
    """The run had `count` copies of one sample, so the batch axis is one that repeats."""
    shape = _shape(value)
    if first is None:
        # The products inside attention would otherwise pass off a head's width as the channels.
        first = False if origin.channels == len(shape) - 1 else origin.channels_first(shape)
    first = channels.come_first(shape, first)
    if not is_float(value) or not value.size:
        return Spot(name, ())
    tolerance = 1e-2 * np.abs(value, where=np.isfinite(value), out=np.zeros_like(value)).max()

    def repeats(array: np.ndarray, axis: int) -> bool:
        return np.allclose(array, array.take([0], axis), 0, tolerance, True)

    spot = Spot(name, shape, first, origin)
    axes = (axis for axis, length in enumerate(shape) if length == count and repeats(value, axis))
    spot.batch_axis = next(axes, None)
    frames, rest = divmod(shape[0], count) if len(shape) > 1 and count > 1 else (0, 0)
    if spot.batch_axis is None and frames > 1 and not rest and origin.follows_inputs:
        by_sample, by_frame = value.reshape(count, -1), value.reshape(frames, count, -1)
        if repeats(by_sample, 0) or repeats(by_frame, 1):
            spot.batch_axis, spot.frames = 0, frames
    return spot
