"""Hugging Face pipelines.

A pipeline's `function_to_apply` does not change which class is ahead, so it plays no part, and a
confidence is always a share among all classes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from layerknn.core.errors import ArgumentError, Option, some
from layerknn.core.tasks import MULTILABEL, SINGLE
from layerknn.data import media
from layerknn.data.batches import Batch
from layerknn.models.calling import Caller, Independent, Layers
from layerknn.models.networks.frameworks import adapt
from layerknn.models.preprocessors import Preparer
from layerknn.models.token_classifier import TokenClassifier


class ZeroShot(Caller):
    """A zero-shot pipeline, which picks among the classes' names."""

    framework = "zero-shot"
    takes = "raw"
    tolerance = 0.03

    def __init__(self, pipeline: Any, names: Sequence[str] | None) -> None:
        super().__init__(pipeline)
        if not names:
            raise ArgumentError(
                "A zero-shot pipeline needs the classes to pick among. Give them with ",
                Option("class_names"),
                ".",
            )
        self._names, self._weights = list(names), adapt(pipeline.model)
        # Only the pipeline for texts can rate each name by itself.
        of_texts = type(pipeline).__name__ == "ZeroShotClassificationPipeline"
        self.tasks = (SINGLE, MULTILABEL) if of_texts else (SINGLE,)

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        inputs = batch.inputs
        if "audio" in batch.originals:
            rate = self.native.feature_extractor.sampling_rate
            inputs = [media.resampled(sound, rate) for sound in inputs]
        inputs = media.all_pictures(inputs) if "image" in batch.originals else inputs
        return {}, [self.native(sample, candidate_labels=self._names) for sample in inputs]

    def independent(self, batch: Batch) -> Independent:
        rate = partial(self.native, candidate_labels=self._names, multi_label=True)
        return Independent({}, list(map(rate, batch.inputs)), gives="probabilities")

    def classes(self) -> Sequence[Any]:
        return self._names

    def fingerprint(self) -> str:
        return self._weights.fingerprint()


class Subclassed(Caller):
    """A pipeline of the user's, which may prepare its samples and decide in its own way."""

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        found = batch.originals
        if "text_pair" not in found:
            return super().__call__(batch)
        pairs = zip(found["text"], found["text_pair"], strict=True)
        return {}, self.native([{"text": text, "text_pair": pair} for text, pair in pairs])


def taken_apart(pipeline: Any, names: Sequence[str] | None) -> Caller | Preparer:
    """A classification pipeline as its network with a preparer, so that its layers are seen."""
    task, model = type(pipeline).__name__, pipeline.model
    if task.startswith("ZeroShot") and task.endswith("ClassificationPipeline"):
        return ZeroShot(pipeline, names)
    if type(pipeline).__module__.partition(".")[0] != "transformers":
        return Subclassed(pipeline)
    if task == "AudioClassificationPipeline":
        return Preparer(model, pipeline.feature_extractor)
    if task == "ImageClassificationPipeline":
        return Preparer(model, pipeline.image_processor)
    if task == "TextClassificationPipeline":
        return Preparer(model, pipeline.tokenizer, partial(_tokens, pipeline))
    if task == "TokenClassificationPipeline":
        chosen = pipeline._postprocess_params
        strategy = getattr(chosen.get("aggregation_strategy"), "value", "")
        preparer = Preparer(model, pipeline.tokenizer)
        return TokenClassifier(preparer, strategy, chosen.get("ignore_labels", ()))
    usable = (f"{kind}-classification" for kind in ("text", "token", "image", "audio", "zero-shot"))
    raise ArgumentError(
        f'A "{pipeline.task}" pipeline is no classifier. The tasks that classify are '
        f"{some(usable)}. For a language model that picks among words, see lk.LabelWords."
    )


def _tokens(pipeline: Any, text: str, pair: str | None, **options: Any) -> Any:
    """What the pipeline gives its network, with the tokenizer's options that it was made with."""
    sample = text if pair is None else {"text": text, "text_pair": pair}
    return pipeline.preprocess(sample, **pipeline._preprocess_params | options)
