"""Reads arrays, data sets, loaders and iterables as a stream of batches."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter
from pathlib import PurePath
from typing import Any

import numpy as np

from layerknn import checks
from layerknn.capturing.batches import (
    LABEL_KEYS,
    Batch,
    as_batch,
    holds_numbers,
    is_numbers,
    map_inputs,
)
from layerknn.errors import ArgumentError

BATCH_SIZE = 64


class Data:
    """The user's data as batches, always in the same order. It holds one batch at a time.

    Attributes:
        total: The number of samples, if it is known before reading them.
        repeatable: Whether it can surely be read more than once.
    """

    def __init__(self, data: Any, batch_size: int = BATCH_SIZE, ids: Any = None) -> None:
        self._data = data
        self._batch_size = checks.whole_number(batch_size, "batch_size")
        self._whole = None
        self.total: int | None = getattr(data, "num_samples", None)
        positions = None
        if _is_torch(data, "DataLoader"):
            from layerknn.capturing.loaders import in_order

            self._data, self.total, positions = in_order(data)
        elif _is_one_batch(data):
            self._whole = _checked_whole(as_batch(data))
            self.total = len(self._whole)
        elif isinstance(data, str | bytes | PurePath) or not (
            isinstance(data, Iterable) or _is_indexed(data)
        ):
            raise ArgumentError(
                "Data must be an array, an (inputs, labels) pair, a Dataset or an iterable of "
                f"batches, not {data!r:.60}."
            )
        elif _is_indexed(data) and len(data):
            if self._is_sample(data[0]):
                self.total = len(data)
            elif isinstance(data, list | tuple):
                self.total = sum(len(as_batch(item)) for item in data)
        self._ids = positions if ids is None else checks.row_ids(ids, self.total)
        self.repeatable = self.total is not None and not isinstance(data, Iterator)

    def __iter__(self) -> Iterator[Batch]:
        start = 0
        for batch in self._slices(self._whole) if self._whole is not None else self._items():
            stop = start + len(batch)
            if stop > start:
                yield batch if self._ids is None else replace(batch, ids=self._ids[start:stop])
            start = stop
        if self._ids is not None:
            checks.row_ids(self._ids, start)

    def check_labels(self, classes: int) -> None:
        """Refuses bad labels at once, where all of them are at hand."""
        if self._whole is not None and self._whole.labels is not None:
            checks.class_labels(self._whole.labels, len(self._whole), classes)

    def estimate(self, first: Batch) -> int | None:
        """The number of samples: `total`, or else what the number of batches suggests."""
        if self.total is not None or not isinstance(self._data, Sized):
            return self.total
        try:
            count = len(self._data)
        except TypeError:  # A loader has a length only if its data set has one.
            return None
        return count if _is_torch(self._data, "Dataset") else count * len(first)

    def _slices(self, whole: Batch) -> Iterator[Batch]:
        for start in range(0, len(whole), self._batch_size):
            cut = itemgetter(slice(start, start + self._batch_size))
            labels, ids = (
                None if part is None else cut(part) for part in (whole.labels, whole.ids)
            )
            originals = map_inputs(cut, whole.originals)
            yield Batch(map_inputs(cut, whole.inputs), labels, ids, originals)

    def _items(self) -> Iterator[Batch]:
        data = self._data
        items = map(data.__getitem__, range(len(data))) if _is_indexed(data) else iter(data)
        samples = None
        for item in items:
            # The first item decides: a last batch of one looks like a sample.
            samples = self._is_sample(item) if samples is None else samples
            if samples:
                item = _collate([item, *islice(items, self._batch_size - 1)])
            yield as_batch(item)

    def _is_sample(self, item: Any) -> bool:
        """A labelled sample has one label. Unlabelled, only a data set's items are samples."""
        data = self._data
        if _is_torch(data, "DataLoader") or hasattr(data, "num_batches"):
            return False
        label = None
        if isinstance(item, Mapping):
            label = next((item[key] for key in LABEL_KEYS if key in item), None)
        elif isinstance(item, tuple | list) and len(item) == 2:
            label = item[1]
        dataset = _is_torch(data, "Dataset") or (
            _is_indexed(data) and not isinstance(data, list | tuple)
        )
        if label is None:
            return dataset
        shape = checks.as_array(label, "the labels").shape
        return shape == () or (dataset and shape == (1,))


def peek(data: Data) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, and all the batches with that one included."""
    batches = iter(data)
    for first in batches:
        return first, chain([first], batches)
    raise ArgumentError("The data holds no samples. If it is a generator, it may be used up.")


def _is_torch(data: Any, kind: str) -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(data, getattr(module, kind))


def _is_indexed(data: Any) -> bool:
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return indexed and not _is_torch(data, "IterableDataset")


def _is_one_batch(data: Any) -> bool:
    """Tells an array, a dictionary or an `(inputs, labels)` pair from a collection of batches."""
    if isinstance(data, Mapping) or hasattr(data, "ndim") or is_numbers(data):
        return True
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    inputs, labels = data
    if hasattr(labels, "ndim"):
        return not _are_two_batches(inputs, labels)
    return labels is None or (isinstance(labels, Sequence) and all(map(np.isscalar, labels[:1])))


def _are_two_batches(first: Any, second: Any) -> bool:
    """Whether `second` is more inputs like `first`. Image sizes and text lengths may differ."""
    if second.ndim < 2 or second.ndim != getattr(first, "ndim", 0):
        return False
    if second.ndim > 2 or len(first) != len(second):
        return True
    first, second = (checks.as_array(part, "the inputs") for part in (first, second))
    if "f" in (first.dtype.kind, second.dtype.kind):
        return first.shape == second.shape and first.dtype.kind == second.dtype.kind
    # Beside token ids, one column is labels, and zeros and ones are a mask.
    return second.shape[1] > 1 and (second.max(initial=0) > 1 or first.max(initial=0) <= 1)


def _checked_whole(batch: Batch) -> Batch:
    """Checks the lengths, which slicing would hide."""
    labels = (
        None if batch.labels is None else np.atleast_1d(checks.as_array(batch.labels, "labels"))
    )
    if labels is not None and len(labels) != len(batch):
        checks.class_labels(labels, len(batch))
    ids = None if batch.ids is None else checks.row_ids(batch.ids, len(batch))
    return replace(batch, labels=labels, ids=ids)


def _collate(samples: list[Any]) -> Any:
    """One batch from samples, with the samples' own structure."""
    first = samples[0]
    if isinstance(first, Mapping):
        columns = {key: [sample[key] for sample in samples] for key in first}
        return {
            key: _collate(column) if holds_numbers(column[0]) or is_numbers(column[0]) else column
            for key, column in columns.items()
        }
    if isinstance(first, tuple) or (isinstance(first, list) and not is_numbers(first)):
        return tuple(_collate(list(column)) for column in zip(*samples, strict=True))
    if not (hasattr(first, "ndim") or is_numbers(first)):
        return samples
    arrays = [checks.as_array(sample, "a sample") for sample in samples]
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise ArgumentError(
            f"Samples of shapes {min(shapes)} and {max(shapes)} cannot share a batch. Resize "
            "them, or pass a DataLoader whose collate_fn pads them."
        )
    return np.stack(arrays)
