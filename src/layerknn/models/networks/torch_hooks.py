"""Watches a torch model's layers for one forward pass, and leaves the model as it was."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from layerknn.models.networks.shared import shared
from layerknn.models.networks.trace import INPUT


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any `torch.compile` and data-parallel wrappers."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Like `model.named_modules()`, without the wrappers and their prefixes."""
    names: dict[int, tuple[str, nn.Module]] = {}

    def visit(name: str, module: nn.Module) -> None:
        if id(module) not in names:
            names[id(module)] = (name, module)
            for key, child in module.named_children():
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
    running = []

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
        stack.enter_context(shared(id(model), partial(_evaluating, model)))
        if any(map(_is_compiled, model.modules())):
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
    wrapper = "_orig_mod" in dict(module.named_children())
    return in_place or wrapper or hasattr(module.forward, "_torchdynamo_orig_callable")


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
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
