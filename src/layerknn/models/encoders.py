"""A second, general-purpose model, whose vectors are further layers.

It is the user's function, or a pretrained model by its Hugging Face or timm name. The whole of a
long text or sound counts: the encoder reads it in pieces.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples
from layerknn.core.errors import ArgumentError, Error, require
from layerknn.core.neighbours import at_unit_length
from layerknn.core.outputs import Words
from layerknn.core.samples import SampleError
from layerknn.data import media
from layerknn.data.batches import Batch, arrays_of, is_array
from layerknn.models import hub
from layerknn.models.callers import (
    Layers,
    calling,
    evaluating,
    lent,
    originals,
    text_samples,
    texts,
)
from layerknn.models.networks.padding import alike
from layerknn.models.preprocessors import KINDS, timm_transform
from layerknn.models.tokens import (
    LONGEST_CHARACTERS,
    TOKENIZING,
    TOKENS_AT_ONCE,
    USUAL_TOKENS,
    Windows,
    most_tokens,
)
from layerknn.models.wrappers import is_sentence_model, prompt_of

LAYER = "encoder"
TEXTS_AT_ONCE, IMAGES_AT_ONCE = 1_024, 16
LONGEST_SECONDS = 1_800
# Attention grows with the square of a sound's length.
SECONDS_AT_ONCE = 30
_SPECIAL_TOKENS = 8
# Each sample's pieces, with their sizes.
Pieces = list[list[tuple[Any, int]]]
# The kinds of pooling that `Hub` has, by the names of earlier and later sentence-transformers.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
    **{mode: mode for mode in ("cls", "lasttoken", "mean")},
}
_PLAIN_READING = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# An encoder of whole texts also gets a word with so many on either side, which weigh this much.
CONTEXT_WORDS, CONTEXT_WEIGHT = 2, 0.5


def load(encoder: Any, device: Any = None, whole: bool = True) -> "Encoder":
    """The encoder for a name, a function, a sentence-transformers model or a fitted transformer.

    Unless `whole`, it gives the vectors of release 2.0: those of the start of a long text or sound,
    without the further modules and prompts of a named sentence-transformers model.
    """
    if isinstance(encoder, str | os.PathLike):
        found = _pretrained(hub.anchored(os.fspath(encoder)), whole)
        if device:
            found.model.to(device)
        return found
    if not (callable(encoder) or hasattr(encoder, "transform")):
        raise ArgumentError(
            "encoder must be a Hugging Face or timm name, or a function from a batch of samples to "
            f"an array, not {encoder!r:.60}."
        )
    return Encoder(encoder, whole)


@dataclass(frozen=True)
class TokenLimit:
    """An encoder of texts reads the `most` tokens at once, of which its `prompt` takes some."""

    tokenizer: Any
    most: int
    prompt: str = ""

    @classmethod
    def of_sentence_model(cls, model: Any) -> Self | None:
        """None for a model that reads any length, as one of static vectors does."""
        tokenizer = getattr(model, "tokenizer", None)
        if model.transformers_model is None or tokenizer is None:
            return None
        most = most_tokens(tokenizer, model.transformers_model, model.max_seq_length)
        return cls(tokenizer, most, prompt_of(model))

    def encoded(self, columns: Sequence[Sequence[str]], encode: Callable[..., Any]) -> list[Any]:
        """The layers of whole texts or pairs. `encode` gets the columns of pieces that fit."""
        if (longest := max(len(x) for column in columns for x in column)) > LONGEST_CHARACTERS:
            raise _too_long("text", longest, LONGEST_CHARACTERS, "characters")
        pieces = [
            [(piece, sum(map(len, piece))) for piece in self._halved(sample)]
            for sample in zip(*columns, strict=True)
        ]
        return _encoded(pieces, lambda some: encode(*map(list, zip(*some, strict=True))))

    def _halved(self, sample: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        longest = max(map(len, sample))
        if longest < 2 or self._fits(sample):
            yield sample
            return
        # A short question stays whole beside each piece of a long passage.
        halves = (_halves(text) if 2 * len(text) > longest else (text, text) for text in sample)
        for half in zip(*halves, strict=True):
            yield from self._halved(half)

    def _fits(self, sample: tuple[str, ...]) -> bool:
        first, *second = sample
        size = len("".join([self.prompt, *sample]).encode(errors="replace"))
        if size + _SPECIAL_TOKENS <= self.most:  # A token has a byte or more.
            return True
        return (
            len(self._counter(self.prompt + first, *second, verbose=False).input_ids) <= self.most
        )

    @cached_property
    def _counter(self) -> Any:
        """A copy, since counting turns off the truncation that the encoder's calls rely on."""
        with TOKENIZING:
            return deepcopy(self.tokenizer)


