"""Tells which predictions of a classifier to distrust, and shows the evidence.

The names in `__all__` are the public API; the modules that hold them are private. They load on
first use, so that `import layerknn` and `layerknn --help` are instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layerknn.errors import Error
from layerknn.unknown import UNKNOWN

if TYPE_CHECKING:
    from layerknn.activations import Activations
    from layerknn.capturing import capture
    from layerknn.classifiers import Answers, LabelWords
    from layerknn.curate import audit_labels, find_duplicates
    from layerknn.detect import Assessment, Detector
    from layerknn.measures import decision_change, layer_uncertainty
    from layerknn.monitor import Monitor
    from layerknn.report import plot_neighbors, plot_trace
    from layerknn.repository import Repository
    from layerknn.status import Status
    from layerknn.table import NeighborTable

__version__ = "2.0.0"
__all__ = [
    "UNKNOWN",
    "Activations",
    "Answers",
    "Assessment",
    "Detector",
    "Error",
    "LabelWords",
    "Monitor",
    "NeighborTable",
    "Repository",
    "Status",
    "audit_labels",
    "capture",
    "decision_change",
    "find_duplicates",
    "layer_uncertainty",
    "plot_neighbors",
    "plot_trace",
]

_MODULES = {
    "Activations": "activations",
    "Answers": "classifiers",
    "Assessment": "detect",
    "Detector": "detect",
    "LabelWords": "classifiers",
    "Monitor": "monitor",
    "NeighborTable": "table",
    "Repository": "repository",
    "Status": "status",
    "audit_labels": "curate",
    "capture": "capturing",
    "decision_change": "measures",
    "find_duplicates": "curate",
    "layer_uncertainty": "measures",
    "plot_neighbors": "report",
    "plot_trace": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
