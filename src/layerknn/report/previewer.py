"""Finds in a batch what a person would want to see of each sample."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from PIL import Image, ImageOps

from layerknn import checks
from layerknn.capturing.batches import Batch, arrays_of, is_array, map_inputs
from layerknn.report import previews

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
    """Makes a preview of each sample: from the batch's `text` or `image`, or else its inputs.

    Args:
        model: The framework's own model. A Hugging Face one names the tokenizer for token ids.
    """

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, batch: Batch) -> list[bytes]:
        for key, originals in batch.originals.items():
            if is_array(originals):
                return _of_array(originals)
            if hasattr(originals, "__len__") and len(originals) == len(batch):
                made = [_of_image(x) if key == "image" else _of_text(x) for x in originals]
                if any(made):
                    return made
        named = batch.inputs if isinstance(batch.inputs, dict) else {}
        main = named.get("pixel_values", named.get("input_ids", arrays_of(batch.inputs)[0]))
        if main.ndim == 2 and "int" in str(main.dtype):
            tokens = checks.as_array(main, "the inputs")
            # A folder without tokenizer files yields one that knows the special tokens only.
            if self._tokenizer is not None and tokens.max(initial=0) < len(self._tokenizer):
                texts = self._tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
                # WordPiece decodes "don't" as "don ' t".
                return [previews.of_text(text.replace(" ' ", "'")) for text in texts]
            if "attention_mask" in named:
                masks = checks.as_array(named["attention_mask"], "the inputs") != 0
                if masks.shape == tokens.shape:
                    pairs = zip(tokens, masks, strict=True)
                    return [previews.of_numbers(row[None, mask])[0] for row, mask in pairs]
        return _of_array(main)

    def postponing(self, room: int = POSTPONED_BYTES) -> Callable[[Batch], Sequence[Preview]]:
        """For previews that may never be shown: keeps a copy of each batch while there is `room`.

        A copy costs far less than a preview, but it is larger.
        """

        def preview(batch: Batch) -> Sequence[Preview]:
            nonlocal room
            room -= sum(map(_size, (*arrays_of(batch.inputs), *batch.originals.values())))
            if room < 0:
                return self(batch)
            kept = Batch(map_inputs(_copy, batch.inputs), originals=_copy(batch.originals))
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


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    return getattr(value, "nbytes", None) or sys.getsizeof(value)


def _copy(value: Any) -> Any:
    """A tensor's slice would be copied with all of its storage."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copy, value))
    return value.detach().clone() if hasattr(value, "detach") else copy(value)


def _of_text(text: Any) -> bytes:
    return previews.of_text(text) if isinstance(text, str) else b""


def _of_image(original: Any) -> bytes:
    if isinstance(original, Image.Image):
        return previews.of_image(original)
    if is_array(original):
        return _of_array(original[None])[0]
    if isinstance(original, str | os.PathLike):
        with suppress(OSError, Image.DecompressionBombError), Image.open(original) as image:
            image.draft(None, (previews.SIDE, previews.SIDE))
            return previews.of_image(ImageOps.exif_transpose(image))
    return b""


def _of_array(array: Any) -> list[bytes]:
    """Images with channels first, last or absent. Anything else is a row of numbers."""
    shape = tuple(array.shape[1:])
    if len(shape) == 2 and min(shape) >= LEAST_SIDE:
        return _of_array(array[:, None])
    if len(shape) != 3:
        return previews.of_numbers(checks.as_array(array, "the inputs").reshape(len(array), -1))
    # Skipping pixels before the copy keeps large images cheap, also on an accelerator.
    step = max(1, max(shape) // (previews.SIDE * 3 // 2))
    if shape[2] < shape[0]:
        images = checks.as_array(array[:, ::step, ::step], "the inputs").transpose(0, 3, 1, 2)
    else:
        images = checks.as_array(array[:, :, ::step, ::step], "the inputs")
    return previews.of_tensors(images[:, : 3 if images.shape[1] in (3, 4) else 1])
