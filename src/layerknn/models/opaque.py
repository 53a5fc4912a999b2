"""A model that is called and not traced. Its layers are those it gives, or else its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.core.classes import Classes, label_array
from layerknn.core.errors import some, warn
from layerknn.core.outputs import Activations
from layerknn.data.batches import Batch
from layerknn.models import made_up, scores, standardising
from layerknn.models.calling import Caller, Layers, calling
from layerknn.models.networks.pooling import Layer
from layerknn.models.networks.recipe import Recipe
from layerknn.models.probe import Subject
from layerknn.models.scores import Said
from layerknn.models.standardising import Standardiser

# A hosted language model does not always repeat itself.
STRAY_ANSWERS = 2


@dataclass(frozen=True)
class Opaque:
    """`bare` says that the model gives classes without scores."""

    caller: Caller
    classes: Classes
    recipe: Recipe
    standardiser: Standardiser | None
    bare: bool

    @property
    def native(self) -> Any:
        return self.caller.native

    @property
    def layered(self) -> bool:
        return self.caller.layered

    @property
    def subjects(self) -> tuple[Subject, ...]:
        caller = self.caller
        if caller.answers:
            return ()
        # A digest of their weights guards the larger models, for which a probe is slow.
        count = 2 if caller.layered or caller.framework == "zero-shot" else made_up.COUNT
        lenience = STRAY_ANSWERS if self.bare and caller.framework == "function" else 0
        return (Subject("model", self._outputs, caller.tolerance, count, lenience),)

    def given(self, batch: Batch) -> Batch:
        return batch

    def __call__(self, batch: Batch) -> Activations:
        own, said = ask(self.caller, batch)
        titles = self.caller.answers[1:]
        outputs = scores.outputs(said, self.classes, self.recipe.output.width, titles)
        with calling("The model", batch.inputs):
            stated = self.caller.stated(batch)
        if stated is not None:
            answers = scores.indices(label_array(stated), self.classes)
            if titles and np.mean(outputs.argmax(axis=1) != answers) > 0.5:
                warn(
                    "Most of the model's answers here are not the class with the highest score. "
                    f"Check that the columns {some(titles)} are in the order of the classes."
                )
            outputs = scores.favouring(outputs, answers)
        kept = {x.name: own[x.name] for x in self.recipe.layers if x.name in own}
        return Activations(kept | self.inputs(batch), outputs)

    def inputs(self, batch: Batch) -> Layers:
        """The layer that needs no call of the model, if there is one."""
        return {standardising.LAYER: self.standardiser(batch.inputs)} if self.standardiser else {}

    def fingerprint(self) -> str:
        return self.caller.fingerprint()

    def continues(self, stored: Any) -> bool:
        return stored is not None and Recipe.from_json(stored) == self.recipe

    def _outputs(self, batch: Batch) -> np.ndarray:
        return self(batch).outputs


def ask(caller: Caller, batch: Batch) -> tuple[Layers, Said]:
    """The model's own layers for `batch`, and what it says."""
    with calling("The model", batch.inputs):
        layers, result = caller(batch)
    return layers, scores.parse(result, len(batch))


def flat(widths: Mapping[str, int]) -> tuple[Layer, ...]:
    """Layers that are vectors already."""
    return tuple(Layer(name, (d,), d, "flatten", 0, False, ()) for name, d in widths.items())
