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

from layerknn.core import checks, samples
from layerknn.core.process import shared
from layerknn.data.batches import arrays_of, by_name, without_originals
from layerknn.models.networks.frameworks import Expected, Model
from layerknn.models.networks.padding import token_mask
from layerknn.models.networks.pooling import ROUNDING, Layer, pooled
from layerknn.models.networks.trace import (
    INPUT,
    OUTPUT,
    Flow,
    LayerCall,
    Lineage,
    Node,
    Spot,
    TracedPass,
    main_path,
    parts,
    role_of,
    with_batch_axes,
)

# Gets the name, the layer, its arguments and its output.
Observer = Callable[[str, Any, Any, Any], None]
_observer: ContextVar[Callable[[Any, Any, Any], None] | None] = ContextVar("observer", default=None)


class KerasModel(Model):
    """Layers go by their names. Those of a nested model are `model/layer`."""

    framework = "keras"

    def __init__(self, model: Any) -> None:
        self.native = model
        self._digest: tuple[Any, str] = (None, "")
        inputs = getattr(model, "input", None)
        self._takes_mapping = isinstance(inputs, dict)
        if not isinstance(inputs, dict):
            inputs = {x.name: x for x in getattr(model, "inputs", None) or ()}
        self._shapes = {name: tuple(x.shape[1:]) for name, x in inputs.items()}

    def trace(self, inputs: Any) -> TracedPass:
        def once(copies: Any) -> TracedPass:
            tracer = _KerasTracer(self._given_mask(copies) is not None)
            result = self._call(copies, tracer.see)
            return tracer.finish(result, list(_layers(self.native)))

        return with_batch_axes(once, inputs)

    def run(self, inputs: Any, layers: Sequence[Layer], mask: Any = None) -> dict[str, np.ndarray]:
        wanted = {layer.name: layer for layer in layers}
        count = len(arrays_of(inputs)[0])
        mask = self._given_mask(inputs) if mask is None else mask
        found = {}

        def keep(name: str, value: Any) -> None:
            if name in wanted and (tensor := _main_tensor(value)) is not None:
                values = keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32"))
                found[name] = np.array(pooled(np, values, wanted[name], count, mask), order="C")

        def see(name: str, layer: Any, given: Any, output: Any) -> None:
            nonlocal mask
            mask = _mask_made(layer, given) if mask is None else mask
            keep(name + INPUT, given)
            keep(name, output)

        result = self._call(inputs, see)
        for layer in layers:
            if layer.part is not None:
                keep(layer.name, parts(result, keras.ops.is_tensor).get(layer.part))
            elif layer.name == OUTPUT:
                keep(OUTPUT, result)
        return found

    def mask(self, inputs: Any) -> np.ndarray | None:
        masks = [self._given_mask(inputs)]
        if masks[0] is None and any(map(_makes_mask, _layers(self.native).values())):
            self._call(inputs, lambda _, layer, given, __: masks.append(_mask_made(layer, given)))
        return next((mask for mask in masks if mask is not None), None)

    def fingerprint(self) -> str:
        # Training or loading changes the head's weights too, so they say when to look at all.
        weights = self.native.weights
        head = [keras.ops.convert_to_numpy(weight).tobytes() for weight in weights[-2:]]
        if head != self._digest[0]:
            digest = hashlib.sha256()
            for weight in weights:
                digest.update(keras.ops.convert_to_numpy(weight).tobytes())
            self._digest = (head, digest.hexdigest())
        return self._digest[1]

    def rounding(self) -> float:
        layers = [self.native, *_layers(self.native).values()]
        on_cpu = all("cpu" in str(_device(weight)).lower() for weight in self.native.weights[:1])
        least = ROUNDING["float32" if on_cpu else "accelerator"]
        return max(least, *(ROUNDING.get(layer.compute_dtype, 0) for layer in layers))

    def quantised(self) -> bool:
        return any(layer.quantization_mode for layer in _layers(self.native).values())

    def expected(self) -> Expected:
        image = next(iter(self._shapes.values()), Expected.image)
        white = 255 if _takes_bytes_range(self.native) else 1
        return Expected(self._shapes, True, image=image, channels_first=False, pixel_max=white)

    def _named(self, inputs: Any) -> Any:
        """NumPy inputs, in a dictionary if their names are known."""
        if self._shapes:
            return by_name(inputs, list(self._shapes))
        inputs = without_originals(inputs, ()) if isinstance(inputs, dict) else inputs
        return samples.each(lambda array: checks.as_array(array, "the inputs"), inputs)

    def _given_mask(self, inputs: Any) -> Any:
        named = self._named(inputs)
        return token_mask(named) if isinstance(named, dict) else None

    def _call(self, inputs: Any, see: Observer) -> Any:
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
                return self.native(given, training=False)
        finally:
            _observer.reset(token)


