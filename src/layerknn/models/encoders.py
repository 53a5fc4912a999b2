"""A second, general-purpose model, whose vectors are further layers."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError
from layerknn.core.outputs import Words
from layerknn.data import media
from layerknn.data.batches import Batch, is_array
from layerknn.models import hub, pieces, pretrained
from layerknn.models.calling import Layers, calling, evaluating, lent, originals, texts
from layerknn.models.pieces import TokenLimit
from layerknn.models.sentence import is_sentence_model
from layerknn.models.windows import Windows

LAYER = "encoder"
# An encoder of whole texts also gets a word with so many on either side, which weigh this much.
CONTEXT_WORDS, CONTEXT_WEIGHT = 2, 0.5
TEXTS_AT_ONCE = 1_024


def load(encoder: Any, device: Any = None, whole: bool = True) -> "Encoder":
    """The encoder for a name, a function, a sentence-transformers model or a fitted transformer.

    Unless `whole`, it gives the vectors of release 2.0: those of the start of a long text or sound,
    without the further modules and prompts of a named sentence-transformers model.
    """
    if isinstance(encoder, str | os.PathLike):
        return Named(hub.anchored(os.fspath(encoder)), device, whole)
    if not (callable(encoder) or hasattr(encoder, "transform")):
        raise ArgumentError(
            "encoder must be a Hugging Face or timm name, or a function from a batch of samples to "
            f"an array, not {encoder!r:.60}."
        )
    return Encoder(encoder, whole)


class Encoder:
    """The user's function. It gets a batch's texts, images or sounds, or else its inputs.

    Attributes:
        name: What loads it again, if anything does.
        layer: The name of its layer, or the start of their names.
        span: The values of black and white, for a pretrained encoder of images that come as arrays.
    """

    name: str | None = None
    layer = LAYER
    span: media.Span | None = None

    def __init__(self, function: Any, whole: bool) -> None:
        self._function = function
        reads_pieces = whole and is_sentence_model(function)
        self._limit = TokenLimit.of_sentence_model(function) if reads_pieces else None

    def __call__(self, batch: Batch) -> Layers:
        """float32 vectors (n, d) for one layer or more, whose names start with `encoder`."""
        given = self.samples(batch)
        with calling("The encoder", given):
            result = self._encode(given)
        parts = result.items() if isinstance(result, Mapping) else [("", result)]
        return {
            f"{self.layer}.{key}".rstrip("."): _vectors(vectors, len(batch))
            for key, vectors in parts
        }

    def of_words(self, given: Sequence[str], words: Words) -> Layers:
        """A row for each word: its vector, beside that of the word among its neighbours."""
        alone, around = [], []
        for text, spans in zip(given, words.split(words.spans), strict=True):
            starts, ends = spans.T.tolist()
            for place, (start, end) in enumerate(spans.tolist()):
                first, last = (
                    max(place - CONTEXT_WORDS, 0),
                    min(place + CONTEXT_WORDS, len(ends) - 1),
                )
                alone.append(text[start:end])
                around.append(text[starts[first] : ends[last]])
        rows = {text: row for row, text in enumerate(dict.fromkeys([*alone, *around]))}
        listed = list(rows)
        chunks = (listed[i : i + TEXTS_AT_ONCE] for i in range(0, len(listed), TEXTS_AT_ONCE))
        found = samples.joined([self(Batch(x, originals={"text": x})) for x in chunks])
        own, context = ([rows[text] for text in part] for part in (alone, around))
        units = {name: _units(vectors) for name, vectors in found.items()}
        return {name: np.hstack([x[own], CONTEXT_WEIGHT * x[context]]) for name, x in units.items()}

    def samples(self, batch: Batch) -> Any:
        """What the encoder sees of `batch`."""
        found = batch.originals
        if "text" in found and "text_pair" in found:
            return list(zip(found["text"], found["text_pair"], strict=True))
        kinds = [kind for kind in ("text", "image", "audio") if kind in found]
        if not kinds and isinstance(batch.inputs, dict) and len(batch.inputs) == 1:
            return next(iter(batch.inputs.values()))
        return found[kinds[0]] if kinds else batch.inputs

    def survey(self, batch: Batch) -> None:
        """Learns from some training samples what it has to know about their scale."""

    def _encode(self, given: Any) -> Any:
        function = self._function
        if hasattr(function, "encode") and hasattr(function, "similarity"):
            encode = partial(function.encode, show_progress_bar=False)
            if not (self._limit and isinstance(given[0], str | tuple)):
                return encode(given)
            single = isinstance(given[0], str)
            parts = self._limit.pieces([given] if single else list(zip(*given, strict=True)))
            return pieces.encoded(parts, lambda x: [encode([y[0] for y in x] if single else x)])[0]
        if not samples.is_a(function, "torch.nn.Module"):
            return (function if callable(function) else function.transform)(lent(given))
        torch = import_module("torch")
        weight = next(function.parameters(), torch.empty(0))
        if is_array(given):
            given = torch.as_tensor(samples.copied(given))
            given = given.to(weight.device, weight.dtype if given.is_floating_point() else None)
        with evaluating(function):
            return function(given)


class Named(Encoder):
    """A pretrained model. Its vectors have length 1."""

    def __init__(self, name: str, device: Any, whole: bool) -> None:
        self.name, self._pretrained, self._whole = name, pretrained.load(name, whole), whole
        if device:
            self._pretrained.model.to(device)

    def of_words(self, given: Sequence[str], words: Words) -> Layers:
        """The state of each word's first piece in a middle layer, if the model is a transformer."""
        if self._middle is None:
            return super().of_words(given, words)
        windows, depth = self._middle
        with calling("The encoder", given):
            tokens = windows(given, [depth])
        return {self.layer: _units(tokens.states[0][tokens.of_words(words)[0]])}

    @cached_property
    def _middle(self) -> tuple[Windows, int] | None:
        found = self._pretrained
        if "image" in found.takes or not getattr(found, "limit", None):
            return None
        model = getattr(found.model, "transformers_model", found.model)
        windows = Windows(model, found.limit.tokenizer, found.limit.most)
        return windows, len(windows.widths()) // 2

    def samples(self, batch: Batch) -> tuple[str, Any]:
        takes, who = self._pretrained.takes, f'The encoder "{self.name}"'
        kind = next((kind for kind in takes if kind in batch.originals), None)
        if kind is None and "image" in takes and (array := _images_among(batch)) is not None:
            return "image", array
        kind = kind or takes[0]
        return kind, texts(batch, who) if kind == "text" else originals(batch, kind, who)

    def survey(self, batch: Batch) -> None:
        kind, given = self.samples(batch)
        if kind == "image" and is_array(given):
            self.span = media.span_of(given)

    def _encode(self, given: tuple[str, Any]) -> Any:
        kind, values = given
        method = getattr(self._pretrained, kind)
        with import_module("torch").no_grad():
            if kind == "image":
                step, parts = pretrained.IMAGES_AT_ONCE, []
                for start in range(0, len(values), step):
                    (part,) = method(media.all_pictures(values[start : start + step], self.span))
                    parts.append(checks.as_array(part, "the vectors"))
                layers = [np.concatenate(parts)]
            elif kind == "text":
                layers = self._of_texts(values)
            else:
                layers = (
                    pieces.encoded(pieces.of_sounds(values), method)
                    if self._whole
                    else method(values)
                )
        units = list(map(_units, layers))
        return dict(zip(["middle", ""][-len(units) :], units, strict=True))

    def _of_texts(self, columns: list[list[str]]) -> list[Any]:
        model = self._pretrained
        if self._whole and model.limit:
            parts = model.limit.pieces(columns)
            return pieces.encoded(parts, lambda x: model.text(*map(list, zip(*x, strict=True))))
        if isinstance(model, pretrained.Sentences):
            columns = [list(map(" ".join, zip(*columns, strict=True)))]
        return model.text(*columns)


def _units(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)


def _images_among(batch: Batch) -> Any:
    inputs = batch.inputs
    parts = inputs.values() if isinstance(inputs, dict) else inputs
    parts = parts if isinstance(inputs, dict | tuple) else [inputs]
    return max(filter(media.are_pictures, parts), key=lambda part: part.ndim, default=None)


def _vectors(result: Any, count: int) -> np.ndarray:
    what = "the encoder's result"
    array = result.toarray() if samples.is_sparse(result) else checks.as_array(result, what)
    if array.ndim < 2 or len(array) != count or not array.size or array.dtype.kind not in "biuf":
        shown = f"{array.dtype} of shape {array.shape}" if array.ndim else f"{result!r:.60}"
        raise ArgumentError(
            f"For {count} samples the encoder returned {shown}. It must return numbers of shape "
            f"({count}, values)."
        )
    return np.array(array, np.float32).reshape(count, -1)
