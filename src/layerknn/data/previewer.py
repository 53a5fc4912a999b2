"""Finds in a batch what a person would want to see of each sample."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from layerknn.core import checks, samples
from layerknn.core.errors import Error
from layerknn.data import media, previews
from layerknn.data.batches import Batch, arrays_of, is_array, is_bare
from layerknn.data.previews import Size

# Smaller matrices are more likely to be a few features over time than an image.
LEAST_SIDE = 8
POSTPONED_BYTES = 2**26


@dataclass(frozen=True)
class Postponed:
    """The preview of one sample of a batch. `bytes` makes it, together with the batch's others."""

    make: Callable[[], list[bytes]]
    position: int

    def __bytes__(self) -> bytes:
        return self.make()[self.position]

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


Preview = bytes | Postponed


class Previewer:
    """Makes a preview of each sample: from the batch's originals, or else from its inputs.

    Args:
        model: The framework's own model. A Hugging Face one names the tokenizer for token ids.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, batch: Batch, size: Size = previews.SMALL) -> list[bytes]:
        found, inputs = batch.originals, batch.inputs
        if "text" in found and "text_pair" in found:
            pairs = zip(found["text"], found["text_pair"], strict=True)
            return [previews.of_text(*map(str, pair), size=size) for pair in pairs]
        for key, make in _ORIGINALS.items():
            if is_array(found.get(key)):
                return _of_array(found[key], size)
            if any(made := [make(original, size) for original in found.get(key, ())]):
                return made
        if samples.is_frame(inputs):
            return _of_table(inputs, size)
        if isinstance(inputs, list):
            return [_of_sample(sample, size) for sample in inputs]
        if isinstance(inputs, dict) and is_bare(batch) and not all(map(is_array, inputs.values())):
            rows = zip(*inputs.values(), strict=True)
            return [_of_row(zip(inputs, row, strict=True), size) for row in rows]
        return self._of_arrays(inputs, size)

    def for_report(self, batch: Batch) -> list[bytes]:
        """Large enough for a person to answer the input."""
        return self(batch, previews.MEDIUM)

    def _of_arrays(self, inputs: Any, size: Size) -> list[bytes]:
        named = inputs if isinstance(inputs, dict) else {}
        arrays = [part for part in arrays_of(inputs) if hasattr(part, "ndim")]
        main = named.get("pixel_values", named.get("input_ids", next(iter(arrays), None)))
        if main is None or not hasattr(main, "ndim"):
            return [b""] * samples.count(inputs)
        if samples.is_frame(main):
            return _of_table(main, size)
        if main.ndim == 2 and "int" in str(main.dtype) and not samples.is_sparse(main):
            tokens = checks.as_array(main, "the inputs")
            # A folder without tokenizer files yields one that knows the special tokens only.
            if self._tokenizer is not None and tokens.max(initial=0) < len(self._tokenizer):
                texts = self._tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
                # WordPiece decodes "don't" as "don ' t".
                return [previews.of_text(text.replace(" ' ", "'"), size=size) for text in texts]
            if "attention_mask" in named:
                masks = checks.as_array(named["attention_mask"], "the inputs") != 0
                if masks.shape == tokens.shape:
                    pairs = zip(tokens, masks, strict=True)
                    return [previews.of_numbers(row[None, mask])[0] for row, mask in pairs]
        return _of_array(main, size)

    def postponing(self, room: int = POSTPONED_BYTES) -> Callable[[Batch], Sequence[Preview]]:
        """For previews that may never be shown: keeps a copy of each batch while there is `room`.

        A copy costs far less than a preview, but it is larger.
        """

        def preview(batch: Batch) -> Sequence[Preview]:
            nonlocal room
            room -= samples.size((batch.inputs, batch.originals))
            if room < 0:
                return self(batch)
            kept = Batch(samples.copied(batch.inputs), originals=samples.copied(batch.originals))
            make = cache(partial(self, kept))
            return [Postponed(make, position) for position in range(len(batch))]

        return preview

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer that lies beside the model's weights. Nothing is downloaded."""
        transformers = sys.modules.get("transformers")
        if transformers is None or not hasattr(self._model, "modules"):
            return None
        for module in self._model.modules():
            if name := getattr(module, "name_or_path", None):
                # Whatever keeps a tokenizer from loading, the build can go on with token ids.
                with suppress(Exception):
                    return transformers.AutoTokenizer.from_pretrained(
                        name, local_files_only=True, trust_remote_code=False
                    )
                break
        return None


