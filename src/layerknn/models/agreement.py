"""Whether a model's predictions agree with the labels of the data that it is built on."""

import numpy as np

from layerknn.core.errors import Either, warn


def least_agreement(classes: int, unseen: bool) -> float:
    """The accuracy below which something is amiss. On unseen data, that is little above chance."""
    return 0.15 + 0.85 / classes if unseen else max(0.5, 1.2 / classes)


def predictions_of(scores: np.ndarray) -> np.ndarray:
    """The classes that logits or probabilities stand for. One column scores class 1 of two."""
    if scores.shape[1] > 1:
        return scores.argmax(1)
    is_probability = scores.min() >= 0 and scores.max() <= 1
    return (scores[:, 0] > (0.5 if is_probability else 0)).astype(np.int64)


def balanced(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean accuracy over the classes, which a constant answer cannot make high."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # A class with a sample or two says little.
    weights = np.minimum(counts, 5)
    return float(np.average(np.bincount(classes, labels == predictions) / counts, weights=weights))


def warn_if_failing(
    labels: np.ndarray, predictions: np.ndarray, classes: int, unseen: bool, *found: object
) -> None:
    """A wrong class order or preprocessing shows as a model that fails on its own data.

    `found` are further parts of the message.
    """
    if len(labels) and (share := np.mean(labels == predictions)) < least_agreement(classes, unseen):
        warn(
            f"The model predicts the label of only {share:.0%} of "
            f"{'this' if unseen else 'its training'} data. Check the order of the classes",
            Either("", " (--class-names)"),
            " and the preprocessing.",
            _other_order(labels, predictions),
            *found,
        )


def _other_order(labels: np.ndarray, predictions: np.ndarray) -> str:
    """A hint, if each label goes with a prediction of its own."""
    usual = {int(x): int(np.bincount(predictions[labels == x]).argmax()) for x in np.unique(labels)}
    share = np.mean(predictions == [usual[label] for label in labels.tolist()])
    if (
        share < 0.8
        or len(labels) < 5 * len(usual)
        or not 1 < len(usual) == len(set(usual.values()))
    ):
        return ""
    label = next(label for label in usual if usual[label] != label)
    return (
        f" With the classes renumbered, {share:.0%} would be right: for the label {label}, the "
        f"model says {usual[label]}."
    )
