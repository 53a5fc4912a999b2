"""Whether a model's predictions agree with the labels of the data that it is built on."""

import numpy as np

from layerknn.errors import Either, warn


def least_agreement(classes: int, unseen: bool) -> float:
    """The accuracy below which something is amiss. On unseen data, that is little above chance."""
    return 0.15 + 0.85 / classes if unseen else max(0.5, 1.2 / classes)


def warn_if_failing(
    labels: np.ndarray, predictions: np.ndarray, classes: int, unseen: bool, found: str = ""
) -> None:
    """A wrong class order or preprocessing shows as a model that fails on its own data."""
    if len(labels) and (share := np.mean(labels == predictions)) < least_agreement(classes, unseen):
        warn(
            f"The model predicts the label of only {share:.0%} of "
            f"{'this' if unseen else 'its training'} data. Check the order of the classes",
            Either("", " (--class-names)"),
            f" and the preprocessing.{found}",
        )