class Encoder:
    """The user's function. It gets a batch's texts, images or sounds, or else its inputs.

    Attributes:
        name: What loads it again, if anything does.
        layer: The name of its layer, or the start of their names.
        span: The values of black and white, for a pretrained encoder of images that come as arrays.
    """

    name: str | None = None
    layer = LAYER
    span: media.PixelRange | None = None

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
        units = {name: at_unit_length(vectors) for name, vectors in found.items()}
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
            columns = [given] if isinstance(given[0], str) else list(zip(*given, strict=True))
            return self._limit.encoded(columns, lambda *x: [encode(text_samples(x))])[0]
        if not samples.is_a(function, "torch.nn.Module"):
            return (function if callable(function) else function.transform)(lent(given))
        torch = import_module("torch")
        weight = next(function.parameters(), torch.empty(0))
        if is_array(given):
            given = torch.as_tensor(samples.copied(given))
            given = given.to(weight.device, weight.dtype if given.is_floating_point() else None)
        with evaluating(function):
            return function(given)


class Pretrained(Encoder):
    """A `model` that is loaded by its name. Its vectors have length 1.

    A subclass has a method for each kind of sample that it `takes`, which gives a list of layers.
    """

    model: Any
    takes: Sequence[str]

    def __init__(self, name: str, whole: bool) -> None:
        self.name, self._whole, self._limit = name, whole, None

    def of_words(self, given: Sequence[str], words: Words) -> Layers:
        """The state of each word's first piece in a middle layer, if the model is a transformer."""
        if self._middle is None:
            return super().of_words(given, words)
        windows, depth = self._middle
        with calling("The encoder", given):
            tokens = windows(given, [depth])
        return {self.layer: at_unit_length(tokens.states[0][tokens.of_words(words)[0]])}

    @cached_property
    def _middle(self) -> tuple[Windows, int] | None:
        if "image" in self.takes or not self._limit:
            return None
        model = getattr(self.model, "transformers_model", self.model)
        windows = Windows(model, self._limit.tokenizer, self._limit.most)
        return windows, len(windows.widths()) // 2

    def samples(self, batch: Batch) -> tuple[str, Any]:
        takes, who = self.takes, f'The encoder "{self.name}"'
        kind = next((kind for kind in takes if kind in batch.originals), None)
        if kind is None and "image" in takes:
            arrays = list(filter(media.are_pictures, arrays_of(batch.inputs)))
            if arrays:
                return "image", max(arrays, key=lambda array: array.ndim)
        kind = kind or takes[0]
        return kind, texts(batch, who) if kind == "text" else originals(batch, kind, who)

    def survey(self, batch: Batch) -> None:
        kind, given = self.samples(batch)
        if kind == "image" and is_array(given):
            self.span = media.span_of(given)

    def _encode(self, given: tuple[str, Any]) -> Any:
        kind, values = given
        method = getattr(self, kind)
        with import_module("torch").no_grad():
            if kind == "image":
                step, parts = IMAGES_AT_ONCE, []
                for start in range(0, len(values), step):
                    (part,) = method(media.all_pictures(values[start : start + step], self.span))
                    parts.append(checks.as_array(part, "the vectors"))
                layers = [np.concatenate(parts)]
            elif kind == "audio":
                layers = _encoded(_sound_pieces(values), method) if self._whole else method(values)
            elif self._whole and self._limit:
                layers = self._limit.encoded(values, method)
            else:
                layers = method(*values)
        units = list(map(at_unit_length, layers))
        return dict(zip(["middle", ""][-len(units) :], units, strict=True))


class Timm(Pretrained):
    """The vectors that enter a timm model's head."""

    takes = ("image",)

    def __init__(self, name: str, whole: bool) -> None:
        super().__init__(name, whole)
        timm, source = require("timm", "timm"), name.removeprefix("timm:")
        with hub.loading(f'the encoder "{name}"'):
            prefix = "local-dir:" if Path(source).is_dir() else "hf-hub:" if "/" in source else ""
            self.model = timm.create_model(prefix + source, pretrained=True, num_classes=0).eval()
        self._transform = timm_transform(self.model)

    def image(self, images: list[Any]) -> list[Any]:
        pixels = require("torch", "timm").stack(list(map(self._transform, images)))
        return [self.model(pixels.to(next(self.model.parameters())))]


