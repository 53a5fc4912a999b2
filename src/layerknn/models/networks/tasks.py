"""Refuses, by name, the kinds of model that do not give one class per sample."""

from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.models.networks.trace import Spot

_NEEDED = "layerknn needs a classifier that gives each sample exactly one class."
_TASKS = {"regression": "regression", "multi_label_classification": "multi-label"}
# The share of samples with several likely classes that shows a multi-label head.
_SEVERAL = 0.2


def check_model(task: str | None, scores: Spot, is_features: bool) -> None:
    """Goes by what the model declares, and by the shape of its `scores`."""
    if task in _TASKS:
        raise ArgumentError(
            f'This is a {_TASKS[task]} model: its config has problem_type="{task}". {_NEEDED} '
            'If it is one, set problem_type to "single_label_classification".'
        )
    if scores.is_vector and scores.size > checks.MAX_CLASSES:
        raise ArgumentError(
            f"The model has {scores.size:,} classes, and the limit is {checks.MAX_CLASSES:,}."
        )
    if scores.is_vector:
        return
    kinds = ["a token classifier or a segmentation model", "a model with no classification head"]
    likely, other = reversed(kinds) if is_features else kinds
    raise ArgumentError(
        f"The model returns an array of shape {scores.shape} per sample, not one score per class. "
        f"It looks like {likely}, or else {other}. {_NEEDED} Pass one, with its head."
    )


def check_labels(labels: Any, width: int) -> None:
    """Goes by a batch's labels, for a model with `width` outputs. Other faults are not ours."""
    if labels is None:
        return
    array = checks.as_array(labels, "the labels")
    if array.dtype.kind not in "biuf" or not array.size or array.ndim not in (1, 2):
        return
    rows = array.reshape(len(array), -1).astype(np.float64)
    totals = rows.sum(1)
    if rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (totals > 1).any():
        raise ArgumentError(
            f"The labels are multi-label: a sample has {totals.max():.0f} classes. {_NEEDED} "
            "Build one run for each label, with a model that returns only that label's score."
        )
    is_shares = rows.shape[1] > 1 and rows.min() >= 0 and np.allclose(totals, 1, atol=0.02)
    if not is_shares and np.mean(np.nan_to_num(rows, posinf=0, neginf=0) % 1 > 0) > 0.5:
        raise ArgumentError(
            f"The labels are quantities such as {rows.flat[0]:g}, as in regression, and not class "
            f"indices. {_NEEDED}"
        )
    if width == rows.shape[1] == 1 and rows.max() > 1:
        raise ArgumentError(
            "The model has a single output, so labels must be class indices from 0 to 1, but they "
            f"include {rows.max():g}. It may be a regression model. {_NEEDED}"
        )


def check_scores(scores: Spot, values: np.ndarray) -> None:
    """Goes by the `values` of the scores for some samples."""
    independent = values.min() >= 0 and values.max() <= 1 and scores.origin.ending == "sigmoid"
    share = np.mean((values > 0.5).sum(1) > 1)
    if independent and share > _SEVERAL:
        raise ArgumentError(
            "This is a multi-label model: it ends in a sigmoid for each class, and rates several "
            f"classes above 0.5 for {share:.0%} of the samples. {_NEEDED} If it is one, have it "
            "return its logits."
        )


def headless(width: int, labels: np.ndarray, share: float) -> ArgumentError:
    """The refusal of outputs that are made like features, and do not classify the data."""
    return ArgumentError(
        f"The model seems to have no classification head: it returns {width} features per sample "
        f"where the labels go up to {labels.max()}, and their largest is at the label for only "
        f"{share:.0%} of the samples. Pass the classifier with its head."
    )
