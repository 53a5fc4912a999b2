"""Captures a `torch.nn.Module`: its vectors, the trace of its calls, and a digest of its state."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from layerknn.core.errors import ArgumentError
from layerknn.data.batches import arrays_of
from layerknn.models.networks.frameworks import Expected, Model
from layerknn.models.networks.pooling import ROUNDING, Layer, pooled, reduce_tokens
from layerknn.models.networks.torch_pass import (
    arguments,
    hooked,
    main_tensor,
    mask_of,
    module_of,
    named_modules,
    output_tensors,
    unwrapped,
    with_shape,
)
from layerknn.models.networks.trace import (
    INPUT,
    INPUTS,
    OUTPUT,
    Channels,
    Flow,
    LayerCall,
    Lineage,
    Spot,
    TracedPass,
    channels_after,
    role_of,
    with_batch_axes,
)

_PLAIN = frozenset({bool, int, float, str, type(None)})
# The hooks and the training mode, which capture itself changes, and what the digest covers.
_EVERY_MODULES = frozenset(vars(nn.Module()))
_DEPTH, _MOST_ITEMS = 3, 256
_CHANNELS_FIRST = re.compile(r"Conv\w*\dd|Pool\dd|BatchNorm|GroupNorm|InstanceNorm")
_CHANNELS_LAST = re.compile(r"Linear|Embedding$|LSTM|GRU|RNN|MultiheadAttention|Conv1D")
_REORDERS = re.compile(r"permute|transpose|move(dim|axis)|swap|flatten|view|reshape|__get__")


class TorchModel(Model):
    """Runs the model in evaluation mode, without gradients, on the device of its weights."""

    framework = "torch"

    def __init__(self, model: nn.Module) -> None:
        self.native = unwrapped(model)
        self._digest = Digest(self.native)
        exported = hasattr(self.native, "range_constraints")
        if exported or isinstance(self.native, torch.jit.ScriptModule):
            raise ArgumentError(
                "A TorchScript or torch.export model hides its layers, because it does not run "
                "hooks. Pass the torch.nn.Module that it was made from, or export that to ONNX."
            )

    def trace(self, inputs: Any) -> TracedPass:
        return with_batch_axes(partial(_trace_once, self.native), inputs)

    def run(self, inputs: Any, layers: Sequence[Layer], mask: Any = None) -> dict[str, np.ndarray]:
        modules = named_modules(self.native)
        given = arguments(self.native, modules.values(), inputs)
        count = len(arrays_of(inputs)[0])
        wanted = {layer.name: layer for layer in layers}
        real = given.mask if mask is None else torch.from_numpy(mask)
        found = {}

        def keep(name: str, value: Any) -> None:
            if name in wanted:
                tensor, mask = main_tensor(value, real)
                if tensor is not None:
                    # The copy is ours: the model may overwrite its tensor in place.
                    found[name] = pooled(torch, tensor.float(), wanted[name], count, mask).clone(
                        memory_format=torch.contiguous_format
                    )

        owners = {module_of(name) for name in wanted}
        with hooked(self.native, modules, owners, keep):
            result = self.native(*given.positional, **given.named)
        for layer in layers:
            if layer.part is not None:
                keep(layer.name, output_tensors(result).get(layer.part))
            elif layer.name == OUTPUT:
                keep(OUTPUT, with_shape(result, layer.shape))
        return {name: vectors.cpu().numpy() for name, vectors in found.items()}

    def mask(self, inputs: Any) -> np.ndarray | None:
        mask = mask_of(self.native, list(self.native.modules()), inputs)
        return None if mask is None else mask.cpu().numpy()

    def fingerprint(self) -> str:
        return self._digest()

    def cpu_threads(self) -> int:
        # Offloaded weights are not on the CPU, and every pass would fetch them.
        on_cpu = all(weight.is_cpu for weight in self.native.parameters())
        return torch.get_num_threads() if on_cpu else 0

    def settings(self) -> Any:
        return _settings(self.native)

    def rounding(self) -> float:
        weights = self.native.parameters()
        kinds = {(str(w.dtype).removeprefix("torch."), w.device.type) for w in weights}
        levels = [ROUNDING.get(dtype, 0) for dtype, _ in kinds]
        levels += [ROUNDING["accelerator"] for _, device in kinds if device not in ("cpu", "meta")]
        return max([ROUNDING["float32"], *levels])

    def quantised(self) -> bool:
        return any(
            weight.is_quantized or (weight.dtype in (torch.int8, torch.uint8) and weight.ndim == 2)
            for _, weight in _weights(self.native)
        ) or any("quantized" in type(module).__module__ for module in self.native.modules())

    def task(self) -> str | None:
        return getattr(getattr(self.native, "config", None), "problem_type", None)

    def class_names(self) -> list[str] | None:
        names = getattr(getattr(self.native, "config", None), "id2label", None)
        if names and any(name != f"LABEL_{index}" for index, name in names.items()):
            return [str(names[index]) for index in sorted(names, key=int)]
        return (getattr(self.native, "pretrained_cfg", None) or {}).get("label_names")

    def expected(self) -> Expected:
        modules = list(self.native.modules())
        sliding = [m for m in modules if hasattr(m, "kernel_size") and hasattr(m, "in_channels")]
        image: Any = (sliding[0].in_channels if sliding else None, None, None)
        for module in modules:
            if shape := _shape_taken(module):
                tokens = hasattr(module, "num_embeddings")
                return Expected({"inputs": shape}, whole_numbers=tokens, image=image)
        return Expected(image=image)

    def place(self, device: str | None, threads: int | None) -> None:
        if threads:
            torch.set_num_threads(threads)
        if device:
            self.native.to(device)


def _shape_taken(module: Any) -> tuple[int | None, ...]:
    if hasattr(module, "num_embeddings"):
        return (None,)
    if hasattr(module, "in_channels") and hasattr(module, "kernel_size"):
        return (module.in_channels, *[None] * len(module.kernel_size))
    if hasattr(module, "input_size") and hasattr(module, "hidden_size"):
        return (None, module.input_size)
    return (module.in_features,) if hasattr(module, "in_features") else ()


class Digest:
    """A digest of a model's weights, which is cheap to ask for again while they stay."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._known: tuple[Any, str] = (None, "")

    def __call__(self) -> str:
        named = list(_weights(self._model))
        present = [weight for _, weight in named if not weight.is_meta]
        # torch counts the in-place changes of each tensor.
        stored = (w if w.layout == torch.strided else _sparse_values(w) for w in present)
        state: list[Any] = [(w.data_ptr(), 0 if w.is_inference() else _changes(w)) for w in stored]
        # A fused optimiser's step is not counted, but it changes whatever is being trained.
        state += [w.detach().sum().item() for w in [w for w in present if w.requires_grad][-2:]]
        if state != self._known[0]:
            digest = hashlib.sha256()
            for name, weight in named:
                if weight.is_meta and (weight := self._offloaded(name, weight)).is_meta:
                    continue
                values = weight.dequantize() if weight.is_quantized else weight.detach().to_dense()
                digest.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            self._known = (state, digest.hexdigest())
        return self._known[1]

    def _offloaded(self, name: str, placeholder: torch.Tensor) -> torch.Tensor:
        """The values that Accelerate keeps for a weight, in a hook on some module around it."""
        steps = name.split(".")
        for depth in reversed(range(len(steps))):
            hook = getattr(self._model.get_submodule(".".join(steps[:depth])), "_hf_hook", None)
            for each in getattr(hook, "hooks", [hook]):
                if getattr(each, "offload", False):
                    return each.weights_map[".".join(steps[depth:])].to(placeholder.dtype)
        return placeholder


