"""Finds the stored rows that are copies of one another, or of other inputs.

A copy is far nearer than the row's other neighbours are. How much nearer that has to be depends on
the data: among rows that vary in few dimensions, close pairs also arise by chance.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from layerknn.audit import cache
from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.progress import progress
from layerknn.repository import Repository, checked
from layerknn.search.options import SearchOptions

BLOCK = 2_000
SAMPLE = 500
_KIND = "duplicates1"
NEIGHBOURS = 20
# A copy is at most this share of the way to the farthest of those neighbours.
MOST_RATIO = 0.6
# Rows that are spread evenly have a pair so close by chance at about this rate.
CHANCE = 1e-4
# In a crowd of copies every neighbour is near, and from a tiny class every other row is far. So
# the way to the farthest neighbour is held between these shares of the usual one.
LEAST_REACH, MOST_REACH = 0.25, 1.5


@dataclass(frozen=True)
class Copies:
    """Inputs that are copies of rows.

    Attributes:
        inputs, rows: Positions in the table and in the repository.
        distances: A weighted mean over the layers in which the row is a neighbour of the input.
    """

    inputs: np.ndarray
    rows: np.ndarray
    distances: np.ndarray


@dataclass(frozen=True)
class UsualDistances:
    """What is usual in one repository.

    Attributes:
        reach: In each layer, the median distance to the farthest neighbour.
        weights: Each layer's say, in proportion to the dimensions in which its rows vary.
        ratio: The limit for a copy's distance over the reach, as a weighted mean of the layers.
        power: Turns a distance into a length. The cosine distance is half the square of one.
    """

    reach: np.ndarray
    weights: np.ndarray
    ratio: float
    power: float

    @classmethod
    def of(cls, distances: np.ndarray, metric: str) -> Self:
        """From the distances of a sample of rows to their nearest others, (n, layers, k)."""
        power = 0.5 if metric == "cosine" else 1
        distances = distances[:, :, :NEIGHBOURS].astype(np.float64).clip(0) ** power
        reach, dimensions = np.zeros((2, distances.shape[1]))
        for layer, near in enumerate(distances.swapaxes(0, 1)):
            if len(near := near[near[:, -1] > 1e-3 * near[:, -1].max(initial=0)]):
                reach[layer] = np.median(near[:, -1])
                # Within a radius r lie r^dimensions rows. Copies hardly move the median of that.
                shares = near[:, :-1] / near[:, -1:]
                shares = shares[(shares > 1e-3) & (shares < 1)]
                dimensions[layer] = -1 / np.log2(np.median(shares)) if len(shares) else 0
        dimensions = dimensions.clip(0, 50) + 1e-9
        ratio = (CHANCE / NEIGHBOURS) ** (1 / max(dimensions.max(), 1))
        return cls(reach, dimensions / dimensions.sum(), min(max(ratio, 1e-4), MOST_RATIO), power)

    def pairs(self, neighbours: np.ndarray, distances: np.ndarray) -> Copies:
        """Among some inputs' `neighbours`, which are positions of shape (n, layers, k)."""
        lengths = distances.clip(0) ** self.power
        reach = lengths[:, :, -1].clip(LEAST_REACH * self.reach, MOST_REACH * self.reach)[..., None]
        ratios = np.divide(lengths, reach, np.zeros(distances.shape), where=reach > 0)
        # A row that is not among a layer's neighbours has a ratio of 1 there.
        gains = ((1 - ratios.clip(max=1)) * self.weights[:, None]).ravel()
        size = int(neighbours.max(initial=0)) + 1
        keys = np.arange(len(neighbours))[:, None, None] * size + neighbours
        unique, inverse = np.unique(keys.ravel(), return_inverse=True)
        close = 1 - np.bincount(inverse, gains, len(unique)) <= self.ratio
        weights = np.broadcast_to(self.weights[:, None], distances.shape).ravel()
        means = np.bincount(inverse, weights * distances.ravel()) / np.bincount(inverse, weights)
        return Copies(unique[close] // size, unique[close] % size, means[close])


def linked_groups(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` rows, which those share that are linked through pairs."""
    links = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return connected_components(links, directed=False)[1]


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
    k, parts = min(NEIGHBOURS, len(repository) - 1), []
    usual = _usual_distances(repository, k, search)
    for block in _blocks(len(repository)):
        table = repository._leave_one_out(k, block, search)
        pairs = usual.pairs(positions_in(repository, table), table.distances)
        parts.append((block[pairs.inputs], pairs.rows, pairs.distances))
    first, second, distances = map(np.concatenate, zip(*parts, strict=True))
    nearest = np.full(len(repository), np.inf)
    np.minimum.at(nearest, np.append(first, second), np.tile(distances, 2))
    positions = np.flatnonzero(np.isfinite(nearest))
    groups = linked_groups(len(repository), first, second)[positions]
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ranks = np.argsort(-sizes, kind="stable").argsort()
    return {"groups": ranks[groups], "positions": positions, "distances": nearest[positions]}


def _of_inputs(
    repository: Repository, vectors: Mapping[str, np.ndarray], search: SearchOptions
) -> cache.Arrays:
    k, parts = min(NEIGHBOURS, len(repository) - 1), []
    usual = _usual_distances(repository, k, search)
    for block in _blocks(len(next(iter(vectors.values())))):
        wanted, most = min(NEIGHBOURS, len(repository)), min(len(repository), checks.MAX_K)
        while True:
            table = repository._search(
                {layer: x[block] for layer, x in vectors.items()}, wanted, search
            )
            pairs = usual.pairs(positions_in(repository, table), table.distances)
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


def _usual_distances(repository: Repository, k: int, search: SearchOptions) -> UsualDistances:
    table = repository._leave_one_out(k, sample_of(repository), search)
    return UsualDistances.of(table.distances, repository._origin.metric)


def _blocks(count: int) -> Iterator[np.ndarray]:
    with progress("Comparing", count, "rows") as bar:
        for start in range(0, max(count, 1), BLOCK):
            yield np.arange(start, min(start + BLOCK, count))
            bar.update(min(BLOCK, count - start))
