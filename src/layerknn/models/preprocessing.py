"""Turns samples into the batches that the model takes."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import Error
from layerknn.data.media import Depth, features
from layerknn.data.records import Sample, Samples
from layerknn.data.settings import Kind, Settings, refuse_given
from layerknn.models import images, placed, pretrained, texts
from layerknn.models.preprocessors import tensors_for
from layerknn.models.specs import Loaded

Encoder = Callable[[Sequence[Sample]], dict[str, Any]]
# Previews and any encoder see an image at up to this size, which bounds a batch's memory.
KEPT_SIDE = 1_024
IMAGE_OPTIONS = ("image_size", "pixel_max", "mean", "std")
OPTIONS = ("max_length", "bit_depth", *IMAGE_OPTIONS)


@dataclass(frozen=True)
class Batches:
    """Samples as the `Monitor` takes them.

    Attributes:
        indices: The class index or name for each label as typed, if the labels are used.
    """

    samples: Samples
    encode: Encoder
    size: int
    indices: Mapping[str, Any] | None = None

    @property
    def num_samples(self) -> int:
        return self.samples.count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for chunk in self.samples.chunks(self.size):
            batch = self.encode(chunk)
            if self.indices:
                found = [self.indices[str(sample.label)] for sample in chunk]
                batch["labels"] = np.array(found, object if str in map(type, found) else None)
            if self.samples.kind in ("image", "audio"):
                batch["path"] = [os.fsencode(x.value).decode(errors="replace") for x in chunk]
            if chunk[0].id is not None:
                batch["id"] = [sample.id for sample in chunk]
            yield batch


def encoder(
    loaded: Loaded, settings: Settings, kind: Kind, first: Sample, pool: str
) -> tuple[Encoder, Settings]:
    """The function that prepares samples of `kind`, and the settings that reproduce it."""
    if kind == "arrays":
        return lambda chunk: _stacked([sample.value for sample in chunk]), settings
    own = loaded.preprocessor
    # The user's function does not tell what it takes, but the training data did.
    takes = loaded.takes or (None if own is None else settings.input_kind)
    if takes not in (None, kind):
        raise Error(f"{first.place}: this is {kind} data, but the model takes {takes} data.")
    if kind == "features":
        prepare = np.asarray if own is None else own
        return lambda chunk: _named(
            _call(prepare, chunk[0], np.stack([s.value for s in chunk]))
        ), settings
    if kind == "text":
        if own is None:
            raise Error(
                f"{first.place}: this is a text, but the model brings no tokenizer. Give one with "
                "--preprocessor, or have module:function return (model, tokenizer)."
            )
        tokenize = _tokenizing(loaded, settings.max_length, pool) if loaded.takes else own
        return partial(_texts, tokenize), settings
    if kind == "audio":
        if own is None:
            raise Error(
                f"{first.place}: this is a sound, but the model brings no feature extractor. Give "
                "one with --preprocessor, or have module:function return (model, function)."
            )
        return partial(_sounds, partial(_heard, own)), settings
    if own is not None:
        tensors = tensors_for(loaded.model)
        transform = (
            (lambda image: _only_row(own(image, return_tensors=tensors)))
            if hasattr(own, "model_input_names")
            else own
        )
    elif hasattr(loaded.native, "pretrained_cfg"):
        own_values = settings.image_size, settings.mean, settings.std
        transform = pretrained.timm_transform(loaded.native, *own_values)
    else:
        settings = images.completed(settings, loaded, first)
        transform = images.plain_transform(settings, loaded)
    return partial(_images, transform, Depth(settings.bit_depth)), settings


def refuse_unused(loaded: Loaded, options: Mapping[str, Any], kind: Kind) -> None:
    """Refuses those of a command's `options` that play no part in preparing samples of `kind`."""
    used = ["max_length"] if kind == loaded.takes == "text" else []
    if kind == "image" and loaded.preprocessor is None:
        used = [x for x in IMAGE_OPTIONS if not (loaded.takes and x == "pixel_max")]
    used += ["bit_depth"] * (kind == "image")
    refuse_given(
        options,
        (name for name in OPTIONS if name not in used),
        f"on {kind} data with this model, which takes it as it is or brings its own preprocessing",
    )


def _tokenizing(loaded: Loaded, chosen: int | None, pool: str) -> texts.Tokenizing:
    tokenizer, fixed = loaded.preprocessor, texts.fixed_length(loaded.model)
    if fixed and chosen not in (None, fixed):
        raise Error(f"The model takes exactly {fixed} tokens. Leave out --max-length.")
    most = fixed or texts.most_tokens(tokenizer, loaded.native, chosen)
    if chosen and chosen > most:
        raise Error(f"The model takes at most {most} tokens. Lower --max-length, or leave it out.")
    return texts.Tokenizing(tokenizer, loaded.model, pool, chosen)


def _texts(tokenize: Callable[..., Any], chunk: Sequence[Sample]) -> dict[str, Any]:
    originals = {"text": [sample.value for sample in chunk]}
    if chunk[0].pair is not None:
        originals["text_pair"] = [sample.pair for sample in chunk]
    return {**_named(_call(tokenize, chunk[0], *originals.values())), **originals}


def _images(transform: images.Transform, depth: Depth, chunk: Sequence[Sample]) -> dict[str, Any]:
    """Only one image at a time is in memory at its full size."""
    inputs, kept = [], []
    for sample in chunk:
        image = placed.picture(sample, depth)
        inputs.append(_named(_call(transform, sample, image)))
        if any(array.shape != inputs[0][key].shape for key, array in inputs[-1].items()):
            raise Error(
                f"{sample.place}: preprocessing gives this image another size than the others. "
                "Make it resize them."
            )
        image.thumbnail((KEPT_SIDE, KEPT_SIDE))
        kept.append(image)
    depth.check()
    return {**_stacked(inputs), "image": kept}


def _sounds(transform: Callable[[Any], Any], chunk: Sequence[Sample]) -> dict[str, Any]:
    clips = list(map(placed.sound, chunk))
    inputs = [_named(_call(transform, *pair)) for pair in zip(chunk, clips, strict=True)]
    return {**_stacked(inputs), "audio": clips}


def _heard(preprocessor: Any, sound: dict[str, Any]) -> Any:
    """By a Hugging Face feature extractor, or the user's function of a waveform and its rate."""
    if hasattr(preprocessor, "sampling_rate"):
        return _only_row(features(preprocessor, sound))
    return preprocessor(sound["array"], sound["sampling_rate"])


def _call(function: Callable[..., Any], sample: Sample, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise Error(
            f"{sample.place}: preprocessing failed here or later in the batch "
            f"({type(error).__name__}: {error}). Check that the data suits the model."
        ) from error


def _named(inputs: Any) -> dict[str, np.ndarray]:
    inputs = inputs if isinstance(inputs, Mapping) else {"inputs": inputs}
    return {key: checks.as_array(array, "the preprocessed inputs") for key, array in inputs.items()}


def _only_row(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: array[0] for key, array in inputs.items()}


def _stacked(rows: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
