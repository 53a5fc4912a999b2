"""Whether a model's predictions agree with the labels of the data that it is built on.

A model may be weak and its labels noisy. What is refused is a pattern that neither explains: the
labels fit another output, another order of the classes, or other classes altogether.

Accuracy is measured on a sample from all over the data. The warning comes below 50%, or below 60%
with two classes. On unseen data it comes below 58% with two classes, and below 24% with ten. It
takes about ten samples of each class to tell another order from chance.
"""

from collections.abc import Iterable, Mapping
from importlib import import_module
from math import lgamma, log

import numpy as np

from layerknn.core import parts
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Either, Option, some, warn
from layerknn.core.outputs import Outputs
from layerknn.core.tasks import task_of
from layerknn.data.batches import Batch
from layerknn.models.networks import heads
from layerknn.models.networks.capturer import Planner

FEW_ROWS, ENOUGH_ROWS = 32, 256
# By this much in balanced accuracy must an output beat one that is likelier by its name and shape.
MARGIN = 0.1
# By this much must another order raise the balanced accuracy of the classes that it moves.
CLEARLY = 0.25
# About so rarely may chance make another order look right.
FALSE_ALARMS = 1e-3

ScoreArrays = Mapping[str, np.ndarray]
"""The values of some of a model's outputs. The first is the one taken for its class scores."""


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


def gather(
    results: Iterable[tuple[np.ndarray, ScoreArrays]], unseen: bool
) -> tuple[np.ndarray, ScoreArrays]:
    """Joins the labels and scores of rows that have a class, until the model is clearly right."""
    labels, scores = np.empty(0, np.int64), dict[str, np.ndarray]()
    for more, found in results:
        labels = np.append(labels, more[known := more >= 0])
        scores = {x: np.concatenate([scores.get(x, y[:0]), y[known]]) for x, y in found.items()}
        own, rows = next(iter(scores.values())), len(labels)
        classes = max(own.shape[1], 2)
        if rows >= (ENOUGH_ROWS if len(scores) > 1 else min(ENOUGH_ROWS, FEW_ROWS + 8 * classes)):
            right = predictions_of(own) == labels
            # That is two standard errors at least, and no class is mostly missed.
            if right.mean() - rows**-0.5 > least_agreement(classes, unseen) and (
                np.all(2 * np.bincount(labels, right) + 2 >= np.bincount(labels))
            ):
                break
    return labels, scores


def choose_output(
    planner: Planner, results: Iterable[tuple[np.ndarray, ScoreArrays]], unseen: bool
) -> str:
    """The output that classifies the sample. Where none does, names and shapes decide."""
    labels, scores = gather(results, unseen)
    if not len(labels):
        return planner.candidates[0]
    classes = {name: max(values.shape[1], 2) for name, values in scores.items()}
    good = [name for name in scores if classes[name] > labels.max()] or list(scores)
    said = {name: predictions_of(scores[name]) for name in good}
    merit = {name: balanced(labels, said[name]) for name in good}
    seen = len(np.unique(labels))
    if max(merit.values()) >= least_agreement(max(seen, 2), unseen=True):
        good = [name for name in good if merit[name] >= max(merit.values()) - MARGIN]
    best, *others = [name for name in good if classes[name] == labels.max() + 1] or good
    rivals = [name for name in others if (said[name] != said[best]).any()]
    planner.refuse_rivals(best, rivals, "the labels fit as well to")
    if seen > 1:
        check_output(planner, labels, {best: scores[best]}, unseen)
    return best


def check_output(planner: Planner, labels: np.ndarray, scores: ScoreArrays, unseen: bool) -> None:
    """Refuses a network whose class scores are another output than the first, or none."""
    part, values = next(iter(scores.items()))
    spot, said = planner.trace.outputs[part], {x: predictions_of(y) for x, y in scores.items()}
    heads.check_scores(spot, values)
    merit = {name: balanced(labels, said[name]) for name in said}
    share, best = np.mean(said[part] == labels), max(merit, key=merit.__getitem__)
    width, classes = values.shape[1], max(labels.max() + 1, 2)
    least = max(least_agreement(max(scores[best].shape[1], 2), unseen), merit[part] + 2 * MARGIN)
    # The user may have reasons to name a weak head, but not one that knows nothing.
    is_ours = len(planner.candidates) > 1 or merit[part] < least_agreement(classes, unseen=True)
    if is_ours and merit[best] >= least and len(labels) >= FEW_ROWS:
        raise ArgumentError(
            f"The model's output {heads.listed(planner.trace, [part])} was taken for its class "
            f"scores, but predicts only {share:.0%} of the labels. Its output "
            f"{heads.listed(planner.trace, [best])} predicts {np.mean(said[best] == labels):.0%}. "
            "If that one holds the class scores, build with ",
            Option("output", best),
            ".",
        )
    # A weak classifier on unseen data must not be taken for a model without a head.
    least = least_agreement(classes, unseen and width < 2 * classes)
    if heads.looks_like_features(part, spot) and width > classes and share < least:
        raise ArgumentError(
            f"The model seems to have no classification head: it returns {width} features per "
            f"sample where the labels go up to {labels.max()}, and their largest is at the label "
            f"for only {share:.0%} of the samples. Pass the classifier with its head."
        )
    beyond = np.mean(said[part] >= classes)
    if beyond > 0.9 and width >= 2 * classes and len(labels) >= FEW_ROWS and np.ptp(labels):
        raise ArgumentError(
            f"The model has {width} outputs, and the labels go up to {labels.max()}. For "
            f"{beyond:.0%} of the samples it predicts a class beyond them, so it seems to have no "
            "classification head, or one for other classes. Pass the classifier for these labels."
        )


