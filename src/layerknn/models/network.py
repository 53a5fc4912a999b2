"""A neural network whose layers are captured."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from layerknn.core.outputs import Activations
from layerknn.data.batches import Batch, numeric
from layerknn.models.networks import padding
from layerknn.models.networks.capturer import Capturer, join
from layerknn.models.networks.recipe import Recipe
from layerknn.models.preprocessors import Preparer, flattened
from layerknn.models.probe import Subject
from layerknn.models.scale import ScoreScale

PREPROCESSOR = "preprocessor"
# A further pass must save each thread so many tokens. MiniLM needs about half of that to gain.
_TOKENS_PER_PASS = 64


@dataclass(frozen=True)
class Network:
    """A capturer, behind whatever turns raw samples into its inputs.

    A multi-label one has a `scale`.
    """

    capturer: Capturer
    preparer: Preparer
    scale: ScoreScale | None = None

    @property
    def subjects(self) -> tuple[Subject, ...]:
        """The capturer probes the network itself, and the run remembers the image options."""
        # Libraries differ a little in how they resize.
        subject = Subject(PREPROCESSOR, self._prepared, tolerance=0.03, count=2, ours=True)
        return () if self.preparer.maker in (None, "options") else (subject,)

    @property
    def native(self) -> Any:
        return self.capturer.model.native

    @property
    def recipe(self) -> Recipe:
        return self.capturer.recipe

    def given(self, batch: Batch) -> Batch:
        """The samples that views change: raw ones if they will be prepared, or else numbers."""
        return self.preparer.raw(batch) if self.preparer.applies(batch) else numeric(batch)

    def __call__(self, batch: Batch) -> Activations:
        capture = self._by_length if self.preparer.pads_to_longest(batch) else self.capturer
        found = join(self.recipe, list(map(capture, numbers(self.preparer, batch))))
        return Activations(found, self.scale.logits(found.outputs)) if self.scale else found

    def fingerprint(self) -> str:
        return self.capturer.model.fingerprint()

    def continues(self, stored: Any) -> bool:
        return self.capturer.continues(stored)

    def _by_length(self, batch: Batch) -> Activations:
        """Captures tokenised texts in groups of like length, since padding costs as words do."""
        tokens = batch.inputs
        mask = padding.token_mask(tokens) if isinstance(tokens, dict) else None
        if mask is None or mask.all() or any(x.shape != mask.shape for x in tokens.values()):
            return self.capturer(batch)
        lengths, threads = mask.sum(axis=1), self.capturer.model.cpu_threads()
        groups = padding.by_length(lengths, _TOKENS_PER_PASS * threads or np.inf)
        if len(groups) == 1 or not lengths.all():  # A model cannot run on no tokens at all.
            return self.capturer(batch)
        parts = [self.capturer(Batch(padding.trimmed(tokens, rows, mask))) for rows in groups]
        found, order = join(self.recipe, parts), np.concatenate(groups).argsort()
        return Activations({name: x[order] for name, x in found.items()}, found.outputs[order])

    def _prepared(self, batch: Batch) -> np.ndarray:
        """Each sample's inputs in one row. The probe's samples are of one size."""
        return np.vstack(list(map(flattened, numbers(self.preparer, batch))))


def numbers(preparer: Preparer, batch: Batch) -> Iterator[Batch]:
    """The batch as a network's inputs, in one part or several."""
    return (numeric(preparer(part)) for part in preparer.parts([batch]))
