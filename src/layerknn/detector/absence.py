"""Notices held-out data that lacks some classes, as the first rows of a sorted file do."""

import math

import numpy as np

from layerknn.core.errors import warn
from layerknn.core.observation import Observation
from layerknn.detector.guarantees import Names, named

_FALSE_ALARMS = 0.01


def absent(seen: Observation) -> tuple[int, ...]:
    """The classes that have stored rows but no label here, unless chance explains that."""
    classes, truth, neighbours = seen.outputs.classes, seen.truth, seen.table.labels
    if (stored := seen.table._counts) is None:
        stored = np.bincount(neighbours[neighbours >= 0])
    known = truth[truth >= 0]
    lacking = np.setdiff1d(np.flatnonzero(stored), known)
    if not len(lacking) or not len(known):
        return ()
    # Any set of as many classes could have been the absent one.
    sets = math.lgamma(classes + 1) - sum(
        math.lgamma(x + 1) for x in (len(lacking), classes - len(lacking))
    )
    present = max(1 - stored[lacking].sum() / stored.sum(), 1e-300)
    unlikely = sets + len(known) * math.log(present) < math.log(_FALSE_ALARMS)
    return tuple(lacking.tolist()) if unlikely else ()


def warn_of(classes: tuple[int, ...], samples: int, names: Names, sets: bool) -> None:
    """`sets` says whether prediction sets make up for it."""
    if classes:
        warn(
            f"None of these {samples:,} samples is of {named(classes, names)}, though the "
            "repository has such rows. Error probabilities and budgets do not hold for later "
            f"inputs that are{', and such a class is in every prediction set' * sets}. Draw "
            "held-out data at random from all inputs."
        )
