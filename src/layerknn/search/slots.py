"""Keeps a value for a few classes only, so that a table's size does not grow with their number."""

import numpy as np

SLOTS = 16
NO_CLASS = -1


def best_classes(
    merit: np.ndarray, classes: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The classes and values with the highest `merit` in each row, (n, SLOTS, ...), best first.

    `merit` is (n, m), and −inf where there is nothing to keep. A slot that is left over has the
    class `NO_CLASS` and the value 0.
    """
    n, m = merit.shape
    rows, kept = np.arange(n)[:, None], min(m, SLOTS)
    order = np.argpartition(-merit, kept - 1, axis=1)[:, :kept] if m else np.empty((n, 0), int)
    order = order[rows, np.argsort(-merit[rows, order], axis=1, kind="stable")]
    slots = np.full((n, SLOTS), NO_CLASS, np.int32)
    contents = np.zeros((n, SLOTS, *values.shape[2:]), np.float32)
    used = np.isfinite(merit[rows, order])
    slots[:, :kept][used] = np.broadcast_to(classes, merit.shape)[rows, order][used]
    contents[:, :kept][used] = values[rows, order][used]
    return slots, contents
