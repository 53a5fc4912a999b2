"""Reads arrays, data sets, loaders and iterables as a stream of batches."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from copy import copy
from dataclasses import replace
from datetime import date
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, Self

import numpy as np

from layerknn.core import checks, samples, tasks
from layerknn.core.errors import ArgumentError
from layerknn.core.raw_labels import (
    as_list,
    has_named_columns,
    is_list,
    label_array,
    ragged,
    without_index_lists,
)
from layerknn.data.batches import (
    LABEL_KEYS,
    RAW_KEYS,
    Batch,
    are_rows_of_labels,
    arrays_of,
    as_batch,
    holds_numbers,
    is_numbers,
    numeric,
)
from layerknn.data.words import ENTITY_KEYS, WORD_KEYS, WordJoiner

BATCH_SIZE = 64
# One pass of these may shuffle, repeat or miss samples.
_DRAWING = ("RandomSampler", "SubsetRandomSampler", "DistributedSampler", "WeightedRandomSampler")


class Data:
    """The user's data as batches, always in the same order. It holds one batch at a time.

    The `task`, where it is known, tells a sample with several labels from a batch. The
    columns of the model's `answers` are never taken for labels.

    Attributes:
        given: The data itself.
        total: The number of samples, if it is known before reading them.
        repeatable: Whether it can surely be read more than once.
        whole: All samples as one batch, if that is how they were given.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = BATCH_SIZE,
        ids: Any = None,
        task: str | None = None,
        answers: Sequence[str] = (),
    ) -> None:
        self._task, self._joiner = task, WordJoiner(data, task, answers)
        self.given = self._data = data = self._joiner.whole(_in_pandas(data))
        self.batch_size = checks.whole_number(batch_size, "batch_size")
        self.whole: Batch | None = None
        self._collated = False
        self.total: int | None = (
            None if samples.is_frame(data) else getattr(data, "num_samples", None)
        )
        positions = None
        if _is_torch(data, "DataLoader"):
            self._collated = data.collate_fn is _torch().default_collate
            self._data, self.total, positions = _in_order(data)
        elif _is_one_batch(data):
            self.whole = _checked_whole(as_batch(data))
            self.total = len(self.whole)
        elif isinstance(data, str | bytes | PurePath) or not (
            isinstance(data, Iterable) or _is_indexed(data)
        ):
            raise ArgumentError(
                "Data must be an array, an (inputs, labels) pair, a Dataset or an iterable of "
                f"batches, not {data!r:.60}."
                + " Put texts or the paths of images in a list, even one, and a data file in "
                "lk.Files." * samples.is_raw(data)
            )
        elif _is_indexed(data) and len(data):
            if self._is_sample(data[0]):
                self.total = len(data)
            elif isinstance(data, list | tuple):
                self.total = sum(len(as_batch(item)) for item in data)
        self._ids = positions if ids is None else checks.row_ids(ids, self.total)
        self.repeatable = self.total is not None and not isinstance(data, Iterator)

    def __iter__(self) -> Iterator[Batch]:
        """The batches as a network takes them."""
        return map(numeric, self.raw())

    def of_samples(self, axes: int) -> Self:
        """This data, with a list of arrays that have so many `axes` read as samples."""
        data = self._data
        if not isinstance(data, list | tuple) or {getattr(x, "ndim", 0) for x in data} != {axes}:
            return self
        listed = copy(self)
        listed.whole, listed.total, listed.repeatable = Batch(list(data)), len(data), True
        return listed

    def raw(self) -> Iterator[Batch]:
        """The batches with their texts, images, sounds or tables as they were given."""
        start = 0
        for batch in self._slices(self.whole) if self.whole is not None else self._items():
            stop = start + len(batch)
            if stop > start:
                yield batch if self._ids is None else replace(batch, ids=self._ids[start:stop])
            start = stop
        if self._ids is not None:
            checks.row_ids(self._ids, start)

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
        for start in range(0, len(whole), self.batch_size):
            yield whole.take(slice(start, start + self.batch_size))

    def _items(self) -> Iterator[Batch]:
        data = self._data
        items = map(data.__getitem__, range(len(data))) if _is_indexed(data) else iter(data)
        single, row = None, 0
        for item in items:
            # The first item decides: a last batch of one looks like a sample.
            single = self._is_sample(item) if single is None else single
            if single:
                group = [item, *islice(items, self.batch_size - 1)]
                item = _labelled(self._joiner.each(group, row))
            else:
                item = _uncollated(item) if self._collated else _in_pandas(item)
                item = self._joiner.batch(item, row)
            batch = as_batch(item, self._collated)
            row += len(batch)
            yield batch

    def _is_sample(self, item: Any) -> bool:
        """A labelled sample has one label. Unlabelled, only a data set's items are samples."""
        data = self._data
        if _is_torch(data, "DataLoader") or hasattr(data, "num_batches"):
            return False
        if self._joiner.is_sample(item):
            return True
        if samples.is_raw(item) or (isinstance(item, list) and samples.are_raw(item)):
            return samples.is_raw(item)
        label, inputs = None, []
        if isinstance(item, Mapping):
            label = next((item[key] for key in LABEL_KEYS if key in item), None)
            inputs = [x for key, x in item.items() if key not in LABEL_KEYS]
            has_raw = any(_is_single(item[key]) for key in RAW_KEYS if item.get(key) is not None)
            if has_raw or all(map(_is_single, inputs)):
                return True
        elif isinstance(item, tuple | list) and len(item) == 2:
            label, inputs = item[1], arrays_of(item[0])
            if all(map(_is_single, inputs)):
                return True
        dataset = _is_torch(data, "Dataset") or (
            _is_indexed(data) and not isinstance(data, list | tuple)
        )
        if label is None:
            return dataset
        if isinstance(label, set | frozenset) or (is_list(label) and not np.size(ragged(label))):
            return not any(hasattr(x, "ndim") and not samples.count(x) for x in inputs)
        label = checks.as_array(ragged(label), "the labels")
        if label.ndim == 1 and self._are_tags(label, inputs, dataset):
            return True
        if dataset and isinstance(item, tuple) and samples.is_one_hot(label[None]):
            return np.shape(item[0])[:1] != label.shape
        return label.shape == () or (dataset and label.shape == (1,))

    def _are_tags(self, label: np.ndarray, inputs: list[Any], dataset: bool) -> bool:
        """Whether a list has the tags of one sample, and not the labels of a batch."""
        if any(map(samples.are_raw, inputs)) or (
            label.dtype == object and not all(map(np.isscalar, label))
        ):
            return False
        arrays = [x for x in inputs if getattr(x, "ndim", 0) or is_numbers(x)]
        if not arrays or self._task not in (None, tasks.MULTILABEL):
            return False
        if self._task or _is_torch(self._data, "TensorDataset"):
            return True
        is_vector = len(inputs) == 1 and np.ndim(arrays[0]) == 1
        fits_no_batch = all(samples.count(x) != len(label) for x in arrays)
        return (is_vector and (dataset or fits_no_batch)) or (dataset and fits_no_batch)


