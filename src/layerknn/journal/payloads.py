"""What the journal keeps of a queued input besides its verdict."""

import sqlite3
from collections.abc import Mapping
from functools import cache

import numpy as np

from layerknn.core.observation import Observation
from layerknn.data.originals import Original
from layerknn.journal import packing
from layerknn.journal.numbering import Translation

SUGGESTIONS = 5
SKETCH = 128
TABLES = ("samples", "observations")


def suggestions(shares: np.ndarray, translation: Translation) -> list[bytes]:
    """The likeliest few classes of each of the (n, classes) rows, the likeliest first."""
    likeliest = np.argsort(-shares, axis=1, kind="stable")[:, :SUGGESTIONS]
    return [row.tobytes() for row in translation.inward(likeliest).astype("<i4")]


def observed(seen: Observation, rows: list[int]) -> list[tuple[bytes, bytes, bytes, bytes]]:
    """The sketch, evidence, outputs and vectors of each input in `rows`."""
    table, views = seen.table if rows == [*range(len(seen))] else seen.table[rows], seen.views
    evidence = {"ids": table.ids, "labels": table.labels, "distances": table.distances}
    outputs = {"outputs": seen.outputs.values} | ({} if views is None else {"views": views})
    vectors = {layer: np.asarray(x, np.float32) for layer, x in seen.vectors.items()}
    return [
        (
            sketch.tobytes(),
            _packed(evidence, place),
            _packed(outputs, row),
            _packed(vectors, row),
        )
        for place, (row, sketch) in enumerate(zip(rows, _sketches(vectors, rows), strict=True))
    ]


def keep_sample(connection: sqlite3.Connection, number: int, sample: Original) -> None:
    source = sample.source and storable(sample.source)
    row = number, sample.is_file, sample.digest, source, sample.thumbnail, sample.preview
    connection.execute("INSERT OR REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?)", row)


def keep_observed(
    connection: sqlite3.Connection, number: int, model: str, blobs: tuple[bytes, ...]
) -> None:
    row = number, model, *blobs
    connection.execute("INSERT OR REPLACE INTO observations VALUES (?, ?, ?, ?, ?, ?)", row)


def storable(text: str) -> str:
    """`text` without lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def plain_id(value: object) -> int | str:
    """An id as SQLite can hold it."""
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value
    return storable(str(value))


def _packed(arrays: Mapping[str, np.ndarray], row: int) -> bytes:
    return packing.pack({name: array[row] for name, array in arrays.items()})


def _sketches(vectors: Mapping[str, np.ndarray], rows: list[int]) -> np.ndarray:
    """A count sketch of the layer that tells best what an input is about, at unit length.

    That is an encoder's last, or else the one before the model's output.
    """
    encoded = [layer for layer in vectors if layer.startswith("encoder")]
    values = vectors[encoded[-1] if encoded else list(vectors)[-2:][0]][rows]
    count, width = values.shape
    folded = np.zeros((count, -(-width // SKETCH) * SKETCH))
    folded[:, :width] = values * _signs(width)
    folded = folded.reshape(count, folded.shape[1] // SKETCH, SKETCH).sum(axis=1)[:, :width]
    return (folded / np.linalg.norm(folded, axis=1, keepdims=True).clip(1e-300)).astype("<f2")


@cache
def _signs(width: int) -> np.ndarray:
    # The legacy generator's stream never changes, so old and new sketches stay comparable.
    return np.random.RandomState(0).choice([-1.0, 1.0], width)
