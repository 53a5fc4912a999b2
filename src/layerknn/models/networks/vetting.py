"""Checks what capture has guessed about a model against the labelled data of a build."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes, checked_names
from layerknn.core.errors import ArgumentError, Option, warn
from layerknn.data.batches import Batch, arrays_of
from layerknn.data.streams import Data
from layerknn.models import agreement
from layerknn.models.networks import heads
from layerknn.models.networks.capturer import Capturer
from layerknn.models.networks.frameworks import Model
from layerknn.models.networks.planning import Planner
from layerknn.models.networks.recipe import Recipe
from layerknn.models.networks.sampling import MOST_BYTES, LabelledSample
from layerknn.models.networks.trace import OUTPUT

# Reading ahead stops once it has this many rows, and no class has more than this share of them.
ENOUGH_ROWS, MOST_OF_ONE_CLASS = 256, 0.75
FURTHEST_ROW = 100_000
# By this much in balanced accuracy must an output beat one that is likelier by its name and shape.
MARGIN = 0.1


class Vetting:
    """Call `start`, pass the batches through `watch`, and call `finish` after the last.

    Attributes:
        capturer: It is checked, and its recipe has the digest of the weights and the probe.
    """

    capturer: Capturer

    def __init__(self, planner: Planner, names: Sequence[str] | None, unseen: bool) -> None:
        self._planner, self._unseen = planner, unseen
        self._classes = Classes(checks.MAX_CLASSES, names)
        self._part = planner.candidates[0]
        self._sample = LabelledSample()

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
        """Plans the capture. `batches` is `data` being read; go on with the ones returned.

        `unseen` says that the model was not trained on the data, and so may be less accurate.
        """
        first = next(batches)
        batches = chain([first], batches)
        names = model.class_names() if class_names is None else checked_names(class_names)
        planner = Planner(model, first.inputs, layers, pool, output, len(names) if names else None)
        vetting = cls(planner, names, unseen)
        return vetting, vetting.begin(data, first, batches)

    def begin(self, data: Data, first: Batch, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The part of `start` that needs the trace. Gives all of `batches` again."""
        planner = self._planner
        best = planner.trace.outputs[self._part]
        is_features = heads.looks_like_features(self._part, best)
        planner.check_kind()
        rivals = heads.rivals(planner.trace, planner.candidates)
        if rivals or is_features or (best.lineage.ending == "sigmoid" and best.size > 1):
            batches = self._read_ahead(data, batches)
            self._choose([self._part, *rivals])
        labels = (first if data.whole is None else data.whole).labels
        heads.check_labels(labels, planner.trace.outputs[self._part].size)
        self._settle(first)
        return batches

    def watch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, of which a sample is kept for `finish`."""
        self._sample = LabelledSample()
        for batch in batches:
            heads.check_labels(batch.labels, self.capturer.recipe.output.width)
            self._sample.add(batch.inputs, self._labels(batch))
            yield batch

    def finish(self) -> None:
        """Warns if the model fails on the data. Refuses if another output was the right one."""
        planner, recipe, part = self._planner, self.capturer.recipe, self._part
        others = [name for name in planner.outputs if name != part]
        labels, values = self._scores(recipe, others)
        self._sample = LabelledSample()
        if not len(labels):
            return
        heads.check_scores(planner.trace.outputs[part], values[part])
        said = {name: agreement.predictions_of(array) for name, array in values.items()}
        merit = {name: agreement.balanced(labels, said[name]) for name in said}
        best = max(merit, key=merit.__getitem__)
        least = agreement.least_agreement(max(values[best].shape[1], 2), self._unseen)
        found: list[object] = []
        if merit[best] >= max(least, merit[part] + 2 * MARGIN) and len(labels) >= 32:
            found = [
                f" Its output {heads.listed(planner.trace, [best])} predicts "
                f"{np.mean(said[best] == labels):.0%} of the labels. If that one holds the class "
                "scores, build with ",
                Option("output", best),
                ".",
            ]
            if len(planner.candidates) > 1:
                raise ArgumentError(
                    f"The model's output {heads.listed(planner.trace, [part])} was taken for its "
                    f"class scores, but predicts only {np.mean(said[part] == labels):.0%} of the "
                    "labels.",
                    *found,
                )
        else:
            self._refuse_if_headless(labels, values[part])
            if others:
                found = [f" Its other outputs do no better: {heads.listed(planner.trace, others)}."]
            if recipe.classes >= 2 * (labels.max() + 1):
                found.append(
                    f" It has {recipe.classes} outputs, and the labels go up to {labels.max()}: "
                    "it may have no classification head, or one for other classes."
                )
        agreement.warn_if_failing(labels, said[part], recipe.classes, self._unseen, *found)

    def _read_ahead(self, data: Data, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Samples the data until it has shown several classes. Gives all of `batches` again."""
        held: list[Batch] = []
        counts: Counter[int] = Counter()
        size = 0
        for batch in data if data.repeatable else batches:
            if not data.repeatable:
                held.append(batch)
                size += sum(array.nbytes for array in arrays_of(batch.inputs))
            heads.check_labels(batch.labels, width=2)
            labels = self._labels(batch)
            self._sample.add(batch.inputs, labels)
            counts.update(labels.tolist())
            rows = counts.total()
            mixed = rows >= ENOUGH_ROWS and max(counts.values()) <= MOST_OF_ONE_CLASS * rows
            if mixed or rows >= FURTHEST_ROW or size > MOST_BYTES or (labels < 0).all():
                break
        return chain(held, batches)

    def _choose(self, parts: list[str]) -> None:
        """Takes the output that classifies the sample. Where none does, names and shapes decide."""
        planner = self._planner
        labels, values = self._scores(planner.recipe(parts[0], frames=False), parts[1:])
        if not len(labels):
            return
        classes = {name: max(values[name].shape[1], 2) for name in parts}
        parts = [name for name in parts if classes[name] > labels.max()] or parts
        said = {name: agreement.predictions_of(values[name]) for name in parts}
        merit = {name: agreement.balanced(labels, said[name]) for name in parts}
        seen = len(np.unique(labels))
        if max(merit.values()) >= agreement.least_agreement(max(seen, 2), unseen=True):
            good = [name for name in parts if merit[name] >= max(merit.values()) - MARGIN]
        else:
            good = parts
        good = [name for name in good if classes[name] == labels.max() + 1] or good
        self._part = good[0]
        rivals = [name for name in good[1:] if (said[name] != said[good[0]]).any()]
        planner.warn_of_rivals(good[0], rivals, "the labels fit as well to")
        if seen > 1:
            heads.check_scores(planner.trace.outputs[self._part], values[self._part])
            self._refuse_if_headless(labels, values[self._part])

    def _settle(self, first: Batch) -> None:
        """Checks the layers and their pooling, and signs the recipe."""
        planner, part = self._planner, self._part
        model, inputs = planner.model, first.inputs
        if len(first) < 2:  # It takes two samples to see whether one affects the other.
            probed = Capturer(model, planner.recipe(part)).probed(inputs, short=False).recipe
            inputs = probed.probe.inputs() if probed.probe else inputs
        # Any other model may be meant to see a batch, so there the user decides.
        recipe, repeatable = planner.checked(part, inputs, model.quantised() or len(first) == 1)
        self.capturer = Capturer(model, replace(recipe, fingerprint=model.fingerprint()))
        if repeatable:
            self.capturer = self.capturer.probed(first.inputs)
            if not self.capturer.recipe.probe:
                warn(
                    "The model does not run on made-up inputs, so the run will know it by its "
                    "weights alone, and cannot notice a switch such as that of an adapter."
                )
        planner.warn_of_few_layers(part)

    def _scores(
        self, recipe: Recipe, others: list[str]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The sample's labels, and the values of the recipe's output and of `others`.

        It stops as soon as the recipe's output is clearly right often enough.
        """
        more = {name: self._planner.other_output(name) for name in others}
        names = {self._part: OUTPUT} | {name: layer.name for name, layer in more.items()}
        least = agreement.least_agreement(recipe.classes, self._unseen)
        labels, found, right, rows = [], [], 0, 0
        for inputs, known in self._sample.batches():
            vectors = recipe.vectors(self._planner.model, inputs, list(more.values()))
            labels.append(known)
            found.append({name: vectors[layer] for name, layer in names.items()})
            right += np.sum(agreement.predictions_of(vectors[OUTPUT]) == known)
            rows += len(known)
            # That is two standard errors at least.
            if rows >= (ENOUGH_ROWS if others else 32) and right / rows - rows**-0.5 > least:
                break
        if not labels:
            return np.empty(0, np.int64), {}
        return np.concatenate(labels), {x: np.concatenate([f[x] for f in found]) for x in names}

    def _refuse_if_headless(self, labels: np.ndarray, values: np.ndarray) -> None:
        spot = self._planner.trace.outputs[self._part]
        width, classes = values.shape[1], max(labels.max() + 1, 2)
        # A weak classifier on unseen data must not be taken for one.
        least = agreement.least_agreement(classes, self._unseen and width < 2 * classes)
        share = np.mean(values.argmax(1) == labels)
        if heads.looks_like_features(self._part, spot) and width > classes and share < least:
            raise heads.headless(width, labels, share)

    def _labels(self, batch: Batch) -> np.ndarray:
        """Class indices, and −1 for whatever is none. The build itself refuses bad labels."""
        labels = checks.as_array([] if batch.labels is None else batch.labels, "the labels")
        if labels.ndim == 2 and labels.shape[1] and labels.dtype.kind in "biuf":
            labels = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
        if labels.shape != (len(batch),):
            return np.full(len(batch), -1)
        if labels.dtype.kind not in "biuf":
            labels = np.array([-1 if x is None else x for x in map(self._classes.parse, labels)])
        return np.where((labels >= 0) & (labels < checks.MAX_CLASSES), labels, -1).astype(np.int64)