def check(labels: np.ndarray, predictions: np.ndarray, classes: Classes, unseen: bool) -> None:
    """Refuses predictions that are numbered otherwise than the labels, and warns of poor ones."""
    if order := better_order(labels, predictions, classes):
        raise ArgumentError(
            "The model's classes are not in the order of the labels: its predictions agree far "
            f"better with them in the order {some(order, 12)}. If that is the model's order, give "
            "it with ",
            Option("class_names"),
            " and label the samples by name. Or else renumber the labels, or reorder the scores.",
        )
    if (share := np.mean(labels == predictions)) < least_agreement(classes.count, unseen):
        warn(
            f"The model predicts the label of only {share:.0%} of "
            f"{'this' if unseen else 'its training'} data. Check the order of the classes",
            Either("", " (--class-names)"),
            " and the preprocessing.",
        )


def check_score_columns(answers: np.ndarray, highest: np.ndarray, classes: Classes) -> None:
    """Refuses columns of scores that are clearly in another order than the model's own answers."""
    if order := better_order(answers, highest, classes):
        raise ArgumentError(
            f"By the answers, the columns of scores are in the order {some(order, 12)}, which is "
            "not that of the classes. Reorder them."
        )


def check_tags(batches: list[Batch], logits: np.ndarray, classes: Classes) -> None:
    """Refuses a multi-label model whose labels are clearly in another order than the true ones."""
    try:
        labels = np.concatenate([task_of(classes).read(x.labels, len(x)) for x in batches])
    except ArgumentError:  # The build itself refuses bad labels, by place.
        return
    known = ~np.isnan(logits).any(1)
    truth = parts.to_matrix(labels, classes.count)[known]
    given = Outputs(logits[known], "logits").in_classes(classes).prediction
    hits = truth.T.astype(float) @ given
    overlap = 2 * hits / np.add.outer(truth.sum(0), given.sum(0)).clip(1)
    ties = 1e-9 * np.eye(classes.count)
    own, partner = import_module("scipy.optimize").linear_sum_assignment(overlap + ties, True)
    # A weak model may fit another label a little better, but not far better and often.
    clear = (overlap[own, partner] - overlap[own, own] > 2 * CLEARLY) & (hits[own, partner] >= 10)
    if clear.sum() > 1:
        raise ArgumentError(
            "The model's scores are not in the order of the labels: its predictions agree far "
            f"better with them in the order {some(map(classes.name, np.argsort(partner)), 12)}. If "
            "that is the model's order, give it with ",
            Option("class_names"),
            " and label the samples by name. Or else reorder the labels' columns, or the scores.",
        )


def better_order(labels: np.ndarray, predictions: np.ndarray, classes: Classes) -> list[str | int]:
    """The classes in the order in which the scores seem to be, if that is clearly another.

    Each cycle of the best order is judged by itself too, so two swapped classes show among many.
    """
    if len(np.unique(labels[labels != predictions])) < 2:
        return []
    present = np.union1d(labels, predictions)
    counts = np.zeros((len(present), len(present)))
    np.add.at(counts, (present.searchsorted(labels), present.searchsorted(predictions)), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    # Where all is equal, a class keeps its place.
    ties = 1e-9 * np.eye(len(present))
    _, partner = import_module("scipy.optimize").linear_sum_assignment(shares + ties, maximize=True)
    graph = np.eye(len(present), dtype=bool)[partner]
    _, cycle = import_module("scipy.sparse.csgraph").connected_components(graph)
    moved = np.flatnonzero(partner != np.arange(len(present)))
    groups = [moved, *(np.flatnonzero(cycle == x) for x in np.unique(cycle[moved]))]
    order = np.arange(classes.count)
    for group in groups:
        if len(group) and _is_clear(counts, group, partner[group]):
            order[present[partner[group]]] = present[group]
    return [classes.name(int(x)) for x in order] if (np.diff(order) < 0).any() else []


def _is_clear(counts: np.ndarray, group: np.ndarray, partners: np.ndarray) -> bool:
    """Whether the labels in `group` go with the predictions `partners`, and not with their own.

    A model that cannot tell them apart, or always says the same, has one spread of predictions for
    them all. The evidence against that is a log-likelihood ratio, which has to pay for the number
    of orders that could have been chosen and for the shares that were fitted.
    """
    away, home, sizes = counts[group, partners], counts[group, group], counts[group].sum(1)
    if np.mean(((away - home) / sizes.clip(1))[sizes > 0]) < CLEARLY:
        return False
    spread, both = counts[group].sum(0), away + home
    expected = both * spread[partners] / (spread[partners] + spread[group]).clip(1)
    entropy = import_module("scipy.special").rel_entr
    evidence = (entropy(away, expected) + entropy(home, both - expected))[away > expected].sum()
    orders = lgamma(len(counts) + 1) - lgamma(len(counts) - len(group) + 1)
    return bool(evidence > orders + len(group) / 2 - log(FALSE_ALARMS))
