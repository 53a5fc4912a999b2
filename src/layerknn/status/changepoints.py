"""The moments at which a change may have begun, for tests that are repeated as data arrives.

Such a test gives each moment a fixed weight, and the weights of all moments, past and future, sum
to 1. It adds up the weighted likelihood ratios of "the change began then". While nothing changes
that sum is a martingale, so by Ville's inequality it ever reaches 1/α with probability at most α,
however often it is looked at. Leaving out terms only lowers it.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

FALSE_ALARM_RATE = 0.01
FIRST_WEIGHT = 0.25
_PER_SCALE = 4
# Moments whose log likelihood is within this of the best are about as likely.
_AS_LIKELY = 2


class Onset(NamedTuple):
    """The position at which a change most likely began, and one by which it surely had."""

    likely: int
    sure: int


@lru_cache(maxsize=256)
def starts(calls: int) -> tuple[np.ndarray, np.ndarray]:
    """Some of `calls` calls in ascending order, thinning out into the past, and their weights.

    Call i·2^j weighs in proportion to 1/((j + 4)(j + 5)) · `share(i)`, summed over the ways
    to write it so. Only the last few i of each j are used.
    """
    scale = np.arange(max(calls - 1, 1).bit_length())[:, None]
    step = ((calls - 1) >> scale) - np.arange(_PER_SCALE)
    scale, step = np.broadcast_to(scale, step.shape)[step > 0], step[step > 0]
    weights = 4 / ((scale + 4) * (scale + 5)) * share(step)
    found, which = np.unique(np.append(0, step << scale), return_inverse=True)
    return found, np.bincount(which, np.append(FIRST_WEIGHT, (1 - FIRST_WEIGHT) * weights))


def share(step: Any) -> Any:
    """Weights for the steps 1, 2, 3 and so on that sum to 1, and shrink only slowly."""
    return step**-0.25 - (step + 1) ** -0.25


def onset(grid: np.ndarray, positions: np.ndarray, likelihoods: np.ndarray) -> Onset:
    """From the log likelihood of a change at each call of `grid`, which begin at `positions`."""
    last = np.flatnonzero(likelihoods >= likelihoods.max() - _AS_LIKELY)[-1]
    between = last + 1 < len(grid) and grid[last + 1] - grid[last] > 1
    return Onset(int(positions[likelihoods.argmax()]), int(positions[last + between]))
