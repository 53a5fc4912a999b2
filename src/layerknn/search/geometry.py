"""How inputs lie among the stored rows, beyond their distances to the nearest ones.

These are the arrays that `search(..., evidence=True)` adds to a table, and `detector.evidence`
makes features of them. The local fit rebuilds an input from its neighbours, which tells how they
lie to one another and to it. The Gaussians are one for each class, with one covariance, and one of
all rows. The kernel ridge is a classifier that is trained on the rows. For all three, vectors are
centred on the rows' mean and scaled to unit length first.

Rows that may have several classes have no Gaussians, and the other two are measured for each tag.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from layerknn.core import checks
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
    ) -> dict[str, np.ndarray]:
        """Arrays of shape (n, layers, ...).

        Args:
            queries: Each layer's checked activations.
            neighbours: The positions of the nearest rows, (n, layers, k).
            own: If the inputs are stored rows, their positions. Each is left out of the fits.
            with_ridge: False saves the kernel ridge, for a detector that does not read it.
        """
        count, widths = len(neighbours), self.state.manifest.layers
        step = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // sum(widths.values())))
        found: dict[str, np.ndarray] = {}
        with progress("Measuring", count, hidden=count <= step) as bar:
            for start in range(0, max(count, 1), step):
                rows = slice(start, start + step)
                vectors = [
                    checks.vectors(x[rows], layer) for x, layer in zip(queries, widths, strict=True)
                ]
                block = vectors, neighbours[rows], None if own is None else own[rows]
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
        own: np.ndarray | None,
        with_ridge: bool,
    ) -> dict[str, np.ndarray]:
        with stopwatch.spent("local fit"):
            parts = local_fit(self.state, self._origins, vectors, neighbours)
        with stopwatch.spent("Gaussians"):
            each = [x.measure(v, own) for x, v in zip(self._gaussians, vectors, strict=True)]
        parts |= {name: np.stack([x[name] for x in each], axis=1) for name in each[0]}
        if with_ridge:
            with stopwatch.spent("kernel ridge"):
                parts |= self._ridge_scores(vectors, own)
        return parts

    def _of_tags(
        self, vectors: Sequence[np.ndarray], neighbours: np.ndarray, own: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """The `TAG_MEASURES` of each input's best tags.

        They are the weight of a tag's rows in the local fit and in a vote, the cosine of the
        nearest one, and its score from the kernel ridge.
        """
        neighbours, count = neighbours[:, :, :LOCAL_FIT_NEIGHBOURS], self.state.classes.count
        with stopwatch.spent("local fit"):
            weights, residuals, near = _rebuilt(self.state, self._origins, vectors, neighbours)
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
        """A layer without a kernel ridge has no class in any slot."""
        shape = len(vectors[0]), len(vectors), SLOTS
        classes, values = np.full(shape, NO_CLASS, np.int32), np.zeros((*shape, 2), np.float32)
        for layer, fitted in enumerate(self._ridges, -len(self._ridges)):
            classes[:, layer], values[:, layer] = fitted.measure(vectors[layer], own)
        scores, raised = np.moveaxis(values, -1, 0)
        return {"ridge_classes": classes, "ridge_scores": scores, "ridge_raised": raised}


def local_fit(
    state: Snapshot,
    origins: Sequence[np.ndarray],
    vectors: Sequence[np.ndarray],
    neighbours: np.ndarray,
) -> dict[str, np.ndarray]:
    """Each class's weight in each layer's fit, and what the fit leaves unexplained."""
    neighbours = neighbours[:, :, :LOCAL_FIT_NEIGHBOURS]
    n, layers, k = neighbours.shape
    labels = state.labels[neighbours]
    weights, residuals, _ = _rebuilt(state, origins, vectors, neighbours)
    totals, first = np.empty(labels.shape), np.empty(labels.shape, bool)
    for layer in range(layers):
        same = labels[:, layer, :, None] == labels[:, layer, None]
        totals[:, layer] = (same * weights[:, layer, None]).sum(axis=2)
        first[:, layer] = same.argmax(axis=2) == np.arange(k)
    flat = (x.reshape(-1, k) for x in (np.where(first, totals, -np.inf), labels, totals))
    classes, shares = (x.reshape(n, layers, SLOTS) for x in best_classes(*flat))
    return {"fit_classes": classes, "fit_weights": shares, "residuals": residuals}


def _rebuilt(
    state: Snapshot,
    origins: Sequence[np.ndarray],
    vectors: Sequence[np.ndarray],
    neighbours: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The neighbours' weights in the local fit, its residuals, and their cosines with the input."""
    n, layers, k = neighbours.shape
    found, cosine = np.empty(neighbours.shape), np.empty(neighbours.shape)
    residuals = np.empty((n, layers), np.float32)
    step = max(1, _LOCAL_FIT_VALUES // (k * max(4 * k * layers, *map(len, origins))))
    for start in range(0, n, step):
        rows, count = slice(start, start + step), min(step, n - start)
        cos = np.empty((count, layers, k + 1, k + 1))
        for number, (layer, origin) in enumerate(zip(state.manifest.layers, origins, strict=True)):
            near = state.vectors(layer, neighbours[rows, number].ravel())
            points = np.empty((count, k + 1, len(origin)), np.float32)
            np.subtract(vectors[number][rows], origin, out=points[:, 0])
            np.subtract(near.reshape(count, k, -1), origin, out=points[:, 1:])
            cos[:, number] = cosines(points)
        weights, unexplained = _rebuild(cos.reshape(-1, k + 1, k + 1))
        found[rows], cosine[rows] = weights.reshape(count, layers, k), cos[:, :, 0, 1:]
        residuals[rows] = unexplained.reshape(count, layers)
    return found, residuals, cosine


def cosines(points: np.ndarray) -> np.ndarray:
    """Between all of each input's float32 points, (n, m, m). A zero vector's are 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        products = (points @ points.transpose(0, 2, 1)).astype(np.float64)
    squares = np.einsum("nii->ni", products)
    for row in np.flatnonzero(~((squares > 1e-30) & (squares < 1e36)).all(axis=1)):
        exact = points[row].astype(np.float64)  # Squares that float32 cannot hold.
        products[row] = exact @ exact.T
    lengths = np.sqrt(np.where(squares > 0, squares, 1))
    return products / lengths[:, :, None] / lengths[:, None]


def _rebuild(cos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    gram = cos[:, 1:, 1:] - cos[:, :1, 1:] - cos[:, 1:, :1] + cos[:, :1, :1]
    k = gram.shape[1]
    penalty = RIDGE * np.einsum("nii->n", gram) / k + 1e-5
    weights = np.linalg.solve(gram + penalty[:, None, None] * np.eye(k), np.ones(k))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights, np.einsum("ni,nij,nj->n", weights, gram, weights).clip(0)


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

    def measure(self, vectors: np.ndarray, own: np.ndarray | None) -> dict[str, np.ndarray]:
        """Squared Mahalanobis distances to the nearest classes, and to all rows together.

        A stored row, whose position is in `own`, gets those of Gaussians fitted without it.
        """
        points = (_unit(vectors, self.origin, len(self.centre)) - self.centre) @ self.whitening
        squares = np.square(points)
        distances = squares.sum(axis=1)[:, None] - 2 * points @ self.means.T
        distances += np.einsum("cw,cw->c", self.means, self.means)
        background = (squares / self.variances).sum(axis=1)
        if own is not None:
            inside = np.isin(own, self.rows.positions)
            members = self.rows.members[np.searchsorted(self.rows.positions, own[inside])]
            distances[inside], background[inside] = self._left_out(
                points[inside], members, distances[inside], background[inside]
            )
        classes, nearest = best_classes(-distances, self.rows.classes, distances.clip(0))
        return {
            "gaussian_classes": classes,
            "gaussian_distances": nearest,
            "background": background.astype(np.float32),
        }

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

    def measure(self, vectors: np.ndarray, own: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """The best classes, each with two scores. A stored row, at `own`, is left out.

        A ridge shrinks the scores of a class with few rows most, and the second score undoes that.
        """
        scores = self.scores(vectors, own)
        counts = np.tile(self.rows.counts, (len(vectors), 1))
        if own is not None:
            inside = np.isin(own, self.rows.positions)
            places = np.searchsorted(self.rows.positions, own[inside])
            counts[inside, self.rows.members[places]] -= 1
        average = len(self.rows.positions) / max(len(self.rows.classes), 1)
        raised = scores * np.sqrt(np.minimum((average + 1) / (counts + 1), MOST_RARITY))
        return best_classes(scores, self.rows.classes, np.stack([scores, raised], axis=2))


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
    lengths = np.sqrt(np.einsum("nw,nw->n", points, points))
    return points / np.where(lengths > 0, lengths, 1)[:, None]


@cache
def _signs(width: int) -> np.ndarray:
    """Random signs that, unlike a generator's, are the same in every version of NumPy."""
    return np.frombuffer(hashlib.shake_128(b"signs").digest(width), np.int8) >> 7 | 1


def best_classes(
    merit: np.ndarray, classes: np.ndarray, values: np.ndarray, most: int = SLOTS
) -> tuple[np.ndarray, ...]:
    """The classes and values with the highest `merit` in each row, (n, most, ...), best first.

    `merit` is (n, m), and −inf where there is nothing to keep. A slot that is left over has the
    class `NO_CLASS` and the value 0.
    """
    n, m = merit.shape
    rows, kept = np.arange(n)[:, None], min(m, most)
    order = np.argpartition(-merit, kept - 1, axis=1)[:, :kept] if m else np.empty((n, 0), int)
    order = order[rows, np.argsort(-merit[rows, order], axis=1, kind="stable")]
    slots = np.full((n, most), NO_CLASS, np.int32)
    contents = np.zeros((n, most, *values.shape[2:]), np.float32)
    used = np.isfinite(merit[rows, order])
    slots[:, :kept][used] = np.broadcast_to(classes, merit.shape)[rows, order][used]
    contents[:, :kept][used] = values[rows, order][used]
    return slots, contents