def _of_sample(sample: Any, size: Size) -> bytes:
    """Whatever the model was given in a list."""
    if isinstance(sample, Mapping) and not samples.is_sound(sample):
        return _of_row(sample.items(), size)
    if isinstance(sample, tuple | list) and samples.are_raw(sample):
        return previews.of_text(*map(str, sample), size=size)
    if hasattr(sample, "ndim") and sample.ndim:
        return _of_array(sample[None], size)[0]
    return previews.of_text(str(sample), size=size)


def _of_row(cells: Iterable[tuple[Any, Any]], size: Size) -> bytes:
    def shown(value: Any) -> str:
        if samples.is_gap(value):
            return "(missing)"
        return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)

    return previews.of_text("\n".join(f"{name}: {shown(x)}" for name, x in cells), size=size)


def _of_table(frame: Any, size: Size) -> list[bytes]:
    """Plain numbers stay numbers, which a report names by the run's columns."""
    if all(kind.kind in "biuf" for kind in frame.dtypes) and not frame.isna().any(axis=None):
        return previews.of_numbers(samples.numbers_of(frame))
    cells = frame.iloc[:, : previews.VALUES].to_numpy(object)
    return [_of_row(zip(frame, row, strict=False), size) for row in cells]


def _of_text(text: Any, size: Size) -> bytes:
    return previews.of_text(text, size=size) if isinstance(text, str) else b""


def _of_audio(original: Any, size: Size) -> bytes:
    with suppress(Error):
        array, rate = media.sound(original).values()
        start = {"array": array[: size.seconds * rate], "sampling_rate": rate}
        return previews.of_sound(media.resampled(start, size.rate), len(array) / rate, size)
    return b""


def _of_image(original: Any, size: Size) -> bytes:
    if isinstance(original, Image.Image):
        return previews.of_image(original, size)
    if is_array(original):
        return _of_array(original[None], size)[0]
    if isinstance(original, str | os.PathLike):
        with suppress(OSError, Image.DecompressionBombError), Image.open(original) as image:
            image.draft(None, (size.side, size.side))
            return previews.of_image(ImageOps.exif_transpose(image), size)
    return b""


def _of_array(array: Any, size: Size) -> list[bytes]:
    """Images with channels first, last or absent. Anything else is a row of numbers."""
    if samples.is_sparse(array):
        return previews.of_numbers(array[:, : previews.VALUES].toarray())
    if not is_array(array):
        return [_of_row(enumerate(row), size) for row in array.reshape(len(array), -1)]
    shape = tuple(array.shape[1:])
    if len(shape) == 2 and min(shape) >= LEAST_SIDE:
        return _of_array(array[:, None], size)
    if len(shape) != 3:
        return previews.of_numbers(checks.as_array(array, "the inputs").reshape(len(array), -1))
    # Skipping pixels before the copy keeps large images cheap, also on an accelerator.
    step = max(1, max(shape) // (size.side * 3 // 2))
    if shape[2] < shape[0]:
        images = checks.as_array(array[:, ::step, ::step], "the inputs").transpose(0, 3, 1, 2)
    else:
        images = checks.as_array(array[:, :, ::step, ::step], "the inputs")
    return previews.of_tensors(images[:, : 3 if images.shape[1] in (3, 4) else 1], size)


_ORIGINALS = {"text": _of_text, "image": _of_image, "audio": _of_audio}
