"""Keeps a few labelled samples from all over a stream, which may be sorted by class."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.data.batches import arrays_of, map_inputs

MOST_ROWS, LEAST_ROWS = 1_000, 32
MOST_BYTES = 2**27
BATCH_ROWS = 32


@dataclass(frozen=True)
class _Piece:
    inputs: Any
    labels: np.ndarray
    keys: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "_Piece":
        def copied(array: Any) -> np.ndarray:
            return checks.as_array(array[rows], "the inputs")

        return _Piece(map_inputs(copied, self.inputs), self.labels[rows], self.keys[rows])


class LabelledSample:
    """A uniform random sample of bounded size: the rows whose seeded random key is smallest."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._pieces: list[_Piece] = []
        self._limit, self._rows, self._bytes, self._batch_rows = 1.0, 0, 0, 1

    def __len__(self) -> int:
        return self._rows

    def add(self, inputs: Any, labels: np.ndarray) -> None:
        """Rows with a negative label are left out."""
        self._batch_rows = min(max(self._batch_rows, len(labels)), BATCH_ROWS)
        self._keep(
            _Piece(inputs, labels, np.where(labels < 0, 1, self._random.random(len(labels))))
        )
        while self._rows > MOST_ROWS or (self._bytes > MOST_BYTES and self._rows > LEAST_ROWS):
            pieces, self._pieces, self._rows, self._bytes = self._pieces, [], 0, 0
            self._limit *= 0.7
            while pieces:
                self._keep(pieces.pop())

    def batches(self) -> Iterator[tuple[Any, np.ndarray]]:
        """Inputs and labels. The first few batches are themselves from all over the stream."""
        places = [(piece, row) for piece in self._pieces for row in range(len(piece.keys))]
        places.sort(key=lambda place: place[0].keys[place[1]])
        for start in range(0, len(places), BATCH_ROWS):
            alike: dict[Any, list[_Piece]] = {}
            for piece, row in places[start : start + BATCH_ROWS]:
                names = tuple(piece.inputs) if isinstance(piece.inputs, dict) else ()
                shapes = tuple(array.shape[1:] for array in arrays_of(piece.inputs))
                alike.setdefault((names, shapes), []).append(piece[np.array([row])])
            for group in alike.values():
                for first in range(0, len(group), self._batch_rows):
                    yield _joined(group[first : first + self._batch_rows])

    def _keep(self, piece: _Piece) -> None:
        if len(rows := np.flatnonzero(piece.keys < self._limit)):
            self._pieces.append(piece[rows])
            self._rows += len(rows)
            self._bytes += sum(array.nbytes for array in arrays_of(self._pieces[-1].inputs))


def _joined(pieces: list[_Piece]) -> tuple[Any, np.ndarray]:
    columns = zip(*(arrays_of(piece.inputs) for piece in pieces), strict=True)
    inputs = map_inputs(lambda _: np.concatenate(next(columns)), pieces[0].inputs)
    return inputs, np.concatenate([piece.labels for piece in pieces])
