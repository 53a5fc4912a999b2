"""What decides how a torch model behaves: its weights, their precision, and its settings."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from layerknn.models.networks.rounding import ROUNDING

_PLAIN = frozenset({bool, int, float, str, type(None)})
# The hooks and the training mode, which capture itself changes, and what the digest covers.
_EVERY_MODULES = frozenset(vars(nn.Module()))
_DEPTH, _MOST_ITEMS = 3, 256


class Digest:
    """A digest of a model's weights, which is cheap to ask for again while they stay."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._known: tuple[Any, str] = (None, "")

    def __call__(self) -> str:
        named = list(weights(self._model))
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


def weights(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that the model would save."""
    for name, entry in model.state_dict(keep_vars=True).items():
        # A quantised layer keeps its weights in a tuple.
        for weight in entry if isinstance(entry, tuple) else [entry]:
            if torch.is_tensor(weight):
                yield name, weight


def rounding(model: nn.Module) -> float:
    """How far its vectors may move by rounding alone."""
    kinds = {(str(w.dtype).removeprefix("torch."), w.device.type) for w in model.parameters()}
    levels = [ROUNDING.get(dtype, 0) for dtype, _ in kinds]
    levels += [ROUNDING["accelerator"] for _, device in kinds if device not in ("cpu", "meta")]
    return max([ROUNDING["float32"], *levels])


def settings(model: nn.Module) -> list[Any]:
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
