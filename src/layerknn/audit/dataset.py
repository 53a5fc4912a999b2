"""A data set as cleaning sees it: each sample's vectors, and a digest of its content.

An encoder is trained to give two ways of saying one thing the same vector, and a typo moves that
vector about as far. The surface, which is the letters, the pixels or the spectrum, tells the two
apart: a copy keeps it, and a paraphrase does not.

Texts are compared for duplicates by their runs of three letters alone. Beyond `SHORT_TEXT`, runs of
three words count more and more, because all long texts of a language have much the same letters.
Images and sounds are compared by their surface and the encoder together.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from scipy.signal import spectrogram
from sklearn.feature_extraction.text import HashingVectorizer

from layerknn.core.neighbours import at_unit_length
from layerknn.core.progress import progress
from layerknn.core.samples import as_bytes
from layerknn.data import media
from layerknn.data.batches import Batch
from layerknn.data.files import FileBatches
from layerknn.data.records import Sample, Samples
from layerknn.models.encoders import Encoder
from layerknn.models.standardiser import Standardiser

SURFACE = "surface"
SURVEYED_ROWS, SURVEYED_ARRAYS = 4_096, 64
BLOCK = 8_192
TEXT_VALUES = 512
# Up to this many characters, a text is known by its letters alone.
SHORT_TEXT = 400
# In scripts without spaces, each character counts as a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u2e80-\ud7ff]|\w{1,16}")
THUMBNAIL = (8, 8)
SPECTRUM = (16, 16)
RATE = 8_000


@dataclass(frozen=True)
class Block:
    """Successive samples. Those with the same digest are exact copies."""

    layers: Mapping[str, np.ndarray]
    digests: Sequence[bytes]


class Reader:
    """Turns samples into layers: their surface, and any encoder's vectors.

    The scales of numbers are those of `data`, also for other samples.
    """

    def __init__(self, data: FileBatches, encoder: Encoder | None) -> None:
        self._data, self._encoder, samples = data, encoder, data.samples
        self._standardiser = None
        if samples.kind in ("features", "arrays"):
            most = SURVEYED_ROWS if samples.kind == "features" else SURVEYED_ARRAYS
            surveyed = data.batch(list(islice(samples.read(), 0, None, -(-samples.count // most))))
            self._standardiser = Standardiser.fit(surveyed.inputs)
            if encoder is not None:
                encoder.survey(surveyed)

    def batch(self, samples: Samples, few: Sequence[Sample]) -> Batch:
        """A `few` of `samples`, with their files opened."""
        data = replace(self._data, samples=samples)
        return data.batch([sample for chunk in data.chunks(few) for sample in chunk])

    def blocks(self, samples: Samples, encoded: bool = True) -> Iterator[Block]:
        """All of `samples`, a few thousand at a time. Unless `encoded`, only their surface."""
        data = replace(self._data, samples=samples)
        with progress("Encoding", samples.count) as bar:
            chunks, step = data.chunks(samples.read()), max(1, BLOCK // data.batch_size)
            while parts := [self._block(data, x, encoded, bar) for x in islice(chunks, step)]:
                layers = {x: np.concatenate([y.layers[x] for y in parts]) for x in parts[0].layers}
                yield Block(layers, [digest for part in parts for digest in part.digests])

    def _block(self, data: FileBatches, chunk: Sequence[Sample], encoded: bool, bar: Any) -> Block:
        batch = data.batch(chunk)
        layers = {SURFACE: (self._standardiser or surface)(batch.inputs)}
        if self._encoder is not None and encoded:
            layers |= self._encoder(batch)
        bar.update(len(chunk))
        # A file counts by what it shows or plays, whatever its name and format.
        contents = (
            (x.value, x.value.size if data.samples.kind == "image" else x.pair) for x in chunk
        )
        return Block(layers, list(map(_digest, contents)))


def _digest(content: Any) -> bytes:
    return hashlib.sha256(b"\0".join(as_bytes(content))).digest()


def surface(batch: Mapping[str, Any]) -> np.ndarray:
    """A float32 vector for each of the batch's texts, images or sounds."""
    if "image" in batch:
        thumbnails = np.stack([_thumbnail(image) for image in batch["image"]])
        return at_unit_length(thumbnails).astype(np.float32)
    if "audio" in batch:
        spectra = np.stack([_spectrum(sound) for sound in batch["audio"]])
        return at_unit_length(spectra).astype(np.float32)
    return np.hstack([_wording(batch[key]) for key in ("text", "text_pair") if key in batch])


def _wording(texts: Sequence[str]) -> np.ndarray:
    """Runs of three letters and, the longer a text is, the runs of three words that it has.

    The letters of any long text approach those of its language, but its phrases stay its own.
    """
    letters = HashingVectorizer(analyzer="char", ngram_range=(3, 3), n_features=TEXT_VALUES)
    vectors = letters.transform(f" {text} " for text in texts).toarray()
    phrases = HashingVectorizer(analyzer=_phrases, n_features=TEXT_VALUES)
    for vector, text in zip(vectors, texts, strict=True):
        if len(text) > SHORT_TEXT:
            share = SHORT_TEXT / len(text)
            own = phrases.transform([text]).toarray()[0]
            vector[:] = share**0.5 * vector + (1 - share) ** 0.5 * own
    return vectors.astype(np.float32)


def _phrases(text: str) -> set[str]:
    """Each counts once, or a repeated line would outweigh the rest."""
    words = _WORD.findall(text.lower())
    return {" ".join(words[start : start + 3]) for start in range(len(words))}


def _thumbnail(image: Image.Image) -> np.ndarray:
    pixels = np.asarray(image.resize(THUMBNAIL, Image.Resampling.BILINEAR), np.float32).ravel()
    # The brightness is kept beside the pattern, or all plain images would be one.
    return np.append(pixels - pixels.mean(), [pixels.mean(), 255 - pixels.mean()])


def _spectrum(sound: Any) -> np.ndarray:
    wave = np.pad(media.resampled(sound, RATE), 128)
    power = spectrogram(wave / max(abs(wave).max(), 1e-9), nperseg=256, noverlap=128)[2]
    levels = Image.fromarray(np.log(power + 1e-3).astype(np.float32))
    small = np.asarray(levels.resize(SPECTRUM, Image.Resampling.BILINEAR)).ravel()
    return small - small.mean()
