"""Exact binomial tests of error rates, alone and in a fixed sequence."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from layerknn.detector.forecast import samples_needed

_ESTIMATED_RUNGS = 40
_GROWTHS = np.geomspace(1.1, 1_000, 100)


@dataclass(frozen=True, eq=False)
class Tally:
    """How many calibration inputs each threshold accepts, and how many of those are errors."""

    counts: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, thresholds: np.ndarray, doubt: np.ndarray, wrong: np.ndarray) -> Self:
        return cls(
            *(np.searchsorted(np.sort(x), thresholds, "right") for x in (doubt, doubt[wrong]))
        )

    def p_values(self, limit: float) -> np.ndarray:
        """Of the null hypothesis that the threshold's error rate is above `limit`."""
        return special.bdtr(self.errors, self.counts, limit)

    def laxest(self, start: int, limit: float, level: float) -> int | None:
        """Tests from the rung `start` upwards until one fails, and gives the last that passed.

        A false proof needs the first true null hypothesis to be rejected, which happens with
        probability at most `level`. So every rung from `start` to the result is proven.
        """
        passed = special.bdtr(self.errors[start:], self.counts[start:], limit) <= level
        run = int(np.logical_and.accumulate(passed).sum())
        return start + run - 1 if run else None

    def lacking(self, limit: float, level: float) -> int | None:
        """About how many more answers would prove `limit`, if errors keep their rate.

        It is None if there are enough answers to tell that no threshold's errors are rare enough.
        """
        have, needed = int(self.counts[-1]), samples_needed(limit, level)
        least = max(needed - have, 1)
        if not self.errors[-1]:
            return least
        rungs = np.unique(np.linspace(0, len(self.counts) - 1, _ESTIMATED_RUNGS).astype(int))
        grown = np.outer(_GROWTHS, self.counts[rungs]).astype(int)
        # No error so far is no promise of none, and the best of many rungs has been lucky.
        errors = np.minimum(np.outer(_GROWTHS, self.errors[rungs] + 0.5).round(), grown)
        enough = (special.bdtr(errors, grown, limit) <= level).any(axis=1)
        if enough.any():
            return max(round((_GROWTHS[enough.argmax()] - 1) * have), least)
        return least if have < needed else None


def kept_below(
    scores: np.ndarray, possible: np.ndarray, limit: float, level: float
) -> float | None:
    """The highest score that at most the share `limit` of the distribution of `scores` lies below.

    The claim is false with probability at most `level`. It is None if there are too few scores.
    Those in `possible` may or may not be of that distribution, and count only where they do harm.
    """
    merged = np.concatenate([scores, possible])
    order = np.argsort(merged, kind="stable")
    extra = order >= len(scores)
    counts = len(scores) + extra.cumsum() - extra

    def fails(rank: int) -> bool:
        return bool(special.bdtr(min(rank, counts[rank]), counts[rank], limit) > level)

    allowed = bisect_left(range(len(merged)), True, key=fails)
    return float(merged[order[allowed - 1]]) if allowed else None
