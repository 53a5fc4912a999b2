"""A data set as cleaning sees it: each sample's vectors, and a digest of its content."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from layerknn.audit import surfaces
from layerknn.core.progress import progress
from layerknn.core.samples import as_bytes
from layerknn.data.batches import batch_of
from layerknn.data.records import Sample, Samples
from layerknn.data.settings import Settings
from layerknn.models import raw
from layerknn.models.encoders import Encoder
from layerknn.models.specs import Other
from layerknn.models.standardising import Standardiser

SURFACE = "surface"
SURVEYED_ROWS, SURVEYED_MEDIA = 4_096, 64
BLOCK = 8_192


@dataclass(frozen=True)
class Block:
    """Successive samples. Those with the same digest are exact copies."""

    layers: Mapping[str, np.ndarray]
    digests: Sequence[bytes]


class Reader:
    """Turns samples into layers: their surface, and any encoder's vectors.

    The scales of numbers are those of `samples`, also for other data.
    """

    def __init__(
        self, samples: Samples, settings: Settings, encoder: Encoder | None, batch_size: int
    ) -> None:
        self._settings, self._encoder, self._size = settings, encoder, batch_size
        numeric = samples.kind in ("features", "arrays")
        most = SURVEYED_ROWS if samples.kind == "features" else SURVEYED_MEDIA
        spread = list(islice(samples.read(), 0, None, -(-samples.count // most)))
        surveyed = self.batch(samples, spread)
        self._surface = Standardiser.fit(surveyed) if numeric else surfaces.of
        if encoder is not None:
            encoder.survey(batch_of(surveyed))

    def batch(self, samples: Samples, chunk: Sequence[Sample]) -> Any:
        """Some of `samples`, with their files opened."""
        return raw.encoder(Other(None), self._settings, samples)(chunk)

    def blocks(self, samples: Samples, encoded: bool = True) -> Iterator[Block]:
        """All of `samples`, a few thousand at a time. Unless `encoded`, only their surface."""
        with progress("Encoding", samples.count) as bar:
            chunks, step = samples.chunks(self._size), max(1, BLOCK // self._size)
            while parts := [self._block(samples, x, encoded, bar) for x in islice(chunks, step)]:
                layers = {x: np.concatenate([y.layers[x] for y in parts]) for x in parts[0].layers}
                yield Block(layers, [digest for part in parts for digest in part.digests])

    def _block(self, samples: Samples, chunk: Sequence[Sample], encoded: bool, bar: Any) -> Block:
        batch = self.batch(samples, chunk)
        layers = {SURFACE: self._surface(batch)}
        if self._encoder is not None and encoded:
            layers |= self._encoder(batch_of(batch))
        # A file counts by what it shows or plays, whatever its name and format.
        contents: Any = [(sample.value, sample.pair) for sample in chunk]
        if samples.kind == "image":
            contents = [(image.size, image) for image in batch["image"]]
        elif samples.kind == "audio":
            contents = batch["audio"]
        bar.update(len(chunk))
        return Block(layers, list(map(_digest, contents)))


def _digest(content: Any) -> bytes:
    return hashlib.sha256(b"\0".join(as_bytes(content))).digest()
