"""Makes a torch `DataLoader` give each of its samples once, in the data set's order."""

from collections.abc import Iterator, Sized
from copy import copy
from itertools import chain
from typing import Any, cast

import numpy as np
from torch.utils import data as torch_data

from layerknn.core.errors import ArgumentError

# One pass of these may shuffle, repeat or miss samples.
_DRAWING = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.DistributedSampler,
    torch_data.WeightedRandomSampler,
)


def in_order(loader: Any) -> tuple[Any, int | None, np.ndarray | None]:
    """A loader that neither shuffles nor drops, and the number of its samples if known.

    The third result is for a loader that covers part of its data set: its samples' indices there.
    """
    dataset, size = loader.dataset, loader.batch_size
    if loader.persistent_workers:  # They share one iterator, which a look ahead would reset.
        loader = copy(loader)
        vars(loader).update(persistent_workers=False, _iterator=None)
    if isinstance(dataset, torch_data.IterableDataset):
        return _like(loader, batch_size=size) if loader.drop_last else loader, None, None
    if loader.batch_sampler is None and isinstance(loader.sampler, torch_data.BatchSampler):
        # The data set takes a list of indices.
        indices = _indices(loader.sampler.sampler)
        lists = torch_data.BatchSampler(indices.tolist(), loader.sampler.batch_size, False)
        return _like(loader, batch_size=None, sampler=lists), len(indices), _part(indices, dataset)
    if loader.batch_sampler is None:  # The data set's items are batches.
        if not isinstance(loader.sampler, _DRAWING):
            return loader, None, None
        return _ordered(loader, None, _indices(loader.sampler)), None, None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, torch_data.SequentialSampler) and size and not loader.drop_last:
        keeps_order = getattr(loader, "in_order", True)
        return loader if keeps_order else _like(loader, batch_size=size), len(sampler), None
    indices = _indices(chain.from_iterable(loader.batch_sampler) if sampler is None else sampler)
    size = size or max(map(len, loader.batch_sampler), default=1)
    return _ordered(loader, size, indices), len(indices), _part(indices, dataset)


def collates_plainly(loader: Any) -> bool:
    """Whether its batches come straight from torch's default collation."""
    return loader.collate_fn is torch_data.default_collate


def _indices(sampler: Any) -> np.ndarray:
    """Every index that `sampler` can give, in increasing order unless the user listed them."""
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return np.flatnonzero(sampler.weights.numpy())
    if isinstance(sampler, torch_data.DistributedSampler):
        return np.arange(len(cast(Sized, sampler.dataset)))
    if isinstance(sampler, torch_data.RandomSampler):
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
    if type(loader) is not torch_data.DataLoader and order:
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
    plain = torch_data.DataLoader(loader.dataset, **settings, **batching)
    if type(loader) is torch_data.DataLoader:
        return plain
    # A subclass may change its batches, so it keeps its own code and attributes. torch forbids
    # setting a sampler in the ordinary way.
    subclassed = copy(loader)
    vars(subclassed).update(vars(plain))
    for name, inner in vars(loader).items():  # It may leave the reading to another loader.
        if isinstance(inner, torch_data.DataLoader) and inner.dataset is loader.dataset:
            vars(subclassed)[name] = _like(inner, **batching)
    return subclassed