def peek(data: Iterable[Batch]) -> tuple[Batch, Iterator[Batch]]:
    """The first batch, and all the batches with that one included."""
    batches = iter(data)
    for first in batches:
        return first, chain([first], batches)
    raise ArgumentError("The data holds no samples. If it is a generator, it may be used up.")


def _in_pandas(data: Any) -> Any:
    """A Polars or Arrow table, alone or with labels, as a pandas one."""
    if type(data) in (tuple, list) and len(data) == 2:
        return type(data)(map(_in_pandas, data))
    is_table = hasattr(data, "to_pandas") and hasattr(data, "schema")
    return data.to_pandas() if is_table else data


def _is_single(value: Any) -> bool:
    if samples.is_sound(value):  # torch collates a batch of them into one.
        return not np.ndim(value["sampling_rate"])
    is_plain = np.isscalar(value) or isinstance(value, date)
    return is_plain or samples.is_gap(value) or samples.is_raw(value)


def _is_torch(data: Any, kind: str) -> bool:
    return samples.is_a(data, f"torch.utils.data.{kind}")


def _is_indexed(data: Any) -> bool:
    indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    return indexed and not _is_torch(data, "IterableDataset")


def _is_one_batch(data: Any) -> bool:
    """Tells an array, a dictionary or an `(inputs, labels)` pair from a collection of batches."""
    if isinstance(data, Mapping | Batch) or hasattr(data, "ndim") or is_numbers(data):
        return True
    if not isinstance(data, tuple | list) or len(data) != 2 or samples.are_raw(data):
        return isinstance(data, tuple | list) and samples.are_raw(data)
    inputs, labels = data
    if isinstance(data, list) and isinstance(labels, tuple) and samples.is_raw(labels[0]):
        return False  # Two samples with their labels.
    if hasattr(labels, "ndim"):
        return not _are_two_batches(inputs, labels)
    if not isinstance(labels, Sequence):
        return labels is None
    return all(map(np.isscalar, labels[:1])) or _are_lists_of_labels(inputs, labels)