class Sentences(Pretrained):
    """A sentence-transformers model, which that library runs."""

    def __init__(self, name: str, whole: bool) -> None:
        super().__init__(name, whole)
        library = require("sentence_transformers", "sentence-transformers")
        with hub.quiet():
            self.model = library.SentenceTransformer(name, device="cpu", trust_remote_code=False)
        self.model.float()
        self.takes = [kind for kind in ("text", "image", "audio") if self.model.supports(kind)]
        self._limit = TokenLimit.of_sentence_model(self.model)

    def text(self, *columns: list[str]) -> list[Any]:
        inputs = text_samples(columns)
        if not (self._whole and self._limit):  # A pair is then one text.
            inputs = list(map(" ".join, zip(*columns, strict=True)))
        return [self.model.encode(inputs, show_progress_bar=False)]

    def image(self, images: list[Any]) -> list[Any]:
        return [self.model.encode(images, show_progress_bar=False)]

    def audio(self, sounds: list[Any]) -> list[Any]:
        processor = self.model.processor
        rate = getattr(processor, "feature_extractor", processor).sampling_rate
        waves = [{"array": media.resampled(x, rate), "sampling_rate": rate} for x in sounds]
        # Padding would change what the model hears.
        return [self.model.encode(waves, batch_size=1, show_progress_bar=False)]


