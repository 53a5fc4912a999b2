"""Loads MODEL. Only `module:function` imports anyone's code, and remote code is always off."""

import inspect
import os
import re
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from layerknn.core.classes import Classes
from layerknn.core.errors import Error, insist, require
from layerknn.data.settings import Kind, Settings, refuse_given
from layerknn.models import hugging_face, kinds, texts
from layerknn.models.answers import Answers
from layerknn.models.calling import Caller
from layerknn.models.estimators import Estimator
from layerknn.models.hub import loading
from layerknn.models.networks.frameworks import Model, adapt, is_network
from layerknn.models.preprocessors import kind_prepared, kind_taken
from layerknn.models.sentence import is_sentence_model

FORMS = (
    "a Hugging Face name or folder, timm:NAME, an .onnx or .keras file, module:function or "
    "column:NAME"
)
COLUMN = "column:"
_PYTHON = re.compile(r"(?!timm:)(?P<module>[\w.]+|.+\.py):(?P<name>[\w.]+)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_WEIGHTS_ONLY = (
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".safetensors",
    ".pkl",
    ".pickle",
    ".joblib",
    ".h5",
)


@dataclass(frozen=True)
class Loaded:
    """A neural network with what it brings.

    Attributes:
        native: The framework's own object, or an ONNX file's path.
        preprocessor: Hugging Face's for texts, images or sounds, the user's function, or None.
        takes: Whether it takes texts, images or sounds, if that is known.
    """

    native: Any
    model: Model
    preprocessor: Any = None
    takes: Kind | None = None
    class_names: Sequence[str] | None = None


@dataclass(frozen=True)
class Other:
    """Any other classifier. It takes the samples as they are.

    Attributes:
        native: What `Monitor` takes as the model.
        columns: Those of a table that it asks for by name.
        answers: The columns that hold its answer, and then its scores.
        categorical: Whether it needs pandas' own type for categories.
    """

    native: Any
    takes: Kind | None = None
    class_names: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    answers: Sequence[str] = ()
    categorical: bool = False


def is_python(spec: str) -> bool:
    """Whether loading `spec` would import code."""
    is_column = spec.startswith(COLUMN) and not Path("column.py").exists()
    return bool(_PYTHON.fullmatch(spec)) and not is_column


def anchored(spec: str) -> str:
    """`spec` with its path made absolute, so that it means the same in any working directory."""
    prefix = "timm:" if spec.startswith("timm:") else ""
    path = Path(spec.removeprefix(prefix)).expanduser()
    # A link is not followed: its target may have another ending, and other files beside it.
    return prefix + str(path.parent.resolve() / path.name) if os.path.exists(path) else spec  # noqa: PTH110


def load(
    spec: str, settings: Settings, device: str | None = None, threads: int | None = None
) -> Loaded | Other:
    """The model that `spec` names, with the preprocessor or the scores that `settings` name."""
    preprocessor = settings.preprocessor
    if spec.startswith(COLUMN) and not is_python(spec):
        answers = Answers(spec.removeprefix(COLUMN), settings.score_columns)
        return Other(answers, answers=answers.answers)
    refuse_given(vars(settings), ["score_columns"], "unless MODEL is column:NAME")
    with loading(f'the model "{spec}"', f"MODEL is {FORMS}."):
        native, own = _model(spec)
        if not is_network(native) or is_sentence_model(native):
            return _other(native if own is None else (native, own))
        loaded = Loaded(native, adapt(native), own)
        with loading(f'the model onto the device "{device}"', "Check --device."):
            loaded.model.place(device, threads)
    loaded = replace(loaded, class_names=loaded.model.class_names() or _imagenet_names(native))
    if preprocessor is None and own is None:
        preprocessor = hugging_face.beside(spec, native)
    if preprocessor:
        with loading(
            f'a tokenizer or image processor from "{preprocessor}"', "See --preprocessor."
        ):
            own = hugging_face.preprocessor(preprocessor, native)
    takes: Any = kind_prepared(own) or ("image" if hasattr(native, "pretrained_cfg") else None)
    if takes == "text":
        texts.give_padding(own, native)
    return replace(loaded, preprocessor=own, takes=takes)