def _are_lists_of_labels(inputs: Any, labels: Sequence[Any]) -> bool:
    """Whether `labels` has the tags or the entities of each input, and is no second batch."""
    if not is_list(labels[0]) and not isinstance(labels[0], Mapping):
        return False
    if samples.are_raw(inputs) or hasattr(inputs, "ndim") or isinstance(inputs, Mapping):
        return True
    if not (isinstance(inputs, list) and isinstance(labels, list) and inputs):
        return False
    if is_numbers(inputs):
        arrays = label_array(inputs), label_array(labels)
        return arrays[0].ndim == 2 and not _are_two_batches(*arrays)
    # Two parts may be a batch's inputs and labels.
    return len(inputs) == len(labels) != 2 and type(inputs[0]) is not type(labels[0])


def _are_two_batches(first: Any, second: Any) -> bool:
    """Whether `second` is more inputs like `first`. Image sizes and text lengths may differ."""
    if second.ndim < 2 or second.ndim != getattr(first, "ndim", 0):
        return False
    if second.ndim > 2 or samples.count(first) != samples.count(second):
        return True
    if are_rows_of_labels(first, second):
        return False
    first, second = (checks.as_array(part, "the inputs") for part in (first, second))
    if "f" in (first.dtype.kind, second.dtype.kind):
        return first.shape == second.shape and first.dtype.kind == second.dtype.kind
    # Beside token ids, one column is labels, and zeros and ones are a mask.
    return second.shape[1] > 1 and (second.max(initial=0) > 1 or first.max(initial=0) <= 1)


def _checked_whole(batch: Batch) -> Batch:
    """Checks the lengths, which slicing would hide."""
    labels = batch.labels
    if labels is not None:
        labels = labels if has_named_columns(labels) else without_index_lists(label_array(labels))
        checks.one_each(labels, len(batch))
    ids = batch.ids
    # A table that is only assessed may repeat its ids.
    if ids is not None and not samples.is_frame(batch.inputs):
        ids = checks.row_ids(ids, len(batch))
    return replace(batch, labels=labels, ids=ids)


def _labelled(items: list[Any]) -> Any:
    """One batch from samples, whose labels may be lists of any length."""

    def labels(column: list[Any]) -> Any:
        return (
            _collate(column)
            if (rows := ragged(column)) is column and not _are_names(column)
            else rows
        )

    first = items[0]
    if isinstance(first, Mapping) and (keys := [key for key in LABEL_KEYS if key in first]):
        rest = _collate([{x: item[x] for x in item if x not in keys} for item in items])
        return rest | {"labels": labels([item.get(keys[0]) for item in items])}
    if isinstance(first, tuple | list) and len(first) == 2 and not is_numbers(first):
        inputs, given = map(list, zip(*items, strict=True))
        return _collate(inputs), labels(given)
    return _collate(items)


def _are_names(labels: list[Any]) -> bool:
    return isinstance(labels[0], list | tuple) and not is_numbers(labels[0])


def _uncollated(item: Any) -> Any:
    """A batch of torch's default collation, whose lists of labels and of words are inside out."""

    def is_turned(value: Any) -> bool:
        return isinstance(value, list) and not samples.are_raw(value)

    def rows(value: Any) -> list[Any]:
        if isinstance(value, Mapping):
            return [dict(zip(value, x, strict=True)) for x in rows(list(value.values()))]
        if is_turned(value):
            return list(map(list, zip(*map(rows, value), strict=True))) if value else [[]]
        return as_list(value)

    if isinstance(item, dict):
        # Under the other keys, numbers may be a model's inputs.
        named = [x for x in (*WORD_KEYS, *ENTITY_KEYS) if is_turned(item.get(x))]
        keys = [
            *LABEL_KEYS,
            "ner_tags",
            *(x for x in named if not any(map(holds_numbers, item[x]))),
        ]
        return {key: rows(x) if key in keys and is_turned(x) else x for key, x in item.items()}
    if isinstance(item, list) and len(item) == 2 and is_turned(item[1]):
        labels = rows(item[1])
        is_tagged = is_turned(item[0]) and tasks.allowed(labels) == (tasks.ENTITIES,)
        return rows(item[0]) if is_tagged else item[0], labels
    return item


def _collate(items: list[Any]) -> Any:
    """One batch from samples, with the samples' own structure."""
    first = items[0]
    if samples.is_raw(first):
        return items
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for item in items for key in item)
        columns = {key: [item.get(key) for item in items] for key in keys}
        return {
            key: _collate(column) if holds_numbers(column[0]) or is_numbers(column[0]) else column
            for key, column in columns.items()
        }
    if isinstance(first, tuple) or (isinstance(first, list) and not is_numbers(first)):
        return tuple(_collate(list(column)) for column in zip(*items, strict=True))
    if not (hasattr(first, "ndim") or is_numbers(first)):
        return items
    tensors = all(samples.is_a(item, "torch.Tensor") for item in items)
    arrays = items if tensors else [checks.as_array(item, "a sample") for item in items]
    shapes = {tuple(array.shape) for array in arrays}
    if len(shapes) > 1:
        raise ArgumentError(
            f"Samples of shapes {min(shapes)} and {max(shapes)} cannot share a batch. Resize "
            "them, or pass a DataLoader whose collate_fn pads them."
        )
    return (sys.modules["torch"] if tensors else np).stack(arrays)


