"""A model of any kind with its encoder and views."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from tqdm import tqdm

from layerknn.core import stopwatch
from layerknn.core.activations import Activations
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, some
from layerknn.data.batches import Batch
from layerknn.data.layout import Layout
from layerknn.models import made_up
from layerknn.models.calling import Layers
from layerknn.models.encoders import Encoder
from layerknn.models.network import Network
from layerknn.models.networks import capturer
from layerknn.models.networks.recipe import Recipe
from layerknn.models.opaque import Opaque, flat
from layerknn.models.probe import Probe, Subject
from layerknn.models.views import View


@dataclass(frozen=True)
class Classifier:
    """Turns batches, as the user gave them, into the activations that a run stores and searches.

    Attributes:
        encoded: The width of each of the encoder's layers.
    """

    model: Network | Opaque
    classes: Classes
    layout: Layout
    encoder: Encoder | None = None
    encoded: Mapping[str, int] = field(default_factory=dict)
    views: Sequence[View] = ()
    probe: Probe = field(default_factory=lambda: Probe(None, {}))

    @cached_property
    def recipe(self) -> Recipe:
        """The model's recipe, with the encoder's layers after its own."""
        return replace(self.model.recipe, layers=(*self.model.recipe.layers, *flat(self.encoded)))

    def __call__(self, batch: Batch) -> Activations:
        """All layers, and the model's outputs for the samples and for each view of them."""
        batch = self.given(batch)
        views = None
        if self.views:
            with stopwatch.spent("views"):
                views = np.stack([self.model(view(batch)).outputs for view in self.views], axis=1)
        encoded = self._encode(batch)
        with stopwatch.spent("model"):
            own = self.model(batch)
        return Activations({**own, **encoded}, own.outputs, views)

    def layers(self, batch: Batch) -> Layers:
        """The layers alone. A model that gives none of its own is not called."""
        batch = self.given(batch)
        encoded = self._encode(batch)
        if isinstance(self.model, Opaque) and not self.model.layered:
            return {**self.model.inputs(batch), **encoded}
        return {**self.model(batch), **encoded}

    def given(self, batch: Batch) -> Batch:
        """The batch in the form that the model, the encoder and the views get."""
        return self.model.given(self.layout.conform(batch))

    def stream(self, batches: Iterable[Batch], bar: tqdm) -> Iterator[tuple[Batch, Activations]]:
        """Captures batch after batch, and counts the samples on `bar`."""
        for batch in batches:
            yield batch, self(batch)
            bar.update(len(batch))

    def join(self, parts: Sequence[Activations]) -> Activations:
        """The activations of successive batches as one. There may be none."""
        joined = capturer.join(self.recipe, parts)
        none = np.empty((0, len(self.views), self.recipe.output.width), np.float32)
        views = [part.views for part in parts if part.views is not None]
        return Activations(
            joined, joined.outputs, np.concatenate([none, *views]) if self.views else None
        )

    def check(self, where: object, count: int | None = None) -> None:
        """Refuses another model, encoder or view than the folder `where` was built with.

        `count` is the number of samples that are about to be captured, or 0 if that is not known.
        With a count, slow checks run only now and then.
        """
        self.model.check(where, count)
        self.probe.check(self.subjects, where, count)

    @cached_property
    def subjects(self) -> list[Subject]:
        """What the probe tries."""
        found = list(self.model.subjects)
        if encoder := self.encoder:
            count, tolerance = (2, 0.03) if encoder.name else (made_up.COUNT, 5e-3)
            found += [Subject("encoder", self._encode, tolerance, count, ours=bool(encoder.name))]
        for number, view in enumerate(self.views, start=1):
            if not view.name:
                found += [Subject(f"view number {number}", partial(_changed, view), count=2)]
        return found

    def _encode(self, batch: Batch) -> Layers:
        if self.encoder is None:
            return {}
        with stopwatch.spent("encoder"):
            layers = self.encoder(batch)
        if (widths := {name: x.shape[1] for name, x in layers.items()}) != self.encoded:
            raise ArgumentError(
                f"The encoder gives {some(widths.values())} values per sample here, and gave "
                f"{some(self.encoded.values())} for the training data. Use the same encoder, and "
                "one whose vectors have a fixed length."
            )
        return layers


def _changed(view: View, batch: Batch) -> Any:
    return view(batch).inputs
