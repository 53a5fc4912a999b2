"""Makes a torch `DataLoader` give each of its samples once, in the data set's order."""

from itertools import chain
from typing import Any

import numpy as np
from torch.utils import data as torch_data

# These draw from the whole data set, though one pass may repeat or miss samples.
_WHOLE = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.DistributedSampler,
    torch_data.WeightedRandomSampler,
)


def in_order(loader: Any) -> tuple[Any, int | None, np.ndarray | None]:
    """A loader that neither shuffles nor drops, and the number of its samples if known.

    The third result is for a loader that covers part of its data set: its samples' indices there.
    """
    dataset, size = loader.dataset, loader.batch_size
    if isinstance(dataset, torch_data.IterableDataset):
        return _like(loader, batch_size=size) if loader.drop_last else loader, None, None
    if loader.batch_sampler is None:  # The data set makes its own batches.
        shuffled = isinstance(loader.sampler, _WHOLE)
        return _like(loader, batch_size=None) if shuffled else loader, None, None
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, torch_data.SequentialSampler) and size and not loader.drop_last:
        return loader, len(sampler), None
    if isinstance(sampler, _WHOLE):
        indices = np.arange(len(dataset))
    elif isinstance(sampler, list | tuple | range | np.ndarray):
        indices = np.asarray(sampler)
    else:
        drawn = chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
        indices = np.unique([int(index) for index in drawn])
    size = size or max(map(len, loader.batch_sampler), default=1)
    whole = np.array_equal(indices, np.arange(len(dataset)))
    ordered = _like(loader, batch_size=size, sampler=indices.tolist())
    return ordered, len(indices), None if whole else indices


def _like(loader: Any, **batching: Any) -> Any:
    kept = (
        "collate_fn num_workers worker_init_fn multiprocessing_context prefetch_factor pin_memory"
    )
    settings = {name: getattr(loader, name) for name in kept.split()}
    return torch_data.DataLoader(loader.dataset, **settings, **batching)
