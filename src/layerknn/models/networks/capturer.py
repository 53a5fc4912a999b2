"""Runs a model over data by a recipe."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from layerknn.core import process
from layerknn.core.errors import ArgumentError, Option, some, warn
from layerknn.core.outputs import Activations
from layerknn.core.progress import progress
from layerknn.core.wording import in_bytes
from layerknn.data.batches import LABEL_KEYS, RAW_KEYS, Batch
from layerknn.data.streams import BATCH_SIZE, Data, peek
from layerknn.models.networks import choice, heads, pooling
from layerknn.models.networks.frameworks import Model, ModelError, adapt
from layerknn.models.networks.invariance import rounding
from layerknn.models.networks.planning import Planner
from layerknn.models.networks.pooling import ROUNDING
from layerknn.models.networks.recipe import Recipe
from layerknn.models.networks.trace import INPUT, OUTPUT
from layerknn.models.probe import Pace, Response

PROBE_TOKENS = 16


def capture(
    model: Any,
    inputs: Any,
    layers: Iterable[str] | None = None,
    pool: str = "auto",
    *,
    batch_size: int = BATCH_SIZE,
    output: str | int | None = None,
) -> Activations:
    """The model's activations: float32 (n, d) per layer, and its outputs.

    Args:
        model: A torch module, a Keras model, or an ONNX model or its path. It is left as it was.
        inputs: An array or tensor, a dictionary of them, a `Dataset` or an iterable of batches.
            Labels are ignored.
        layers: Layer names. The default is the model's main stages.
        pool: `"auto"` averages feature maps down to a small grid and token sequences under the
            attention mask. `"flatten"` keeps every value.
        batch_size: Samples per forward pass, for inputs that are not batches already.
        output: Which of several outputs holds the class scores: its key, its position, or the
            layer that gives it. By default it is found by name and shape, with a warning if
            another would do as well.

    Example:
        >>> import layerknn as lk, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> activations = lk.capture(model, torch.rand(5, 4), layers=["1"])
        >>> activations["1"].shape, activations.outputs.shape
        ((5, 8), (5, 3))
    """
    data = Data(inputs, batch_size)
    first, batches = peek(data)
    planner = Planner(adapt(model), first.inputs, layers, pool, output)
    part = planner.candidates[0]
    planner.warn_of_rivals(part, heads.rivals(planner.trace, planner.candidates), "it also has")
    capturer = Capturer(planner.model, planner.checked(part, first.inputs, may_run_singly=False)[0])
    total = data.estimate(first)
    if total:
        check_room(capturer.recipe, total, process.memory(), "of memory in this machine")
    parts = []
    with progress("Capturing", total) as bar:
        for batch in batches:
            parts.append(capturer(batch))
            bar.update(len(batch))
    return join(capturer.recipe, parts)


@dataclass(frozen=True)
class Capturer:
    """A model with the recipe for capturing it."""

    model: Model
    recipe: Recipe
    pace: Pace = field(default_factory=lambda: Pace(network=True), compare=False, repr=False)

    @classmethod
    def plan(
        cls,
        model: Model,
        first: Batch,
        layers: Iterable[str] | None,
        pool: str,
        output: str | int | None = None,
        classes: int | None = None,
    ) -> Self:
        """Chooses the output, the layers and their pooling by names and shapes alone.

        `classes` is their number, if it is known.
        """
        planner = Planner(model, first.inputs, layers, pool, output, classes)
        planner.check_kind()
        return cls(model, planner.recipe(planner.candidates[0]))

    def probed(self, inputs: Any, short: bool = True) -> Self:
        """This capturer with a probe like the batch `inputs`, if the model runs on one."""
        model, recipe = self.model, self.recipe
        mask = recipe.mask(model, inputs)
        lengths = [0] if mask is None else [mask.shape[1]]
        if short and recipe.pool == "auto" and lengths[0] > PROBE_TOKENS:
            lengths.insert(0, PROBE_TOKENS)
        # The run may be opened on any device.
        least = ROUNDING["int8" if model.quantised() else "accelerator"]
        for blank in Response.blanks(inputs, mask if mask is None or mask.any() else None, lengths):
            found = recipe.attempt(model, blank.inputs())
            if found and (probe := blank.of(found, max(least, rounding(model, recipe)))):
                return replace(self, recipe=replace(recipe, probe=probe))
        return self

    def check(self, where: object, count: int | None) -> None:
        """Refuses a model that behaves otherwise than when the folder `where` was built."""

        def compare() -> None:
            if change := self._change(self.recipe):
                raise ArgumentError(
                    f"The model does not behave as it did when {where} was built, though its "
                    f"weights are the same: {change}. Is another adapter active, or none, or has "
                    "its code or a setting changed? Restore that, or build again with this model."
                )

        if self.recipe.probe:
            self.pace.run(compare, count, self.model.settings())

    def continues(self, stored: Any) -> bool:
        """Whether rows that were captured by the `stored` recipe are like this capturer's."""
        recipe = None if stored is None else Recipe.from_json(stored)
        return recipe is not None and recipe == self.recipe and not self._change(recipe)

    def _change(self, recipe: Recipe) -> str:
        """How the model's response to the probe differs from the stored one, if it does."""
        if not recipe.probe:
            return ""
        try:
            inputs = recipe.probe.inputs()
            # A decoder that has not been told its token for padding takes one text at a time.
            found = recipe.attempt(self.model, inputs) or replace(
                recipe, singly=recipe.singly or "padded"
            ).vectors(self.model, inputs)
        except ModelError as error:
            return f"on the run's test input it now raises {error.__cause__!r:.200}"
        except ArgumentError:
            return "it has other layers"
        change = recipe.probe.change(found, self.model.rounding())
        return change and f"on the run's test input, {change}"

    def __call__(self, batch: Batch) -> Activations:
        """Captures one batch."""
        if batch.left_out:
            self._warn_if_needed(batch.left_out)
        found = self.recipe.vectors(self.model, batch.inputs)
        return Activations({x.name: found[x.name] for x in self.recipe.layers}, found[OUTPUT])

    def _warn_if_needed(self, keys: tuple[str, ...]) -> None:
        forward = getattr(self.model.native, "forward", None)
        takes = inspect.signature(forward).parameters if forward else ()
        if needed := [key for key in keys if key in takes and key not in (*RAW_KEYS, *LABEL_KEYS)]:
            warn(
                f"The model has an argument for {some(needed)}, but gets nothing for it: only "
                "arrays with one row per sample reach it. Make it such an array, or wrap the model "
                "in a module that passes it."
            )


