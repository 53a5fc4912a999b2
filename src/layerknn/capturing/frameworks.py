"""What a framework has to provide, and which one a model belongs to."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np

from layerknn.capturing.batches import map_inputs
from layerknn.capturing.pooling import Layer
from layerknn.capturing.trace import Trace
from layerknn.errors import ArgumentError, Error


@runtime_checkable
class Model(Protocol):
    """A user's model. Each method is safe to call from several threads."""

    framework: str

    def trace(self, inputs: Any) -> Trace:
        """Describes a forward pass on inputs like these."""

    def run(self, inputs: Any, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
        """The pooled vectors of those of `layers` that ran, in one forward pass."""

    def fingerprint(self) -> str:
        """A digest of the weights. It is asked for often, so it is cheap while they stay."""

    def class_names(self) -> list[str] | None:
        """The model's own names for its classes."""


def adapt(model: Any) -> Model:
    """Wraps `model`. Only the framework that it comes from is imported."""
    # On its torch back end, a Keras model is a torch module too.
    if _is(model, "keras", "Model"):
        from layerknn.capturing.keras_model import KerasModel

        return KerasModel(model)
    if (
        isinstance(model, str | os.PathLike)
        or _is(model, "onnx", "ModelProto")
        or _is(model, "onnxruntime", "InferenceSession")
    ):
        from layerknn.capturing.onnx_model import OnnxModel

        return OnnxModel(model)
    if _is(model, "torch.nn", "Module"):
        from layerknn.capturing.torch_model import TorchModel

        return TorchModel(model)
    if isinstance(model, Model):
        return model
    raise ArgumentError(
        "The model must be a torch.nn.Module, a Keras model, or an ONNX model or its path, not "
        f"{model!r:.60}. For any other, pass its activations as arrays to lk.Repository."
    )


def _is(model: Any, module: str, kind: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), kind, ()))


class ModelError(ArgumentError, RuntimeError):
    """The model itself raised an error, which is this one's cause."""


@contextmanager
def running(inputs: Any) -> Iterator[None]:
    """Adds to a model's own error what it was given."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error | MemoryError) or "OutOfMemory" in type(error).__name__:
            raise
        given = map_inputs(lambda array: f"{array.dtype} {tuple(array.shape[1:])}", inputs)
        raise ModelError(
            f"The model failed on samples of {given}. Give it inputs as in training, with the "
            f"samples along the first axis. It raised {type(error).__name__}: {error}"
        ) from error
