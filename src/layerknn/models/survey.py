"""The one sample of the training data by which a build plans and checks, and its labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from layerknn.core import samples, tasks
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Option
from layerknn.core.raw_labels import label_array, without_one_hot
from layerknn.data.batches import Batch
from layerknn.data.streams import Data, peek
from layerknn.models.callers import lent

ROWS, GLIMPSE, FEW = 4_096, 256, 32
# Data is mixed if no class has more than this share of it.
MOST_OF_ONE_CLASS = 0.75
FURTHEST_ROW = 100_000
LIGHT_BYTES = 2**14
BYTES = 2**27
NO_LABELS = (
    "The data has no labels. Give an (inputs, labels) pair, batches of such pairs, or "
    'dictionaries with a "labels" key.'
)


class Survey:
    """A uniform random sample of the data that it has seen: the rows with the smallest random keys.

    It sees data by reading ahead, or else as `watched` passes on the batches. Data may be sorted by
    class, so only a sample that is `complete` shows how good a model is.

    Attributes:
        batches: All the data from its start, whatever has been read ahead.
        complete: Whether it has seen all the data.
    """

    def __init__(self, data: Data) -> None:
        self._data = data
        self.first, self.batches = peek(self._read())
        size = samples.size((self.first.inputs, self.first.originals)) / len(self.first)
        self._is_light = size < LIGHT_BYTES and not {"image", "audio"} & set(self.first.originals)
        self._few = min(len(self.first), FEW)
        self._rows = max(self._few, min(ROWS, int(BYTES / max(size, 1))))
        self._clear()
        self.complete = False
        if data.whole is not None:
            self._look([data.whole])

    def look_ahead(self, thorough: bool = False) -> None:
        """Samples the first rows. If `thorough`, light ones are read through where that can be."""
        if thorough and self._is_light and self._data.repeatable:
            self._look(self._data.raw())
        elif not self._pieces:
            rows = min(self._rows, ROWS if thorough else GLIMPSE)
            self._look(self._leading(), lambda counts: counts.total() >= rows)

    def look_for_classes(self) -> None:
        """Samples the data until it has shown several classes."""

        def is_enough(counts: Counter[Any]) -> bool:
            rows = counts.total()
            is_mixed = rows >= GLIMPSE and max(counts.values()) <= MOST_OF_ONE_CLASS * rows
            return is_mixed or rows >= FURTHEST_ROW

        self._look(self._data.raw() if self._data.repeatable else self._leading(), is_enough)

    def watched(self, again: bool = False) -> Iterator[Batch]:
        """`batches`, or the data read `again`. The sample is complete after the last."""
        batches = self._read() if again else self.batches
        if not self.complete:
            self._clear()
        for batch in batches:
            if not self.complete:
                self._add(batch)
            yield batch

    def sample(self, given: Callable[[Batch], Batch], rows: int = ROWS) -> Batch:
        """At most so many `rows` in random order. Of several shapes, they have the most common."""
        return max(_joined(map(given, self._between(0, rows))), key=len)

    def in_batches(self, given: Callable[[Batch], Batch], rows: int) -> Iterator[Batch]:
        """At most so many `rows` in random order, a few at a time."""
        for start in range(0, rows, FEW):
            for batch in _joined(map(given, self._between(start, min(start + FEW, rows)))):
                for row in range(0, len(batch), self._few):
                    yield batch.take(slice(row, row + self._few))

    def labels(self) -> list[Any]:
        """The different labels of all the data in sorted order, without `UNKNOWN`."""
        found = set()
        for labels in self._all_labels():
            found |= set(without_one_hot(labels).ravel().tolist())
        found = {_plain(x) for x in found if not samples.is_gap(x)} - {UNKNOWN, str(UNKNOWN)}
        return sorted(found, key=lambda label: (isinstance(label, str), label))

    def names(self, task: str) -> list[str]:
        """The names in labels of several parts: those of their columns, or else in sorted order."""
        found = {tuple(tasks.names_in(labels, task) or ()) for labels in self._all_labels()}
        return list(found.pop()) if len(found) == 1 else sorted(set(chain(*found)))

    def _all_labels(self) -> Iterator[np.ndarray]:
        data = self._data
        batches: Iterable[Batch] = data.raw() if data.whole is None else [data.whole]
        if not data.repeatable:
            batches = self._leading()
        rows = 0
        for batch in batches:
            yield labelled(batch).labels
            if (rows := rows + len(batch)) > 16 * ROWS and not data.repeatable:
                self._is_cut = True
                break
        if self._is_cut and not data.repeatable:
            raise ArgumentError(
                "The model does not list its classes, and the data is too long a stream to find "
                "them in its labels. Give them with ",
                Option("class_names"),
                ".",
            )

    def _read(self) -> Iterator[Batch]:
        return self._data.raw() if self._data.whole is not None else map(_held, self._data.raw())

    def _leading(self) -> Iterator[Batch]:
        """As many of `batches` as can be held. They stay in `batches`."""
        kept: list[Batch] = []
        rest, size, self._is_cut = self.batches, 0, False
        self.batches = chain(kept, rest)
        for batch in rest:
            kept.append(batch)
            yield batch
            if (size := size + samples.size(batch.inputs)) > 2 * BYTES:
                self._is_cut = True
                return

    def _look(
        self, batches: Iterable[Batch], is_enough: Callable[[Counter[Any]], bool] | None = None
    ) -> None:
        """Samples `batches` anew, until the counts of their labels are enough."""
        if self.complete:
            return
        self._clear()
        counts: Counter[Any] = Counter()
        for batch in batches:
            self._add(batch)
            if is_enough:
                labels = without_one_hot(labelled(batch).labels).reshape(len(batch), -1)
                counts.update(map(str, labels[:, :1].tolist()))
                if is_enough(counts):
                    return
        self.complete = not self._is_cut

    def _clear(self) -> None:
        self._random, self._limit, self._is_cut = np.random.default_rng(0), 1.0, False
        self._count = 0
        # In a piece, each row has its key for an id.
        self._pieces: list[Batch] = []

    def _add(self, batch: Batch) -> None:
        keys = self._random.random(len(batch))
        rows = np.argsort(keys)[: min(self._rows, np.sum(keys < self._limit))]
        if len(rows):
            self._pieces.append(replace(labelled(batch), ids=keys).take(rows))
            self._count += len(rows)
        if self._count > 1.25 * self._rows:
            self._pieces, self._count = self._between(0, self._rows), self._rows
            self._limit = max(piece.ids.max() for piece in self._pieces)

    def _between(self, start: int, stop: int) -> list[Batch]:
        """The pieces, cut to the rows that have these places in the order of the keys."""
        keys = np.sort(np.concatenate([piece.ids for piece in self._pieces]))[start:stop]
        low, high = keys.min(initial=1), keys.max(initial=0)
        found = ((x, np.flatnonzero((low <= x.ids) & (x.ids <= high))) for x in self._pieces)
        return [piece.take(rows) for piece, rows in found if len(rows)]


def labelled(batch: Batch) -> Batch:
    """The batch with its labels as an array, which it has to have."""
    if batch.labels is None:
        raise ArgumentError(NO_LABELS)
    labels = label_array(batch.labels)
    if len(labels) != len(batch):
        raise ArgumentError(f"There are {len(batch)} samples but {len(labels)} labels.")
    return replace(batch, labels=labels)


def _plain(label: Any) -> Any:
    whole = isinstance(label, Real) and not isinstance(label, bool) and float(label).is_integer()
    return int(float(label)) if whole and not isinstance(label, int) else label


def _held(batch: Batch) -> Batch:
    """A stream may fill the same arrays again while it is read ahead."""
    inputs, labels, ids, originals = map(
        lent, (batch.inputs, batch.labels, batch.ids, dict(batch.originals))
    )
    return replace(batch, inputs=inputs, labels=labels, ids=ids, originals=originals)


def _joined(pieces: Iterable[Batch]) -> Iterator[Batch]:
    """One batch for each shape that the samples have, as padded texts have several."""

    def shapes(values: Any) -> Any:
        return samples.each(lambda part: getattr(part, "shape", ())[1:], values)

    alike: dict[str, list[Batch]] = {}
    for piece in map(labelled, pieces):
        parts = piece.inputs, dict(piece.originals), piece.labels
        alike.setdefault(repr([*map(shapes, parts)]), []).append(piece)
    for joined, *others in alike.values():
        if others:
            group = joined, *others
            inputs, originals, labels, keys, places = samples.joined(
                [(x.inputs, dict(x.originals), x.labels, x.ids, list(x.places)) for x in group]
            )
            joined = Batch(inputs, labels, keys, originals, joined.left_out, places=places)
        yield replace(joined, ids=None).take(np.argsort(joined.ids))
