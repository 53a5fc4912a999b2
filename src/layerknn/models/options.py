"""What a user may say about a model, and about the build of its run."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

IMAGE_OPTIONS = ("image_size", "pixel_max", "mean", "std")
PREPROCESSING = ("max_length", *IMAGE_OPTIONS)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a model is loaded, and how raw samples are prepared for it.

    A run remembers all but `device` and `threads`. An option that would have no effect is refused.
    The number of an image's channels and their position come from the model's input shape or first
    convolution.

    Attributes:
        preprocessor: A Hugging Face name or folder that prepares the texts, images or sounds. By
            default it is the model's own. It needs the transformers package.
        max_length: The number of tokens to cut texts to, or of a token classifier's window. It
            cannot exceed the model's limit, which is the default, or else 512. A warning tells of
            texts that are cut.
        image_size: The side, or the height and the width, that images are stretched to, bilinearly.
            By default it is the model's, or else the first image's. A timm model resizes and crops
            in its own way.
        pixel_max: The value of a white pixel, before `mean` and `std`. By default it is 255 for a
            Keras model with a `Rescaling` layer or an ONNX model that takes bytes, and else 1.
        mean: What to subtract from pixels: one number, or one for each channel. By default it is 0,
            or a timm model's own.
        std: What to divide them by then. By default it is 1, or a timm model's own.
        score_columns: With `"column:NAME"`, the columns of scores, as for `Answers`.
        thresholds: From which probability a multi-label model gives a label: one number, one for
            each label, or a dictionary such as `{"urgent": 0.2}`. By default they are the model's
            own, or 0.5.
        device: The torch device to move the model and a named encoder to.
        threads: The number of threads for torch. onnxruntime chooses its own.
    """

    preprocessor: str | os.PathLike[str] | None = None
    max_length: int | None = None
    image_size: int | Sequence[int] | None = None
    pixel_max: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    score_columns: str | Sequence[str] | None = None
    thresholds: float | Sequence[float] | Mapping[str, float] | None = None
    device: Any = None
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """The arguments of `Monitor.build`. `unseen` says that the model was trained on other data.

    `second_model` is the name of the one to ask. Without a `task`, the model and the labels tell.
    """

    layers: Iterable[str] | None
    pool: str
    metric: str
    class_names: Any
    ids: Any
    batch_size: int
    previews: bool
    encoder: Any
    views: Any
    output: str | int | None
    model: ModelOptions = field(default_factory=ModelOptions)
    client: Any = None
    unseen: bool = False
    second_model: str = ""
    task: str | None = None