def _weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that the model would save."""
    for name, entry in model.state_dict(keep_vars=True).items():
        # A quantised layer keeps its weights in a tuple.
        for weight in entry if isinstance(entry, tuple) else [entry]:
            if torch.is_tensor(weight):
                yield name, weight


def _settings(model: nn.Module) -> list[Any]:
    """The modules and their attributes, among which is the name of an active adapter."""
    found: list[Any] = []
    seen: set[int] = set()

    def add(value: Any, depth: int) -> None:
        if type(value) in _PLAIN:
            found.append(value)
        elif callable(value):
            found.append(id(value))
        elif torch.is_tensor(value):
            found.append((id(value), 0 if value.is_inference() else _changes(value)))
        elif depth and id(value) not in seen:
            seen.add(id(value))
            items = value if isinstance(value, list | tuple | set | dict) else _attributes(value)
            if len(items) <= _MOST_ITEMS:
                for item in [*items, *items.values()] if isinstance(items, dict) else list(items):
                    add(item, depth - 1)

    for module in model.modules():
        found.append(id(module))
        attributes = vars(module).copy()
        for name in sorted(attributes.keys() - _EVERY_MODULES):
            add(attributes[name], _DEPTH)
        for name in attributes["_non_persistent_buffers_set"]:
            add(attributes["_buffers"].get(name), 0)
    return found


def _attributes(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", ()))


def _changes(weight: torch.Tensor) -> int:
    return weight._version


def _sparse_values(weight: torch.Tensor) -> torch.Tensor:
    return weight.to_sparse_coo()._values()


class Following(TorchFunctionMode):
    """While it is entered, this thread's tensors get a lineage. The pass has `count` samples."""

    def __init__(self, inputs: Any, count: int) -> None:
        super().__init__()
        self._flow, self._count = Flow(), count
        self._lineages: Any = WeakIdKeyDictionary()
        for tensor in _tensors_in(inputs):
            self._lineages[tensor] = INPUTS

    def lineage(self, tensor: torch.Tensor) -> Lineage:
        if tensor in self._lineages:
            return self._lineages[tensor]
        # Weights come from nowhere. Samples may have been through NumPy or a compiled extension.
        has_samples = not isinstance(tensor, nn.Parameter) and self._count in _shape(tensor)
        return self._flow.unknown() if has_samples else Lineage()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if made := list(_tensors_in(args[0] if name == "__setitem__" else result)):
            self._record(name, list(_tensors_in((args, kwargs))), made)
        return result

    def _record(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        lineages = [self.lineage(tensor) for tensor in given]
        lineage = self._flow.through(name, lineages)
        shaped = [(known, _shape(x)) for known, x in zip(lineages, given, strict=True)]
        for tensor in made:
            if given and _REORDERS.search(name):
                channels = _moved(given[0], lineages[0].channels, tensor)
            else:
                channels = channels_after(name, _shape(tensor), shaped)
            self._lineages[tensor] = replace(lineage, channels=channels)
            whole = tensor._base
            if given and tensor is given[0] and whole is not None:  # A part was written in place.
                self._lineages[whole] = self._flow.through("", [self.lineage(whole), lineage])


def _moved(before: torch.Tensor, axis: int | None, after: torch.Tensor) -> int | None:
    """The axis of a view that has the length and the stride of `axis`."""
    if axis is None or not (_shape(before) and _shape(after)):
        return None
    steps = list(zip(after.shape, after.stride(), strict=True))
    wanted = (before.shape[axis], before.stride(axis))
    return steps.index(wanted) if wanted in steps else None


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or tensor.layout != torch.strided else tuple(tensor.shape)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _trace_once(model: nn.Module, inputs: Any) -> TracedPass:
    """The calls and tensors of a pass on `inputs`, as yet without their batch axes."""
    modules = named_modules(model)
    given = arguments(model, modules.values(), inputs)
    following = Following((given.positional, given.named), len(arrays_of(inputs)[0]))
    tracer = _TorchTracer(modules, given.mask, following)
    with hooked(model, modules, modules, tracer.see), following:
        outputs = tracer.finish(model(*given.positional, **given.named))
    calls = tracer.open[0].children
    if not calls and not _is_leaf(model):
        raise ArgumentError(
            "None of the model's layers runs hooks: they are TorchScript, or are not called as "
            "modules. Call them as `layer(x)`, or export the model to ONNX."
        )

    def path(part: str) -> list[LayerCall]:
        scores = outputs[part].lineage
        return list(_leading_to(calls, scores)) if scores.follows_inputs else calls

    idle = [name for name in modules if name and name not in tracer.spots]
    return TracedPass(tracer.spots, outputs, path, idle, given.mask is not None)


class _TorchTracer:
    """Builds the tree of calls from the hooks' reports."""

    def __init__(self, modules: dict[str, nn.Module], mask: Any, following: Following) -> None:
        self.modules, self.mask, self.following = modules, mask, following
        self.spots: dict[str, Spot] = {}
        self.open = [LayerCall(Spot("", ()), "relay")]
        self.channels = Channels()
        self.last_tokens: list[tuple[LayerCall, torch.Tensor]] = []

    def see(self, name: str, value: Any) -> None:
        module = self.modules[module_of(name)]
        kind = type(module).__name__
        tensor, mask = main_tensor(value, self.mask)
        first = True if _CHANNELS_FIRST.search(kind) else None
        if _CHANNELS_LAST.search(kind):
            first = False
        # A name such as "PatchEmbedding" says nothing sure about a module made of others.
        spot = self.spots[name] = self._spot(name, tensor, first if _is_leaf(module) else None)
        if name.endswith(INPUT):
            sequential = isinstance(module, nn.Sequential)
            role = role_of(kind, (weight.ndim for weight in module.parameters()))
            self.open.append(LayerCall(spot, role, spot, sequential=sequential))
            return
        call = self.open.pop()
        call.output = spot
        if _is_adapted(call):
            call.role, call.children = "step", []
        elif call.role != "step" and call.children:
            call.role = "relay" if all(c.role == "relay" for c in call.children) else "finish"
        same_shape = call.input is not None and call.input.full_shape == spot.full_shape
        if "Adaptive" in kind and same_shape and spot.full_shape[-1:] != (1,):
            call.role = "relay"
        self.open[-1].children.append(call)
        if call.role == "step" and tensor is not None and tensor.ndim == 3 and tensor.shape[1]:
            mask = mask if mask is not None and len(mask) == len(tensor) else None
            self.last_tokens.append((call, reduce_tokens(torch, tensor, mask, last=True).clone()))

    def finish(self, result: Any) -> dict[str, Spot]:
        """The model's outputs."""
        outputs = {}
        for part, tensor in output_tensors(result).items():
            outputs[part] = self._spot(OUTPUT, tensor, None)
            # A decoder's head scores every token, and the model keeps the last.
            for call, last in self.last_tokens if tensor is not None else ():
                is_head = call.output.lineage.weighted == outputs[part].lineage.weighted
                if is_head and call.input and torch.equal(last.to(tensor), tensor):
                    call.output.last_token = True
                    call.input.last_token = len(call.input.full_shape) == 3
        return outputs

    def _spot(self, name: str, tensor: torch.Tensor | None, first: bool | None) -> Spot:
        if tensor is None:
            return Spot(name, ())
        shape, lineage = tuple(tensor.shape), self.following.lineage(tensor)
        first = lineage.channels_first(shape) if first is None else first
        return Spot(name, shape, self.channels.come_first(shape, first, tensor.stride()), lineage)


def _is_leaf(module: nn.Module) -> bool:
    """A quantised layer's only child holds its packed weights."""
    return all(name == "_packed_params" for name, _ in module.named_children())


def _is_adapted(call: LayerCall) -> bool:
    """Whether a call is one layer with corrections that are computed beside it, as by LoRA."""
    steps = [child for child in call.children if child.role == "step"]
    if len(steps) < 2 or steps[0].children or not (call.input and steps[0].input):
        return False
    base, given = steps[0].output, steps[0].input
    return (
        given.lineage.steps == call.input.lineage.steps != base.lineage.steps
        and base.full_shape == call.output.full_shape
        and base.lineage.leads_to(call.output.lineage)
        and not any(base.lineage.leads_to(other.output.lineage) for other in steps[1:])
    )


def _leading_to(calls: Iterable[LayerCall], scores: Lineage) -> Iterator[LayerCall]:
    """The calls between the inputs and the scores: no other head, and no table of positions."""
    for call in calls:
        children, lineage = list(_leading_to(call.children, scores)), call.output.lineage
        if lineage.follows_inputs and lineage.leads_to(scores):
            yield replace(call, children=children)
        else:
            yield from children
