"""Loads the model that a spec names, and tells its kind. Only `module:function` imports code."""

import inspect
import os
import re
import runpy
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from layerknn.core import samples
from layerknn.core.classes import checked_names
from layerknn.core.errors import ArgumentError, Either, Error, Notice, insist, require
from layerknn.core.outputs import NO_MODEL
from layerknn.data.layout import ANSWER
from layerknn.data.settings import Settings, refuse_given
from layerknn.models import hub
from layerknn.models.callers import Absent, Answers, Caller
from layerknn.models.entities import TokenClassifier, is_token_classifier
from layerknn.models.estimators import Estimator, is_estimator
from layerknn.models.networks.frameworks import adapt, is_network
from layerknn.models.options import IMAGE_OPTIONS, PREPROCESSING, ModelOptions
from layerknn.models.preprocessors import Preparer, Transform
from layerknn.models.wrappers import Headed, is_sentence_model, of_cross_encoder, of_pipeline

COLUMNS = "columns:"
_FORMS = (
    "A model is named by a Hugging Face name or folder, timm:NAME, an .onnx or .keras file, "
    "module:function, column:NAME or none."
)
_GIVE_IT = Either("Give it to Monitor.open.", "Give it with --model.")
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


def load(
    model: Any, settings: Settings, options: ModelOptions, class_names: Any = None
) -> tuple[Caller | Preparer, Settings]:
    """What calls or prepares for a model or its spec, and `settings` as `options` amend them."""
    options = _as_stored(options)
    settings = settings.amended(options)
    spec = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if spec and spec.startswith(ANSWER) and not _is_python(spec):
        model = Answers(spec.removeprefix(ANSWER), settings.score_columns)
    elif spec and spec.startswith(COLUMNS) and "," in spec:
        model = Answers([name.strip() for name in spec.removeprefix(COLUMNS).split(",")])
    else:
        refuse_given(vars(options), ["score_columns"], "unless the model is column:NAME")
        if model is None or (spec or "").lower() == NO_MODEL:
            model, spec = None, None
        elif spec is not None:
            with hub.loading(f'the model "{spec}"', _FORMS):
                model = _model(spec)
    found = _recognised(model, None if class_names is None else checked_names(class_names))
    if isinstance(found, Answers):
        spec = f"{ANSWER}{found.answers[0]}"
        settings = replace(settings, score_columns=list(map(str, found.answers[1:])) or None)
    settings = replace(settings, model=NO_MODEL if model is None else spec and hub.anchored(spec))
    if isinstance(found, TokenClassifier):
        refuse_given(vars(options), IMAGE_OPTIONS, "with a token classifier")
        _prepare(found.preparer, spec, settings, options)
        found.preparer.settings = settings
    elif isinstance(found, Caller):
        where = "with this model, which takes its samples as they are"
        where = "without a model" if found.absent else where
        refuse_given(vars(options), ["preprocessor", *PREPROCESSING], where)
    else:
        _prepare(found, spec, settings, options)
    return found, settings


def answer_columns(model: Any) -> Sequence[str]:
    """The columns that a model or its spec has its answers in. Nothing is loaded to find out."""
    if isinstance(model, str) and model.startswith(ANSWER):
        return [model.removeprefix(ANSWER)]
    return model.answers if isinstance(model, Answers) else ()


def _prepare(found: Preparer, spec: str | None, settings: Settings, options: ModelOptions) -> None:
    """Moves a network to its device, and tells it where its preprocessor is."""
    adapted = found.adapted
    with hub.loading(f'the model onto the device "{options.device}"', "Check the device."):
        adapted.place(options.device, options.threads)
    found.options = options
    if settings.preprocessor:
        found.tool, found.own_tokens, found.source = None, None, settings.preprocessor
    elif found.tool is None:
        named = None if spec is None or _is_python(spec) else spec
        found.source = hub.preprocessor_beside(found.model, named)


def remembered(settings: Settings, folder: Path) -> str:
    """The spec of the model that a run names, if that can be loaded without running its code."""
    if settings.model is None:
        raise Error(f"This needs the model, and {folder} was built without its name. ", _GIVE_IT)
    if _is_python(settings.model):
        raise Error(
            f"The model of {folder} comes from Python code, which a folder never makes layerknn "
            "import. If you trust that code, ",
            Either(f'give "{settings.model}" to Monitor.open.', f"add: --model {settings.model}"),
        )
    return settings.model


def encoder(given: Any) -> Any:
    """The encoder that a user has `given`, with `module:function` imported."""
    if not isinstance(given, str) or not (match := _PYTHON.fullmatch(given)):
        return given
    with hub.loading(f'the encoder "{given}"'):
        found = _from_python(match["module"], match["name"])
    return found[0] if isinstance(found, tuple) else found


def _as_stored(options: ModelOptions) -> ModelOptions:
    """With lists in place of single values, and with the preprocessor's absolute path."""
    if not isinstance(options, ModelOptions):
        raise ArgumentError(f"model_options must be an lk.ModelOptions, not {options!r:.60}.")
    changes: dict[str, Any] = {}
    for name, times in {"image_size": 2, "mean": 1, "std": 1, "score_columns": 1}.items():
        if isinstance(value := getattr(options, name), Real | str):
            changes[name] = [value] * times
    if isinstance(options.preprocessor, str | os.PathLike):
        changes["preprocessor"] = hub.anchored(os.fspath(options.preprocessor))
    return replace(options, **changes)


