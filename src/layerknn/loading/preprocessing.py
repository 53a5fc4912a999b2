"""Turns samples into the batches that the model takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.errors import Error, warn
from layerknn.loading import images
from layerknn.loading.models import Loaded
from layerknn.loading.samples import Sample, Samples
from layerknn.loading.settings import Kind, Settings, refuse_given

Encoder = Callable[[Sequence[Sample]], dict[str, Any]]
PREVIEW_SIDE = 256
USUAL_MAX_LENGTH = 512
IMAGE_OPTIONS = ("image_size", "pixel_max", "mean", "std")
OPTIONS = ("max_length", *IMAGE_OPTIONS)


@dataclass(frozen=True)
class Batches:
    """Samples as the `Monitor` takes them. `indices` gives each label's class, if they have any."""

    samples: Samples
    encode: Encoder
    size: int
    indices: Mapping[str, int] | None = None

    @property
    def num_samples(self) -> int:
        return self.samples.count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for chunk in self.samples.chunks(self.size):
            batch = self.encode(chunk)
            if self.indices:
                batch["labels"] = np.array([self.indices[str(sample.label)] for sample in chunk])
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
            _call(prepare, np.stack([s.value for s in chunk]), chunk[0])
        ), settings
    if kind == "text":
        if own is None:
            raise Error(
                f"{first.place}: this is a text, but the model brings no tokenizer. Give one with "
                "--preprocessor, or have module:function return (model, tokenizer)."
            )
        tokenize = _tokenizing(own, loaded, settings, pool) if loaded.takes else own
        return partial(_texts, tokenize), settings
    if own is not None:
        transform = (
            (lambda image: _only_row(own(image, return_tensors="np")))
            if hasattr(own, "model_input_names")
            else own
        )
    elif hasattr(loaded.native, "pretrained_cfg"):
        transform = images.timm_transform(settings, loaded.native)
    else:
        settings = images.completed(settings, loaded, first)
        transform = images.plain_transform(settings, loaded)
    return partial(_images, transform), settings


def refuse_unused(loaded: Loaded, options: Mapping[str, Any], kind: Kind) -> None:
    """Refuses those of a command's `options` that play no part in preparing samples of `kind`."""
    used = ["max_length"] if kind == loaded.takes == "text" else []
    if kind == "image" and loaded.preprocessor is None:
        used = [x for x in IMAGE_OPTIONS if not (loaded.takes and x == "pixel_max")]
    refuse_given(
        options,
        (name for name in OPTIONS if name not in used),
        f"on {kind} data with this model, which takes it as it is or brings its own preprocessing",
    )


def _tokenizing(
    tokenizer: Any, loaded: Loaded, settings: Settings, pool: str
) -> Callable[[list[str]], Any]:
    config = getattr(loaded.native, "config", None)
    if tokenizer.pad_token is None:  # Decoders are often saved without one.
        padding = getattr(config, "pad_token_id", None)
        tokenizer.pad_token_id = tokenizer.eos_token_id if padding is None else padding
    if config is not None and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    expected = loaded.model.expected()
    shapes = expected.shapes.values() if expected.declared else ()
    fixed = next((shape[0] for shape in shapes if shape), None)
    if fixed and settings.max_length not in (None, fixed):
        raise Error(f"The model takes exactly {fixed} tokens. Leave out --max-length.")
    options = {
        "max_length": fixed or _max_length(tokenizer, config, settings.max_length),
        # A flattened layer has the same width in every batch only if the texts have one length.
        "padding": "max_length" if fixed or pool == "flatten" else True,
    }
    # A model cannot run on no tokens at all.
    nothing = "" if tokenizer("")["input_ids"] else tokenizer.pad_token

    def tokenize(texts: list[str]) -> Any:
        texts = [text if text.strip() else nothing for text in texts]
        tokens = tokenizer(texts, truncation=True, return_tensors="np", **options)
        if any(encoding.overflowing for encoding in tokens.encodings or ()):
            warn(f"Some texts are cut to {options['max_length']} tokens.")
        return tokens

    return tokenize


def _max_length(tokenizer: Any, config: Any, chosen: int | None) -> int:
    # A tokenizer that has no limit gives a huge number, and XLNet gives −1 positions.
    stated, positions = tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0)
    limit = min(stated, positions) if positions > 0 else stated
    if chosen and chosen > limit:
        raise Error(f"The model takes at most {limit} tokens. Lower --max-length, or leave it out.")
    return chosen or (limit if stated < 10**9 else min(limit, USUAL_MAX_LENGTH))


def _texts(tokenize: Callable[[list[str]], Any], chunk: Sequence[Sample]) -> dict[str, Any]:
    texts = [sample.value for sample in chunk]
    return {**_named(_call(tokenize, texts, chunk[0])), "text": texts}


def _images(transform: images.Transform, chunk: Sequence[Sample]) -> dict[str, Any]:
    """Only one image at a time is in memory at its full size."""
    inputs, previews = [], []
    for sample in chunk:
        image = images.opened(sample)
        inputs.append(_named(_call(transform, image, sample)))
        if any(array.shape != inputs[0][key].shape for key, array in inputs[-1].items()):
            raise Error(
                f"{sample.place}: preprocessing gives this image another size than the others. "
                "Make it resize them."
            )
        image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
        previews.append(image)
    return {**_stacked(inputs), "image": previews}


def _call(function: Callable[[Any], Any], argument: Any, sample: Sample) -> Any:
    try:
        return function(argument)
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
