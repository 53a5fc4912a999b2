"""Tells vectors that differ by rounding from those that really differ."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np

# The largest `gap` that each precision explains. Accelerators round float32 to ten bits in places,
# and processors differ in how they add up products of 8-bit integers.
ROUNDING = {"float32": 3e-4, "accelerator": 0.01, "float16": 0.02, "bfloat16": 0.1, "int8": 0.25}
_DEVICES = ("cpu", "cuda", "mps", "xpu")


def gap(expected: np.ndarray, found: np.ndarray) -> float:
    """‖found − expected‖ / ‖expected‖ over the finite values of `expected`, which is (n, d)."""
    finite = np.isfinite(expected)
    ours, theirs = expected[finite].astype(np.float64), found[finite]
    # One or two scores can be near zero by chance, and are rounded like any others.
    least = 0.1 * np.sqrt(ours.size) if expected.shape[1] <= 2 else 0
    distance = np.linalg.norm(theirs - ours) / max(np.linalg.norm(ours), least, 1e-30)
    return float(distance) if np.isfinite(distance) else np.inf


def autocast() -> dict[str, str]:
    """The precision that a `torch.autocast` around this call sets, for each kind of device."""
    torch = sys.modules.get("torch")
    return {
        device: str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        for device in _DEVICES
        if torch is not None and torch.is_autocast_enabled(device)
    }


@contextmanager
def casting(wanted: Mapping[str, str] | None) -> Iterator[None]:
    """Puts what `autocast` once gave in place of the caller's. None leaves the caller's."""
    torch, present = sys.modules.get("torch"), autocast()
    if torch is None or wanted is None or wanted == present:
        yield
        return
    with ExitStack() as stack:
        for device in _DEVICES:
            name = wanted.get(device)
            if name != present.get(device) and getattr(torch, device).is_available():
                dtype = name and getattr(torch, name)
                stack.enter_context(torch.autocast(device, dtype, enabled=bool(name)))
        yield
