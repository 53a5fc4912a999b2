"""Captures an ONNX model with onnxruntime, by adding outputs to a copy of its graph."""

import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.capturing.batches import by_name, repeat_first
from layerknn.capturing.expected import Expected
from layerknn.capturing.graph import Node, main_path
from layerknn.capturing.padding import padded_right, token_mask
from layerknn.capturing.pooling import Layer, pooled
from layerknn.capturing.trace import OUTPUT, PROBE_SIZES, Channels, Role, Spot, Trace
from layerknn.errors import ArgumentError, require

onnx = require("onnx", "onnx")
onnxruntime = require("onnxruntime", "onnx")

_RECURRENT = ("LSTM", "GRU", "RNN")
_WEIGHTED = ("Gemm", "MatMul", "MatMulInteger", "Einsum", "Attention", *_RECURRENT)
_RELAYS = ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


class OnnxModel:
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
        self._sessions: dict[tuple[str, ...], Any] = {}
        self._lock = threading.Lock()
        self._digest = ""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own sessions."""
        return type(self), (self.native,)

    def trace(self, inputs: Any) -> Trace:
        count = self._fixed_batch or PROBE_SIZES[0]
        feed = self._feed(repeat_first(inputs, count))
        graph = self.native.graph
        names = [name for node in graph.node for name in node.output if name]
        values = dict(zip(names, self._session(names).run(names, feed), strict=True))
        tables = {weight.name for weight in graph.initializer if len(weight.dims) == 2}
        channels, nodes, spots = Channels(), [], {}
        for node in graph.node:
            embeds = node.op_type == "Gather" and node.input[0] in tables
            slides = "Conv" in node.op_type or "Pool" in node.op_type
            role: Role = "relay" if node.op_type in _RELAYS else "finish"
            first = None
            if embeds or slides or node.op_type in _WEIGHTED:
                role, first = "step", slides
            outputs: dict[Any, Spot] = {}
            for name in filter(None, node.output):
                spot = spots[name] = _spot(name, values[name], count, channels, first)
                # Recurrent nodes have an axis for their directions, which later nodes fold away.
                if spot.full_shape:
                    unfolded = node.op_type in _RECURRENT
                    outputs[name] = replace(spot, batch_axis=None) if unfolded else spot
            nodes.append(Node(role, node.input, outputs))
        scores = self._scores(values)
        spots[OUTPUT] = replace(spots[scores], name=OUTPUT)
        start = next((name for name, array in feed.items() if _is_float(array)), None)
        calls = main_path(nodes, None if start and "mask" in start else start, scores)
        return Trace(calls, spots, masked=token_mask(feed) is not None)

    def run(self, inputs: Any, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
        inner = tuple(layer.name for layer in layers if layer.name != OUTPUT)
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
            rows = np.arange(start, start + size).clip(max=count - 1)
            part = {name: array[rows] for name, array in feed.items()}
            values = dict(zip(names, self._sessions[inner].run(names, part), strict=True))
            values[OUTPUT] = values[self._scores(values)]
            for layer in layers:
                tensor = values[layer.name].astype(np.float32, copy=False)
                parts[layer.name].append(pooled(np, tensor, layer, size, token_mask(part)))
        return {name: np.concatenate(vectors)[:count] for name, vectors in parts.items()}

    def expected(self) -> Expected:
        image = next(iter(self._shapes.values()), Expected.image)
        raw = np.uint8 in self._types.values()
        return Expected(
            self._shapes, True, image=image, pixel_max=255 if raw else 1, takes_bytes=raw
        )

    def place(self, device: str | None, threads: int | None) -> None:
        """ONNX Runtime decides both."""

    def fingerprint(self) -> str:
        if not self._digest:
            digest = hashlib.sha256()
            for node in self.native.graph.node:
                digest.update(node.SerializeToString(deterministic=True))
            for weight in self.native.graph.initializer:
                digest.update(onnx.numpy_helper.to_array(weight).tobytes())
            self._digest = digest.hexdigest()
        return self._digest

    def class_names(self) -> list[str] | None:
        return None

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
        model = model._model_path or model._model_bytes  # noqa: SLF001 (a session offers no other way)
    try:
        if isinstance(model, str | os.PathLike):
            proto = onnx.load(Path(model).expanduser(), format="protobuf")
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


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _spot(name: str, value: Any, count: int, channels: Channels, first: bool | None) -> Spot:
    """The probe holds `count` copies of one sample, so the batch axis is one that repeats."""
    if not _is_float(value) or not value.size:
        return Spot(name, ())
    tolerance = 1e-2 * np.abs(value, where=np.isfinite(value), out=np.zeros_like(value)).max()
    repeating = (
        axis
        for axis, length in enumerate(value.shape)
        if length == count and np.allclose(value, value.take([0], axis), 0, tolerance, True)
    )
    return Spot(
        name, value.shape, channels.come_first(value.shape, first), False, next(repeating, None)
    )