class Hub(Pretrained):
    """A transformers model without its head. Texts get the mean over their tokens, or one token."""

    def __init__(self, name: str, whole: bool) -> None:
        super().__init__(name, whole)
        self.model = model = hub.load("AutoModel", name, "encoder")
        # CLIP and its kin take both.
        self._two_towers = hasattr(model, "get_text_features") and hasattr(model, "vision_model")
        main = "input_ids" if self._two_towers else model.main_input_name
        self.takes = ("text", "image") if self._two_towers else (KINDS.get(main, "audio"),)
        if model.config.is_encoder_decoder:
            self.model = model.get_encoder()
        if "text" in self.takes:
            self._tokenizer = hub.tokenizer(name)
            self._tokenizer.padding_side = "right"
            if self._tokenizer.pad_token is None:
                self._tokenizer.pad_token = self._tokenizer.eos_token
            stated = (hub.settings(name, "sentence_bert_config.json") or {}).get("max_seq_length")
            self._most = most_tokens(self._tokenizer, model, stated or USUAL_TOKENS)
            self._limit = TokenLimit(self._tokenizer, self._most)
            self._pooling = _pooling(hub.settings(name, "1_Pooling/config.json") or {})
        if "image" in self.takes:
            self._processor = hub.load("AutoImageProcessor", name, "image processor of")
        if "audio" in self.takes:
            self._extractor = hub.load("AutoFeatureExtractor", name, "feature extractor of")

    def text(self, *columns: list[str]) -> list[Any]:
        with TOKENIZING:
            tokens = self._tokenizer(*columns, truncation=True, max_length=self._most)
        rows = [
            dict(zip(tokens, values, strict=True)) for values in zip(*tokens.values(), strict=True)
        ]
        # A model cannot run on no tokens at all.
        nothing = {key: [int(key == "attention_mask")] for key in tokens}
        rows = [row if row["input_ids"] else nothing for row in rows]
        groups = list(alike([len(row["input_ids"]) for row in rows], TOKENS_AT_ONCE))
        parts = [self._pooled([rows[i] for i in group]) for group in groups]
        return [np.concatenate(parts)[np.argsort(np.concatenate(groups))]]

    def _pooled(self, rows: list[dict[str, list[int]]]) -> np.ndarray:
        # SigLIP reads the last position, padding or not.
        padding = {"padding": "max_length", "max_length": self._most} if self._two_towers else {}
        inputs = self._tokenizer.pad(rows, return_tensors="pt", verbose=False, **padding)
        inputs = inputs.to(self.model.device)
        if self._two_towers:
            return checks.as_array(
                self.model.get_text_features(**inputs).pooler_output, "the vectors"
            )
        states, mask = self.model(**inputs).last_hidden_state, inputs["attention_mask"]
        if self._pooling == "mean":
            vectors = (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
        else:
            vectors = states[range(len(rows)), 0 if self._pooling == "cls" else mask.sum(1) - 1]
        return checks.as_array(vectors, "the vectors")

    def image(self, images: list[Any]) -> list[Any]:
        inputs = self._processor(images, return_tensors="pt").to(self.model.device)
        if self._two_towers:
            return [self.model.get_image_features(**inputs).pooler_output]
        result = self.model(**inputs)
        pooled, states = result.get("pooler_output"), result.last_hidden_state
        # ViT's pooler is a layer that its checkpoints lack, so it would be random.
        if pooled is None or hasattr(getattr(self.model, "pooler", None), "dense"):
            pooled = states.mean((2, 3)) if states.ndim == 4 else states.mean(1)
        return [pooled.flatten(1)]

    def audio(self, sounds: list[Any]) -> list[Any]:
        """The middle of a speech model tells sounds apart, and its end what was trained for."""
        states = list(map(self._heard, sounds))
        return [np.stack([x[depth] for x in states]) for depth in (len(states[0]) // 2, -1)]

    def _heard(self, sound: Any) -> list[np.ndarray]:
        """Each hidden state's mean over one sound. Padding would change what the model hears."""
        rate, torch = self._extractor.sampling_rate, require("torch", "transformers")
        wave = media.resampled(sound, rate)[: SECONDS_AT_ONCE * rate]
        found = media.features(self._extractor, {"array": wave, "sampling_rate": rate})
        inputs = {name: torch.as_tensor(x, device=self.model.device) for name, x in found.items()}
        # Whisper pads every sound to `n_samples`, and the silence would drown a short one.
        share = len(wave) / getattr(self._extractor, "n_samples", len(wave))
        return [
            state[0, : max(1, round(share * state.shape[1]))].mean(0).cpu().numpy()
            for state in self.model(**inputs, output_hidden_states=True).hidden_states
        ]


def _pretrained(name: str, whole: bool) -> Pretrained:
    """Unless `whole`, a transformer is pooled here even if sentence-transformers has saved it."""
    with hub.loading(f'the encoder "{name}"'):
        if name.startswith(("timm:", "timm/")) or _is_bare_timm_name(name):
            return Timm(name, whole)
        require("torch", "transformers")
        config, modules = hub.settings(name, "config.json"), hub.settings(name, "modules.json")
        if modules and (config is None or (whole and _needs_library(name, modules))):
            return Sentences(name, whole)
    if config is None:
        raise Error(f'The encoder "{name}" has no config.json. Check the name.')
    is_timm = "pretrained_cfg" in config and "model_type" not in config
    return (Timm if is_timm else Hub)(name, whole)


def _needs_library(name: str, modules: list[dict[str, str]]) -> bool:
    """Whether sentence-transformers is at hand, or `Hub` would give other vectors than it does."""
    if find_spec("sentence_transformers"):
        return True
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    pooling, reading, whole = (
        hub.settings(name, f"{file}.json") or {}
        for file in ("1_Pooling/config", "sentence_bert_config", "config_sentence_transformers")
    )
    modes = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    stated = {key: value for key, value in reading.items() if value and key != "max_seq_length"}
    return not (
        kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
        and [_MODES.get(x) for x in modes or [str(pooling.get("pooling_mode"))]]
        == [_pooling(pooling)]
        and all(_PLAIN_READING.get(key) == value for key, value in stated.items())
        and not (whole.get("default_prompt_name") or whole.get("truncate_dim"))
    )


def _is_bare_timm_name(name: str) -> bool:
    plain = "/" not in name and not Path(name).exists() and find_spec("timm")
    return bool(plain and require("timm", "timm").is_model(name))


def _pooling(config: dict[str, Any]) -> str:
    named = next((key for key in _MODES if config.get(key)), str(config.get("pooling_mode")))
    return _MODES.get(named, "mean")


def _sound_pieces(sounds: Sequence[Any]) -> Pieces:
    """Each sound as pieces of one length."""
    found: Pieces = []
    for sound in map(media.sound, sounds):
        seconds = len(sound["array"]) / sound["sampling_rate"]
        if seconds > LONGEST_SECONDS:
            raise _too_long("sound", math.ceil(seconds), LONGEST_SECONDS, "seconds")
        parts = np.array_split(sound["array"], max(1, math.ceil(seconds / SECONDS_AT_ONCE)))
        found.append([({**sound, "array": part}, len(part)) for part in parts])
    return found


def _encoded(pieces: Pieces, encode: Callable[[list[Any]], list[Any]]) -> list[np.ndarray]:
    """For each layer, the mean of each sample's pieces, with the length that their vectors have."""
    flat, sizes = zip(*(piece for sample in pieces for piece in sample), strict=True)
    layers = list(map(np.asarray, encode(list(flat))))
    if len(flat) == len(pieces):
        return layers
    ends = np.cumsum(list(map(len, pieces)))[:-1]
    weights = np.split(np.maximum(sizes, 1), ends)
    return [np.stack(list(map(_mean, np.split(layer, ends), weights))) for layer in layers]


def _mean(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = np.average(vectors, axis=0, weights=weights)
    length = np.average(np.linalg.norm(vectors, axis=1), weights=weights)
    return mean * length / max(np.linalg.norm(mean), 1e-30)


def _halves(text: str) -> tuple[str, str]:
    """Parts `text` at a space near its middle, if there is one."""
    middle = len(text) // 2
    space = re.compile(r"\s").search(text, middle, middle + len(text) // 4)
    at = space.start() if space else middle
    return text[:at], text[at:]


def _too_long(kind: str, size: int, most: int, unit: str) -> SampleError:
    return SampleError(
        f"A {kind} has {size:,} {unit}, and an encoder reads at most {most:,}. Shorten it, or give "
        "a function of your own as the encoder."
    )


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