def join(recipe: Recipe, parts: Sequence[Activations], views: int = 0) -> Activations:
    """The activations of successive batches, with so many views, as one. There may be none."""
    if len(parts) == 1:
        return parts[0]

    def joined(arrays: list[Any], *shape: int) -> np.ndarray:
        return np.concatenate([np.empty((0, *shape), np.float32), *arrays])

    return Activations(
        {x.name: joined([p[x.name] for p in parts], x.width) for x in recipe.layers},
        joined([part.outputs for part in parts], recipe.output.width),
        joined([part.views for part in parts], views, recipe.output.width) if views else None,
    )


def check_room(recipe: Recipe, samples: int, room: int, where: str, overhead: float = 1) -> None:
    """Refuses if the vectors of `samples`, times `overhead`, exceed `room` bytes."""
    size = samples * recipe.bytes_per_sample
    if size * overhead <= room:
        return
    widest = max(recipe.layers, key=lambda layer: layer.width)
    aids = f" ({in_bytes(size * overhead)} with search aids)" if overhead > 1 else ""
    remedy = ["Use ", Option("pool", "auto")] if recipe.pool == "flatten" else ["Make room"]
    raise ArgumentError(
        f"The activations of {samples:,} samples need {in_bytes(size)}{aids}, and there is "
        f'{in_bytes(room)} {where}. The widest layer is "{widest.name}", with {widest.width:,} '
        "values per sample. ",
        *remedy,
        ", choose fewer layers with ",
        Option("layers"),
        ", or use fewer samples.",
    )


@dataclass(frozen=True)
class ListedLayer:
    """A layer that can be captured, and whether `layers=None` chooses it."""

    name: str
    shape: tuple[int, ...]
    pooling: str
    width: int
    bytes_per_sample: int
    default: bool


def list_layers(
    model: Any, inputs: Any, pool: str = "auto", output: str | int | None = None
) -> list[ListedLayer]:
    """Every layer of `model` in execution order, as it is for the first of `inputs`."""
    planner = Planner(adapt(model), peek(Data(inputs))[0].inputs, None, pool, output)
    part = planner.candidates[0]
    default = {spot.name for spot in planner.spots(part)}
    layers = [
        pooling.plan(spot, pool, planner.trace.masked)
        for spot in choice.usable(planner.trace, part)
        if spot.name in default or not spot.name.endswith((INPUT, OUTPUT))
    ]
    return [
        ListedLayer(x.name, x.shape, x.method, x.width, 4 * x.width, x.name in default)
        for x in layers
    ]
