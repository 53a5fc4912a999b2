"""Follows a torch model's tensors through every function of a traced pass."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from layerknn.models.networks.flow import INPUTS, Flow, Origin, channels_after

_REORDERS = re.compile(r"permute|transpose|move(dim|axis)|swap|flatten|view|reshape|__get__")


class Following(TorchFunctionMode):
    """While it is entered, this thread's tensors get an origin. The pass has `count` samples."""

    def __init__(self, inputs: Any, count: int) -> None:
        super().__init__()
        self._flow, self._count = Flow(), count
        self._origins: Any = WeakIdKeyDictionary()
        for tensor in _tensors(inputs):
            self._origins[tensor] = INPUTS

    def origin(self, tensor: torch.Tensor) -> Origin:
        if tensor in self._origins:
            return self._origins[tensor]
        # Weights come from nowhere. Samples may have been through NumPy or a compiled extension.
        has_samples = not isinstance(tensor, nn.Parameter) and self._count in _shape(tensor)
        return self._flow.unknown() if has_samples else Origin()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if made := list(_tensors(args[0] if name == "__setitem__" else result)):
            self._record(name, list(_tensors((args, kwargs))), made)
        return result

    def _record(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        origins = [self.origin(tensor) for tensor in given]
        origin = self._flow.through(name, origins)
        shaped = [(known, _shape(x)) for known, x in zip(origins, given, strict=True)]
        for tensor in made:
            if given and _REORDERS.search(name):
                channels = _moved(given[0], origins[0].channels, tensor)
            else:
                channels = channels_after(name, _shape(tensor), shaped)
            self._origins[tensor] = replace(origin, channels=channels)
            whole = tensor._base
            if given and tensor is given[0] and whole is not None:  # A part was written in place.
                self._origins[whole] = self._flow.through("", [self.origin(whole), origin])


def _moved(before: torch.Tensor, axis: int | None, after: torch.Tensor) -> int | None:
    """The axis of a view that has the length and the stride of `axis`."""
    if axis is None or not (_shape(before) and _shape(after)):
        return None
    steps = list(zip(after.shape, after.stride(), strict=True))
    wanted = (before.shape[axis], before.stride(axis))
    return steps.index(wanted) if wanted in steps else None


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or tensor.layout != torch.strided else tuple(tensor.shape)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
