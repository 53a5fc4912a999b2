"""How inputs lie among the stored rows, beyond their distances to the nearest ones.

These are the arrays that `search(..., evidence=True)` adds to a table, and `detector.evidence`
makes features of them. The local fit rebuilds an input from its neighbours, which tells how they
lie to one another and to it. The Gaussians are one for each class, with one covariance, and one of
all rows. The kernel ridge is a classifier that is trained on the rows. For all three, vectors are
centred on the rows' mean and scaled to unit length first.

Rows that may have several classes have no Gaussians, and the other two are measured for each tag.

With D an input's neighbours minus the input, and G = DDᵀ, the local fit's weights w solve (G +
RIDGE · mean(diag G) · I) w = 1, and are then scaled to sum to 1. Its residual is wᵀGw. The
Gaussians' covariance has `SHRINKAGE` times the mean variance added to its diagonal.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from layerknn.core import process
from layerknn.core import progress as stopwatch
from layerknn.core.classes import UNKNOWN
from layerknn.core.progress import progress
from layerknn.search import ridge
from layerknn.store import derived
from layerknn.store.snapshot import Snapshot

_BLOCK_ROWS = 512
_BLOCK_VALUES = 2**23
LOCAL_FIT_NEIGHBOURS = 50
RIDGE = 0.05
_LOCAL_FIT_VALUES = 2**20
# A wider layer is hashed down to this many values: each input costs their square.
MAX_WIDTH = 1_024
# More rows would hardly move the estimates. Large classes are thinned out to stay near this.
MOST_ROWS = 50_000
SHRINKAGE = 0.1
_MOST_MEANS = 2**24
_FITTING_VALUES = 2**22
# So many of the last layers get a kernel ridge. Earlier ones know too little to be worth its cost.
RIDGE_LAYERS = 3
# Held-out inputs hardly teach how much to raise the scores of rarer classes than this.
MOST_RARITY = 4
SLOTS = 16
NO_CLASS = -1
# So many tags of an input are measured, and a neighbour's vote grows so fast with its cosine.
TAG_SLOTS, _VOTE_SHARPNESS = 32, 10
TAG_MEASURES = "tag_fit", "tag_votes", "tag_nearest", "tag_ridge"


class Geometry:
    """Measures inputs against one state of a repository."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state
        self._gaussians = gaussians_by_layer(state) if state.tags is None else []

    @cached_property
    def _origins(self) -> list[np.ndarray]:
        if self.state.tags is None:
            return [fitted.origin for fitted in self._gaussians]
        positions = _tagged_rows(self.state).positions
        return [_mean(self.state, layer, positions) for layer in self.state.manifest.layers]

    @cached_property
    def _ridges(self) -> list["LayerRidge"]:
        return ridges_by_layer(self.state, self._origins)

    def measure(
        self,
        queries: Sequence[np.ndarray],
        neighbours: np.ndarray,
        own: np.ndarray | None = None,
        with_ridge: bool = True,
        threads: int | None = None,
    ) -> dict[str, np.ndarray]:
        """Arrays of shape (n, layers, ...).

        Args:
            queries: Each layer's checked activations.
            neighbours: The positions of the nearest rows, (n, layers, k).
            own: If the inputs are stored rows, their positions. Each is left out of the fits.
            with_ridge: False saves the kernel ridge, for a detector that does not read it.
            threads: The most that the local fit may use.
        """
        from layerknn.search.kernels import blas  # Finding the BLAS takes a moment.

        count, widths = len(neighbours), self.state.manifest.layers
        values = max(sum(widths.values()), len(widths) * len(self.state.counts))
        step = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // values))
        found: dict[str, np.ndarray] = {}
        # Once woken, the BLAS's threads spin for a while, on the cores that the model needs next.
        alone = blas.one_thread() if count <= step else nullcontext()
        with alone, progress("Measuring", count, hidden=count <= step) as bar:
            for start in range(0, max(count, 1), step):
                rows = slice(start, start + step)
                vectors = [
                    np.ascontiguousarray(x[rows], np.float32).reshape(-1, width)
                    for x, width in zip(queries, widths.values(), strict=True)
                ]
                near = neighbours[rows, :, :LOCAL_FIT_NEIGHBOURS]
                with stopwatch.spent("local fit"):
                    fit = local_fit(self.state, self._origins, vectors, near, threads)
                block = vectors, near, fit, None if own is None else own[rows]
                tagged = self.state.tags is not None
                parts = self._of_tags(*block) if tagged else self._of_classes(*block, with_ridge)
                if count <= step:
                    return parts
                for name, part in parts.items():
                    if name not in found:
                        found[name] = np.empty((count, *part.shape[1:]), part.dtype)
                    found[name][rows] = part
                bar.update(len(vectors[0]))
        return found

    def _of_classes(
        self,
        vectors: Sequence[np.ndarray],
        neighbours: np.ndarray,
        fit: "Rebuilt",
        own: np.ndarray | None,
        with_ridge: bool,
    ) -> dict[str, np.ndarray]:
        with stopwatch.spent("local fit"):
            classes, weights = _by_class(self.state.labels[neighbours], fit.weights)
        parts = {"fit_classes": classes, "fit_weights": weights, "residuals": fit.residuals}
        with stopwatch.spent("Gaussians"):
            parts |= gaussian_evidence(self._gaussians, vectors, own)
        if with_ridge:
            with stopwatch.spent("kernel ridge"):
                parts |= self._ridge_scores(vectors, own)
        return parts

    def _of_tags(
        self,
        vectors: Sequence[np.ndarray],
        neighbours: np.ndarray,
        fit: "Rebuilt",
        own: np.ndarray | None,
    ) -> dict[str, np.ndarray]:
        """The `TAG_MEASURES` of each input's best tags.

        They are the weight of a tag's rows in the local fit and in a vote, the cosine of the
        nearest one, and its score from the kernel ridge.
        """
        (weights, residuals, near), count = fit, self.state.classes.count
        votes = np.exp(_VOTE_SHARPNESS * near)
        votes /= votes.sum(axis=2, keepdims=True)
        shape, kept = (*residuals.shape, min(count, TAG_SLOTS)), []
        ridges = dict(enumerate(self._ridges, len(vectors) - len(self._ridges)))
        for layer, queries in enumerate(vectors):
            values = np.zeros((len(queries), count, len(TAG_MEASURES)))
            rows, ranks, tags = self.state.tags_at(neighbours[:, layer]).nonzero()
            np.add.at(values[:, :, 0], (rows, tags), weights[rows, layer, ranks])
            np.add.at(values[:, :, 1], (rows, tags), votes[rows, layer, ranks])
            np.maximum.at(values[:, :, 2], (rows, tags), near[rows, layer, ranks])
            if layer in ridges:
                with stopwatch.spent("kernel ridge"):
                    values[:, :, 3] = ridges[layer].scores(queries, own)
            kept.append(best_classes(values.sum(axis=2), np.arange(count), values, shape[2]))
        classes, values = (np.stack(x, axis=1) for x in zip(*kept, strict=True))
        measures = dict(zip(TAG_MEASURES, np.moveaxis(values, -1, 0), strict=True))
        return {"tag_classes": classes, **measures, "residuals": residuals}

    def _ridge_scores(
        self, vectors: Sequence[np.ndarray], own: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The best classes, each with two scores. A layer without a kernel ridge has no class.

        A ridge shrinks the scores of a class with few rows most, and the second score undoes that.
        """
        shape = len(vectors[0]), len(vectors), SLOTS
        classes, values = np.full(shape, NO_CLASS, np.int32), np.zeros((*shape, 2), np.float32)
        if ridges := self._ridges:
            rows, last = ridges[0].rows, slice(-len(ridges), None)
            both = np.empty((shape[0], len(ridges), len(rows.classes), 2))
            for number, (fitted, x) in enumerate(zip(ridges, vectors[last], strict=True)):
                both[:, number, :, 0] = fitted.scores(x, own)
            both[..., 1] = both[..., 0] * rows.rarities(own)[:, None]
            classes[:, last], values[:, last] = best_classes(both[..., 0], rows.classes, both)
        scores, raised = values[..., 0], values[..., 1]
        return {"ridge_classes": classes, "ridge_scores": scores, "ridge_raised": raised}


class Rebuilt(NamedTuple):
    """The local fit of n inputs.

    Attributes:
        weights, cosines: Each neighbour's weight, and its cosine with the input, (n, layers, k).
        residuals: What the neighbours leave unexplained, (n, layers).
    """

    weights: np.ndarray
    residuals: np.ndarray
    cosines: np.ndarray


def local_fit(
    state: Snapshot,
    origins: Sequence[np.ndarray],
    vectors: Sequence[np.ndarray],
    neighbours: np.ndarray,
    threads: int | None,
) -> Rebuilt:
    """Rebuilds each input from the rows at the positions `neighbours`, (n, layers, k)."""
    from layerknn.search.kernels import blas  # Finding the BLAS takes a moment.

    (n, layers, k), names = neighbours.shape, list(state.manifest.layers)
    fit = Rebuilt(
        np.empty((n, layers, k)), np.empty((n, layers), np.float32), np.empty((n, layers, k))
    )
    # The input takes the first place. A BLAS is quickest for a multiple of four points.
    places = np.zeros((layers, n, (k + 4) // 4 * 4), np.int64)
    places[:, :, 1 : k + 1] = neighbours.transpose(1, 0, 2)
    step = max(1, _LOCAL_FIT_VALUES // (k * max(4 * k * layers, *map(len, origins))))

    def centred(rows: slice, layer: int) -> np.ndarray:
        positions = places[layer, rows]
        points = state.vectors(names[layer], positions.ravel()).reshape(*positions.shape, -1)
        points[:, 0] = vectors[layer][rows]
        points -= origins[layer]
        return points

    def rebuild(start: int) -> None:
        rows = slice(start, start + step)
        products = np.empty((min(step, n - start), layers, k + 1, k + 1))
        _multiply(partial(centred, rows), products)
        cos = _cosines(products)
        fit.cosines[rows] = cos[:, :, 0, 1:]
        fit.weights[rows], fit.residuals[rows] = _solve(cos)

    # Threads of the BLAS's own gain little on such small products, and round them differently.
    with blas.one_thread():
        if n > step:
            with ThreadPoolExecutor(process.threads(threads), "layerknn") as pool:
                list(pool.map(rebuild, range(0, n, step)))
        elif n:
            rebuild(0)
    return fit


def _multiply(points_in: Callable[[int], np.ndarray], products: np.ndarray) -> None:
    """Fills `products`, (n, layers, m, m), from the first m of each input's float32 points."""
    layers, m = products.shape[1:3]
    with np.errstate(over="ignore", invalid="ignore"):
        for layer, points in enumerate(map(points_in, range(layers))):
            products[:, layer] = (points @ points.transpose(0, 2, 1))[:, :m, :m]
    squares = products.diagonal(0, 2, 3)
    if not 1e-30 < squares.min() <= squares.max() < 1e36:  # Squares that float32 cannot hold.
        unfit = ~((squares > 1e-30) & (squares < 1e36))
        for layer in np.flatnonzero(unfit.any(axis=(0, 2))).tolist():
            points = points_in(layer)
            for row in np.flatnonzero(unfit[:, layer].any(axis=1)):
                exact = points[row, :m].astype(np.float64)
                products[row, layer] = exact @ exact.T


def _cosines(products: np.ndarray) -> np.ndarray:
    """Overwrites the products of points, (n, layers, m, m). A zero vector's cosines are 0."""
    squares = products.diagonal(0, 2, 3)
    scales = 1 / np.sqrt(np.where(squares > 0, squares, 1))
    products *= scales[..., None]
    products *= scales[:, :, None]
    return products


def _solve(cos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the residuals, from the cosines among each input and its neighbours."""
    n, layers, k = *cos.shape[:2], cos.shape[2] - 1
    halves = cos[:, :, :1, 1:] - cos[:, :, :1, :1] / 2
    gram = cos[:, :, 1:, 1:] - halves
    gram -= halves.transpose(0, 1, 3, 2)
    diagonal = gram.reshape(n, layers, k * k)[:, :, :: k + 1]
    penalty = RIDGE / k * diagonal.sum(axis=2) + 1e-5
    diagonal += penalty[..., None]
    weights = np.linalg.solve(gram, np.ones(k))
    share = 1 / weights.sum(axis=2)
    weights *= share[..., None]
    # With the penalty in it, the matrix takes the weights to a vector that is `share` throughout.
    return weights, np.maximum(share - penalty * np.vecdot(weights, weights), 0)


def _by_class(labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The classes whose neighbours weigh most together, and those totals, (n, layers, SLOTS)."""
    k = labels.shape[2]
    firsts = np.empty(labels.shape, np.int64)
    for start in range(0, len(labels), step := max(1, _BLOCK_VALUES // (labels.shape[1] * k * k))):
        some = labels[start : start + step].astype(np.int32)
        firsts[start : start + step] = (some[..., None] == some[:, :, None]).argmax(axis=3)
    # Each class's total goes to the place of its first neighbour.
    starts = np.arange(0, labels.size, k).reshape(*labels.shape[:2], 1)
    totals = np.bincount((firsts + starts).ravel(), weights.ravel(), labels.size)
    totals = totals.reshape(labels.shape)
    return best_classes(np.where(firsts == np.arange(k), totals, -np.inf), labels, totals)


@dataclass(frozen=True, eq=False)
class FittingRows:
    """The rows that Gaussians or a kernel ridge are fitted on. None of them is labelled `UNKNOWN`.

    Attributes:
        positions: In ascending order.
        members: Each one's index in `classes`.
        classes, counts: The labels that occur, and how often.
    """

    positions: np.ndarray
    members: np.ndarray
    classes: np.ndarray
    counts: np.ndarray

    def rarities(self, own: np.ndarray | None) -> np.ndarray:
        """The root of how much rarer each class is than the average, (1, classes).

        For stored rows it is (n, classes), without the row at each position of `own`.
        """
        counts = self.counts[None]
        if own is not None:
            counts, inside = counts.repeat(len(own), axis=0), np.isin(own, self.positions)
            counts[inside, self.members[np.searchsorted(self.positions, own[inside])]] -= 1
        average = len(self.positions) / max(len(self.classes), 1)
        return np.sqrt(np.minimum((average + 1) / (counts + 1), MOST_RARITY))


def fitting_rows(labels: np.ndarray, most: int | None = None) -> FittingRows:
    """Every row of a known class, or as many of each large class as `most` allows, or else 8."""
    known, most = np.flatnonzero(labels != UNKNOWN), most or MOST_ROWS
    if len(known) > most:
        known = np.random.default_rng(0).permutation(known)
        known = known[np.argsort(labels[known], kind="stable")]
        ranks = np.arange(len(known)) - np.searchsorted(labels[known], labels[known])
        known = np.sort(known[ranks < max(8, np.partition(ranks, most)[most])])
    classes, members, counts = np.unique(labels[known], return_inverse=True, return_counts=True)
    return FittingRows(known, members, classes, counts)


@dataclass(frozen=True, eq=False)
class Gaussians:
    """The Gaussians of one layer, on axes along which both covariances are diagonal.

    Attributes:
        origin: The rows' mean, (width,).
        centre: The mean of their unit vectors.
        whitening: Makes the covariance within classes the identity.
        means: Each class's whitened mean.
        variances: Those of all rows together along the whitened axes.
    """

    rows: FittingRows
    origin: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @cached_property
    def _squared_means(self) -> np.ndarray:
        return np.vecdot(self.means, self.means)

    def distances(self, vectors: np.ndarray, own: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Squared Mahalanobis distances to each class, and to all rows together.

        A stored row, whose position is in `own`, gets those of Gaussians fitted without it.
        """
        points = (_unit(vectors, self.origin, len(self.centre)) - self.centre) @ self.whitening
        distances = np.vecdot(points, points)[:, None] - 2 * (points @ self.means.T)
        distances += self._squared_means
        background = np.vecdot(points, points / self.variances)
        if own is not None:
            inside = np.isin(own, self.rows.positions)
            members = self.rows.members[np.searchsorted(self.rows.positions, own[inside])]
            distances[inside], background[inside] = self._left_out(
                points[inside], members, distances[inside], background[inside]
            )
        return distances, background

    def _left_out(
        self, points: np.ndarray, members: np.ndarray, distances: np.ndarray, background: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes each row out of its class's mean and, by Sherman-Morrison, of the covariances."""
        total, sizes = len(self.rows.positions), self.rows.counts[members]
        own = np.arange(len(points)), members
        growth = sizes / np.maximum(sizes - 1, 1)
        offsets = points - self.means[members]
        products = (offsets * points).sum(axis=1)[:, None] - offsets @ self.means.T
        gain = growth / np.maximum(total - growth * distances[own], 1e-9)
        distances = distances + gain[:, None] * np.square(products)
        distances[own] = np.where(sizes > 1, growth**2 * distances[own], np.inf)
        grown = total / max(total - 1, 1)
        return distances, grown**2 * background / np.maximum(1 - grown * background / total, 1e-9)


def gaussian_evidence(
    gaussians: Sequence[Gaussians], vectors: Sequence[np.ndarray], own: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The distances to the nearest classes and to all rows, in layers with the same classes."""
    classes, shape = gaussians[0].rows.classes, (len(vectors[0]), len(vectors))
    distances, background = np.empty((*shape, len(classes))), np.empty(shape, np.float32)
    for layer, fitted in enumerate(gaussians):
        distances[:, layer], background[:, layer] = fitted.distances(vectors[layer], own)
    slots, nearest = best_classes(-distances, classes, np.maximum(distances, 0))
    return {"gaussian_classes": slots, "gaussian_distances": nearest, "background": background}


def gaussians_by_layer(state: Snapshot) -> list[Gaussians]:
    """Each layer's Gaussians, which are kept with the folder's derived data until rows change."""
    rows, layers = fitting_rows(state.labels), state.manifest.layers
    found = []
    with progress("Fitting Gaussians", len(layers), "layers") as bar:
        for number, layer in enumerate(layers):
            arrays = _derived(
                state, number, "gaussians1", partial(fit_gaussians, state, layer, rows)
            )
            found.append(Gaussians(rows, **arrays))
            bar.update()
    return found


def _derived(
    state: Snapshot, layer: int, kind: str, fit: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """The arrays of `fit`, from the folder's derived data if they are there."""

    def recipe() -> tuple[derived.Layout, derived.Pieces]:
        arrays = fit()
        return {name: (x.dtype.str, x.shape) for name, x in arrays.items()}, [arrays]

    subject = f"{derived.revision_key(state.manifest.revision)}.layer{layer}"
    arrays = derived.load(state.folder, subject, kind, recipe, sources=state.files())
    # Copies, so that no mapping holds a file which the next writer deletes.
    return {name: x.copy() for name, x in arrays.items()}


def _mean(state: Snapshot, layer: str, positions: np.ndarray) -> np.ndarray:
    total = np.zeros(state.manifest.layers[layer])
    for start in range(0, len(positions), step := max(1, _FITTING_VALUES // len(total))):
        total += state.vectors(layer, positions[start : start + step]).sum(axis=0, dtype=np.float64)
    return (total / max(len(positions), 1)).astype(np.float32)


def fit_gaussians(state: Snapshot, layer: str, rows: FittingRows) -> dict[str, np.ndarray]:
    """The arrays of one layer's `Gaussians`."""
    from scipy import linalg, sparse

    width, count, classes = state.manifest.layers[layer], len(rows.positions), len(rows.classes)
    narrow = min(width, MAX_WIDTH, max(16, _MOST_MEANS // max(classes, 1)))
    step = max(1, _FITTING_VALUES // width)
    blocks = [slice(start, start + step) for start in range(0, count, step)]
    origin = _mean(state, layer, rows.positions)

    sums, scatter = np.zeros((classes, narrow)), np.zeros((narrow, narrow))
    for block in blocks:
        points = _unit(state.vectors(layer, rows.positions[block]), origin, narrow)
        entries = np.ones(len(points)), rows.members[block], np.arange(len(points) + 1)
        sums += sparse.csc_array(entries, shape=(classes, len(points))) @ points
        scatter += points.T @ points
    count = max(count, 1)
    centre = sums.sum(axis=0) / count
    means = sums / rows.counts[:, None] - centre
    between = means.T * rows.counts @ means / count
    within = scatter / count - np.outer(centre, centre) - between
    # The constant serves dead layers, and classes whose rows are all alike.
    within[np.diag_indices(narrow)] += (SHRINKAGE * np.trace(within) + 1e-4) / narrow
    spread, whitening = linalg.eigh(between, within)
    return {
        "origin": origin,
        "centre": centre,
        "whitening": whitening,
        "means": means @ whitening,
        "variances": 1 + spread.clip(0),
    }


@dataclass(frozen=True, eq=False)
class LayerRidge:
    """The kernel ridge of one layer, with the rows that it was fitted on and their `origin`.

    Where an input has several rows, `halves` deals all rows into two parts, input by input. A
    stored row is then scored by the part that lacks its input.
    """

    rows: FittingRows
    origin: np.ndarray
    fit: ridge.KernelRidge
    halves: np.ndarray | None = None

    def scores(self, vectors: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        """(n, classes). A stored row, at `own`, is left out."""
        directions, fitted = (
            _unit(vectors, self.origin, self.fit.points.shape[1]),
            self.rows.positions,
        )
        if own is not None and self.halves is not None:
            return self.fit.scores_without(
                directions, self.halves[own, None] == self.halves[fitted]
            )
        scores = self.fit.scores(directions)
        if own is not None:
            inside = np.isin(own, fitted)
            scores[inside] -= self.fit.own_shares(np.searchsorted(fitted, own[inside]))
        return scores


def _tagged_rows(state: Snapshot) -> FittingRows:
    """A random sample of rows with tags. Here a row without any is as telling as the others."""
    order = np.random.default_rng(0).permutation(len(state))
    return FittingRows(np.sort(order[: ridge.MOST_ROWS]), *np.empty((3, 0), int))


def ridges_by_layer(state: Snapshot, origins: Sequence[np.ndarray]) -> list[LayerRidge]:
    """The kernel ridges of the last layers, which are kept as the Gaussians are."""
    layers, halves = list(state.manifest.layers), None if state.groups is None else state.groups % 2
    if state.tags is None:
        rows = fitting_rows(state.labels, ridge.MOST_ROWS)
        targets, classes = rows.members, len(rows.classes)
    else:
        rows = _tagged_rows(state)
        targets, classes = state.tags_at(rows.positions), state.classes.count
    if len(rows.positions) > ridge.MOST_ROWS:
        return []  # There are too many classes to give each a few rows.

    def fit(layer: str, origin: np.ndarray) -> dict[str, np.ndarray]:
        narrow, step = min(len(origin), MAX_WIDTH), max(1, _FITTING_VALUES // len(origin))
        directions = np.empty((len(rows.positions), narrow))
        for start in range(0, len(directions), step):
            vectors = state.vectors(layer, rows.positions[start : start + step])
            directions[start : start + step] = _unit(vectors, origin, narrow)
        dealt = None if halves is None else halves[rows.positions]
        return vars(ridge.fit(directions, targets, classes, dealt))

    found = []
    for number in range(len(layers))[-RIDGE_LAYERS:]:
        origin = origins[number]
        arrays = _derived(state, number, "ridge1", partial(fit, layers[number], origin))
        found.append(LayerRidge(rows, origin, ridge.KernelRidge(**arrays), halves))
    return found


def _unit(vectors: np.ndarray, origin: np.ndarray, narrow: int) -> np.ndarray:
    """The float64 directions from `origin`, hashed down to `narrow` values."""
    points = np.subtract(vectors, origin, dtype=np.float64)
    if narrow < (width := len(origin)):
        points *= _signs(width)
        for start in range(narrow, width, narrow):
            points[:, : min(narrow, width - start)] += points[:, start : start + narrow]
        points = points[:, :narrow]
    # A float32 that is not 0 has a square far above this floor.
    return points / np.sqrt(np.maximum(np.vecdot(points, points), 1e-300))[:, None]


@cache
def _signs(width: int) -> np.ndarray:
    """Random signs that, unlike a generator's, are the same in every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(b"signs").digest(width), np.int8) >> 7 | 1


def best_classes(
    merit: np.ndarray, classes: np.ndarray, values: np.ndarray, most: int = SLOTS
) -> tuple[np.ndarray, ...]:
    """The classes and values with the highest `merit` along its last axis, best first.

    `merit` is (..., m), and −inf where there is nothing to keep. `classes` have that shape or are
    (m,), and `values` may have further axes. Both come back with `most` slots in place of the m. A
    slot that is left over has the class `NO_CLASS` and the value 0.
    """
    *shape, m = merit.shape
    n, kept, further = math.prod(shape), min(m, most), values.shape[merit.ndim :]
    rows = np.arange(n)[:, None]
    costs, starts = -merit.reshape(n, m), rows * m
    if m > most:
        order = costs.argpartition(most - 1)[:, :most]
        order = order[rows, costs.take(order + starts).argsort(kind="stable")]
    else:
        order = costs.argsort(kind="stable")
    places = order + starts
    slots = np.full((n, most), NO_CLASS, np.int32)
    contents = np.zeros((n, most, *further), np.float32)
    slots[:, :kept] = classes.take(order if classes.ndim == 1 else places)
    contents[:, :kept] = values.reshape(n * m, *further)[places]
    unused = ~np.isfinite(costs.take(places))
    slots[:, :kept][unused], contents[:, :kept][unused] = NO_CLASS, 0
    return slots.reshape(*shape, most), contents.reshape(*shape, most, *further)
