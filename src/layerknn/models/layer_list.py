"""The list of a network's layers, for real data or for a made-up sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from layerknn.core.errors import Error, Option
from layerknn.data.batches import arrays_of, batch_of, numeric
from layerknn.data.files import Files
from layerknn.data.settings import Settings, refuse_given
from layerknn.models import intake, specs
from layerknn.models.entities import TokenClassifier, middle
from layerknn.models.networks import pooling, stages
from layerknn.models.networks.capturer import Planner
from layerknn.models.networks.frameworks import Model, ModelError
from layerknn.models.networks.trace import INPUT, OUTPUT
from layerknn.models.options import ModelOptions
from layerknn.models.preprocessors import Preparer

USUAL_SIDES = (224, 32, 28, 64, 96, 128, 256, 16, 8)
TOKENS = 16


@dataclass(frozen=True)
class ListedLayer:
    """A layer that can be captured, and whether `layers=None` chooses it."""

    name: str
    shape: tuple[int, ...]
    pooling: str
    width: int
    bytes_per_sample: int
    default: bool


def layers(
    model: Any,
    files: Files | None,
    options: ModelOptions,
    pool: str = "auto",
    output: str | None = None,
) -> tuple[list[ListedLayer], tuple[int, ...]]:
    """The layers for the first sample of `files`, or for a made-up one, and that input's shape."""
    preparer, settings = specs.load(model, Settings(), options)
    if isinstance(preparer, TokenClassifier):
        widths = preparer.widths()
        listed = [
            ListedLayer(name, (width,), "first piece", width, 4 * width, name == middle(widths))
            for name, width in widths.items()
        ]
        return listed, (1,)
    if not isinstance(preparer, Preparer):
        raise Error(
            "Only a neural network has layers to list. Build this model with ",
            Option("encoder"),
            ".",
        )
    if files is not None:
        preparer, batches = intake.for_network(preparer, settings, files, pool, 1, labelled=False)
        return _listed(preparer, numeric(preparer(next(iter(batches)))).inputs, output)
    refuse_given(vars(options), ("pixel_max", "mean", "std"), "without DATA")
    preparer.serve(settings, pool)
    preparer.find_tool()
    preparer.refuse_unused(preparer.kind or "image")
    cause = None
    for inputs in _guesses(preparer):
        try:
            return _listed(preparer, inputs, output)
        except ModelError as error:
            cause = error
    raise Error(
        "Cannot tell what input this model takes. Add some: layerknn layers MODEL DATA"
    ) from cause


def _listed(
    preparer: Preparer, inputs: Any, output: str | None
) -> tuple[list[ListedLayer], tuple[int, ...]]:
    listed = list_layers(preparer.adapted, inputs, preparer.pool, output)
    return listed, tuple(arrays_of(inputs)[0].shape[1:])


def _guesses(preparer: Preparer) -> Iterator[Any]:
    made_up = {
        "text": "A short text.",
        "image": Image.new("RGB", (224, 224), "red"),
        "audio": {"array": np.sin(np.arange(16_000.0)), "sampling_rate": 16_000},
    }
    kind = preparer.kind if preparer.maker else None
    if kind or preparer.settings.image_size:
        yield numeric(preparer(batch_of([made_up[kind or "image"]]))).inputs
        return
    expected = preparer.adapted.expected()
    dtype = np.int32 if expected.whole_numbers else np.float32
    for side in USUAL_SIDES if expected.shapes else ():
        yield {
            name: np.ones((1, *(n or (side if len(shape) > 1 else TOKENS) for n in shape)), dtype)
            for name, shape in expected.shapes.items()
        }


def list_layers(
    model: Model, inputs: Any, pool: str = "auto", output: str | int | None = None
) -> list[ListedLayer]:
    """Every layer of `model` in execution order, as it is for the first of `inputs`."""
    planner = Planner(model, inputs, None, pool, output)
    part = planner.candidates[0]
    default = {spot.name for spot in planner.spots(part)}
    layers = [
        pooling.plan(spot, pool, planner.trace.masked)
        for spot in stages.usable(planner.trace, part)
        if spot.name in default or not spot.name.endswith((INPUT, OUTPUT))
    ]
    return [
        ListedLayer(x.name, x.shape, x.method, x.width, 4 * x.width, x.name in default)
        for x in layers
    ]