class _KerasTracer:
    """Builds the graph of calls from which tensor objects go in and out of the layers."""

    def __init__(self, masked: bool) -> None:
        self.masked = masked
        self.spots: dict[str, Spot] = {}
        self.nodes: list[Node] = []
        self.channels_first = False
        self.flow = Flow()
        self.unread: list[int] = []
        # An object's id is unique only while it lives, so the tensor is kept too.
        self.lineages: dict[int, tuple[Lineage, Any]] = {}

    def see(self, name: str, layer: Any, given: Any, output: Any) -> None:
        self.masked |= _makes_mask(layer)
        inputs, is_model = _tensors(given), isinstance(layer, keras.Model)
        reads = [] if is_model else self._reads(inputs)
        before = self.spots[name + INPUT] = self._spot(name + INPUT, _main_tensor(given))
        if hasattr(layer, "data_format"):
            self.channels_first = layer.data_format == "channels_first"
        tensor, kind = _main_tensor(output), type(layer).__name__
        if is_model:
            self.spots[name] = self._spot(name, tensor)
            return
        lineage = self.flow.through(kind, [self._lineage(x) for x in inputs])
        activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
        if activation != "linear":
            lineage = self.flow.through(activation, [lineage])
        self.lineages.update({id(x): (lineage, x) for x in _tensors(output)})
        spot = self.spots[name] = self._spot(name, tensor)
        role = role_of(kind, (len(weight.shape) for weight in layer.weights))
        outputs: dict[Any, Spot] = {id(tensor): spot} if spot.full_shape else {}
        hidden = before if len(reads) > len(inputs) else None
        self.nodes.append(Node(role, reads, outputs, lineage, given=hidden))
        self.unread += outputs

    def finish(self, result: Any, names: Sequence[str]) -> TracedPass:
        tensors = parts(result, keras.ops.is_tensor)
        self.nodes.append(Node("relay", self._reads(list(tensors.values())), {}, Lineage()))
        outputs = {part: self._spot(OUTPUT, _main_tensor(x)) for part, x in tensors.items()}
        start = next((node.inputs[0] for node in self.nodes if node.inputs), None)

        def path(part: str) -> list[LayerCall]:
            return main_path(self.nodes, start, id(tensors[part]), outputs[part].lineage)

        idle = [name for name in names if name not in self.spots]
        return TracedPass(self.spots, outputs, path, idle, self.masked)

    def _reads(self, tensors: list[Any]) -> list[int]:
        """Their keys. What a function has made stands for the outputs that no layer has read."""
        keys = [id(tensor) for tensor in tensors]
        self.unread = [key for key in self.unread if key not in keys]
        if all(key in self.lineages for key in keys):
            return keys
        keys, self.unread = keys + self.unread, []
        return keys

    def _lineage(self, tensor: Any) -> Lineage:
        """Functions between the layers are out of sight."""
        return self.lineages.setdefault(id(tensor), (self.flow.unknown(), tensor))[0]

    def _spot(self, name: str, tensor: Any) -> Spot:
        if tensor is None:
            return Spot(name, ())
        return Spot(name, tuple(tensor.shape), self.channels_first, self._lineage(tensor))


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


def _mask_made(layer: Any, given: Any) -> np.ndarray | None:
    return keras.ops.convert_to_numpy(layer.compute_mask(given[0])) if _makes_mask(layer) else None


def _device(weight: Any) -> Any:
    return getattr(weight.value, "device", "cpu")


def _tensors(value: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(value) if keras.ops.is_tensor(x)]


def _main_tensor(output: Any) -> Any:
    """The entry `logits` if there is one, and else the first floating-point tensor."""
    if isinstance(output, dict):
        output = output.get("logits", list(output.values()))
    return next((x for x in _tensors(output) if keras.backend.is_float_dtype(x.dtype)), None)


def _takes_bytes_range(model: Any) -> bool:
    """Whether the layers before the first step are made for pixels from 0 to 255."""
    for layer in _layers(model).values():
        if isinstance(layer, keras.layers.Rescaling):
            return bool(np.max(np.abs(layer.scale)) < 0.1)
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            mean, variance = (keras.ops.convert_to_numpy(x) for x in (layer.mean, layer.variance))
            return bool(np.max(np.abs(mean) + np.sqrt(variance)) > 10)
        ranks = (len(weight.shape) for weight in layer.weights)
        if not isinstance(layer, keras.Model) and max(ranks, default=0) > 1:
            break
    return False
