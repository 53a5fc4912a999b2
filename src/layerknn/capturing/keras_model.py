"""Captures a Keras 3 model, on any back end, by watching its layers during an eager call."""

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import keras
import numpy as np

from layerknn import checks
from layerknn.capturing.batches import arrays_of, by_name, map_inputs, without_originals
from layerknn.capturing.expected import Expected
from layerknn.capturing.graph import Node, main_path
from layerknn.capturing.padding import token_mask
from layerknn.capturing.pooling import Layer, pooled
from layerknn.capturing.shared import shared
from layerknn.capturing.trace import OUTPUT, Spot, Trace, probe, role_of

# Gets the name, the layer, its arguments and its output.
Observer = Callable[[str, Any, Any, Any], None]
_observer: ContextVar[Callable[[Any, Any, Any], None] | None] = ContextVar("observer", default=None)


class KerasModel:
    """Layers go by their names. Those of a nested model are `model/layer`."""

    framework = "keras"

    def __init__(self, model: Any) -> None:
        self.native = model
        self._digest = ""
        inputs = getattr(model, "input", None)
        self._takes_mapping = isinstance(inputs, dict)
        if not isinstance(inputs, dict):
            inputs = {x.name: x for x in getattr(model, "inputs", None) or ()}
        self._shapes = {name: tuple(x.shape[1:]) for name, x in inputs.items()}

    def trace(self, inputs: Any) -> Trace:
        passes: list[_Tracer] = []

        def once(copies: Any) -> Trace:
            tracer = _Tracer(self._mask(copies) is not None)
            passes.append(tracer)
            self._call(copies, tracer.see)
            idle = [name for name in _layers(self.native) if name not in tracer.spots]
            return Trace([], tracer.spots, idle, tracer.masked)

        trace = probe(once, inputs)
        *nodes, last = passes[0].nodes
        start = next((node.inputs[0] for node in nodes if node.inputs), None)
        trace.calls = main_path(nodes, start, next(iter(last.outputs), None))
        return trace

    def run(self, inputs: Any, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
        wanted = {layer.name: layer for layer in layers}
        count, mask = len(arrays_of(inputs)[0]), self._mask(inputs)
        found = {}

        def keep(name: str, layer: Any, given: Any, output: Any) -> None:
            nonlocal mask
            if mask is None and _makes_mask(layer):
                mask = keras.ops.convert_to_numpy(layer.compute_mask(given[0]))
            if name in wanted and (tensor := _main_tensor(output)) is not None:
                values = keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32"))
                found[name] = np.array(pooled(np, values, wanted[name], count, mask), order="C")

        self._call(inputs, keep)
        return found

    def fingerprint(self) -> str:
        if not self._digest:
            digest = hashlib.sha256()
            for weight in self.native.weights:
                digest.update(keras.ops.convert_to_numpy(weight).tobytes())
            self._digest = digest.hexdigest()
        return self._digest

    def class_names(self) -> list[str] | None:
        return None

    def expected(self) -> Expected:
        image = next(iter(self._shapes.values()), Expected.image)
        white = 255 if _rescales(self.native) else 1
        return Expected(self._shapes, True, image=image, channels_first=False, pixel_max=white)

    def place(self, device: str | None, threads: int | None) -> None:
        """Its back end decides both."""

    def _named(self, inputs: Any) -> Any:
        """NumPy inputs, in a dictionary if their names are known."""
        if self._shapes:
            return by_name(inputs, list(self._shapes))
        inputs = without_originals(inputs, ()) if isinstance(inputs, dict) else inputs
        return map_inputs(lambda array: checks.as_array(array, "the inputs"), inputs)

    def _mask(self, inputs: Any) -> Any:
        named = self._named(inputs)
        return token_mask(named) if isinstance(named, dict) else None

    def _call(self, inputs: Any, see: Observer) -> None:
        given = self._named(inputs)
        arrays = arrays_of(given)
        if not self._takes_mapping and (len(arrays) == 1 or self._shapes):
            given = arrays[0] if len(arrays) == 1 else arrays
        if not self.native.built:
            # Building calls the layers on symbolic tensors, which must not be taken for data.
            self.native(given, training=False)
        layers = _layers(self.native)
        names = {id(layer): name for name, layer in reversed(layers.items())}
        calls: Counter[str] = Counter()

        def observe(layer: Any, arguments: Any, output: Any) -> None:
            if name := names.get(id(layer)):
                calls[name] += 1
                see(name if calls[name] == 1 else f"{name}#{calls[name]}", layer, arguments, output)

        token = _observer.set(observe)
        try:
            with ExitStack() as stack:
                for layer in layers.values():
                    stack.enter_context(shared(id(layer), partial(_watched, layer)))
                if keras.backend.backend() == "torch":
                    stack.enter_context(sys.modules["torch"].no_grad())
                see(OUTPUT, self.native, (), self.native(given, training=False))
        finally:
            _observer.reset(token)


class _Tracer:
    """Builds the graph of calls from which tensor objects go in and out of the layers."""

    def __init__(self, masked: bool) -> None:
        self.masked = masked
        self.spots: dict[str, Spot] = {}
        self.nodes: list[Node] = []
        self.channels_first = False
        # An object's id is unique only while it lives.
        self.alive: list[Any] = []

    def see(self, name: str, layer: Any, given: Any, output: Any) -> None:
        self.masked |= _makes_mask(layer)
        if hasattr(layer, "data_format"):
            self.channels_first = layer.data_format == "channels_first"
        tensor = _main_tensor(output)
        shape = () if tensor is None else tuple(tensor.shape)
        spot = self.spots[name] = Spot(name, shape, self.channels_first)
        if name == OUTPUT or not isinstance(layer, keras.Model):
            inputs = [x for x in keras.tree.flatten(given) if keras.ops.is_tensor(x)]
            self.alive += [*inputs, tensor]
            role = role_of(type(layer).__name__, (len(weight.shape) for weight in layer.weights))
            outputs: dict[Any, Spot] = {id(tensor): spot} if shape else {}
            self.nodes.append(Node(role, [id(x) for x in inputs], outputs))


def _layers(model: Any, prefix: str = "") -> dict[str, Any]:
    found = {}
    for layer in model.layers:
        found[prefix + layer.name] = layer
        if isinstance(layer, keras.Model):
            found.update(_layers(layer, f"{prefix}{layer.name}/"))
    return found


@contextmanager
def _watched(layer: Any) -> Iterator[None]:
    """Makes `layer` report to the calling thread's observer, if it has one."""
    method = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
    own, call = vars(layer).get(method), getattr(layer, method)

    @wraps(call)
    def reporting(*positional: Any, **named: Any) -> Any:
        output = call(*positional, **named)
        if observe := _observer.get():
            observe(layer, (*positional, named), output)
        return output

    vars(layer)[method] = reporting
    try:
        yield
    finally:
        del vars(layer)[method]
        if own is not None:
            vars(layer)[method] = own


def _makes_mask(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Masking) or bool(getattr(layer, "mask_zero", False))


def _main_tensor(output: Any) -> Any:
    """The entry `logits` if there is one, and else the first floating-point tensor."""
    if isinstance(output, dict):
        output = output.get("logits", list(output.values()))
    tensors = filter(keras.ops.is_tensor, keras.tree.flatten(output))
    return next((x for x in tensors if keras.backend.is_float_dtype(x.dtype)), None)


def _rescales(layer: Any) -> bool:
    inner = getattr(layer, "layers", ())
    return type(layer).__name__ == "Rescaling" or any(map(_rescales, inner))
