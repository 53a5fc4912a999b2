"""What samples look like on the surface, which a copy keeps and a paraphrase does not.

An encoder is trained to give two ways of saying one thing the same vector, and a typo moves that
vector about as far. The letters, the pixels and the spectrum tell the two apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from scipy.signal import spectrogram
from sklearn.feature_extraction.text import HashingVectorizer

from layerknn.data import media

TRIGRAM_VALUES = 512
THUMBNAIL = (8, 8)
SPECTRUM = (16, 16)
RATE = 8_000


def of(batch: Mapping[str, Any]) -> np.ndarray:
    """A float32 vector for each of the batch's texts, images or sounds."""
    if "image" in batch:
        return _unit(np.stack([_thumbnail(image) for image in batch["image"]]))
    if "audio" in batch:
        return _unit(np.stack([_spectrum(sound) for sound in batch["audio"]]))
    return np.hstack([_trigrams(batch[key]) for key in ("text", "text_pair") if key in batch])


def _trigrams(texts: Sequence[str]) -> np.ndarray:
    hashing = HashingVectorizer(analyzer="char", ngram_range=(3, 3), n_features=TRIGRAM_VALUES)
    return hashing.transform(f" {text} " for text in texts).toarray().astype(np.float32)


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


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors / lengths.clip(1e-30)).astype(np.float32)
