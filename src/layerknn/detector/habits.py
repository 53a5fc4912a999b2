"""A second model's habits: the classes that lie behind a reply more or less often than expected.

It may always take one class for another. The expectation is that for the very inputs that were
labelled, so it does not matter that people see mostly the doubtful ones.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import scipy

from layerknn.core import checks
from layerknn.detector.schema import Array

# Each pair counts as seen and as expected so often, so that a single input makes no habit.
_PRIOR = 0.5
_NEGLIGIBLE, _MOST_PAIRS = 0.05, 20_000
_Classes = Annotated[np.ndarray, Array("pairs", least=0, most=checks.MAX_CLASSES, dtype=int)]
_Counts = Annotated[np.ndarray, Array("pairs", least=0)]


@dataclass(frozen=True, eq=False)
class Habits:
    """Pairs of a reply and a true class, with how often each was `seen` and `expected`."""

    replies: _Classes
    labels: _Classes
    seen: _Counts
    expected: _Counts

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))

    def faded(self, share: float) -> Self:
        return replace(self, seen=self.seen * share, expected=self.expected * share)

    def moved(self, places: np.ndarray) -> Self:
        """With each class at its entry of `places`."""
        return replace(self, replies=places[self.replies], labels=places[self.labels])

    def taught(self, replies: np.ndarray, truth: np.ndarray, shares: np.ndarray) -> Self:
        """With these labelled replies, after which the classes had `shares`, (n, classes)."""
        count, rows = shares.shape[1], np.flatnonzero((replies >= 0) & (truth >= 0))
        each = np.ones(len(rows)), (replies[rows], np.arange(len(rows)))
        by_reply = scipy.sparse.csr_array(each, shape=(count, len(rows)))
        new = np.arange(count) == truth[rows, None], shares[rows]
        seen, expected = (
            old + by_reply @ scipy.sparse.csr_array(x, dtype=float)
            for old, x in zip(self._tables(count), new, strict=True)
        )
        both = (seen + expected).tocoo()
        kept = np.argsort(-both.data, kind="stable")[:_MOST_PAIRS]
        kept = kept[both.data[kept] > _NEGLIGIBLE]
        if not len(kept):
            return self.none()
        pairs = both.row[kept].astype(int), both.col[kept].astype(int)
        return type(self)(*pairs, seen[pairs].round(4), expected[pairs].round(4))

    def corrected(
        self, replies: np.ndarray, shares: np.ndarray, truth: np.ndarray | None = None
    ) -> np.ndarray:
        """`shares`, (n, classes), in proportion to what they are after such replies.

        With `truth`, these inputs have been counted, and each is left out of its own correction.
        """
        seen, expected = (x[replies].toarray() for x in self._tables(shares.shape[1]))
        if truth is not None:
            seen = (seen - (np.arange(shares.shape[1]) == truth[:, None])).clip(0)
            expected = (expected - shares * (truth >= 0)[:, None]).clip(0)
        return shares * (seen + _PRIOR) / (expected + _PRIOR)

    def _tables(self, count: int) -> "list[scipy.sparse.csr_array]":
        pairs = self.replies, self.labels
        counts = self.seen, self.expected
        return [scipy.sparse.csr_array((x, pairs), shape=(count, count)) for x in counts]
