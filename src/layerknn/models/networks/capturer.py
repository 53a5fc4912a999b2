"""Makes a network's recipe from a traced pass, and runs the network over data by it."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from layerknn.core import checks, process
from layerknn.core.errors import ArgumentError, Option, some, warn
from layerknn.core.outputs import NO_MODEL, Activations
from layerknn.core.progress import progress
from layerknn.core.wording import in_bytes
from layerknn.data.batches import ID_KEYS, LABEL_KEYS, RAW_KEYS, Batch, arrays_of
from layerknn.data.streams import BATCH_SIZE, Data, peek
from layerknn.models.networks import heads, pooling, stages
from layerknn.models.networks.frameworks import Model, ModelError, adapt, running
from layerknn.models.networks.invariance import Invariance
from layerknn.models.networks.pooling import ROUNDING, Layer
from layerknn.models.networks.recipe import CaptureRecipe, Response, autocast
from layerknn.models.networks.trace import OUTPUT, Spot
from layerknn.models.probe import Pace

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
    """The model's `Activations`: float32 (n, d) per layer, and its outputs.

    Of the steps that lead to a `Detector`, only this one needs a framework. It holds its result in
    memory.

    Args:
        model: A torch module, a Keras model, or an ONNX model or its path. It is left as it was.
        inputs: An array or tensor, a dictionary of them, a `Dataset` or an iterable of batches.
            Labels are ignored.
        layers: Layer names. The default is the model's main stages. The names are those of
            `named_modules()` in torch, the tensors' in an ONNX graph, and the layers' in Keras,
            with `base/conv` inside a nested model. `relu#2` is the second call of `relu`,
            `fc:input` is what `fc` is given, and `:output` is the class scores. An activation that
            is written as a function, such as `F.relu`, is no layer, so take the next layer's input.
            Of a layer's several tensors, `logits` is taken, or else the first floating-point one.
        pool: `"auto"` averages a feature map down to at most 4 cells a side and 2,048 values, or to
            one cell, so images may vary in size. It averages the tokens that are not padding and a
            video's frames, and takes the last token for a decoder's head. `"flatten"` keeps every
            value, so all inputs must have one size.
        batch_size: Samples per forward pass, for inputs that are not batches already.
        output: Which of several outputs holds the class scores: its position such as `1`, its key
            such as `"scores"` or `"heads.0"`, or the layer that gives it. By default it is found by
            name, such as `logits`, and by shape, and it has to be given if another would do as
            well. A build also has the labels. It takes the output that predicts them, and of two
            that do, the one behind more layers.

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
    planner.refuse_rivals(part, heads.rivals(planner.trace, planner.candidates), "it also has")
    capturer = Capturer(planner.model, planner.checked(part, first.inputs)[0])
    total = data.estimate(first)
    if total:
        check_room(capturer.recipe, total, process.memory(), "of memory in this machine")
    parts = []
    with progress("Capturing", total) as bar:
        for batch in batches:
            parts.append(capturer(batch))
            bar.update(len(batch))
    return join(capturer.recipe, parts)


