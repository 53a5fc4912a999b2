"""Tries a model that is not traced on some training samples, and checks what was guessed of it."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from layerknn.core import outputs as model_outputs
from layerknn.core.classes import UNKNOWN, Classes, label_array
from layerknn.core.errors import ArgumentError, Option, some, warn
from layerknn.data.batches import Batch
from layerknn.models import agreement, scores, standardising
from layerknn.models.calling import Caller, calling
from layerknn.models.networks.recipe import Recipe
from layerknn.models.networks.trace import OUTPUT
from layerknn.models.opaque import Opaque, ask, flat
from layerknn.models.options import BuildOptions
from layerknn.models.scores import Said
from layerknn.models.standardising import Standardiser

TRIED = 512
# A model with layers of its own is slow, and will see every sample anyway.
TRIED_IF_LAYERED = 48
# By this share of the samples, another order of the classes has to agree better with the labels.
CLEARLY = 0.25


def run(
    caller: Caller, sample: Batch, labels: Callable[[], list[Any]], options: BuildOptions
) -> Opaque:
    """The model with its classes and layers. `sample` is in random order."""
    size = options.batch_size
    count = min(len(sample), TRIED_IF_LAYERED if caller.layered else TRIED)
    batches = [sample.take(np.arange(i, min(i + size, count))) for i in range(0, count, size)]
    results = [ask(caller, batch) for batch in batches] if caller.can_answer(sample) else []
    if results:
        with calling("The model", batches[0].inputs):
            caller.stated(batches[0])  # Only this shows some models to be multi-label.
    said = scores.joined([said for _, said in results]) if results else Said(answers=np.empty(0))
    if (own := caller.classes()) is None:
        classes = scores.discover(said, options.class_names, labels)
        if caller.answers and not classes.values:  # In a table, the answer 1 is the class "1".
            classes = replace(classes, values=classes.names)
    else:
        classes = Classes.of(own, options.class_names)
    width = scores.width(said, classes) if own is None else classes.count
    widths = {name: x.shape[1] for name, x in results[0][0].items()} if caller.layered else {}
    standardiser = None
    if not widths and options.encoder is None:
        standardiser = Standardiser.fit(sample.inputs)
        widths = {standardising.LAYER: standardiser(sample.take(slice(1)).inputs).shape[1]}
    layers, (output,) = flat(_chosen(widths, options.layers)), flat({OUTPUT: width})
    recipe = Recipe(caller.framework, options.pool, layers, output, caller.fingerprint())
    bare = said.answers is not None and width > 1
    model = Opaque(caller, classes, recipe, standardiser, bare)
    if results:
        tried = sample.take(np.arange(count))
        outputs = scores.outputs(said, classes, width, caller.answers[1:])
        predictions = model_outputs.read(outputs, count).prediction
        if caller.answers and (stated := caller.stated(tried)) is not None:
            _check_order(predictions, scores.indices(label_array(stated), classes), classes)
        guessed = own is None and said.scores is not None
        _check(predictions, classes.indices(tried.labels, count), classes, guessed, options.unseen)
    return model


def _chosen(widths: dict[str, int], layers: Any) -> dict[str, int]:
    wanted = [layers] if isinstance(layers, str) else list(widths if layers is None else layers)
    if unknown := [name for name in wanted if name not in widths]:
        raise ArgumentError(f"The model has no layer {some(unknown)}. It has {some(widths, 8)}.")
    if widths and not wanted:
        raise ArgumentError(f"layers must name one or more of {some(widths, 8)}.")
    return {name: width for name, width in widths.items() if name in wanted}


def _check(
    predictions: np.ndarray, labels: np.ndarray, classes: Classes, guessed: bool, unseen: bool
) -> None:
    known = labels != UNKNOWN
    predictions, labels = predictions[known], labels[known]
    if guessed and (order := _better_order(predictions, labels, classes)):
        warn(
            f"The model's scores agree far better with the labels in the order {some(order, 12)}. "
            "If that is their order, give it with ",
            Option("class_names"),
            " and label the samples by name, or reorder the scores.",
        )
    else:
        agreement.warn_if_failing(labels, predictions, classes.count, unseen)


def _check_order(predictions: np.ndarray, stated: np.ndarray, classes: Classes) -> None:
    if order := _better_order(predictions, stated, classes):
        raise ArgumentError(
            f"By the answers, the columns of scores are in the order {some(order, 12)}, which is "
            "not that of the classes. Reorder them."
        )


def _better_order(predictions: np.ndarray, labels: np.ndarray, classes: Classes) -> list[Any]:
    """The classes in the order in which the scores seem to be, if that is clearly another."""
    # With few samples a class, some order would fit by chance.
    if len(labels) < 5 * classes.count or np.mean(predictions == labels) > 1 - CLEARLY:
        return []
    counts = np.zeros((classes.count, classes.count))
    np.add.at(counts, (predictions, labels), 1)
    rows, order = import_module("scipy.optimize").linear_sum_assignment(counts, maximize=True)
    if counts[rows, order].sum() - counts.trace() < CLEARLY * len(labels):
        return []
    return [(classes.names or range(classes.count))[index] for index in order]
