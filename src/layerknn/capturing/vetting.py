"""Checks what capture has guessed about a model against the labelled data of a build."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Self

import numpy as np

from layerknn.capturing.batches import Batch
from layerknn.capturing.capturer import Capturer
from layerknn.capturing.data import Data
from layerknn.capturing.frameworks import Model
from layerknn.errors import ArgumentError


class Vetting:
    """Call `start`, pass the batches through `watch`, and call `finish` after the last."""

    def __init__(self, capturer: Capturer) -> None:
        self.capturer = capturer

    @classmethod
    def start(
        cls,
        model: Model,
        data: Data,
        batches: Iterator[Batch],
        *,
        layers: Iterable[str] | None = None,
        pool: str = "auto",
        output: str | int | None = None,
        class_names: Any = None,
        unseen: bool = False,
    ) -> tuple[Self, Iterator[Batch]]:
        """Plans the capture. `batches` is `data` being read; go on with the ones returned."""
        first = next(batches)
        capturer = Capturer.plan(model, first, layers, pool, output).signed()
        scores = capturer.recipe.output
        if scores.width != np.prod(scores.shape):
            raise ArgumentError(
                f"The model returns an array of shape {scores.shape} per sample, not one score "
                "per class. Pass the classifier with its head."
            )
        return cls(capturer), chain([first], batches)

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches."""
        return iter(batches)

    def finish(self) -> None:
        """Ends the checks."""
