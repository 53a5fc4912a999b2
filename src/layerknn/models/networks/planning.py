"""Makes a recipe for a model: first from a traced pass, then checked on real samples."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from layerknn.core.errors import ArgumentError, Option, warn
from layerknn.data.batches import arrays_of
from layerknn.models.networks import choice, heads, pooling
from layerknn.models.networks.frameworks import Model, running
from layerknn.models.networks.invariance import Invariance
from layerknn.models.networks.pooling import Layer, autocast
from layerknn.models.networks.recipe import Recipe
from layerknn.models.networks.trace import OUTPUT, Spot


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
        if pool not in pooling.POOLS:
            raise ArgumentError(f'pool must be "auto" or "flatten", not {pool!r}.')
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
            return choice.main_stages(self.trace, part, frames)
        return choice.named_layers(self.trace, part, self.layers)

    def recipe(self, part: str, frames: bool = True, masked: bool = False) -> Recipe:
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
        return Recipe(self.model.framework, self.pool, layers, output, autocast=autocast())

    def other_output(self, part: str) -> Layer:
        """A layer that gives the output `part` beside a recipe's own."""
        layer = pooling.plan(self.trace.outputs[part], "auto", self.trace.masked)
        return replace(layer, name=f"{OUTPUT}.{part}", part=part)

    def checked(self, part: str, inputs: Any, may_run_singly: bool) -> tuple[Recipe, bool]:
        """The recipe after the checks of `Invariance`, and whether its vectors are repeatable."""
        for frames in (True, False):
            checks = Invariance(self.model, self.recipe(part, frames), inputs)
            checks.guess_padding(self.recipe(part, frames, masked=True))
            if checks.mend_frames() or self.layers is not None:
                break
        checks.fit_lengths()
        if checks.check_batch(may_run_singly):
            checks.check_padding()
        return checks.recipe, checks.repeatable

    def warn_of_few_layers(self, part: str) -> None:
        """Says if the default layers lack all hidden ones, or the one that the head reads."""
        spots = self.spots(part)
        if self.layers is not None or (len(spots) > 1 and not choice.lacks_penultimate(spots)):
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

    def warn_of_rivals(self, part: str, rivals: Iterable[str], why: str) -> None:
        """Says that `part` was taken for the scores, if one of `rivals` is as plausible."""
        if others := [name for name in rivals if heads.plausible(self.trace, part, name)]:
            warn(
                f"The model's output {heads.listed(self.trace, [part])} is taken for its class "
                f"scores, but {why} {heads.listed(self.trace, others)}. Name the right one: ",
                Option("output", others[0]),
                ".",
            )
