"""Describes one forward pass of a torch model as a tree of calls."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layerknn.core.errors import ArgumentError
from layerknn.data.batches import arrays_of
from layerknn.models.networks.flow import Origin
from layerknn.models.networks.pooling import reduce_tokens
from layerknn.models.networks.torch_flow import Following
from layerknn.models.networks.torch_hooks import hooked, module_of, named_modules
from layerknn.models.networks.torch_tensors import arguments, main_tensor, output_tensors
from layerknn.models.networks.trace import INPUT, OUTPUT, Call, Channels, Spot, Trace, role_of

_CHANNELS_FIRST = re.compile(r"Conv\w*\dd|Pool\dd|BatchNorm|GroupNorm|InstanceNorm")
_CHANNELS_LAST = re.compile(r"Linear|Embedding$|LSTM|GRU|RNN|MultiheadAttention|Conv1D")


def trace_once(model: nn.Module, inputs: Any) -> Trace:
    """The calls and tensors of a pass on `inputs`, as yet without their batch axes."""
    modules = named_modules(model)
    given = arguments(model, modules.values(), inputs)
    following = Following((given.positional, given.named), len(arrays_of(inputs)[0]))
    tracer = _Tracer(modules, given.mask, following)
    with hooked(model, modules, modules, tracer.see), following:
        outputs = tracer.finish(model(*given.positional, **given.named))
    calls = tracer.open[0].children
    if not calls and not _is_leaf(model):
        raise ArgumentError(
            "None of the model's layers runs hooks: they are TorchScript, or are not called as "
            "modules. Call them as `layer(x)`, or export the model to ONNX."
        )

    def path(part: str) -> list[Call]:
        scores = outputs[part].origin
        return list(_leading_to(calls, scores)) if scores.follows_inputs else calls

    idle = [name for name in modules if name and name not in tracer.spots]
    return Trace(tracer.spots, outputs, path, idle, given.mask is not None)


class _Tracer:
    """Builds the tree of calls from the hooks' reports."""

    def __init__(self, modules: dict[str, nn.Module], mask: Any, following: Following) -> None:
        self.modules, self.mask, self.following = modules, mask, following
        self.spots: dict[str, Spot] = {}
        self.open = [Call(Spot("", ()), "relay")]
        self.channels = Channels()
        self.last_tokens: list[tuple[Call, torch.Tensor]] = []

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
            self.open.append(Call(spot, role, spot, sequential=sequential))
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
                is_head = call.output.origin.weighted == outputs[part].origin.weighted
                if is_head and call.input and torch.equal(last.to(tensor), tensor):
                    call.output.last_token = True
                    call.input.last_token = len(call.input.full_shape) == 3
        return outputs

    def _spot(self, name: str, tensor: torch.Tensor | None, first: bool | None) -> Spot:
        if tensor is None:
            return Spot(name, ())
        shape, origin = tuple(tensor.shape), self.following.origin(tensor)
        first = origin.channels_first(shape) if first is None else first
        return Spot(name, shape, self.channels.come_first(shape, first, tensor.stride()), origin)


def _is_leaf(module: nn.Module) -> bool:
    """A quantised layer's only child holds its packed weights."""
    return all(name == "_packed_params" for name, _ in module.named_children())


def _is_adapted(call: Call) -> bool:
    """Whether a call is one layer with corrections that are computed beside it, as by LoRA."""
    steps = [child for child in call.children if child.role == "step"]
    if len(steps) < 2 or steps[0].children or not (call.input and steps[0].input):
        return False
    base, given = steps[0].output, steps[0].input
    return (
        given.origin.steps == call.input.origin.steps != base.origin.steps
        and base.full_shape == call.output.full_shape
        and base.origin.leads_to(call.output.origin)
        and not any(base.origin.leads_to(other.output.origin) for other in steps[1:])
    )


def _leading_to(calls: Iterable[Call], scores: Origin) -> Iterator[Call]:
    """The calls between the inputs and the scores: no other head, and no table of positions."""
    for call in calls:
        children, origin = list(_leading_to(call.children, scores)), call.output.origin
        if origin.follows_inputs and origin.leads_to(scores):
            yield replace(call, children=children)
        else:
            yield from children
