"""Runs a model on one batch as a recipe says."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerknn.core.errors import ArgumentError, Option, some
from layerknn.data.batches import arrays_of
from layerknn.models.networks import padding
from layerknn.models.networks.frameworks import Model, running
from layerknn.models.networks.pooling import Layer
from layerknn.models.networks.recipe import Recipe
from layerknn.models.networks.rounding import casting

Vectors = dict[str, np.ndarray]


def vectors(model: Model, recipe: Recipe, inputs: Any, more: Sequence[Layer] = ()) -> Vectors:
    """Those of the recipe's layers and output, and of `more` layers."""
    wanted = {layer.name: layer for layer in (*recipe.layers, recipe.output, *more)}
    axes = len(recipe.probe.noise[0].shape) if recipe.probe else None
    with running(inputs, axes), casting(recipe.autocast):
        found = [
            model.run(part, list(wanted.values()), padding.guessed_mask(part, recipe.padding))
            for part in _parts(model, recipe, inputs)
        ]
    if missing := [name for name in wanted if any(name not in part for part in found)]:
        raise ArgumentError(
            f"The model did not run {some(missing)} for these inputs. Choose layers that "
            "every input passes through, with ",
            Option("layers"),
            ".",
        )
    if len(found) == 1:
        return found[0]
    return {name: np.concatenate([part[name] for part in found]) for name in wanted}


def attempt(model: Model, recipe: Recipe, inputs: Any) -> Vectors | None:
    """`vectors`, for inputs of our own making, which the model is free to reject."""
    try:
        return vectors(model, recipe, inputs)
    except ArgumentError:
        return None


def mask(model: Model, recipe: Recipe, inputs: Any) -> np.ndarray | None:
    """Which tokens are real, (n, tokens), if that is known."""
    guessed = padding.guessed_mask(inputs, recipe.padding)
    with running(inputs):
        return model.mask(inputs) if guessed is None else guessed


def _parts(model: Model, recipe: Recipe, inputs: Any) -> list[Any]:
    if not recipe.singly:
        return [inputs]
    real = mask(model, recipe, inputs) if recipe.singly == "unpadded" else None
    rows = range(len(arrays_of(inputs)[0]))
    return [padding.unpadded(inputs, row, real) for row in rows]