def _is_python(spec: str) -> bool:
    """Whether loading `spec` would import code."""
    is_column = spec.startswith(ANSWER) and not Path("column.py").exists()
    return bool(_PYTHON.fullmatch(spec)) and not is_column


def _model(spec: str) -> Any:
    path = Path(spec).expanduser()
    if match := _PYTHON.fullmatch(spec):
        return _from_python(match["module"], match["name"])
    if spec.startswith("timm:"):
        name = spec.removeprefix("timm:")
        name = f"local-dir:{name}" if Path(name).is_dir() else name
        return require("timm", "timm").create_model(name, pretrained=True)
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in _WEIGHTS_ONLY:
        raise Error(
            f"A {suffix} file holds bare weights or code, so layerknn does not load {spec}. Write "
            "a function that returns the model, and give it as module:function."
        )
    if not path.exists() and (suffix in (".onnx", ".keras") or not _HUB_NAME.fullmatch(spec)):
        raise Error(f"There is no model at {spec}. Has a run's model moved? ", _GIVE_IT)
    if suffix == ".onnx":
        return path
    if suffix == ".keras":
        # Keras assumes TensorFlow unless it is told otherwise.
        if not find_spec("tensorflow"):
            os.environ.setdefault("KERAS_BACKEND", "torch" if find_spec("torch") else "jax")
        keras = require("keras", "keras")
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    if path.is_file():
        with suppress(Error):  # An ONNX file may have any name.
            adapt(path)
            return path
        raise Error(f"Cannot tell what kind of model {spec} is. {_FORMS}")
    return hub.classifier(hub.anchored(spec))


def _from_python(module: str, name: str) -> Any:
    """`name` is a model, or a function that returns one or a (model, preprocessor) pair."""
    is_file = module.endswith(".py")
    folder = str(Path(module).absolute().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    insisting = ("always", None, Notice, None, 0) in warnings.filters
    first, *rest = name.split(".")
    found = runpy.run_path(module)[first] if is_file else getattr(import_module(module), first)
    found = reduce(getattr, rest, found)
    if isinstance(found, type) or _is_loader(found):
        found = found()
    if insisting:  # Many scripts begin by turning all warnings off.
        insist()
    return found[0] if isinstance(found, tuple) and found[1:] == (None,) else found


def _is_loader(found: Any) -> bool:
    """Whether it makes the model. A function that needs an argument is itself the model."""
    if not callable(found) or hasattr(found, "state_dict") or hasattr(found, "weights"):
        return False
    try:
        inspect.signature(found).bind()
    except TypeError:
        return False
    return not hasattr(found, "model")  # A pipeline takes any arguments.


def _recognised(model: Any, names: Sequence[str] | None) -> Caller | Preparer:
    """What calls `model` or, for a network whose layers are captured, what prepares its inputs.

    `names` are the classes' names.
    """
    if model is None:
        return Absent()
    if isinstance(model, Caller):
        return model
    if isinstance(model, tuple) and len(model) == 2:
        return _pair(*model)
    if samples.is_a(model, "transformers.pipelines.base.Pipeline"):
        return of_pipeline(model, names)
    if is_sentence_model(model):
        return Headed(model)
    if is_sentence_model(getattr(model, "model_body", None)):  # SetFit
        labels = getattr(model, "labels", None)
        return Headed(model.model_body, model.model_head, model.normalize_embeddings, labels)
    if samples.is_a(model, "sentence_transformers.CrossEncoder"):
        return of_cross_encoder(model)
    if is_network(model):
        return _network(model)
    if is_estimator(model):
        return Estimator(model)
    if callable(model) and not isinstance(model, type):
        return Caller(model)
    raise ArgumentError(
        "The model must be a torch.nn.Module, a Keras or ONNX model, a fitted estimator, a Hugging "
        f"Face pipeline, a function from a batch of samples to scores, or None, not {model!r:.60}."
    )


def _pair(model: Any, second: Any) -> Caller | Preparer:
    """A sentence-transformers model and its head, or a network and its preprocessor."""
    if is_sentence_model(model):
        return Headed(model, second)
    if not (is_network(model) and callable(second)):
        raise ArgumentError(
            "A pair must be a sentence-transformers model and its head, or a network and its "
            f"preprocessor, not {type(model).__name__} and {type(second).__name__}."
        )
    if type(second).__module__.partition(".")[0] in ("torchvision", "timm"):
        return Preparer(model, Transform(second))
    # A processor bundles a tokenizer with the part that a classifier needs.
    parts = (getattr(second, name, None) for name in ("feature_extractor", "image_processor"))
    return _network(model, next(filter(None, parts), second))


def _network(model: Any, tool: Any = None) -> Caller | Preparer:
    preparer = Preparer(model, tool)
    return TokenClassifier(preparer) if is_token_classifier(model) else preparer
