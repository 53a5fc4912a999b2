"""Opens WAV and FLAC files, and prepares them for a model's feature extractor."""

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from layerknn.errors import Error, require, warn
from layerknn.loading.samples import Sample

SUFFIXES = (".wav", ".flac")
MAX_SECONDS = 600
MAX_RATE = 384_000


class Clip(TypedDict):
    """A sound as Hugging Face's data sets have it: one channel of float32 from −1 to 1."""

    array: np.ndarray
    sampling_rate: int


def opened(sample: Sample) -> Clip:
    """The sound in a file, with its channels averaged."""
    if isinstance(sample.value, dict):  # A made-up one.
        return Clip(array=sample.value["array"], sampling_rate=sample.value["sampling_rate"])
    soundfile = require("soundfile", "audio")
    try:
        with sample.value.open("rb") as binary, soundfile.SoundFile(binary) as file:
            rate = file.samplerate
            if file.frames > MAX_SECONDS * rate or rate > MAX_RATE:
                raise ValueError(f"it is over the limit of {MAX_SECONDS} s or {MAX_RATE:,} Hz")
            channels = file.read(dtype="float32", always_2d=True)
        if not len(channels) or not np.isfinite(channels).all():
            raise ValueError("it holds no sound, or values that are no numbers")
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise Error(
            f"{sample.place}: cannot read the audio file ({cause}). Replace it or remove it."
        ) from error
    return Clip(array=channels.mean(axis=1), sampling_rate=rate)


def transform(preprocessor: Any) -> Callable[[Clip], Any]:
    """A Hugging Face feature extractor, or the user's function of a waveform and its rate."""
    if not hasattr(preprocessor, "sampling_rate"):
        return lambda clip: preprocessor(clip["array"], clip["sampling_rate"])
    from scipy.signal import resample_poly

    rate, most = preprocessor.sampling_rate, getattr(preprocessor, "n_samples", None)

    def extract(clip: Clip) -> dict[str, np.ndarray]:
        wave = resample_poly(clip["array"], rate, clip["sampling_rate"])
        if most and len(wave) > most:
            warn(f"Some sounds are cut to the model's {most / rate:g} seconds.")
        features = preprocessor(wave, sampling_rate=rate, return_tensors="np")
        return {name: array[0] for name, array in features.items()}

    return extract
