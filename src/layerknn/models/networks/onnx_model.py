"""Captures an ONNX model with onnxruntime, by adding outputs to a copy of its graph."""

import hashlib
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from layerknn.data.batches import by_name, repeat_first
from layerknn.models.networks import onnx_files, onnx_tracing
from layerknn.models.networks.expected import Expected
from layerknn.models.networks.frameworks import Model
from layerknn.models.networks.onnx_files import onnx, onnxruntime
from layerknn.models.networks.onnx_tracing import is_float
from layerknn.models.networks.padding import padded_right, token_mask
from layerknn.models.networks.pooling import Layer, pooled
from layerknn.models.networks.rounding import ROUNDING
from layerknn.models.networks.trace import OUTPUT, PROBE_SIZES, Trace

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


class OnnxModel(Model):
    """Layers are the graph's tensors, under their names there."""

    framework = "onnx"

    def __init__(self, model: Any) -> None:
        self.native = onnx_files.load(model)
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
        self._scales = onnx_tracing.scales(graph)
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
        values = {**feed, **self._values(self._session(names), names, feed)}
        return onnx_tracing.trace(graph, values, list(feed), count)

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
        floats = [name for name in self._outputs if is_float(values.get(name))]
        return "logits" if "logits" in floats else (floats or self._outputs)[0]

    def _feed(self, inputs: Any) -> dict[str, np.ndarray]:
        feed = by_name(inputs, list(self._types))
        for name, array in feed.items():
            # onnxruntime refuses the rest, which is better than cutting off fractions.
            if is_float(np.empty(0, self._types[name])) or not is_float(array) or "mask" in name:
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
