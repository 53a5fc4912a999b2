"""The Free Spoken Digit Dataset: 50 recordings of each digit by each of six speakers."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import soundfile

from benchmarks.shared import datasets
from benchmarks.shared.datasets import Data
from layerknn.core.errors import Error

SAMPLES = 8_000
TRAINING_TAKES = 15


@dataclass(frozen=True)
class Recordings:
    """`waves` is float32 of shape (n, 8000): one second, with the recording in its middle."""

    waves: np.ndarray
    labels: np.ndarray
    speakers: np.ndarray
    takes: np.ndarray

    @classmethod
    def read(cls, folder: Path | None) -> Self:
        """From `spoken-digits`, a folder or archive of `DIGIT_SPEAKER_TAKE.wav`, in `folder`."""
        if folder is None or not (sources := sorted(folder.glob("spoken-digits*"))):
            raise Error(
                "Put a copy of the repository Jakobovski/free-spoken-digit-dataset into the folder "
                "that --data names, as spoken-digits."
            )
        files = {path[-1]: content for path, content in datasets.files_in(sources[0]).items()}
        names = sorted(name for name in files if name.endswith(".wav"))
        waves = np.zeros((len(names), SAMPLES), np.float32)
        for row, name in zip(waves, names, strict=True):
            wave = soundfile.read(io.BytesIO(files[name]), SAMPLES, dtype="float32")[0]
            row[(SAMPLES - len(wave)) // 2 :][: len(wave)] = wave
        digits, speakers, takes = np.array([name[:-4].split("_") for name in names]).T
        return cls(waves, digits.astype(np.int64), speakers, takes.astype(np.int64))

    def data(self, without: str | None = None) -> Data:
        """The first takes are for training and the rest for testing, less the speaker `without`."""
        kept, early = self.speakers != without, self.takes < TRAINING_TAKES
        train, test = ((self.waves[x], self.labels[x]) for x in (kept & early, kept & ~early))
        return Data("digits", *train, *test, tuple("0123456789"))
