"""Captures a `torch.nn.Module` with hooks that last for one forward pass."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from layerknn.capturing.batches import arrays_of
from layerknn.capturing.expected import Expected
from layerknn.capturing.pooling import Layer, pooled, reduce_tokens
from layerknn.capturing.torch_hooks import hooked, named_modules, unwrapped
from layerknn.capturing.torch_tensors import Arguments, arguments, main_tensor, with_shape
from layerknn.capturing.trace import INPUT, OUTPUT, Call, Channels, Spot, Trace, probe, role_of
from layerknn.errors import ArgumentError

_CHANNELS_FIRST = re.compile(r"Conv(Transpose)?\dd|Pool\dd|BatchNorm|GroupNorm|InstanceNorm")
_CHANNELS_LAST = re.compile(r"Linear|Embedding$|LSTM|GRU|RNN|MultiheadAttention|Conv1D")


class TorchModel:
    """Runs the model in evaluation mode, without gradients, on the device of its weights."""

    framework = "torch"

    def __init__(self, model: nn.Module) -> None:
        self.native = unwrapped(model)
        self._digest: tuple[Any, str] = (None, "")
        exported = hasattr(self.native, "range_constraints")
        if exported or isinstance(self.native, torch.jit.ScriptModule):
            raise ArgumentError(
                "A TorchScript or torch.export model hides its layers, because it does not run "
                "hooks. Pass the torch.nn.Module that it was made from, or export that to ONNX."
            )

    def trace(self, inputs: Any) -> Trace:
        return probe(self._trace_once, inputs)

    def run(self, inputs: Any, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
        modules = named_modules(self.native)
        given = arguments(self.native, modules.values(), inputs)
        count = len(arrays_of(inputs)[0])
        wanted = {layer.name: layer for layer in layers}
        found = {}

        def keep(name: str, value: Any) -> None:
            if name in wanted:
                tensor, mask = main_tensor(value, given.mask)
                if tensor is not None:
                    # The copy is ours: the model may overwrite its tensor in place.
                    found[name] = pooled(torch, tensor.float(), wanted[name], count, mask).clone(
                        memory_format=torch.contiguous_format
                    )

        owners = {_module_of(name) for name in wanted}
        with hooked(self.native, modules, owners, keep):
            result = self.native(*given.positional, **given.named)
        if OUTPUT in wanted:
            keep(OUTPUT, with_shape(result, wanted[OUTPUT].shape))
        return {name: vectors.cpu().numpy() for name, vectors in found.items()}

    def fingerprint(self) -> str:
        # torch counts the in-place changes of each tensor, so unchanged weights are hashed once.
        entries = self.native.state_dict(keep_vars=True).values()
        # A quantised layer keeps its weights in a tuple.
        groups = (entry if isinstance(entry, tuple) else [entry] for entry in entries)
        weights = [weight for group in groups for weight in group if torch.is_tensor(weight)]
        stored = (w if w.layout == torch.strided else _sparse_values(w) for w in weights)
        state: list[Any] = [(w.data_ptr(), 0 if w.is_inference() else _changes(w)) for w in stored]
        # A fused optimiser's step is not counted, but it changes whatever is being trained.
        state += [w.detach().sum().item() for w in [w for w in weights if w.requires_grad][-2:]]
        if state != self._digest[0]:
            digest = hashlib.sha256()
            for weight in weights:
                values = weight.dequantize() if weight.is_quantized else weight.detach().to_dense()
                digest.update(values.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            self._digest = (state, digest.hexdigest())
        return self._digest[1]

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

    def _trace_once(self, inputs: Any) -> Trace:
        modules = named_modules(self.native)
        given = arguments(self.native, modules.values(), inputs)
        tracer = _Tracer(modules, given)
        with hooked(self.native, modules, modules, tracer.see):
            tracer.finish(self.native(*given.positional, **given.named))
        if len(modules) > 1 and not tracer.open[0].children:
            raise ArgumentError(
                "None of the model's layers runs hooks: they are TorchScript, or are not called as "
                "modules. Call them as `layer(x)`, or export the model to ONNX."
            )
        idle = [name for name in modules if name and name not in tracer.spots]
        return Trace(tracer.open[0].children, tracer.spots, idle, given.mask is not None)


class _Tracer:
    """Builds the tree of calls from the hooks' reports."""

    def __init__(self, modules: dict[str, nn.Module], given: Arguments) -> None:
        self.modules = modules
        self.mask = given.mask
        self.spots: dict[str, Spot] = {}
        self.open = [Call(Spot("", ()), "relay")]
        self.channels = Channels()
        self.latest: tuple[Call, Any] | None = None

    def see(self, name: str, value: Any) -> None:
        module = self.modules[_module_of(name)]
        kind = type(module).__name__
        tensor, _ = main_tensor(value, self.mask)
        first = True if _CHANNELS_FIRST.search(kind) else None
        if _CHANNELS_LAST.search(kind):
            first = False
        # A name such as "PatchEmbedding" says nothing sure about a module made of others.
        spot = self._spot(name, tensor, None if list(module.children()) else first)
        if name.endswith(INPUT):
            sequential = isinstance(module, nn.Sequential)
            role = role_of(kind, (weight.ndim for weight in module.parameters()))
            self.open.append(Call(spot, role, spot, sequential=sequential))
            return
        call = self.open.pop()
        call.output = spot
        if call.role != "step" and call.children:
            call.role = "relay" if all(c.role == "relay" for c in call.children) else "finish"
        same_shape = call.input is not None and call.input.full_shape == spot.full_shape
        if "Adaptive" in kind and same_shape and spot.full_shape[-1:] != (1,):
            call.role = "relay"
        self.open[-1].children.append(call)
        if call.role == "step" and not call.children:
            self.latest = (call, tensor)

    def finish(self, output: Any) -> None:
        scores, _ = main_tensor(output, None)
        if self.latest is not None and scores is not None:
            head = self.latest[0]
            # Features come before the logits: a feature map, or what the head was given.
            if scores.ndim > 2 or (head.input and scores.shape == head.input.full_shape):
                scores, _ = main_tensor(with_shape(output, head.output.full_shape[1:]), None)
        self._spot(OUTPUT, scores, None)
        if self.latest is None or scores is None:
            return
        # A decoder's head scores every token, and the model keeps the last.
        head, tokens = self.latest
        if (
            tokens is not None
            and head.input
            and tokens.ndim == 3
            and tokens.shape[::2] == scores.shape
        ):
            last = reduce_tokens(torch, tokens, main_tensor(tokens, self.mask)[1], last=True)
            head.input.last_token = head.output.last_token = torch.equal(last.to(scores), scores)

    def _spot(self, name: str, tensor: torch.Tensor | None, first: bool | None) -> Spot:
        shape, strides = ((), ()) if tensor is None else (tuple(tensor.shape), tensor.stride())
        self.spots[name] = Spot(name, shape, self.channels.come_first(shape, first, strides))
        return self.spots[name]


def _changes(weight: torch.Tensor) -> int:
    return weight._version  # noqa: SLF001 (torch has no public name for its counter)


def _sparse_values(weight: torch.Tensor) -> torch.Tensor:
    return weight.to_sparse_coo()._values()  # noqa: SLF001 (the public one may copy them)


def _shape_taken(module: Any) -> tuple[int | None, ...]:
    if hasattr(module, "num_embeddings"):
        return (None,)
    if hasattr(module, "in_channels") and hasattr(module, "kernel_size"):
        return (module.in_channels, *[None] * len(module.kernel_size))
    if hasattr(module, "input_size") and hasattr(module, "hidden_size"):
        return (None, module.input_size)
    return (module.in_features,) if hasattr(module, "in_features") else ()


def _module_of(layer: str) -> str:
    return layer.removesuffix(INPUT).partition("#")[0]
