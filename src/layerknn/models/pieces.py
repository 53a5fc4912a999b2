"""Lets the whole of a long text or sound count, for an encoder that reads only so much at once."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from layerknn.core.samples import SampleError
from layerknn.data import media
from layerknn.models.texts import TOKENIZING, most_tokens

LONGEST_CHARACTERS = 250_000
LONGEST_SECONDS = 1_800
# Attention grows with the square of a sound's length.
SECONDS_AT_ONCE = 30
_SPECIAL_TOKENS = 8
# Each sample's pieces, with their sizes.
Pieces = list[list[tuple[Any, int]]]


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
        return cls(tokenizer, most, model.prompts.get(model.default_prompt_name) or "")

    def pieces(self, columns: Sequence[Sequence[str]]) -> Pieces:
        """Each text or pair as pieces that fit. A piece is a tuple of one text or two."""
        if (longest := max(len(x) for column in columns for x in column)) > LONGEST_CHARACTERS:
            raise _too_long("text", longest, LONGEST_CHARACTERS, "characters")
        return [
            [(piece, sum(map(len, piece))) for piece in self._halved(sample)]
            for sample in zip(*columns, strict=True)
        ]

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


def of_sounds(sounds: Sequence[Any]) -> Pieces:
    """Each sound as pieces of one length."""
    found: Pieces = []
    for sound in map(media.sound, sounds):
        seconds = len(sound["array"]) / sound["sampling_rate"]
        if seconds > LONGEST_SECONDS:
            raise _too_long("sound", math.ceil(seconds), LONGEST_SECONDS, "seconds")
        parts = np.array_split(sound["array"], max(1, math.ceil(seconds / SECONDS_AT_ONCE)))
        found.append([({**sound, "array": part}, len(part)) for part in parts])
    return found


def encoded(pieces: Pieces, encode: Callable[[list[Any]], list[Any]]) -> list[np.ndarray]:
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
