"""Finds the stored rows that are copies of one another, or of other inputs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit import cache, copies
from layerknn.audit.copies import Yardstick
from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.progress import progress
from layerknn.repository import Repository, checked
from layerknn.search.options import SearchOptions

BLOCK = 2_000
SAMPLE = 500
_KIND = "duplicates1"


def find_duplicates(
    repo: Repository,
    activations: Mapping[str, Any] | None = None,
    *,
    device: str | None = None,
    approximate: bool = False,
) -> pd.DataFrame:
    """Finds exact and near duplicates: rows that are far nearer than neighbours usually are.

    Args:
        repo: The rows.
        activations: Other inputs, such as a test set's. With them, it finds the rows that are
            duplicates of those inputs, and not of one another.
        device, approximate: As for `Repository.search`, which takes most of the time.

    Returns:
        A row for each duplicate: `group`, `id`, `label` and `distance`. Rows of one group are
        duplicates of one another, and the largest group is 0. `distance` is to the nearest other
        row of the group, as a mean over the layers. With `activations`, `group` is the position
        of the input that the row duplicates, and `distance` is to that input.

    Example:
        >>> import layerknn as lk, numpy as np
        >>> vectors = np.random.default_rng(0).random((100, 16))
        >>> vectors[70] = vectors[3] + 0.001
        >>> repo = lk.Repository.create("run")
        >>> repo.add({"encoder": vectors}, np.zeros(100, int))
        >>> lk.find_duplicates(repo)["id"].tolist()
        [3, 70]
    """
    repository, search = checked(repo), SearchOptions(device=device, approximate=approximate)
    if len(repository) < 2:
        raise ArgumentError(f"Finding duplicates takes two rows, but there are {len(repository)}.")
    if activations is None:
        found = cache.kept(repository, _KIND, search, lambda: _among_rows(repository, search))
    else:
        found = _of_inputs(repository, checks.layer_arrays(activations), search)
    order = np.lexsort((found["positions"], found["groups"]))
    groups, positions, distances = (found[x][order] for x in ("groups", "positions", "distances"))
    columns = {
        "group": groups,
        "id": repository.ids[positions],
        "label": repository.labels[positions],
    }
    return pd.DataFrame(columns | {"distance": distances})


def sample_of(repository: Repository) -> np.ndarray:
    """The positions of the rows that show what is usual."""
    return np.random.default_rng(0).permutation(len(repository))[:SAMPLE]


def positions_in(repository: Repository, table: NeighborTable) -> np.ndarray:
    """Where the table's neighbours are stored, (n, layers, k)."""
    return repository._positions(table.ids.ravel()).reshape(table.labels.shape)


def _among_rows(repository: Repository, search: SearchOptions) -> cache.Arrays:
    k, parts = min(copies.NEIGHBOURS, len(repository) - 1), []
    yardstick = _yardstick(repository, k, search)
    for block in _blocks(len(repository)):
        table = repository._leave_one_out(k, block, search)
        pairs = yardstick.pairs(positions_in(repository, table), table.distances)
        parts.append((block[pairs.inputs], pairs.rows, pairs.distances))
    first, second, distances = map(np.concatenate, zip(*parts, strict=True))
    nearest = np.full(len(repository), np.inf)
    np.minimum.at(nearest, np.append(first, second), np.tile(distances, 2))
    positions = np.flatnonzero(np.isfinite(nearest))
    groups = copies.groups(len(repository), first, second)[positions]
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ranks = np.argsort(-sizes, kind="stable").argsort()
    return {"groups": ranks[groups], "positions": positions, "distances": nearest[positions]}


def _of_inputs(
    repository: Repository, vectors: Mapping[str, np.ndarray], search: SearchOptions
) -> cache.Arrays:
    k, parts = min(copies.NEIGHBOURS, len(repository) - 1), []
    yardstick = _yardstick(repository, k, search)
    for block in _blocks(len(next(iter(vectors.values())))):
        wanted, most = min(copies.NEIGHBOURS, len(repository)), min(len(repository), checks.MAX_K)
        while True:
            table = repository._search(
                {layer: x[block] for layer, x in vectors.items()}, wanted, search
            )
            pairs = yardstick.pairs(positions_in(repository, table), table.distances)
            # An input whose neighbours are mostly copies may have more.
            counts = np.bincount(pairs.inputs, minlength=len(block))
            again = (2 * counts > wanted) & (wanted < most)
            done = ~again[pairs.inputs]
            parts.append((block[pairs.inputs[done]], pairs.rows[done], pairs.distances[done]))
            if not again.any():
                break
            block, wanted = block[again], min(4 * wanted, most)
    columns = map(np.concatenate, zip(*parts, strict=True))
    return dict(zip(("groups", "positions", "distances"), columns, strict=True))


def _yardstick(repository: Repository, k: int, search: SearchOptions) -> Yardstick:
    usual = repository._leave_one_out(k, sample_of(repository), search)
    return Yardstick.of(usual.distances, repository._origin.metric)


def _blocks(count: int) -> Iterator[np.ndarray]:
    with progress("Comparing", count, "rows") as bar:
        for start in range(0, max(count, 1), BLOCK):
            yield np.arange(start, min(start + BLOCK, count))
            bar.update(min(BLOCK, count - start))
