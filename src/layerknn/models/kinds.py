"""Tells what kind of model the user has given."""

from collections.abc import Sequence
from typing import Any

from layerknn.core import samples
from layerknn.core.errors import ArgumentError
from layerknn.models import pipelines
from layerknn.models.absent import Absent
from layerknn.models.calling import Caller
from layerknn.models.estimators import Estimator, is_estimator
from layerknn.models.networks.frameworks import is_network
from layerknn.models.preprocessors import Preparer, Transform
from layerknn.models.sentence import Headed, cross_encoder, is_sentence_model
from layerknn.models.token_classifier import TokenClassifier, is_token_classifier


def recognise(model: Any, names: Sequence[str] | None) -> Caller | Preparer:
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
        return pipelines.taken_apart(model, names)
    if is_sentence_model(model):
        return Headed(model)
    if is_sentence_model(getattr(model, "model_body", None)):  # SetFit
        labels = getattr(model, "labels", None)
        return Headed(model.model_body, model.model_head, model.normalize_embeddings, labels)
    if samples.is_a(model, "sentence_transformers.CrossEncoder"):
        return cross_encoder(model)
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