def _torch() -> Any:
    """torch's tools for data, which whoever has a loader has imported."""
    return sys.modules["torch.utils.data"]


def _in_order(loader: Any) -> tuple[Any, int | None, np.ndarray | None]:
    """A torch loader that neither shuffles nor drops, and the number of its samples if known.

    The third result is for a loader that covers part of its data set: its samples' indices there.
    """
    dataset, size = loader.dataset, loader.batch_size
    if loader.persistent_workers:  # They share one iterator, which a look ahead would reset.
        loader = copy(loader)
        vars(loader).update(persistent_workers=False, _iterator=None)
    if _is_torch(dataset, "IterableDataset"):
        return _like(loader, batch_size=size) if loader.drop_last else loader, None, None
    if loader.batch_sampler is None and _is_torch(loader.sampler, "BatchSampler"):
        # The data set takes a list of indices.
        indices = _indices(loader.sampler.sampler)
        lists = _torch().BatchSampler(indices.tolist(), loader.sampler.batch_size, False)
        return _like(loader, batch_size=None, sampler=lists), len(indices), _part(indices, dataset)
    if loader.batch_sampler is None:  # The data set's items are batches.
        if not any(_is_torch(loader.sampler, kind) for kind in _DRAWING):
            return loader, None, None
        return _ordered(loader, None, _indices(loader.sampler)), None, None
    sampler: Any = getattr(loader.batch_sampler, "sampler", None)
    if _is_torch(sampler, "SequentialSampler") and size and not loader.drop_last:
        keeps_order = getattr(loader, "in_order", True)
        return loader if keeps_order else _like(loader, batch_size=size), len(sampler), None
    indices = _indices(chain.from_iterable(loader.batch_sampler) if sampler is None else sampler)
    size = size or max(map(len, loader.batch_sampler), default=1)
    return _ordered(loader, size, indices), len(indices), _part(indices, dataset)


def _indices(sampler: Any) -> np.ndarray:
    """Every index that `sampler` can give, in increasing order unless the user listed them."""
    if _is_torch(sampler, "WeightedRandomSampler"):
        return np.flatnonzero(sampler.weights.numpy())
    if _is_torch(sampler, "DistributedSampler"):
        return np.arange(len(sampler.dataset))
    if _is_torch(sampler, "RandomSampler"):
        return np.arange(len(sampler.data_source))
    if isinstance(sampler, list | tuple | range | np.ndarray):
        return np.asarray(sampler)
    return np.unique([int(index) for index in sampler])


def _part(indices: np.ndarray, dataset: Any) -> np.ndarray | None:
    return None if np.array_equal(indices, np.arange(len(dataset))) else indices


class _Order(list[int]):
    """A sampler that notes whether it has been read."""

    was_read = False

    def __iter__(self) -> Iterator[int]:
        self.was_read = True
        return super().__iter__()


def _ordered(loader: Any, size: int | None, indices: np.ndarray) -> Any:
    """A loader like this one that gives the samples at `indices`."""
    order = _Order(indices.tolist())
    ordered = _like(loader, batch_size=size, sampler=order)
    if type(loader) is not _torch().DataLoader and order:
        next(iter(ordered), None)
        if not order.was_read:
            raise ArgumentError(
                f"This {type(loader).__name__} shuffles or drops samples in a way of its own, so "
                "its results could not be matched to them. Turn off shuffle and drop_last."
            )
    return ordered


def _like(loader: Any, **batching: Any) -> Any:
    kept = (
        "collate_fn num_workers worker_init_fn multiprocessing_context prefetch_factor pin_memory"
    )
    settings = {name: getattr(loader, name) for name in kept.split()}
    plain = _torch().DataLoader(loader.dataset, **settings, **batching)
    if type(loader) is _torch().DataLoader:
        return plain
    # A subclass may change its batches, so it keeps its own code and attributes. torch forbids
    # setting a sampler in the ordinary way.
    subclassed = copy(loader)
    vars(subclassed).update(vars(plain))
    for name, inner in vars(loader).items():  # It may leave the reading to another loader.
        if _is_torch(inner, "DataLoader") and inner.dataset is loader.dataset:
            vars(subclassed)[name] = _like(inner, **batching)
    return subclassed
