"""One forward pass of a torch model: its arguments, the hooks that watch it, and its results.

The model is left as it was.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import rnn

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, some, warn
from layerknn.core.process import shared
from layerknn.data.batches import LABEL_KEYS, arrays_of, without_originals
from layerknn.models.networks.padding import padded_right, token_mask
from layerknn.models.networks.trace import INPUT, parts

_ROLES = {"mask", "type", "position"}
_LENGTHS = ("lengths", "length", "lens")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any `torch.compile` and data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    children = _children(module)
    return unwrapped(children["_orig_mod"]) if "_orig_mod" in children else module


def _children(module: nn.Module) -> Mapping[str, Any]:
    """What `named_children` goes through. Every pass asks every module, and that is much slower."""
    return module._modules


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Like `model.named_modules()`, without the wrappers and their prefixes."""
    names: dict[int, tuple[str, nn.Module]] = {}

    def visit(name: str, module: nn.Module) -> None:
        if id(module) not in names:
            names[id(module)] = (name, module)
            for key, child in _children(module).items():
                if child is not None:
                    visit(f"{name}.{key}" if name else key, unwrapped(child))

    visit("", model)
    return dict(names.values())


@contextmanager
def hooked(
    model: nn.Module,
    modules: dict[str, nn.Module],
    names: Iterable[str],
    see: Callable[[str, Any], None],
) -> Iterator[None]:
    """Calls `see` with the inputs and then the output of each call of the modules `names`.

    Only this thread's calls count. A module's second call is `name#2`.
    """
    thread = threading.get_ident()
    calls: Counter[str] = Counter()
    running, every = [], list(model.modules())

    # Another thread's call may meet a hook that is half added or removed, and so lacks `named`.
    def before(name: str, module: nn.Module, positional: Any, named: Any = None) -> None:
        if threading.get_ident() == thread:
            calls[name] += 1
            running.append(name if calls[name] == 1 else f"{name}#{calls[name]}")
            see(running[-1] + INPUT, (positional, named))

    def after(module: nn.Module, positional: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            see(running.pop(), output)

    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(shared(id(model), partial(_evaluating, model, every)))
        if any(map(_is_compiled, every)):
            # Compiled code does not look for hooks that were added after it was compiled.
            stack.enter_context(shared("eager", partial(torch.compiler.set_stance, "force_eager")))
        for name in names:
            module = modules.get(name) if name else None
            if module is not None and not isinstance(module, torch.jit.ScriptModule):
                hook = partial(before, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
        yield


def _is_compiled(module: nn.Module) -> bool:
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    wrapper = "_orig_mod" in _children(module)
    return in_place or wrapper or hasattr(module.forward, "_torchdynamo_orig_callable")


@contextmanager
def _evaluating(model: nn.Module, modules: list[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for module in modules]
    if not any(training for _, training in modes):
        yield
        return
    try:
        model.eval()
        yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


def module_of(layer: str) -> str:
    """The name of the module that gives a layer."""
    return layer.removesuffix(INPUT).partition("#")[0]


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
            _check_names(model, inputs, parameters, takes_any)
            return Arguments([], inputs, mask)
        if asked:
            _check_names(model, inputs, parameters, takes_any)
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
    inputs = samples.each(lambda array: _tensor(array, weight), inputs)
    if isinstance(inputs, dict):
        return inputs, inputs
    return inputs, dict(zip(parameters, arrays_of(inputs), strict=False))


def _check_names(
    model: nn.Module,
    inputs: dict[str, torch.Tensor],
    parameters: Mapping[str, inspect.Parameter],
    takes_any: bool,
) -> None:
    """Refuses to leave out an array that sounds like an optional argument which stays empty."""
    empty = [x for x, p in parameters.items() if p.default is None and x not in inputs]
    empty = [name for name in empty if name not in LABEL_KEYS]
    left_out = [key for key in inputs if key not in parameters]
    served = {word for key in inputs if key in parameters for word in _words(key)}

    def meant(key: str) -> list[str]:
        if words := _words(key):
            return [name for name in empty if words & _words(name) - served]
        return [] if takes_any else get_close_matches(key.lower(), empty, 1, 0.75)

    # Hugging Face's models take any key, and ignore it. Another that takes any may use it.
    if takes_any and not hasattr(model, "config"):
        return
    if misnamed := [key for key in left_out if meant(key)]:
        raise ArgumentError(_unmatched(misnamed, meant(misnamed[0])))
    # One number per sample is usually bookkeeping, such as an index or a weight.
    left_out = [key for key in left_out if inputs[key].ndim > 1 or key in _LENGTHS]
    if left_out and empty and not takes_any:
        warn(_unmatched(left_out, empty))


def _unmatched(keys: list[str], arguments: list[str]) -> str:
    return (
        f"The model's forward has no argument for {some(keys)}, and gets nothing for "
        f"{some(arguments)}. Rename the batch's keys if the model needs them, or else remove them."
    )


def _words(name: str) -> set[str]:
    return set(name.replace("segment", "type").replace("masks", "mask").split("_")) & _ROLES


def _tensor(array: Any, weight: torch.Tensor) -> torch.Tensor:
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.array(array, order="C"))
    given, dtype = array.detach(), weight.dtype if array.is_floating_point() else None
    # The hooks that fetch offloaded weights also move the inputs.
    moved = given.to("cpu" if weight.is_meta else weight.device, dtype)
    # The copy keeps the user's data from a model that works in place.
    return samples.copied(given) if moved is given else moved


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
