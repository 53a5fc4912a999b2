"""How the journal's columns hold arrays, and what it keeps of a queued input."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from layerknn.core.neighbours import NeighborTable, at_unit_length
from layerknn.core.observation import Observation
from layerknn.core.parts import column
from layerknn.data.previews import Original
from layerknn.detector.ood import are_copies
from layerknn.journal.database import Connection, replacing
from layerknn.journal.translation import Translation
from layerknn.search.geometry import NO_CLASS

SKETCH = 128
# Marks an input that the model has seen, and that is among its training data already.
TRAINED = "+trained"
NEIGHBOURS, _CLASSES = "neighbour_classes", "_classes"
# Among the evidence, the entries of `Observation.parts` have this before their names.
PARTS = "parts."


def observed(
    observation: Observation, rows: list[int], encoded: Sequence[str], translation: Translation
) -> list[tuple[bytes, ...]]:
    """The sketch, evidence, outputs and vectors of each input in `rows`."""
    table = observation.table if rows == [*range(len(observation))] else observation.table[rows]
    views = observation.views
    outputs = {"outputs": observation.outputs.values} | ({} if views is None else {"views": views})
    chosen = (
        {name: x[rows] for name, x in part.items()} for part in (outputs, observation.vectors)
    )
    parts = {PARTS + name: x[rows] for name, x in observation.parts.items()}
    return blobs(evidence_of(table, translation) | parts, next(chosen), next(chosen), encoded)


def evidence_of(table: NeighborTable, translation: Translation) -> dict[str, np.ndarray]:
    evidence = {"ids": table.ids, "labels": table.labels, "distances": table.distances}
    # What `learn` needs of the moment of serving, in classes that outlast the run's own numbers.
    for name, array in {NEIGHBOURS: table.labels, **(table._evidence or {})}.items():
        of_classes = name.endswith(_CLASSES)
        evidence[name] = translation.inward(array).astype(np.int32) if of_classes else array
    return evidence


def blobs(
    evidence: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    vectors: Mapping[str, np.ndarray],
    encoded: Sequence[str],
) -> list[tuple[bytes, ...]]:
    """What `observed` gives, from arrays that all have the same inputs along their first axis."""
    vectors = {layer: _in_float32(x) for layer, x in vectors.items()}
    sketches = _sketches(one_each(vectors[telling(list(vectors), encoded)]))
    return [
        (sketch.tobytes(), *(_packed(part, row) for part in (evidence, outputs, vectors)))
        for row, sketch in enumerate(sketches)
    ]


def one_each(vectors: np.ndarray) -> np.ndarray:
    """A vector for each input. Those of a text's words add up so that their order matters."""
    if vectors.dtype != object:
        return vectors
    return np.array([np.linspace(1, 2, len(words)) @ words for words in vectors], np.float32)


def telling(layers: Sequence[str], encoded: Sequence[str]) -> str:
    """The layer that tells best what an input is about: an encoder's last, or the last but one."""
    return encoded[-1] if encoded else layers[-2:][0]


def served(
    blobs: Mapping[int, bytes], like: NeighborTable, translation: Translation
) -> tuple[list[int], NeighborTable]:
    """The records whose stored evidence has all that `like` has, and their table as it was served.

    Its `ids` mean nothing.
    """
    shapes = {NEIGHBOURS: like.labels, "distances": like.distances, **(like._evidence or {})}
    found = {
        number: arrays
        for number, arrays in zip(blobs, map(unpack, blobs.values()), strict=True)
        if all(x in arrays and arrays[x].shape == y.shape[1:] for x, y in shapes.items())
    }
    if not found:
        return [], like
    joined = {name: np.stack([row[name] for row in found.values()]) for name in shapes}
    joined |= {x: translation.outward(y) for x, y in joined.items() if x.endswith(_CLASSES)}
    labels, distances = joined.pop(NEIGHBOURS), joined.pop("distances")
    _join_merged(joined)
    ids = np.zeros(labels.shape, int)
    table = replace(like, ids=ids, labels=labels, distances=distances, _evidence=joined or None)
    return list(found), table


