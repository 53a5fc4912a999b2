"""A look at the training data before a build: a sample of it, and its labels."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np

from layerknn.core import samples
from layerknn.core.classes import UNKNOWN, label_array, without_one_hot
from layerknn.core.errors import ArgumentError, Option
from layerknn.data.batches import Batch
from layerknn.data.streams import Data

ROWS, GLIMPSE = 4_096, 256
LIGHT_BYTES = 2**14
BYTES = 2**26
NO_LABELS = (
    "The data has no labels. Give an (inputs, labels) pair, batches of such pairs, or "
    'dictionaries with a "labels" key.'
)


class Survey:
    """Reads ahead in `batches`, which is `data` being read. Go on with its own `batches`."""

    def __init__(self, data: Data, first: Batch, batches: Iterator[Batch]) -> None:
        self._data, self._first = data, first
        self.batches = self._rest = batches

    def sample(self, given: Callable[[Batch], Batch], thorough: bool) -> Batch:
        """Some samples in random order. If `thorough`, a stream of light ones is read through."""
        first, data, random = self._first, self._data, np.random.default_rng(0)
        size = samples.size((first.inputs, first.originals)) / len(first)
        rows = max(1, min(ROWS if thorough else GLIMPSE, int(BYTES / max(size, 1))))
        if data.whole is not None:
            return given(labelled(data.whole).take(random.permutation(len(data.whole))[:rows]))
        is_light = size < LIGHT_BYTES and not {"image", "audio"} & set(first.originals)
        if thorough and is_light and data.repeatable and data.total:
            share = rows / data.total
            picked = ((x, np.flatnonzero(random.random(len(x)) < share)) for x in data.raw())
            parts = [labelled(batch).take(some) for batch, some in picked if len(some)]
        else:
            parts = self._leading(rows)
        joined = _joined([given(labelled(part)) for part in parts or [first]])
        return joined.take(random.permutation(len(joined))[:rows])

    def labels(self) -> list[Any]:
        """The different labels of all the data in sorted order, without `UNKNOWN`."""
        data = self._data
        batches: Iterable[Batch] = data.raw() if data.whole is None else [data.whole]
        if not data.repeatable:
            batches = self._leading(16 * ROWS)
            if next(self._rest, None) is not None:
                raise ArgumentError(
                    "The model does not list its classes, and the data is too long a stream to "
                    "find them in its labels. Give them with ",
                    Option("class_names"),
                    ".",
                )
        found = set()
        for batch in batches:
            found |= set(without_one_hot(labelled(batch).labels).ravel().tolist())
        found = {_plain(x) for x in found if not samples.is_gap(x)} - {UNKNOWN, str(UNKNOWN)}
        return sorted(found, key=lambda label: (isinstance(label, str), label))

    def _leading(self, rows: int) -> list[Batch]:
        kept, count, size, self._rest = [], 0, 0, self.batches
        for batch in self._rest:
            kept.append(batch)
            count, size = count + len(batch), size + samples.size(batch.inputs)
            if count >= rows or size >= 4 * BYTES:
                break
        self.batches = chain(kept, self._rest)
        return kept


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


def _joined(parts: list[Batch]) -> Batch:
    """Batches whose arrays have other lengths, as padded texts do, leave only the first."""
    with suppress(ValueError, KeyError):
        inputs, originals, labels = samples.joined(
            [(part.inputs, dict(part.originals), part.labels) for part in parts]
        )
        return Batch(inputs, labels, None, originals)
    return parts[0]
