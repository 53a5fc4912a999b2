"""Classes whose meaning has changed, so that what looks like one class now counts as another.

Its old rows would outvote the new answers for weeks. So once the lessons show such a change, the
detector hands that class's probability on to the other.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from layerknn.detector.schema import Count, Share

# The odds of such a change before any lesson, and at any one place among the lessons.
_ODDS = 0.001
# What is handed on if all of a class has changed, and if a part has. Rows can deal with a part.
_WHOLE, _PART = 0.97, 0.5
# An input with this share of a class bears on it.
LIKE = 0.2
_FLOOR = 1e-3


class Meaning(NamedTuple):
    """The `share` of the probability of the class `old` that goes to `new`."""

    old: Count
    new: Count
    share: Share


def found(shares: np.ndarray, truth: np.ndarray, lacking: np.ndarray) -> list[Meaning]:
    """The changes that these lessons show, oldest first, by their `shares`, (n, classes).

    A class that the model is `lacking` is new. Its inputs look like others without replacing them.
    """
    best, meanings = shares.argmax(axis=1), {}
    confused = (best != truth) & ~lacking[truth]
    for (old, new), count in Counter(
        zip(best[confused], truth[confused], strict=True)
    ).most_common():
        rows = np.flatnonzero(shares[:, old] > LIKE)
        if count < 2 or old in meanings or not len(rows):
            continue
        given = truth[rows]
        gained = shares[rows, old] * ((given == new).astype(int) - (given == old))
        before = shares[rows, given] + _FLOOR
        # For each lesson, how much better a change just before it explains all since.
        whole, part = (
            scipy.special.logsumexp(np.log1p(x * gained / before)[::-1].cumsum()) + np.log(_ODDS)
            for x in (_WHOLE, _PART)
        )
        if (belief := scipy.special.softmax([whole, part, 0])[0]) > 0.5:
            meanings[old] = Meaning(int(old), int(new), float(_WHOLE * belief))
    return sorted(meanings.values())


def applied(meanings: Sequence[Meaning], shares: np.ndarray) -> np.ndarray:
    """`shares` after all of the changes at once."""
    changed = shares.copy() if meanings else shares
    for old, new, share in meanings:
        changed[:, old] -= share * shares[:, old]
        changed[:, new] += share * shares[:, old]
    return changed
