"""The tensors that go into a torch model, and those that come out of its layers."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, is_dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import rnn

from layerknn.core.errors import some, warn
from layerknn.data.batches import LABEL_KEYS, arrays_of, map_inputs, without_originals
from layerknn.models.networks.padding import padded_right, token_mask
from layerknn.models.networks.trace import parts

_ROLES = {"mask", "type", "position"}
_LENGTHS = ("lengths", "length", "lens")


@dataclass(frozen=True)
class Arguments:
    """What `forward` is called with, and which of its tokens are real: (n, tokens) or None."""

    positional: list[Any]
    named: dict[str, torch.Tensor]
    mask: torch.Tensor | None


def arguments(model: nn.Module, modules: Collection[nn.Module], inputs: Any) -> Arguments:
    """A batch's inputs as `model.forward` takes them, on its device and in its precision."""
    parameters = inspect.signature(model.forward).parameters
    inputs, by_name = _tensors(model, parameters, inputs)
    mask = _mask(by_name, modules)
    if "attention_mask" in by_name and _wants_right_padding(model, mask):
        inputs = by_name = padded_right(torch, by_name, mask)
        mask = _mask(by_name, modules)
    if isinstance(inputs, dict):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        asked = {key: value for key, value in inputs.items() if key in parameters}
        if takes_any and (asked or len(inputs) > 1):
            _warn_of_misnamed(inputs, parameters, takes_any=True)
            return Arguments([], inputs, mask)
        if asked:
            _warn_of_misnamed(inputs, parameters)
            return Arguments([], asked, mask)
        if len(inputs) > 1 or "batch" in parameters:
            return Arguments([inputs], {}, mask)
    return Arguments(arrays_of(inputs), {}, mask)


def mask_of(model: nn.Module, modules: Collection[nn.Module], inputs: Any) -> torch.Tensor | None:
    """Which tokens of `inputs` are real, where they stand in the batch as it is given."""
    return _mask(_tensors(model, inspect.signature(model.forward).parameters, inputs)[1], modules)


