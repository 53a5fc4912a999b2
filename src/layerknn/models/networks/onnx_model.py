"""Captures an ONNX model with onnxruntime, by adding outputs to a copy of its graph.

Any floating-point tensor outside loops and branches can be a layer, also in a graph that was
quantised dynamically or statically. The limit of 2 GB with the weights is protobuf's.
"""

import hashlib
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, require
from layerknn.data.batches import by_name, repeat_first
from layerknn.models.networks.frameworks import Expected, Model
from layerknn.models.networks.padding import padded_right, token_mask
from layerknn.models.networks.pooling import ROUNDING, Layer, pooled, reduce_tokens
from layerknn.models.networks.trace import (
    INPUTS,
    OUTPUT,
    PROBE_SIZES,
    Channels,
    Flow,
    LayerCall,
    Lineage,
    Node,
    Role,
    Spot,
    TracedPass,
    channels_after,
    main_path,
)

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
onnx = require("onnx", "onnx")
onnxruntime = require("onnxruntime", "onnx")
_RECURRENT = re.compile(r"LSTM|GRU|RNN")
_WEIGHTED = re.compile(r"Gemm|MatMul|Einsum|Attention|Embed|LSTM|GRU|RNN")
_RELAYS = ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_READS_QUANTISED = re.compile(r"^QLinear|^QGemm|^DequantizeLinear")
_KEEPS_SCALE = {*_RELAYS, "MaxPool"} - {"Cast"}
_QUANTISED = (np.int8, np.uint8, np.int32)


