"""What a framework has to provide, and which one a model belongs to.

An adapter sets `framework` and `native`, and writes the three abstract methods of `Model`.
`trace.with_batch_axes` finds the batch axes for its trace, and `pooling.pooled` reduces its
tensors. The class scores go by the name `trace.OUTPUT`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

import numpy as np

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, Error
from layerknn.core.samples import is_a
from layerknn.models.networks.pooling import ROUNDING, Layer
from layerknn.models.networks.trace import TracedPass

# Each adapter, and the types of model that it takes. The first that fits is used: on its torch back
# end, a Keras model is a torch module too.
FRAMEWORKS = {
    "keras_model:KerasModel": ("keras.Model",),
    "onnx_model:OnnxModel": (
        "builtins.str",
        "os.PathLike",
        "onnx.ModelProto",
        "onnxruntime.InferenceSession",
    ),
    "torch_model:TorchModel": ("torch.nn.Module",),
}


Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Expected:
    """Shapes are one sample's, with None for a free length.

    Attributes:
        shapes: Each input's, as declared or as the first layer suggests.
        declared: Whether the model states them.
        whole_numbers: Whether it can be given integers of those shapes.
        image: An image's shape, if the input is one.
        channels_first: The framework's habit, where that shape does not tell.
        pixel_max: The value of a white pixel.
        takes_bytes: Whether an input has the type uint8.
    """

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    declared: bool = False
    whole_numbers: bool = True
    image: Shape = (None, None, None)
    channels_first: bool = True
    pixel_max: int = 1
    takes_bytes: bool = False


class Model(ABC):
    """A user's model, which is `native`. Each method is safe to call from several threads."""

    framework: str
    native: Any

    @abstractmethod
    def trace(self, inputs: Any) -> TracedPass:
        """Describes a forward pass on inputs like these."""

    @abstractmethod
    def run(self, inputs: Any, layers: Sequence[Layer], mask: Any = None) -> dict[str, np.ndarray]:
        """The pooled vectors of those of `layers` that ran, in one forward pass.

        `mask` says which tokens are real, for inputs that do not.
        """

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the weights. It is asked for often, so it is cheap while they stay."""

    def mask(self, inputs: Any) -> np.ndarray | None:
        """Which tokens are real, (n, tokens), if the inputs say so."""
        return None

    def cpu_threads(self) -> int:
        """Its threads, if it runs on the CPU and a further forward pass costs little. Else 0."""
        return 0

    def settings(self) -> Any:
        """A cheap value that differs after most other changes of its behaviour."""
        return None

    def rounding(self) -> float:
        """The largest gap between vectors that its precision and its device explain."""
        return ROUNDING["float32"]

    def quantised(self) -> bool:
        """Whether it computes with 8-bit integers."""
        return False

    def task(self) -> str | None:
        """What it says that it was trained for, as Hugging Face's `problem_type` does."""
        return None

    def class_names(self) -> list[str] | None:
        """The model's own names for its classes."""
        return None

    def expected(self) -> Expected:
        """What it tells about its inputs."""
        return Expected()

    def place(self, device: str | None, threads: int | None) -> None:  # noqa: B027
        """Moves it to a device and limits its threads, unless the framework decides both."""


def adapt(model: Any) -> Model:
    """Wraps `model`. Only the framework that it comes from is imported."""
    for adapter, kinds in FRAMEWORKS.items():
        if any(is_a(model, kind) for kind in kinds):
            return resolve_name(f"layerknn.models.networks.{adapter}")(model)
    if isinstance(model, Model):
        return model
    raise ArgumentError(
        "The model must be a torch.nn.Module, a Keras model, or an ONNX model or its path, not "
        f"{model!r:.60}. For any other, use lk.Monitor, or pass its activations as arrays to "
        "lk.Repository."
    )


def is_network(model: Any) -> bool:
    """Whether `model` belongs to one of the frameworks."""
    return any(is_a(model, kind) for kinds in FRAMEWORKS.values() for kind in kinds)


class ModelError(ArgumentError, RuntimeError):
    """The model itself raised an error, which is this one's cause."""


def is_models_fault(error: Exception) -> bool:
    """Whether an error from the user's code is neither our own refusal nor a lack of memory."""
    return not (isinstance(error, Error | MemoryError) or "OutOfMemory" in type(error).__name__)


@contextmanager
def running(inputs: Any, axes: int | None = None) -> Iterator[None]:
    """Adds to a model's own error what it was given. A sample of the build had `axes` axes."""
    try:
        yield
    except Exception as error:
        if not is_models_fault(error):
            raise
        given = samples.each(lambda array: f"{array.dtype} {tuple(array.shape[1:])}", inputs)
        found, hint = getattr(inputs, "ndim", None), ""
        if axes is not None and found is not None and found != axes + 1:
            hint = f" A sample of the build had ndim {axes}, and these have {found - 1}."
            hint += " Give a single sample x as x[None]." * (found == axes)
        raise ModelError(
            f"The model failed on samples of {given}. Give it inputs as in training, with the "
            f"samples along the first axis.{hint} It raised {type(error).__name__}: {error}"
        ) from error