def _tensors(
    model: nn.Module, parameters: Mapping[str, inspect.Parameter], inputs: Any
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The inputs as tensors, in their own structure and by name."""
    weight = next((w for w in model.parameters() if w.is_floating_point()), torch.empty(0))
    if isinstance(inputs, dict):
        inputs = without_originals(inputs, parameters)
    inputs = map_inputs(lambda array: _tensor(array, weight), inputs)
    if isinstance(inputs, dict):
        return inputs, inputs
    return inputs, dict(zip(parameters, arrays_of(inputs), strict=False))


def _warn_of_misnamed(
    inputs: dict[str, torch.Tensor],
    parameters: Mapping[str, inspect.Parameter],
    takes_any: bool = False,
) -> None:
    """An array that is left out may be meant for an optional argument that stays empty."""
    empty = [x for x, p in parameters.items() if p.default is None and x not in inputs]
    empty = [name for name in empty if name not in LABEL_KEYS]
    # One number per sample is usually bookkeeping, such as an index or a weight.
    left_out = [
        key
        for key, value in inputs.items()
        if key not in parameters
        and (value.ndim > 1 or key in _LENGTHS or get_close_matches(key.lower(), empty, 1, 0.75))
    ]
    if takes_any:  # It may use any key, so only one that sounds like an argument is in doubt.
        pairs = [(key, name) for key in left_out for name in empty if _words(key) & _words(name)]
        left_out, empty = (list(dict.fromkeys(pair[i] for pair in pairs)) for i in (0, 1))
    if left_out and empty:
        warn(
            f"The model's forward has no argument for {some(left_out)}, and gets nothing for "
            f"{some(empty)}. Rename the batch's keys if the model needs them, or else remove them."
        )


def _words(name: str) -> set[str]:
    return set(name.replace("segment", "type").replace("masks", "mask").split("_")) & _ROLES


def _tensor(array: Any, weight: torch.Tensor) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.array(array, order="C"))
    # The copy keeps the user's data from a model that works in place.
    dtype = weight.dtype if array.is_floating_point() else None
    # The hooks that fetch offloaded weights also move the inputs.
    return array.detach().to("cpu" if weight.is_meta else weight.device, dtype, copy=True)


def _mask(named: dict[str, torch.Tensor], modules: Collection[nn.Module]) -> torch.Tensor | None:
    """From a mask, from the lengths, or from the token that the embedding calls padding."""
    mask = token_mask(named, inverted="padding_mask")
    first = next(iter(named.values()), None)
    if mask is not None or first is None or first.ndim < 2:
        return mask
    for name in _LENGTHS:
        if name in named and named[name].ndim == 1:
            return torch.arange(first.shape[1], device=first.device) < named[name][:, None]
    if first.ndim == 2 and not first.is_floating_point():
        embedding = next((m for m in modules if isinstance(m, nn.Embedding)), None)
        if embedding is not None and embedding.padding_idx is not None:
            return first != embedding.padding_idx
    return None


def _wants_right_padding(model: nn.Module, mask: torch.Tensor | None) -> bool:
    """Whether this is a Hugging Face model, and some text is padded on the left."""
    config = getattr(model, "config", None)
    # XLNet reads the last column, and its positions are relative.
    counts_from_left = getattr(config, "model_type", "xlnet") != "xlnet"
    return counts_from_left and mask is not None and not mask[:, 0].all()


def output_tensors(result: Any) -> dict[str, Any]:
    """Each tensor that a model returns, by name. One that holds no real numbers is None."""
    found = parts(result, lambda value: isinstance(value, torch.Tensor | rnn.PackedSequence))
    return {name: main_tensor(value, None)[0] for name, value in found.items()}


def with_shape(result: Any, shape: tuple[int, ...]) -> Any:
    """Of several unnamed results, the first whose samples have `shape`, or else all of them."""
    if hasattr(result, "logits") or (isinstance(result, Mapping) and "logits" in result):
        return result
    items = list(result.values()) if isinstance(result, Mapping) else result
    for item in items if isinstance(items, tuple | list) else ():
        if torch.is_tensor(item) and item.is_floating_point() and item.shape[1:] == shape:
            return item
    return result


def _padded(samples: list[torch.Tensor], mask: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences as one tensor that is as long as the inputs' `mask`, and its own mask."""
    lengths = torch.tensor([len(sample) for sample in samples])
    length = max(int(lengths.max()), 0 if mask is None else mask.shape[1])
    padded = samples[0].new_zeros(len(samples), length, *samples[0].shape[1:])
    for row, sample in zip(padded, samples, strict=True):
        row[: len(sample)] = sample
    return padded, torch.arange(length) < lengths[:, None]


def main_tensor(value: Any, mask: torch.Tensor | None) -> tuple[torch.Tensor | None, Any]:
    """The tensor that stands for a layer's result, and the mask of its tokens.

    That is the `logits` entry if there is one, and else the first floating-point tensor. Packed
    and nested tensors are padded, and bring their own mask. Quantised ones are dequantised.
    """
    if isinstance(value, rnn.PackedSequence):
        value, mask = _padded(rnn.unpack_sequence(value), mask)
    elif isinstance(value, torch.Tensor) and value.is_nested:
        value, mask = _padded(list(value.unbind()), mask)
    if isinstance(value, torch.Tensor):
        value = value.dequantize() if value.is_quantized else value
        if not value.is_floating_point():
            return None, None
        return value, None if mask is None else mask.to(value.device)
    if hasattr(value, "logits"):
        value = [value.logits]
    elif is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        value = [value["logits"]] if "logits" in value else list(value.values())
    for item in value if isinstance(value, tuple | list) else ():
        found = main_tensor(item, mask)
        if found[0] is not None:
            return found
    return None, None
