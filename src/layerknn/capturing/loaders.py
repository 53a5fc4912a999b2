"""Makes a torch `DataLoader` give each of its samples once, in the data set's order."""

from collections.abc import Sized
from copy import copy
from itertools import chain
from typing import Any, cast

import numpy as np
from torch.utils import data as torch_data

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
        return _like(loader, batch_size=None, sampler=_indices(loader.sampler).tolist()), None, None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, torch_data.SequentialSampler) and size and not loader.drop_last:
        keeps_order = getattr(loader, "in_order", True)
        return loader if keeps_order else _like(loader, batch_size=size), len(sampler), None
    indices = _indices(chain.from_iterable(loader.batch_sampler) if sampler is None else sampler)
    size = size or max(map(len, loader.batch_sampler), default=1)
    ordered = _like(loader, batch_size=size, sampler=indices.tolist())
    return ordered, len(indices), _part(indices, dataset)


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
    return subclassed
