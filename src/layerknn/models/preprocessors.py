"""Turns texts, images and sounds into the inputs of a network."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.data import media
from layerknn.data.batches import Batch, batch_of, is_array, is_bare
from layerknn.models import hub, pretrained
from layerknn.models.calling import calling, originals, texts
from layerknn.models.networks.frameworks import Model
from layerknn.models.texts import Tokenizing, give_padding

KINDS = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "audio",
    "input_features": "audio",
}


@dataclass(frozen=True)
class Transform:
    """A function of one PIL image, as torchvision's and timm's transforms are."""

    function: Callable[[Any], Any]

    def __call__(self, images: list[Any]) -> np.ndarray:
        return np.stack([checks.as_array(self.function(image), "an image") for image in images])


@dataclass
class Preparer:
    """A network, and what turns a batch of raw samples into its inputs.

    Attributes:
        tool: A tokenizer, an image processor, a feature extractor, a `Transform`, or a function of
            a batch of samples. Without one, the model's own is loaded when raw samples first come.
        adapted: The network behind its adapter, once `serving` has said so.
    """

    model: Any
    tool: Any = None
    most_tokens: int | None = None
    adapted: Model | None = None
    pool: str = "auto"

    def serving(self, adapted: Model, pool: str) -> "Preparer":
        """This preparer, for a run that pools so."""
        if kind_prepared(self.tool) == "text":
            give_padding(self.tool, self.model)
        return replace(self, adapted=adapted, pool=pool)

    def find_tool(self) -> None:
        """Loads the model's own, unless there is one."""
        if self.tool is None:
            self.tool = beside(self.model)
            if kind_prepared(self.tool) == "text":
                give_padding(self.tool, self.model)

    def applies(self, batch: Batch) -> bool:
        """Whether the batch is not yet as the network takes it."""
        if self.tool is not None and kind_prepared(self.tool) is None:
            return True
        main = getattr(self.model, "main_input_name", None)
        if isinstance(batch.inputs, dict) and is_array(batch.inputs.get(main)):
            return False
        known = self.tool is not None or kind_taken(self.model) in batch.originals
        # Bytes are images still to be processed, and other arrays are what a processor made.
        pixels = self._kind == "image" and str(getattr(batch.inputs, "dtype", "")).endswith("uint8")
        return (pixels and self.tool is not None) or (known and is_bare(batch))

    def parts(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each sound goes alone, because padding changes what many audio models hear."""
        for batch in batches:
            if self._kind == "audio" and self.applies(batch):
                yield from (batch.take(slice(row, row + 1)) for row in range(len(batch)))
            else:
                yield batch

    def raw(self, batch: Batch) -> Batch:
        """The batch with its texts, images or sounds as its inputs, in a list."""
        found = batch.originals
        if self._kind and not is_array(batch.inputs):
            originals(batch, self._kind, "The model")
        if "image" in found and self._kind != "text":
            images = media.all_pictures(found["image"]) if self._kind else found["image"]
            return replace(batch, inputs=images, originals={**found, "image": images})
        if "text_pair" in found and "text" in found:
            return replace(batch, inputs=list(zip(found["text"], found["text_pair"], strict=True)))
        return replace(batch, inputs=found.get("text", found.get("audio", batch.inputs)))

    def __call__(self, batch: Batch) -> Batch:
        """One of `parts`, with the network's inputs."""
        if not self.applies(batch):
            return batch
        self.find_tool()
        with calling("The preprocessor", batch.inputs):
            inputs = self._inputs(batch)
        return replace(batch, inputs=batch_of(inputs).inputs, left_out=())

    def _inputs(self, batch: Batch) -> Any:
        if self._kind == "text":
            return self._tokenize(*texts(batch, "The model"))
        if self._kind == "audio":
            (sound,) = originals(batch, "audio", "The model")
            return media.features(self.tool, sound)
        if self._kind is None:
            return self.tool(self.raw(batch).inputs)
        given = batch.inputs if is_array(batch.inputs) else originals(batch, "image", "The model")
        images = media.all_pictures(given)
        if isinstance(self.tool, Transform):
            return self.tool(images)
        assert self.adapted is not None
        return self.tool(images, return_tensors=tensors_for(self.adapted))

    @property
    def _kind(self) -> str | None:
        return kind_taken(self.model) if self.tool is None else kind_prepared(self.tool)

    @cached_property
    def _tokenize(self) -> Tokenizing:
        assert self.adapted is not None
        most = self.most_tokens
        return Tokenizing(self.tool, self.adapted, self.pool, most, announces=not most)


def kind_taken(model: Any) -> str | None:
    """Whether a Hugging Face or timm model takes `text`, `image` or `audio`."""
    own = "image" if hasattr(model, "pretrained_cfg") else None
    return KINDS.get(getattr(model, "main_input_name", ""), own)


def kind_prepared(tool: Any) -> str | None:
    """Whether a preprocessor takes `text`, `image` or `audio`. A function does not say."""
    if hasattr(tool, "tokenize"):
        return "text"
    if hasattr(tool, "sampling_rate"):
        return "audio"
    is_processor = "pixel_values" in getattr(tool, "model_input_names", ())
    return "image" if is_processor or isinstance(tool, Transform) else None


def tensors_for(model: Model) -> str:
    """What to ask an image processor for. Some return only torch's tensors."""
    return "pt" if model.framework == "torch" else "np"


def beside(model: Any) -> Any:
    """A timm model's transform, or the preprocessor in a Hugging Face model's folder."""
    if hasattr(model, "pretrained_cfg"):
        return Transform(pretrained.timm_transform(model))
    kind, name = kind_taken(model), getattr(model, "name_or_path", None)
    if not (kind and name):
        raise ArgumentError(
            "The model takes numbers, and names no folder with a preprocessor for these samples. "
            "Tokenise texts and convert images to tensors first, or pass (model, preprocessor)."
        )
    if kind == "text":
        return hub.tokenizer(name)
    source = "AutoImageProcessor" if kind == "image" else "AutoFeatureExtractor"
    return hub.load(source, name, "preprocessor of")