class Planner:
    """One traced pass of `model` on `inputs`, and the recipes that follow from it.

    Attributes:
        outputs: Those that may be the scores, the likeliest first.
        candidates: The same, or else the one that the user named.
    """

    def __init__(
        self,
        model: Model,
        inputs: Any,
        layers: Iterable[str] | None,
        pool: str,
        output: str | int | None = None,
        classes: int | None = None,
    ) -> None:
        checks.choice(pool, "pool", pooling.POOLS)
        self.model, self.inputs, self.pool = model, inputs, pool
        self.layers = list(layers) if isinstance(layers, Iterator) else layers
        with running(inputs):
            self.trace = model.trace(inputs)
        shapes = [tuple(array.shape[1:]) for array in arrays_of(inputs)]
        self.outputs = heads.ranked(self.trace, shapes, classes)
        self.candidates = self.outputs if output is None else [heads.named(self.trace, output)]

    def check_kind(self) -> None:
        """Refuses a model that, by what it declares or by its shapes, is no classifier."""
        best = self.trace.outputs[part := self.candidates[0]]
        heads.check_model(self.model.task(), best, heads.looks_like_features(part, best))

    def spots(self, part: str, frames: bool = True) -> list[Spot]:
        """The layers to capture if the output `part` has the scores."""
        if self.layers is None:
            return stages.main_stages(self.trace, part, frames)
        return stages.named_layers(self.trace, part, self.layers)

    def recipe(self, part: str, frames: bool = True, masked: bool = False) -> CaptureRecipe:
        """The recipe as the shapes suggest it."""
        masked |= self.trace.masked
        # A model's only output, or its logits, are found however they are packed.
        several = sum(bool(spot.full_shape) for spot in self.trace.outputs.values()) > 1
        name = part if several and part != "logits" else None

        def planned(spot: Spot, pool: str) -> Layer:
            layer = pooling.plan(spot, pool, masked)
            return replace(layer, part=name) if spot.name == OUTPUT else layer

        layers = tuple(planned(spot, self.pool) for spot in self.spots(part, frames))
        output = planned(self.trace.outputs[part], "auto")
        return CaptureRecipe(self.model.framework, self.pool, layers, output, autocast=autocast())

    def other_output(self, part: str) -> Layer:
        """A layer that gives the output `part` beside a recipe's own."""
        layer = pooling.plan(self.trace.outputs[part], "auto", self.trace.masked)
        return replace(layer, name=f"{OUTPUT}.{part}", part=part)

    def checked(self, part: str, inputs: Any, singly: bool = False) -> tuple[CaptureRecipe, bool]:
        """The recipe after the checks of `Invariance`, and whether its vectors are repeatable."""
        for frames in (True, False):
            invariance = Invariance(self.model, self.recipe(part, frames), inputs)
            invariance.guess_padding(self.recipe(part, frames, masked=True))
            if invariance.mend_frames() or self.layers is not None:
                break
        invariance.fit_lengths()
        if invariance.check_batch(singly):
            invariance.check_padding()
        return invariance.recipe, invariance.repeatable

    def capturer(self, part: str) -> "Capturer":
        """The checked recipe of a run, with the digest of the weights and the probe."""
        model, inputs = self.model, self.inputs
        singly = len(arrays_of(inputs)[0]) == 1
        # It takes two samples to see whether one affects the other.
        if singly and (probe := self._response(self.recipe(part), short=False)):
            inputs = probe.inputs()
        recipe, repeatable = self.checked(part, inputs, singly)
        probe = self._response(recipe) if repeatable else None
        if repeatable and not probe:
            warn(
                "The model does not run on made-up inputs, so the run will know it by its "
                "weights alone, and cannot notice a switch such as that of an adapter."
            )
        self._warn_of_few_layers(part)
        return Capturer(model, replace(recipe, fingerprint=model.fingerprint(), probe=probe))

    def _response(self, recipe: CaptureRecipe, short: bool = True) -> Response | None:
        """The response to noise like the inputs, if the model runs on any."""
        model, inputs = self.model, self.inputs
        mask = recipe.mask(model, inputs)
        lengths = [0] if mask is None else [mask.shape[1]]
        if short and recipe.pool == "auto" and lengths[0] > PROBE_TOKENS:
            lengths.insert(0, PROBE_TOKENS)
        # The run may be opened on any device.
        least = ROUNDING["int8" if model.quantised() else "accelerator"]
        for blank in Response.blanks(inputs, mask if mask is None or mask.any() else None, lengths):
            found = recipe.attempt(model, blank.inputs())
            if found and (probe := blank.of(found, max(least, recipe.rounding(model)))):
                return probe
        return None

    def _warn_of_few_layers(self, part: str) -> None:
        """Says if the default layers lack all hidden ones, or the one that the head reads."""
        spots = self.spots(part)
        if self.layers is not None or (len(spots) > 1 and not stages.lacks_penultimate(spots)):
            return
        problem = "No hidden layer was found, so neighbours are those of the model's output alone"
        if len(spots) > 1:
            problem = f'The layer that the head reads was not found: the last is "{spots[-2].name}"'
        warn(
            f"{problem}. Only what a module or layer is given or returns can be captured. Write "
            "the model's steps as such, or choose among those that there are with ",
            Option("layers"),
            ".",
        )

    def refuse_rivals(self, part: str, rivals: Iterable[str], why: str) -> None:
        """Refuses to take `part` for the scores if one of `rivals` is as plausible."""
        if others := [name for name in rivals if heads.plausible(self.trace, part, name)]:
            raise ArgumentError(
                f"The model's output {heads.listed(self.trace, [part])} may be its class scores, "
                f"but {why} {heads.listed(self.trace, others)}. Name the right one, as in ",
                Option("output", others[0]),
                ".",
            )


@dataclass(frozen=True)
class Capturer:
    """A model with the recipe for capturing it."""

    model: Model
    recipe: CaptureRecipe
    pace: Pace = field(default_factory=lambda: Pace(network=True), compare=False, repr=False)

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
        recipe = None if stored is None else CaptureRecipe.from_json(stored)
        return recipe is not None and recipe == self.recipe and not self._change(recipe)

    def _change(self, recipe: CaptureRecipe) -> str:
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
            self._refuse_if_needed(batch.left_out)
        found = self.recipe.vectors(self.model, batch.inputs)
        return Activations({x.name: found[x.name] for x in self.recipe.layers}, found[OUTPUT])

    def _refuse_if_needed(self, keys: tuple[str, ...]) -> None:
        forward = getattr(self.model.native, "forward", None)
        takes = inspect.signature(forward).parameters if forward else ()
        ours = (*RAW_KEYS, *LABEL_KEYS, *ID_KEYS)
        if needed := [key for key in keys if key in takes and key not in ours]:
            raise ArgumentError(
                f"The model has an argument for {some(needed)}, but would get nothing for it: only "
                "arrays with one row per sample reach it. Make it such an array, wrap the model in "
                "a module that passes it, or remove it from the batch."
            )


def join(recipe: CaptureRecipe, parts: Sequence[Activations], views: int = 0) -> Activations:
    """The activations of successive batches, with so many views, as one. There may be none."""
    if len(parts) == 1:
        return parts[0]

    def joined(arrays: list[Any], *shape: int) -> np.ndarray:
        return np.concatenate([np.empty((0, *shape), np.float32), *arrays])

    columns = 0 if recipe.framework == NO_MODEL else recipe.output.width
    return Activations(
        {x.name: joined([p[x.name] for p in parts], x.width) for x in recipe.layers},
        joined([part.outputs for part in parts], columns),
        joined([part.views for part in parts], views, recipe.output.width) if views else None,
    )


def check_room(
    recipe: CaptureRecipe, samples: int, room: int, where: str, overhead: float = 1
) -> None:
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
