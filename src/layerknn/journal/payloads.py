"""How the journal's columns hold classes, arrays, and what it keeps of a queued input."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation
from layerknn.core.parts import column
from layerknn.data.previews import Original
from layerknn.detector.assessment import Assessment
from layerknn.journal import schema
from layerknn.journal.database import Connection, replacing
from layerknn.journal.legend import OF_CLASSES, Legend
from layerknn.search.geometry import NO_CLASS

SUGGESTIONS = 5
SKETCH = 128
# Marks an input that the model has seen, and that is among its training data already.
TRAINED = "+trained"
_NEIGHBOURS, _CLASSES = "neighbour_classes", "_classes"
# Among the evidence, the entries of `Observation.parts` have this before their names.
PARTS = "parts."


@dataclass(frozen=True, eq=False)
class Translation:
    """Translates between a run's class indices and the journal's.

    A journal outlives its model, and the next one may have further classes or another order. So the
    journal numbers class names in the order in which it met them. Negative labels stay as they are.
    A class that the run lacks reads as `UNKNOWN`, so see `Journal.check_answers` for answers.

    It also turns labels into the integers that are stored, and back. A single label is stored as
    its class's number. `Codebook` does the same for labels that have parts.
    """

    to_journal: np.ndarray | None = None
    to_run: np.ndarray | None = None

    def inward(self, labels: Any) -> np.ndarray:
        return _looked_up(self.to_journal, labels)

    def outward(self, labels: Any) -> np.ndarray:
        return _looked_up(self.to_run, labels)

    def checked(self, numbers: Sequence[int], labels: Sequence[Any]) -> list[Any]:
        """The labels of these records, once they have been read against their inputs."""
        return list(labels)

    def encoded(self, numbers: Sequence[int], labels: Sequence[Any]) -> np.ndarray:
        """What to store for the labels of these records."""
        return self.inward(labels)

    def codes(self, stored: Any) -> np.ndarray:
        """Integers that are equal where the stored labels mean the same to this run."""
        return self.outward(stored)

    def legend(self, *codes: np.ndarray) -> Legend:
        """What these codes stand for. It outlasts the transaction."""
        return OF_CLASSES

    def labels(self, stored: Any) -> np.ndarray:
        """The run's labels for a list of stored ones."""
        codes = self.codes(stored)
        return self.legend(codes).labels(codes)

    def having(self, classes: Iterable[int]) -> list[int]:
        """The stored labels that have any of the journal's `classes`."""
        return list(classes)

    def classes_in(self, stored: Iterable[int]) -> set[int]:
        """The journal's classes that these labels have."""
        return set(stored)

    def verdicts(self, blobs: Any) -> np.ndarray:
        """The array of stored verdicts, with the run's classes and with `codes` for labels."""
        found = np.frombuffer(bytearray().join(blobs), schema.VERDICT)
        if self.to_run is not None:
            for name in schema.LABEL_FIELDS:
                found[name] = self.codes(found[name])
            for name in schema.CLASS_FIELDS:
                found[name] = self.outward(found[name])
        return found

    def fill(self, verdicts: np.ndarray, result: Assessment, new: Mapping[int, int]) -> None:
        """Gives the verdicts their labels as they are stored. `new` has each new record's row."""
        for name in schema.LABEL_FIELDS:
            verdicts[name] = getattr(result, name)
        if self.to_journal is not None:
            for name in (*schema.LABEL_FIELDS, *schema.CLASS_FIELDS):
                verdicts[name] = self.inward(verdicts[name])

    def keep_texts(self, texts: Mapping[int, Any]) -> None:
        """Keeps as much of these records' texts as `checked` needs."""

    def fits(self, number: int, text: Any) -> bool:
        """Whether the record's labels would mean the same in this copy of its text."""
        return True

    def release(self, numbers: str, parameters: Sequence[Any]) -> None:
        """Drops what only some records needed. `numbers` is a subquery with these `parameters`."""

    def suggestions(self, result: Assessment) -> list[bytes]:
        """What each input's item suggests: its likeliest few classes, the likeliest first."""
        likeliest = np.argsort(-result.probabilities, axis=1, kind="stable")[:, :SUGGESTIONS]
        return [row.tobytes() for row in self.inward(likeliest).astype("<i4")]

    def suggested(self, packed: bytes) -> tuple[list[int], np.ndarray | None]:
        """The classes or else the parts in one of the `suggestions`."""
        classes = self.outward(np.frombuffer(packed, "<i4")).tolist()
        return [x for x in dict.fromkeys(classes) if x >= 0], None

    def alternatives(self, suggestions: Sequence[bytes], verdicts: np.ndarray) -> np.ndarray:
        """The likeliest class that is not named yet or, of two classes, the one not predicted."""
        padded = b"".join([row[:12].ljust(12, b"\xff") for row in suggestions])
        likeliest = self.outward(np.frombuffer(padded, "<i4").reshape(-1, 3))
        prediction, second = verdicts["prediction"], verdicts["second_opinion"]
        other = (likeliest >= 0) & (likeliest != prediction[:, None])
        preference = other.astype(int) + (other & (likeliest != second[:, None]))
        chosen = likeliest[np.arange(len(likeliest)), preference.argmax(axis=1)]
        return np.where(other.any(axis=1), chosen, prediction)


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
    for name, array in {_NEIGHBOURS: table.labels, **(table._evidence or {})}.items():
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
    shapes = {_NEIGHBOURS: like.labels, "distances": like.distances, **(like._evidence or {})}
    found = {
        number: arrays
        for number, arrays in zip(blobs, map(unpack, blobs.values()), strict=True)
        if all(x in arrays and arrays[x].shape == y.shape[1:] for x, y in shapes.items())
    }
    if not found:
        return [], like
    joined = {name: np.stack([row[name] for row in found.values()]) for name in shapes}
    joined |= {x: translation.outward(y) for x, y in joined.items() if x.endswith(_CLASSES)}
    labels, distances = joined.pop(_NEIGHBOURS), joined.pop("distances")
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
    return (table.distances[:, :, 0] <= 1e-3 * table.distances[:, :, -1].mean(axis=0)).all(axis=1)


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
    return (folded / np.linalg.norm(folded, axis=1, keepdims=True).clip(1e-300)).astype("<f2")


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


def _looked_up(table: np.ndarray | None, labels: Any) -> np.ndarray:
    labels = np.asarray(labels, np.int64)
    if table is None:
        return labels
    inside = np.where(labels < len(table), table[labels.clip(0, len(table) - 1)], UNKNOWN)
    return np.where(labels < 0, labels, inside)
