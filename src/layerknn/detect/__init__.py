"""From observations to scores and decisions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from layerknn.detect.assessment import Assessment
    from layerknn.detect.detector import Detector

__all__ = ["Assessment", "Detector"]


def __getattr__(name: str) -> Any:
    """They load on first use, so that describing a detector does not wait for SciPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.lower()}"), name)
