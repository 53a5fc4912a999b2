"""A classifier that is trained on the stored rows of one layer: kernel ridge regression.

It is a least-squares linear probe in the feature space of a Gaussian kernel, whose target is 1 for
a row's class and 0 for the others. It has a closed form, and so has the score that a row would get
if it were left out. A class with a single row is answered near that row.
"""

from dataclasses import dataclass

import numpy as np

# Two directions with the cosine c have the kernel exp(SHARPNESS · (c − 1)).
SHARPNESS = 1.5
PENALTY = 0.05
# A fit is cubic in its rows. More than this are dealt into parts, whose scores are averaged.
PART_ROWS = 2_560
MOST_ROWS = 2 * PART_ROWS
# Whole vectors of this length have exact products in float32, whatever the order of the sum. So
# an input's scores do not depend on the batch that it comes in.
_LENGTH = 4_000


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
