"""Checks that a sample has the same vectors alone, in a batch and padded, and mends what it can."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, Option, some, warn
from layerknn.data.batches import arrays_of
from layerknn.models.networks import padding
from layerknn.models.networks.frameworks import Model
from layerknn.models.networks.pooling import COUNT, FRAME_ORDERS, ROUNDING, Layer, gap
from layerknn.models.networks.recipe import CaptureRecipe, Vectors
from layerknn.models.networks.trace import OUTPUT

BATCH_ROWS = 8
# Longer inputs than the user's are tried only up to this length.
_LEAST_RANGE = 32
# Scores that move by this `gap` are those of the same model, as in a lower precision.
_SLIGHT = ROUNDING["bfloat16"]


class Invariance:
    """The checks on one batch of `inputs`.

    Attributes:
        recipe: The best so far.
        repeatable: Whether the same batch gives the same vectors again, as far as was seen.
    """

    def __init__(self, model: Model, recipe: CaptureRecipe, inputs: Any) -> None:
        self.model, self.recipe, self.inputs = model, recipe, inputs
        self.repeatable = True
        self._count = len(arrays_of(inputs)[0])
        self._tolerance = recipe.rounding(model)
        self._learnt: set[str] = set()

    def guess_padding(self, masked: CaptureRecipe) -> None:
        """Takes a value that ends some rows for padding, if the outputs are the same without it.

        `masked` is the recipe for inputs with a mask.
        """
        if not any(layer.tokens for layer in masked.layers):
            return
        if self.recipe.mask(self.model, self.inputs) is not None:
            return
        for guess in padding.guesses(self.inputs):
            recipe = replace(masked, padding=guess)
            real = padding.guessed_mask(self.inputs, guess)
            assert real is not None
            names = self._differing(recipe, *self._pair(real, int(real.sum(1).argmin())))
            if names is not None and OUTPUT not in names:
                self.recipe = recipe
                return

    def mend_frames(self) -> bool:
        """Finds the order of frames that are folded into the batch. False if none fits."""
        folded = {layer.name for layer in self.recipe.layers if layer.frames}
        if not folded or self._count < 2:
            return True
        if wrong := folded.intersection(self._batch_dependent(folded)):
            self._change({name: {"frames": FRAME_ORDERS[1]} for name in wrong})
            wrong = folded.intersection(differing := self._batch_dependent(folded))
            return not wrong or OUTPUT in differing
        return True

    def check_batch(self, singly: bool) -> bool:
        """Whether a sample's vectors are its own, if need be by a pass of its own for each.

        A model that then predicts otherwise is refused, unless the user gave it samples `singly`.
        """
        if self._count < 2 or not (names := self._batch_dependent()):
            return True
        rows = self._rows(np.arange(min(self._count, BATCH_ROWS)))
        if self._differing(self.recipe, rows, rows):
            warn(
                f"The model gives other values in {some(names)} each time that it gets the same "
                "input, so neighbours and predictions are partly chance. Turn off any dropout or "
                "noise that stays on in evaluation mode."
            )
            self.repeatable = False
            return False
        quantised = self.model.quantised()
        if not (singly or quantised or self._predicts_alone(rows)):
            raise ArgumentError(
                f"A sample's values in {some(names)} depend on the other samples in its batch, as "
                "after normalisation by the batch's statistics, and so does its prediction. Make "
                "the model treat each sample by itself, or give it one at a time with ",
                Option("batch_size", 1),
                ".",
            )
        pair = self._padded_pair() if quantised else None
        cuts = pair and self.recipe.attempt(self.model, pair[1])
        self.recipe = replace(self.recipe, singly="unpadded" if cuts else "padded")
        return True

    def fit_lengths(self) -> None:
        """Relates the mask to the layers whose sequences have another length."""
        real = self._mask()
        if real is not None:
            self._learn(
                [x.name for x in self.recipe.layers if x.tokens not in (None, real.shape[1])]
            )

    def check_padding(self) -> None:
        """Keeps padding out of the vectors: by the pooling, or else by cutting it off."""
        if not (pair := self._padded_pair()):
            return
        names = self._differing(self.recipe, *pair)
        real = self._mask()
        assert real is not None
        # A model may need its own token for padding, and ours was zeros.
        if not names or (OUTPUT in names and real.all()):
            return
        self._learn([x.name for x in self.recipe.layers if x.tokens and x.name in names])
        for appended in (0, 1, 2, None):
            failing = [x for x in self.recipe.layers if x.name in names]
            longer = [x for x in failing if x.stride == 1 and x.offset >= (appended or 1)]
            if appended != 0 and not longer:
                continue
            before = self.recipe
            self._change(
                {x.name: {"appended": x.offset if appended is None else appended} for x in longer}
            )
            names = self._differing(self.recipe, *pair) or []
            kept = {x.name: {"appended": x.appended} for x in before.layers if x.name in names}
            self._change(kept)
        if OUTPUT in names:
            warn(
                "The model's own outputs change when a sample is padded, as do its values in "
                f"{some([x for x in names if x != OUTPUT] or names)}. Pad all data to one length, "
                "as in training, or have the model mask its padding."
            )
        elif names:
            self.recipe = replace(self.recipe, singly="unpadded")

    def _predicts_alone(self, rows: Any) -> bool:
        """Whether each of `rows` gets about the same scores alone as among the others."""
        together = self.recipe.attempt(self.model, rows)
        alone = replace(self.recipe, singly="padded").attempt(self.model, rows)
        return bool(together and alone and gap(together[OUTPUT], alone[OUTPUT]) <= _SLIGHT)

    def _learn(self, names: list[str]) -> None:
        real, names = self._mask(), [name for name in names if name not in self._learnt]
        if real is None or not names:
            return
        self._learnt.update(names)
        row = int(real.sum(1).argmax())
        counting = tuple(
            replace(x, method=COUNT) if x.name in names else x for x in self.recipe.layers
        )
        recipe = replace(self.recipe, layers=counting, singly=None)

        def count(length: int) -> dict[str, int] | None:
            found = recipe.attempt(self.model, padding.resized(self.inputs, row, real, length))
            return None if found is None else {name: int(found[name][0, 0]) for name in names}

        rules = padding.learn_lengths(count, names, max(real.shape[1], _LEAST_RANGE))
        self._change({name: {"stride": x[0], "offset": x[1]} for name, x in rules.items()})

    def _mask(self) -> np.ndarray | None:
        """The mask, if pooling uses it and every sample has a real token."""
        real = self.recipe.mask(self.model, self.inputs)
        usable = real is not None and self.recipe.pool == "auto" and real.any(1).all()
        return real if usable else None

    def _padded_pair(self) -> tuple[Any, Any] | None:
        """One sample with padding and without. If none has padding, a shortened one gets zeros."""
        if (real := self._mask()) is None:
            return None
        if not real.all():
            return self._pair(real, int(real.sum(1).argmin()))
        length = real.shape[1] - max(real.shape[1] // 3, 1)
        if not length:
            return None
        short = padding.resized(self.inputs, 0, real, length)
        padded = padding.with_zeros(short, length, real.shape[1])
        own = self.recipe.mask(self.model, padded)
        return (padded, short) if own is not None and own.sum() == length else None

    def _pair(self, real: np.ndarray, row: int) -> tuple[Any, Any]:
        return self._rows(np.array([row])), padding.unpadded(self.inputs, row, real)

    def _batch_dependent(self, on_error: Collection[str] = ()) -> list[str]:
        """The layers in which the first or last of some samples differs in smaller company."""
        rows = np.linspace(0, self._count - 1, min(self._count, BATCH_ROWS)).astype(np.int64)
        together = self.recipe.attempt(self.model, self._rows(rows))
        if together is None:
            return list(on_error)
        # Some models cannot run on one sample.
        for groups in ([[0], [-1]], [[0, 0]]):
            apart = [self.recipe.attempt(self.model, self._rows(rows[x])) for x in groups]
            if None not in apart:
                picked = [row for group in groups for row in group]
                return self._beyond_rounding(
                    {name: values[picked] for name, values in together.items()},
                    {name: np.concatenate([x[name] for x in apart if x]) for name in together},
                )
        return []

    def _differing(self, recipe: CaptureRecipe, one: Any, other: Any) -> list[str] | None:
        """The layers that differ for two inputs, or None if the model rejects either."""
        theirs = recipe.attempt(self.model, other)
        ours = theirs and recipe.attempt(self.model, one)
        return self._beyond_rounding(ours, theirs) if ours and theirs else None

    def _beyond_rounding(self, ours: Vectors, theirs: Vectors) -> list[str]:
        return [name for name in ours if gap(ours[name], theirs[name]) > self._tolerance]

    def _rows(self, rows: np.ndarray) -> Any:
        return samples.each(lambda array: array[rows], self.inputs)

    def _change(self, changes: Mapping[str, Mapping[str, Any]]) -> None:
        def changed(layer: Layer) -> Layer:
            return replace(layer, **changes.get(layer.name, {}))

        self.recipe = replace(self.recipe, layers=tuple(map(changed, self.recipe.layers)))