def _join_merged(evidence: dict[str, np.ndarray]) -> None:
    """Classes that were merged since have several slots, of which the first is the best.

    Their weights and scores add up there, and their distance is that of the nearest.
    """
    for name in [x for x in evidence if x.endswith(_CLASSES)]:
        classes, kind = evidence[name], name.removesuffix(_CLASSES)
        same = classes[..., :, None] == classes[..., None, :]
        further = (same.argmax(axis=-1) < np.arange(classes.shape[-1])) & (classes >= 0)
        if not further.any():
            continue
        for other in [x for x in evidence if x.startswith(f"{kind}_") and x != name]:
            values = evidence[other]
            if not other.endswith("_distances"):
                values = (same @ values[..., None])[..., 0]
            evidence[other] = np.where(further, 0, values)
        evidence[name] = np.where(further, NO_CLASS, classes)


def parts_in(evidence: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The entries of `Observation.parts` among some unpacked evidence."""
    return {x.removeprefix(PARTS): y for x, y in evidence.items() if x.startswith(PARTS)}


def are_stored(table: NeighborTable) -> np.ndarray:
    """Which inputs lie on a stored row at every layer, up to rounding."""
    return are_copies(table.distances[:, :, 0], table.distances[:, :, -1].mean(axis=0))


def keep_sample(connection: Connection, number: int, sample: Original) -> None:
    source = sample.source and storable(sample.source)
    row = number, sample.is_file, sample.digest, source, sample.thumbnail, sample.preview
    connection.execute(
        replacing("samples", "number", "is_file", "digest", "source", "thumbnail", "preview"),
        row,
    )
    if sample.cells:
        query = replacing("cells", "number", "cells")
        connection.execute(query, (number, json.dumps(sample.cells)))


def keep_observed(
    connection: Connection, number: int, model: str, blobs: tuple[bytes, ...]
) -> None:
    connection.execute(
        replacing("observations", "number", "model", "sketch", "evidence", "outputs", "vectors"),
        (number, model, *blobs),
    )


def storable(text: str) -> str:
    """`text` without lone surrogates, which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def plain_id(value: object) -> int | str:
    """An id as the journal can hold it."""
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return value
    return storable(str(value))


def _packed(arrays: Mapping[str, np.ndarray], row: int) -> bytes:
    ragged = [name for name, array in arrays.items() if array.dtype == object and array.ndim == 1]
    return pack({name: array[row] for name, array in arrays.items()}, ragged)


def _in_float32(vectors: np.ndarray) -> np.ndarray:
    if vectors.dtype == object:
        return column(map(_in_float32, vectors))
    return np.asarray(vectors, np.float32)


def _sketches(values: np.ndarray) -> np.ndarray:
    """A count sketch of each row, at unit length."""
    count, width = values.shape
    folded = np.zeros((count, -(-width // SKETCH) * SKETCH))
    folded[:, :width] = values * _signs(width)
    folded = folded.reshape(count, folded.shape[1] // SKETCH, SKETCH).sum(axis=1)[:, :width]
    return at_unit_length(folded, 1e-300).astype("<f2")


@cache
def _signs(width: int) -> np.ndarray:
    # The legacy generator's stream never changes, so old and new sketches stay comparable.
    return np.random.RandomState(0).choice([-1.0, 1.0], width)


def pack(arrays: Mapping[str, np.ndarray], ragged: Collection[str] = ()) -> bytes:
    """Arrays of numbers or texts as one line of JSON with their types and shapes, then values.

    The `ragged` ones may have another length for the next input.
    """
    header: list[list[object]] = []
    values = []
    for name, array in arrays.items():
        if array.dtype.kind in "biuf":
            header.append([name, array.dtype.str, array.shape])
            values.append(array.tobytes())
        else:
            header.append([name, array.ravel().tolist(), array.shape])
        if name in ragged:
            header[-1].append(True)
    return b"".join([json.dumps(header).encode(), b"\n", *values])


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    """What `pack` was given, read-only."""
    start = packed.index(b"\n") + 1
    arrays = {}
    for name, kind, shape, *_ in _header(packed[:start]):
        if isinstance(kind, list):
            arrays[name] = np.array(kind, str).reshape(shape)
        else:
            arrays[name] = np.frombuffer(packed, kind, math.prod(shape), start).reshape(shape)
            start += arrays[name].nbytes
    return arrays


def stacked(blobs: Iterable[bytes]) -> dict[str, np.ndarray]:
    """The packed arrays of single inputs, with the inputs along a first axis."""
    if not (blobs := list(blobs)):
        return {}
    rows, header = list(map(unpack, blobs)), _header(blobs[0][: blobs[0].index(b"\n") + 1])
    return {
        name: (column if ragged else np.stack)([row[name] for row in rows])
        for name, _, _, *ragged in header
    }


# Nearly all rows of one table have the same header.
_header = lru_cache(maxsize=8)(json.loads)