def encoder(spec: str | None) -> Any:
    """What `Monitor` takes as the encoder: the name itself, or the function that it names."""
    if spec is None or not (match := _PYTHON.fullmatch(spec)):
        return spec
    with loading(f'the encoder "{spec}"', "See --encoder."):
        return _from_python(match["module"], match["name"])[0]


def _other(native: Any) -> Other:
    found = kinds.recognise(native, None)
    if not isinstance(found, Caller):  # A pipeline around a network.
        takes: Any = kind_taken(found.model)
        return Other(native, takes, adapt(found.model).class_names())
    classes, columns = found.classes(), found.columns()
    names = None if classes is None else Classes.of(classes, None).names
    first = found.first if isinstance(found, Estimator) else native
    is_xgboost = hasattr(first, "get_booster") and getattr(first, "enable_categorical", False)
    # Earlier versions take a category's place in each batch for its place in training.
    if is_xgboost and not hasattr(first.get_booster(), "get_categories"):
        raise Error("A table with categories needs XGBoost 3.1 or later. Upgrade it.")
    categorical = is_xgboost or hasattr(first, "booster_")
    return Other(native, "features" if columns else None, names, columns, (), categorical)


def _model(spec: str) -> tuple[Any, Any]:
    path = Path(spec)
    if match := _PYTHON.fullmatch(spec):
        return _from_python(match["module"], match["name"])
    if spec.startswith("timm:"):
        name = spec.removeprefix("timm:")
        name = f"local-dir:{name}" if Path(name).is_dir() else name
        return require("timm", "timm").create_model(name, pretrained=True), None
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in _WEIGHTS_ONLY:
        raise Error(
            f"A {suffix} file holds bare weights or code, so layerknn does not load {spec}. Write "
            "a function that returns the model, and give it as module:function."
        )
    if not path.exists() and (suffix in (".onnx", ".keras") or not _HUB_NAME.fullmatch(spec)):
        raise Error(f"There is no model at {spec}. If a run's model has moved, use --model.")
    if suffix == ".onnx":
        return path, None
    if suffix == ".keras":
        # Keras assumes TensorFlow unless it is told otherwise.
        if not find_spec("tensorflow"):
            os.environ.setdefault("KERAS_BACKEND", "torch" if find_spec("torch") else "jax")
        keras = require("keras", "keras")
        return keras.saving.load_model(path, compile=False, safe_mode=True), None
    if path.is_file():
        raise Error(f"Cannot tell what kind of model {spec} is. MODEL is {FORMS}.")
    return hugging_face.classifier(spec), None


def _from_python(module: str, name: str) -> tuple[Any, Any]:
    """`name` is a model, or a function that returns one or a (model, preprocessor) pair."""
    is_file = module.endswith(".py")
    folder = str(Path(module).absolute().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    first, *rest = name.split(".")
    found = runpy.run_path(module)[first] if is_file else getattr(import_module(module), first)
    found = reduce(getattr, rest, found)
    if isinstance(found, type) or _is_loader(found):
        found = found()
    insist()  # Many scripts begin by turning all warnings off.
    model, preprocessor = found if isinstance(found, tuple) else (found, None)
    return model, preprocessor


def _is_loader(found: Any) -> bool:
    """Whether it makes the model. A function that needs an argument is itself the model."""
    if not callable(found) or hasattr(found, "state_dict") or hasattr(found, "weights"):
        return False
    try:
        inspect.signature(found).bind()
    except TypeError:
        return False
    return not hasattr(found, "model")  # A pipeline takes any arguments.


def _imagenet_names(native: Any) -> list[str] | None:
    """timm's ImageNet models leave out their classes' names, which are ImageNet's folder names."""
    tag = getattr(native, "pretrained_cfg", {}).get("tag") or ""
    if tag.endswith("in1k") and native.num_classes == 1000:
        return import_module("timm.data").ImageNetInfo().label_names()
    return None
