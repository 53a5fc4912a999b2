"""A classifier that is trained on the stored rows of one layer: kernel ridge regression.

It is a least-squares linear probe in the feature space of a Gaussian kernel, whose target is 1 for
a row's class and 0 for the others. It has a closed form, and so has the score that a row would get
if it were left out. A class with a single row is answered near that row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from layerknn.search.directions import (
    FITTING_VALUES,
    MAX_WIDTH,
    FittingRows,
    directions_of,
    fitting_rows,
    kept,
)
from layerknn.store.snapshot import Snapshot

# Two directions with the cosine c have the kernel exp(SHARPNESS · (c − 1)).
SHARPNESS = 1.5
PENALTY = 0.05
# A fit is cubic in its rows. More than this are dealt into parts, whose scores are averaged.
PART_ROWS = 2_560
MOST_ROWS = 2 * PART_ROWS
# Whole vectors of this length have exact products in float32, whatever the order of the sum. So
# an input's scores do not depend on the batch that it comes in.
_LENGTH = 4_000
# So many of the last layers get a kernel ridge. Earlier ones know too little to be worth its cost.
RIDGE_LAYERS = 3


@dataclass(frozen=True, eq=False)
class KernelRidge:
    """The fit of n rows.

    Attributes:
        points: The rows' directions, as `rounded` gives them.
        coefficients: What each row's kernel adds to each class's score, (n, classes).
        influences: What each row adds to its own scores, as a multiple of its coefficients, (n,).
    """

    points: np.ndarray
    coefficients: np.ndarray
    influences: np.ndarray

    def scores(self, directions: np.ndarray) -> np.ndarray:
        """About 1 for an input's class and about 0 for the others, (inputs, classes)."""
        return _kernel(rounded(directions), self.points) @ self.coefficients

    def scores_without(self, directions: np.ndarray, same_part: np.ndarray) -> np.ndarray:
        """Those of one part of two. `same_part` marks the other one's rows, (inputs, n)."""
        return 2 * (_kernel(rounded(directions), self.points) * ~same_part) @ self.coefficients

    def own_shares(self, rows: np.ndarray) -> np.ndarray:
        """By how much the scores of these fitted rows are higher than if each were left out."""
        return self.influences[rows, None] * self.coefficients[rows]


def fit(
    directions: np.ndarray, members: np.ndarray, classes: int, halves: np.ndarray | None = None
) -> KernelRidge:
    """Fits on rows with these unit vectors.

    Args:
        members: Each row's class, from 0, or whether it has each class, (n, classes).
        halves: Each row's part, 0 or 1, where rows are to be left out together.
    """
    from scipy.linalg import lapack

    points, count = rounded(directions), len(members)
    coefficients, influences = np.zeros((count, classes)), np.zeros(count)
    parts = -(-count // PART_ROWS) if halves is None else 2
    # Dealt in turn, since any rule that reads the labels would tell a left-out row's own.
    dealt = np.arange(count) % max(parts, 1) if halves is None else halves
    for part in np.unique(dealt):
        rows = np.flatnonzero(dealt == part)
        targets = members[rows] if members.ndim == 2 else members[rows, None] == np.arange(classes)
        kernel = _kernel(*[points[rows]] * 2)
        kernel[np.diag_indices(len(rows))] += PENALTY
        factor, _ = lapack.spotrf(kernel.T, overwrite_a=True)
        solved, _ = lapack.spotrs(factor, targets)
        inverse, _ = lapack.strtri(factor, overwrite_c=True)
        coefficients[rows] = solved / parts
        # A row's residual is PENALTY times its coefficient. Left out, it is the coefficient over
        # the row's entry on the diagonal of the inverse kernel matrix.
        influences[rows] = 1 / np.einsum("ij,ij->i", inverse, inverse) - PENALTY
    return KernelRidge(points, coefficients, influences)


def rounded(directions: np.ndarray) -> np.ndarray:
    """Unit vectors as whole numbers in float32."""
    return np.rint(directions * _LENGTH).astype(np.float32)


def _kernel(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    values = points @ others.T
    values -= _LENGTH**2
    values *= SHARPNESS / _LENGTH**2
    return np.exp(values, out=values)


@dataclass(frozen=True, eq=False)
class LayerRidge:
    """The kernel ridge of one layer, with the rows that it was fitted on and their `origin`.

    Where an input has several rows, `halves` deals all rows into two parts, input by input. A
    stored row is then scored by the part that lacks its input.
    """

    rows: FittingRows
    origin: np.ndarray
    fit: KernelRidge
    halves: np.ndarray | None = None

    def scores(self, vectors: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        """(n, classes). A stored row, at `own`, is left out."""
        directions, fitted = (
            directions_of(vectors, self.origin, self.fit.points.shape[1]),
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


def tagged_rows(state: Snapshot) -> FittingRows:
    """A random sample of rows with tags. Here a row without any is as telling as the others."""
    order = np.random.default_rng(0).permutation(len(state))
    return FittingRows(np.sort(order[:MOST_ROWS]), *np.empty((3, 0), int))


def ridges_by_layer(state: Snapshot, origins: Sequence[np.ndarray]) -> list[LayerRidge]:
    """The kernel ridges of the last layers, which are kept as the Gaussians are."""
    layers, halves = list(state.manifest.layers), None if state.groups is None else state.groups % 2
    if state.tags is None:
        rows = fitting_rows(state.labels, MOST_ROWS)
        targets, classes = rows.members, len(rows.classes)
    else:
        rows = tagged_rows(state)
        targets, classes = state.tags_at(rows.positions), state.classes.count
    if len(rows.positions) > MOST_ROWS:
        return []  # There are too many classes to give each a few rows.

    def arrays_of(layer: str, origin: np.ndarray) -> dict[str, np.ndarray]:
        narrow, step = min(len(origin), MAX_WIDTH), max(1, FITTING_VALUES // len(origin))
        directions = np.empty((len(rows.positions), narrow))
        for start in range(0, len(directions), step):
            vectors = state.vectors(layer, rows.positions[start : start + step])
            directions[start : start + step] = directions_of(vectors, origin, narrow)
        dealt = None if halves is None else halves[rows.positions]
        return vars(fit(directions, targets, classes, dealt))

    found = []
    for number in range(len(layers))[-RIDGE_LAYERS:]:
        origin = origins[number]
        arrays = kept(state, number, "ridge1", partial(arrays_of, layers[number], origin))
        found.append(LayerRidge(rows, origin, KernelRidge(**arrays), halves))
    return found