class OnnxModel(Model):
    """Layers are the graph's tensors, under their names there."""

    framework = "onnx"

    def __init__(self, model: Any) -> None:
        self.native = _load(model)
        graph = self.native.graph
        weights = {weight.name for weight in graph.initializer}
        inputs = {x.name: x.type.tensor_type for x in graph.input if x.name not in weights}
        shapes = {n: [max(d.dim_value, 0) or None for d in x.shape.dim] for n, x in inputs.items()}
        self._shapes = {name: tuple(shape[1:]) for name, shape in shapes.items()}
        self._fixed_batch = next((shape[0] for shape in shapes.values() if shape), None)
        self._types = {
            n: onnx.helper.tensor_dtype_to_np_dtype(x.elem_type) for n, x in inputs.items()
        }
        self._outputs = [output.name for output in graph.output]
        self._scales = scales(graph)
        self._sessions: dict[tuple[str, ...], Any] = {}
        self._lock = threading.Lock()
        self._digest = ""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own sessions."""
        return type(self), (self.native,)

    def trace(self, inputs: Any) -> TracedPass:
        count = self._fixed_batch or PROBE_SIZES[0]
        feed = self._feed(repeat_first(inputs, count))
        graph = self.native.graph
        names = [name for node in graph.node for name in node.output if name]
        values = {**feed, **self._values(self._session(names), names, feed)}
        return _trace(graph, values, list(feed), count)

    def run(self, inputs: Any, layers: Sequence[Layer], mask: Any = None) -> dict[str, np.ndarray]:
        inner = tuple(x.name for x in layers if x.name != OUTPUT and x.part is None)
        with self._lock:
            if inner not in self._sessions:
                self._sessions[inner] = self._session(inner)
        names = list(dict.fromkeys([*inner, *self._outputs]))
        feed = self._feed(inputs)
        count = len(next(iter(feed.values())))
        size = self._fixed_batch or count
        parts: dict[str, list[np.ndarray]] = {layer.name: [] for layer in layers}
        for start in range(0, count, size):
            # A fixed batch is filled up with copies of the last sample.
            rows = np.minimum(np.arange(start, start + size), count - 1)
            part = {name: array[rows] for name, array in feed.items()}
            values = self._values(self._sessions[inner], names, part)
            values[OUTPUT] = values[self._scores(values)]
            real = token_mask(part) if mask is None else mask[rows]
            for layer in layers:
                tensor = values[layer.part or layer.name].astype(np.float32, copy=False)
                parts[layer.name].append(pooled(np, tensor, layer, size, real))
        return {name: np.concatenate(vectors)[:count] for name, vectors in parts.items()}

    def mask(self, inputs: Any) -> np.ndarray | None:
        return token_mask(by_name(inputs, list(self._types)))

    def rounding(self) -> float:
        if any(x.data_type == onnx.TensorProto.FLOAT16 for x in self.native.graph.initializer):
            return ROUNDING["float16"]
        on_gpu = _PROVIDERS[0] in onnxruntime.get_available_providers()
        return ROUNDING["accelerator" if on_gpu else "float32"]

    def quantised(self) -> bool:
        return any("Quantize" in node.op_type for node in self.native.graph.node)

    def expected(self) -> Expected:
        image = next(iter(self._shapes.values()), Expected.image)
        raw = np.uint8 in self._types.values()
        return Expected(
            self._shapes, True, image=image, pixel_max=255 if raw else 1, takes_bytes=raw
        )

    def fingerprint(self) -> str:
        if not self._digest:
            digest = hashlib.sha256()
            for node in self.native.graph.node:
                digest.update(node.SerializeToString(deterministic=True))
            for weight in self.native.graph.initializer:
                digest.update(onnx.numpy_helper.to_array(weight).tobytes())
            self._digest = digest.hexdigest()
        return self._digest

    def _values(self, session: Any, names: list[str], feed: Any) -> dict[str, Any]:
        """The tensors `names`. Quantised ones become the real numbers that they stand for."""
        values = dict(zip(names, session.run(names, feed), strict=True))
        for name in self._scales.keys() & values.keys():
            scale, zero = self._scales[name]
            values[name] = (values[name].astype(np.float32) - zero) * scale
        return values

    def _scores(self, values: dict[str, Any]) -> str:
        """The name of the output `logits`, or else of the first floating-point output."""
        floats = [name for name in self._outputs if _is_float(values.get(name))]
        return "logits" if "logits" in floats else (floats or self._outputs)[0]

    def _feed(self, inputs: Any) -> dict[str, np.ndarray]:
        feed = by_name(inputs, list(self._types))
        for name, array in feed.items():
            # onnxruntime refuses the rest, which is better than cutting off fractions.
            if _is_float(np.empty(0, self._types[name])) or not _is_float(array) or "mask" in name:
                feed[name] = array.astype(self._types[name], copy=False)
        if {"input_ids", "attention_mask"} <= set(feed):
            return padded_right(np, feed, token_mask(feed))
        return feed

    def _session(self, names: Iterable[str]) -> Any:
        exposed = onnx.ModelProto()
        exposed.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in names if name not in self._outputs
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Idle threads would keep spinning while the search needs their cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [p for p in _PROVIDERS if p in onnxruntime.get_available_providers()]
        # Joined protobuf messages read as one, with their lists joined.
        content = self.native.SerializeToString() + exposed.SerializeToString()
        return onnxruntime.InferenceSession(content, options, providers)


def _load(model: Any) -> Any:
    """A model of our own, from a path, a `ModelProto` or an `InferenceSession`."""
    if isinstance(model, onnxruntime.InferenceSession):
        model = model._model_path or model._model_bytes
    try:
        if isinstance(model, str | os.PathLike):
            path = Path(model).expanduser()
            proto = onnx.load(path, format="protobuf", load_external_data=False)
            for tensor in filter(
                onnx.external_data_helper.uses_external_data, _stored_tensors(proto)
            ):
                _fill(tensor, path)
        else:
            content = model if isinstance(model, bytes) else model.SerializeToString()
            proto = onnx.load_from_string(content)
        if not proto.graph.node or proto.ByteSize() >= onnx.checker.MAXIMUM_PROTOBUF:
            raise ValueError("it is empty or too large")
    except Exception as error:
        raise ArgumentError(
            f"Cannot read {model!r:.200} as an ONNX model: {error}. Pass an .onnx file of under "
            "2 GB with any data file beside it, or a loaded torch or Keras model."
        ) from error
    return proto


def _fill(tensor: Any, model: Path) -> None:
    """Reads a tensor's values. onnx itself refuses links, which are what model caches hold."""
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    location = Path(place.location)
    if location.anchor or ".." in location.parts:
        raise ValueError(f"its data file {location} is outside its folder")
    files = (folder / location for folder in (model.parent, model.resolve().parent))
    if (file := next((file for file in files if file.is_file()), None)) is None:
        raise ValueError(f"its data file {location} is missing")
    start = place.offset or 0
    left = file.stat().st_size - start
    length = left if place.length is None else place.length
    if not 0 <= length <= left:
        raise ValueError(f"its data file {location} is cut short")
    with file.open("rb") as stream:
        stream.seek(start)
        tensor.raw_data = stream.read(length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _stored_tensors(message: Any) -> Iterator[Any]:
    """The tensors anywhere in a model: weights, constants, and those of branches and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _stored_tensors(item)


def _trace(graph: Any, values: dict[str, Any], inputs: Sequence[str], count: int) -> TracedPass:
    """`values` come from `count` copies of one sample."""
    tables = {weight.name for weight in graph.initializer if len(weight.dims) == 2}
    lineages = dict.fromkeys(inputs, INPUTS)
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
        given = [(lineages[x], _shape(values[x])) for x in node.input if x in lineages]
        lineage = flow.through(kind, [known for known, _ in given])
        # A branch or a loop reads tensors that are not among its inputs.
        lineage = flow.unknown() if kind in ("If", "Loop", "Scan") else lineage
        outputs: dict[Any, Spot] = {}
        carried = []
        for name in filter(None, node.output):
            value = values[name]
            lineages[name] = replace(lineage, channels=_channels(node, _shape(value), given, first))
            spot = spots[name] = _spot(name, value, count, lineages[name], channels, first)
            if spot.full_shape:
                # Recurrent nodes have an axis for their directions, which later nodes fold away.
                outputs[name] = replace(spot, batch_axis=None) if _RECURRENT.search(kind) else spot
            elif len(_shape(value)) > 1 and value.dtype in _QUANTISED and count in value.shape:
                carried.append(name)
        reads = () if kind in ("Shape", "Size") else node.input
        nodes.append(Node(role, reads, outputs, lineage, carried))
    results = {x.name: replace(spots.get(x.name, Spot("", ())), name=OUTPUT) for x in graph.output}
    for spot in results.values():
        spot.batch_axis = spot.batch_axis if spot.frames == 1 else None
    start = next((name for name in inputs if _is_float(values[name])), "mask")
    mask = token_mask({name: values[name] for name in inputs})

    def path(part: str) -> list[LayerCall]:
        calls = main_path(nodes, None if "mask" in start else start, part, results[part].lineage)
        return _with_last_tokens(calls, values, values[part], mask)

    # Only the sequences that may be a head's are needed later.
    widths = {spot.full_shape[-1:] for spot in results.values()}
    values = {name: x for name, x in values.items() if name in results or _shape(x)[-1:] in widths}
    return TracedPass(spots, results, path, masked=mask is not None)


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


def _is_float(value: Any) -> bool:
    """Whether `value` is a floating-point tensor."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _with_last_tokens(
    calls: list[LayerCall], values: Any, scores: np.ndarray, mask: Any
) -> list[LayerCall]:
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
    name: str, value: Any, count: int, lineage: Lineage, channels: Channels, first: bool | None
) -> Spot:
    """The run had `count` copies of one sample, so the batch axis is one that repeats."""
    shape = _shape(value)
    if first is None:
        # The products inside attention would otherwise pass off a head's width as the channels.
        first = False if lineage.channels == len(shape) - 1 else lineage.channels_first(shape)
    first = channels.come_first(shape, first)
    if not _is_float(value) or not value.size:
        return Spot(name, ())
    tolerance = 1e-2 * np.abs(value, where=np.isfinite(value), out=np.zeros_like(value)).max()

    def repeats(array: np.ndarray, axis: int) -> bool:
        return np.allclose(array, array.take([0], axis), 0, tolerance, True)

    spot = Spot(name, shape, first, lineage)
    axes = (axis for axis, length in enumerate(shape) if length == count and repeats(value, axis))
    spot.batch_axis = next(axes, None)
    frames, rest = divmod(shape[0], count) if len(shape) > 1 and count > 1 else (0, 0)
    if spot.batch_axis is None and frames > 1 and not rest and lineage.follows_inputs:
        by_sample, by_frame = value.reshape(count, -1), value.reshape(frames, count, -1)
        if repeats(by_sample, 0) or repeats(by_frame, 1):
            spot.batch_axis, spot.frames = 0, frames
    return spot
