"""Hugging Face pipelines, and models that come with what prepares their samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.capturing.batches import Batch, batch_of, is_array, is_bare
from layerknn.capturing.frameworks import adapt
from layerknn.classifiers import hub, media
from layerknn.classifiers.calling import (
    Caller,
    Layers,
    calling,
    depths,
    evaluating,
    originals,
    texts,
)
from layerknn.errors import ArgumentError, Option, some, warn

KINDS = {"input_ids": "text", "pixel_values": "image", "input_values": "audio"}
KINDS["input_features"] = "audio"


@dataclass
class Preparer:
    """A network, and what turns a batch of raw samples into its inputs.

    Attributes:
        tool: A tokenizer, an image processor, or a function of a batch of samples. Without one,
            that which lies beside a Hugging Face model is loaded when raw samples first come.
    """

    model: Any
    tool: Any = None
    most_tokens: int | None = None

    def applies(self, batch: Batch) -> bool:
        """Whether the batch is not yet as the network takes it."""
        if self.tool is not None and not hasattr(self.tool, "model_input_names"):
            return True
        main = getattr(self.model, "main_input_name", None)
        if isinstance(batch.inputs, dict) and is_array(batch.inputs.get(main)):
            return False
        known = self.tool is not None or kind_taken(self.model) in batch.originals
        # Bytes are images still to be processed, and other arrays are what a processor made.
        pixels = self.tool is not None and str(getattr(batch.inputs, "dtype", "")).endswith("uint8")
        return pixels or (known and is_bare(batch))

    def raw(self, batch: Batch) -> Batch:
        """The batch with its texts or images as its inputs, in a list."""
        found = batch.originals
        if "image" in found and not hasattr(self.tool, "tokenize"):
            ours = self.tool is None or hasattr(self.tool, "model_input_names")
            images = media.all_pictures(found["image"]) if ours else found["image"]
            return replace(batch, inputs=images, originals={**found, "image": images})
        if "text_pair" in found and "text" in found:
            return replace(batch, inputs=list(zip(found["text"], found["text_pair"], strict=True)))
        return replace(batch, inputs=found.get("text", found.get("audio", batch.inputs)))

    def __call__(self, batch: Batch) -> Batch:
        """The batch with the network's inputs."""
        if not self.applies(batch):
            return batch
        tool = self.tool = beside(self.model) if self.tool is None else self.tool
        with calling("The preprocessor", batch.inputs):
            if hasattr(tool, "tokenize"):
                with hub.TOKENIZING:
                    inputs = self._tokenised(tool, batch)
            elif hasattr(tool, "model_input_names"):
                images = batch.originals.get("image", batch.inputs)
                inputs = tool(media.all_pictures(images), return_tensors="pt")
            else:
                inputs = tool(self.raw(batch).inputs)
        return replace(batch, inputs=batch_of(inputs).inputs, left_out=())

    def _tokenised(self, tokenizer: Any, batch: Batch) -> Any:
        config, columns = getattr(self.model, "config", None), texts(batch, "The model")
        config = config.get_text_config() if hasattr(config, "get_text_config") else None
        padding = getattr(config, "pad_token_id", None)
        if tokenizer.pad_token is None:  # Decoders are often saved without one.
            tokenizer.pad_token_id = tokenizer.eos_token_id if padding is None else padding
        if config is not None and padding is None:
            config.pad_token_id = tokenizer.pad_token_id
        most = self.most_tokens or hub.most_tokens(tokenizer, config)
        tokens = tokenizer(
            *columns, padding=True, truncation=True, max_length=most, return_tensors="np"
        )
        if not self.most_tokens and any(x.overflowing for x in tokens.encodings or ()):
            warn(f"Some texts are cut to {most} tokens.")
        return tokens


def kind_taken(model: Any) -> str | None:
    """Whether a Hugging Face model takes `text`, `image` or `audio`."""
    return KINDS.get(getattr(model, "main_input_name", ""))


def beside(model: Any) -> Any:
    """The tokenizer, image processor or feature extractor in a Hugging Face model's folder."""
    kind, name = KINDS[model.main_input_name], model.name_or_path
    if not name:
        raise ArgumentError(
            f"The model takes numbers, and names no folder with a preprocessor for {kind} samples. "
            "Tokenise texts and convert images to tensors first, or pass (model, preprocessor)."
        )
    if kind == "text":
        return hub.tokenizer(name)
    source = "AutoImageProcessor" if kind == "image" else "AutoFeatureExtractor"
    return hub.load(source, name, "preprocessor of")


class Listening(Caller):
    """A Hugging Face audio classifier. Its layers are hidden states, averaged over the sound."""

    framework = "transformers audio"
    layered = True
    takes = "raw"
    tolerance = 0.03

    def __init__(self, model: Any, extractor: Any) -> None:
        super().__init__(model)
        self._extractor, self._weights = extractor, adapt(model)

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        sounds = originals(batch, "audio", "The model")
        with evaluating(self.native):
            heard = [hub.heard(self.native, self._extractor, sound) for sound in sounds]
        if not hasattr(heard[0][0], "logits") or heard[0][0].logits.ndim != 2:
            raise ArgumentError(f"{type(self.native).__name__} gives no score for each class.")
        scores = np.concatenate([checks.as_array(x.logits, "the scores") for x, _ in heard])
        kept = depths(len(heard[0][1]))
        layers = {f"hidden.{i}": np.stack([states[i] for _, states in heard]) for i in kept}
        return {**layers, ":output": scores}, scores

    def classes(self) -> Sequence[Any] | None:
        return self._weights.class_names() or range(self.native.config.num_labels)

    def fingerprint(self) -> str:
        return self._weights.fingerprint()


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

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        inputs = batch.inputs
        if "audio" in batch.originals:
            rate = self.native.feature_extractor.sampling_rate
            inputs = [media.resampled(sound, rate) for sound in inputs]
        inputs = media.all_pictures(inputs) if "image" in batch.originals else inputs
        return {}, [self.native(sample, candidate_labels=self._names) for sample in inputs]

    def classes(self) -> Sequence[Any]:
        return self._names

    def fingerprint(self) -> str:
        return self._weights.fingerprint()


def taken_apart(pipeline: Any, names: Sequence[str] | None) -> Caller | Preparer:
    """A classification pipeline as its network with a preparer, so that its layers are seen."""
    task, model = type(pipeline).__name__, pipeline.model
    if task.startswith("ZeroShot") and task.endswith("ClassificationPipeline"):
        return ZeroShot(pipeline, names)
    if task == "AudioClassificationPipeline":
        return Listening(model, pipeline.feature_extractor)
    if task == "ImageClassificationPipeline":
        return Preparer(model, pipeline.image_processor)
    if task == "TextClassificationPipeline":
        limit = getattr(pipeline, "_preprocess_params", {}).get("max_length")
        return Preparer(model, pipeline.tokenizer, limit)
    if type(pipeline).__module__.partition(".")[0] != "transformers":
        return Caller(pipeline)  # A subclass may prepare its samples in its own way.
    usable = (f"{kind}-classification" for kind in ("text", "image", "audio", "zero-shot"))
    raise ArgumentError(
        f'A "{pipeline.task}" pipeline does not give one class per sample. The tasks that do are '
        f"{some(usable)}. For a language model that picks among words, see lk.LabelWords."
    )
