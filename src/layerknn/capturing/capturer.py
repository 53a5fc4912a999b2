"""Runs a model over data by a recipe."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from layerknn.activations import Activations
from layerknn.capturing import choice, pooling
from layerknn.capturing.batches import Batch
from layerknn.capturing.data import BATCH_SIZE, Data, peek
from layerknn.capturing.frameworks import Model, adapt, running
from layerknn.capturing.recipe import Recipe
from layerknn.capturing.trace import INPUT, OUTPUT, Trace
from layerknn.checks import machine_memory
from layerknn.errors import ArgumentError, Option, some
from layerknn.progress import progress


def capture(
    model: Any,
    inputs: Any,
    layers: Iterable[str] | None = None,
    pool: str = "auto",
    *,
    batch_size: int = BATCH_SIZE,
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
    """
    data = Data(inputs, batch_size)
    first, batches = peek(data)
    capturer = Capturer.plan(adapt(model), first, layers, pool)
    total = data.estimate(first)
    if total:
        capturer.check_room(total, machine_memory(), "of memory in this machine")
    with progress("Capturing", total) as bar:
        return capturer.join([acts for _, acts in capturer.stream(batches, bar)])


@dataclass(frozen=True)
class Capturer:
    """A model with the recipe for capturing it."""

    model: Model
    recipe: Recipe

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
        """Chooses the layers and their pooling from the first batch."""
        trace = _trace(model, first, pool)
        spots = choice.main_stages(trace) if layers is None else choice.named_layers(trace, layers)
        planned = tuple(pooling.plan(spot, pool, trace.masked) for spot in spots)
        scores = pooling.plan(trace.spots[OUTPUT], "auto", trace.masked)
        return cls(model, Recipe(model.framework, pool, planned, scores))

    def signed(self) -> Self:
        """This capturer with the model's present weights in its recipe."""
        return replace(self, recipe=replace(self.recipe, fingerprint=self.model.fingerprint()))

    def check(self, where: object, samples: int | None = None) -> None:
        """Refuses another model than the one that the folder `where` was built with."""
        model, recipe = self.model, self.recipe
        if model.framework != recipe.framework:
            raise ArgumentError(
                f"{where} was built with a {recipe.framework} model, and this is a "
                f"{model.framework} model. Pass that one, or build again with this one."
            )
        if model.fingerprint() != recipe.fingerprint:
            raise ArgumentError(
                f"The model has other weights than {where} was built with. Load the "
                "same weights in the same precision, or build again with this model."
            )

    def continues(self, stored: Any) -> bool:
        """Whether rows that were captured by the `stored` recipe are like this capturer's."""
        return stored is not None and Recipe.from_json(stored) == self.recipe

    def __call__(self, batch: Batch) -> Activations:
        """Captures one batch in one forward pass."""
        layers = self.recipe.layers
        wanted = {layer.name: layer for layer in (*layers, self.recipe.output)}
        with running(batch.inputs):
            found = self.model.run(batch.inputs, list(wanted.values()))
        if missing := [name for name in wanted if name not in found]:
            raise ArgumentError(
                f"The model did not run {some(missing)} for these inputs. Choose layers that "
                "every input passes through, with ",
                Option("layers"),
                ".",
            )
        return Activations({layer.name: found[layer.name] for layer in layers}, found[OUTPUT])

    def stream(self, batches: Iterable[Batch], bar: tqdm) -> Iterator[tuple[Batch, Activations]]:
        """Captures batch after batch, and counts the samples on `bar`."""
        for batch in batches:
            yield batch, self(batch)
            bar.update(len(batch))

    def join(self, parts: Sequence[Activations]) -> Activations:
        """The activations of successive batches as one. There may be none."""
        if len(parts) == 1:
            return parts[0]

        def joined(arrays: list[np.ndarray], width: int) -> np.ndarray:
            return np.concatenate([np.empty((0, width), np.float32), *arrays])

        return Activations(
            {x.name: joined([p[x.name] for p in parts], x.width) for x in self.recipe.layers},
            joined([part.outputs for part in parts], self.recipe.output.width),
        )

    def check_room(self, samples: int, room: int, where: str, overhead: float = 1) -> None:
        """Refuses if the vectors of `samples`, times `overhead`, exceed `room` bytes."""
        size = samples * self.recipe.bytes_per_sample
        if size * overhead <= room:
            return
        widest = max(self.recipe.layers, key=lambda layer: layer.width)
        aids = f" ({_size(size * overhead)} with search aids)" if overhead > 1 else ""
        remedy = (
            ["Use ", Option("pool", "auto")] if self.recipe.pool == "flatten" else ["Make room"]
        )
        raise ArgumentError(
            f"The activations of {samples:,} samples need {_size(size)}{aids}, and there is "
            f'{_size(room)} {where}. The widest layer is "{widest.name}", with {widest.width:,} '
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


def list_layers(model: Any, inputs: Any, pool: str = "auto") -> list[ListedLayer]:
    """Every layer of `model` in execution order, as it is for the first of `inputs`."""
    trace = _trace(adapt(model), peek(Data(inputs))[0], pool)
    default = {spot.name for spot in choice.main_stages(trace)}
    layers = [
        pooling.plan(spot, pool, trace.masked)
        for spot in choice.usable(trace)
        if spot.name in default or not spot.name.endswith((INPUT, OUTPUT))
    ]
    return [
        ListedLayer(x.name, x.shape, x.method, x.width, 4 * x.width, x.name in default)
        for x in layers
    ]


def _trace(model: Model, first: Batch, pool: str) -> Trace:
    if pool not in pooling.POOLS:
        raise ArgumentError(f'pool must be "auto" or "flatten", not {pool!r}.')
    with running(first.inputs):
        trace = model.trace(first.inputs)
    if trace.spots[OUTPUT].batch_axis is None:
        raise ArgumentError(
            "The model must return floating-point scores with one row per sample, such as "
            "logits. Leave out any final argmax or loss."
        )
    return trace


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
