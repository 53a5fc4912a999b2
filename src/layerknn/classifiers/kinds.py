"""Tells what kind of model the user has given."""

from collections.abc import Sequence
from typing import Any

from layerknn import samples
from layerknn.capturing.batches import Batch, is_bare
from layerknn.capturing.frameworks import is_network
from layerknn.classifiers import pipelines
from layerknn.classifiers.answers import Answers
from layerknn.classifiers.calling import Caller
from layerknn.classifiers.estimators import Estimator, is_estimator
from layerknn.classifiers.layout import ANSWER
from layerknn.classifiers.pipelines import Listening, Preparer
from layerknn.classifiers.sentence import Headed, is_sentence_model
from layerknn.errors import ArgumentError


def recognise(model: Any, names: Sequence[str] | None, raw_audio: bool) -> Caller | Preparer:
    """What calls `model` or, for a network whose layers are captured, what prepares its inputs.

    `names` are the classes' names, and `raw_audio` says that the samples are sounds.
    """
    if isinstance(model, Caller):
        return model
    if isinstance(model, str) and model.startswith(ANSWER):
        return Answers(model.removeprefix(ANSWER))
    if isinstance(model, tuple) and len(model) == 2:
        return _pair(*model)
    if samples.is_a(model, "transformers.pipelines.base.Pipeline"):
        return pipelines.taken_apart(model, names)
    if is_sentence_model(model):
        return Headed(model)
    if is_sentence_model(getattr(model, "model_body", None)):  # SetFit
        return Headed(model.model_body, model.model_head, model.normalize_embeddings)
    if samples.is_a(model, "sentence_transformers.CrossEncoder"):
        return Preparer(model.model, model.tokenizer, model.max_length)
    if is_network(model):
        listens = raw_audio and pipelines.kind_taken(model) == "audio"
        return Listening(model, pipelines.beside(model)) if listens else Preparer(model)
    if is_estimator(model):
        return Estimator(model)
    if callable(model) and not isinstance(model, type):
        return Caller(model)
    raise ArgumentError(
        "The model must be a torch.nn.Module, a Keras or ONNX model, a fitted estimator, a Hugging "
        f"Face pipeline, or a function from a batch of samples to scores, not {model!r:.60}."
    )


def has_raw_audio(batch: Batch) -> bool:
    return "audio" in batch.originals and is_bare(batch)


def _pair(model: Any, second: Any) -> Caller | Preparer:
    """A sentence-transformers model and its head, or a network and its preprocessor."""
    if is_sentence_model(model):
        return Headed(model, second)
    if not (is_network(model) and callable(second)):
        raise ArgumentError(
            "A pair must be a sentence-transformers model and its head, or a network and its "
            f"preprocessor, not {type(model).__name__} and {type(second).__name__}."
        )
    second = getattr(second, "feature_extractor", second)
    return Listening(model, second) if hasattr(second, "sampling_rate") else Preparer(model, second)
