"""Captures a `torch.nn.Module` with hooks that last for one forward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from layerknn.core.errors import ArgumentError
from layerknn.data.batches import arrays_of
from layerknn.models.networks import torch_state
from layerknn.models.networks.expected import Expected
from layerknn.models.networks.frameworks import Model
from layerknn.models.networks.pooling import Layer, pooled
from layerknn.models.networks.torch_hooks import hooked, module_of, named_modules, unwrapped
from layerknn.models.networks.torch_tensors import (
    arguments,
    main_tensor,
    mask_of,
    output_tensors,
    with_shape,
)
from layerknn.models.networks.torch_tracing import trace_once
from layerknn.models.networks.trace import OUTPUT, Trace, with_batch_axes


class TorchModel(Model):
    """Runs the model in evaluation mode, without gradients, on the device of its weights."""

    framework = "torch"

    def __init__(self, model: nn.Module) -> None:
        self.native = unwrapped(model)
        self._digest = torch_state.Digest(self.native)
        exported = hasattr(self.native, "range_constraints")
        if exported or isinstance(self.native, torch.jit.ScriptModule):
            raise ArgumentError(
                "A TorchScript or torch.export model hides its layers, because it does not run "
                "hooks. Pass the torch.nn.Module that it was made from, or export that to ONNX."
            )

    def trace(self, inputs: Any) -> Trace:
        return with_batch_axes(partial(trace_once, self.native), inputs)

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

    def settings(self) -> Any:
        return torch_state.settings(self.native)

    def rounding(self) -> float:
        return torch_state.rounding(self.native)

    def quantised(self) -> bool:
        return any(
            weight.is_quantized or (weight.dtype in (torch.int8, torch.uint8) and weight.ndim == 2)
            for _, weight in torch_state.weights(self.native)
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
