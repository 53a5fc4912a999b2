"""A model that is called and not traced. Its layers are those it gives, or else its inputs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from layerknn.core import outputs as model_outputs
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError, some, warn
from layerknn.core.outputs import Activations
from layerknn.core.raw_labels import label_array
from layerknn.data.batches import Batch
from layerknn.models import agreement, probe, scores
from layerknn.models.callers import Caller, Layers, calling
from layerknn.models.networks.pooling import Layer
from layerknn.models.networks.recipe import CaptureRecipe
from layerknn.models.networks.trace import OUTPUT
from layerknn.models.options import BuildOptions
from layerknn.models.probe import Subject
from layerknn.models.scores import Said
from layerknn.models.standardiser import LAYER, Standardiser

# A hosted language model does not always repeat itself.
STRAY_ANSWERS = 2
# A larger share of answers that name no class is a fault of the model, or of the classes' names.
MOST_UNANSWERED = 0.1
TRIED = 512
# A model with layers of its own is slow, and will see every sample anyway.
TRIED_IF_LAYERED = 48


@dataclass(frozen=True)
class Opaque:
    """`bare` says that the model gives classes without scores.

    `of_run` are the classes of its run, if they have changed. The model may name those too.
    """

    caller: Caller
    classes: Classes
    recipe: CaptureRecipe
    standardiser: Standardiser | None
    bare: bool
    of_run: Classes | None = None

    @classmethod
    def tried(
        cls, caller: Caller, sample: Batch, labels: Callable[[], list[Any]], options: BuildOptions
    ) -> tuple[Self, np.ndarray]:
        """The model with its classes and layers, and its outputs for the first rows of `sample`."""
        batches = few_batches(caller, sample, options)
        results, count = [_ask(caller, batch) for batch in batches], sum(map(len, batches))
        if results:
            with calling("The model", batches[0].inputs):
                caller.stated(batches[0])  # Only this shows some models to be multi-label.
        said = (
            scores.joined([said for _, said in results]) if results else Said(answers=np.empty(0))
        )
        if (own := caller.classes()) is None:
            classes = scores.discover(said, options.class_names, labels)
            if caller.answers and not classes.values:  # In a table, the answer 1 is the class "1".
                classes = replace(classes, values=classes.names)
        else:
            classes = Classes.of(own, options.class_names)
        width = scores.width(said, classes) if own is None else classes.count
        widths, standardiser = widths_of(results[0][0] if results else {}, sample, options)
        recipe = recipe_of(caller, widths, width, options)
        bare = said.answers is not None and width > 1 and not caller.absent
        model = cls(caller, classes, recipe, standardiser, bare)
        if not results:
            return model, np.empty((0, width))
        stated = caller.stated(sample.take(slice(count))) if caller.answers else None
        outputs, answers, unanswered = model._read(said, stated, count)
        if are_many(len(unanswered), count):
            # So many are no slips, and a strict reading names the cause.
            scores.outputs(said, classes, width, caller.answers[1:])
            raise ArgumentError(next(iter(unanswered.values())))
        # The checks that follow need no more than a fair guess for those few.
        outputs[list(unanswered)] = 1 / classes.count
        predictions = model_outputs.read(outputs, count).prediction
        if answers is not None:
            known = answers >= 0
            agreement.check_score_columns(answers[known], predictions[known], classes)
        return model, outputs

    @property
    def native(self) -> Any:
        return self.caller.native

    @property
    def subjects(self) -> tuple[Subject, ...]:
        caller = self.caller
        if caller.answers or caller.absent:
            return ()
        # A digest of their weights guards the larger models, for which a probe is slow.
        count = 2 if caller.layered or caller.framework == "zero-shot" else probe.COUNT
        lenience = STRAY_ANSWERS if self.bare and caller.framework == "function" else 0
        return (Subject("model", self._outputs, caller.tolerance, count, lenience),)

    def given(self, batch: Batch) -> Batch:
        return batch

    def __call__(self, batch: Batch) -> Activations:
        if self.caller.absent:
            return Activations(self.inputs(batch), np.empty((len(batch), 0), np.float32))
        own, said = _ask(self.caller, batch)
        if self.of_run:
            said = scores.without_added(said, self.classes, self.of_run)
        titles = self.caller.answers[1:]
        with calling("The model", batch.inputs):
            stated = self.caller.stated(batch)
        outputs, answers, unanswered = self._read(said, stated, len(batch))
        if answers is not None and (rows := ~np.isnan(outputs).any(axis=1)).any():
            answers, highest = answers[rows], outputs[rows].argmax(axis=1)
            if titles and np.mean(highest != answers) > 0.5:
                agreement.check_score_columns(answers, highest, self.classes)
                warn(
                    "Most of the model's answers here are not the class with the highest score. "
                    f"Check that the columns {some(titles)} are in the order of the classes."
                )
            outputs[rows] = scores.favouring(outputs[rows], answers)
        return self._activations(batch, own, outputs, unanswered)

    def inputs(self, batch: Batch) -> Layers:
        """The layer that needs no call of the model, if there is one."""
        return {LAYER: self.standardiser(batch.inputs)} if self.standardiser else {}

    def fingerprint(self) -> str:
        return self.caller.fingerprint()

    def continues(self, stored: Any) -> bool:
        return stored is not None and CaptureRecipe.from_json(stored) == self.recipe

    def _activations(
        self, batch: Batch, own: Layers, outputs: np.ndarray, unanswered: dict[int, str]
    ) -> Activations:
        kept = {x.name: own[x.name] for x in self.recipe.layers if x.name in own}
        found = Activations(kept | self.inputs(batch), outputs)
        found._unanswered = unanswered
        return found

    def _read(
        self, said: Said, stated: Any, count: int
    ) -> tuple[np.ndarray, np.ndarray | None, dict[int, str]]:
        """The outputs, the `stated` classes, and each row's problem, whose outputs are NaN."""
        classes, width, titles = self.classes, self.recipe.output.width, self.caller.answers[1:]
        stated = None if stated is None else label_array(stated)
        with suppress(ArgumentError):  # Nearly every batch is answered whole.
            outputs = scores.outputs(said, classes, width, titles)
            if not np.isnan(outputs).any():
                return outputs, None if stated is None else scores.indices(stated, classes), {}
        problems = scores.unanswered(said, classes, width)
        problems |= scores.unanswered(Said(answers=stated), classes, classes.count)
        outputs, answers = np.full((count, width), np.nan, np.float32), np.full(count, UNKNOWN)
        if len(rows := np.setdiff1d(np.arange(count), list(problems))):
            outputs[rows] = scores.outputs(scores.answered(said, rows), classes, width, titles)
        if stated is None:
            return outputs, None, problems
        answers[rows] = scores.indices(stated[rows], classes)
        return outputs, answers, problems

    def _outputs(self, batch: Batch) -> np.ndarray:
        return self(batch).outputs


def are_many(unanswered: int, count: int) -> bool:
    """Whether so many of `count` samples without an answer are more than the model's slips."""
    return unanswered > max(MOST_UNANSWERED * count, STRAY_ANSWERS)


def leave_out(problems: Sequence[str], count: int) -> None:
    """Tells that these of `count` held-out samples got no answer, or refuses if they are many.

    Such inputs are never accepted, so a guarantee about the others holds without them.
    """
    if not problems:
        return
    said = f"For {len(problems):,} of these {count:,} samples, the model's answer names no class."
    if are_many(len(problems), count):
        remedy = "Map its answers to the classes, or list all classes when you build."
        raise ArgumentError(
            f"{said} That is too many to leave out. {remedy} The first: {problems[0]}"
        )
    warn(f"{said} They were left out, and such inputs will go to review.")


def _ask(caller: Caller, batch: Batch) -> tuple[Layers, Said]:
    """The model's own layers for `batch`, and what it says."""
    with calling("The model", batch.inputs):
        layers, result = caller(batch)
    return layers, scores.parse(result, len(batch))


def few_batches(caller: Caller, sample: Batch, options: BuildOptions) -> list[Batch]:
    """The first rows of `sample`, to try the model on. None if they lack its answers."""
    size, count = (
        options.batch_size,
        min(len(sample), TRIED_IF_LAYERED if caller.layered else TRIED),
    )
    starts = range(0, count, size) if caller.can_answer(sample) else ()
    return [sample.take(np.arange(start, min(start + size, count))) for start in starts]


def widths_of(
    own: Layers, sample: Batch, options: BuildOptions
) -> tuple[dict[str, int], Standardiser | None]:
    """The widths of a model's `own` layers. Without those or an encoder, its inputs are one."""
    if own or options.encoder is not None:
        return {name: x.shape[1] for name, x in own.items()}, None
    standardiser = Standardiser.fit(sample.inputs, probe.COMMON)
    return {LAYER: standardiser(sample.take(slice(1)).inputs).shape[1]}, standardiser


def recipe_of(
    caller: Caller, widths: dict[str, int], width: int, options: BuildOptions
) -> CaptureRecipe:
    """The recipe for the chosen layers among `widths`, and for outputs of this `width`."""
    layers, (output,) = flat(_chosen(widths, options.layers)), flat({OUTPUT: width})
    return CaptureRecipe(caller.framework, options.pool, layers, output, caller.fingerprint())


def flat(widths: Mapping[str, int]) -> tuple[Layer, ...]:
    """Layers that are vectors already."""
    return tuple(Layer(name, (d,), d, "flatten", 0, False, ()) for name, d in widths.items())


def _chosen(widths: dict[str, int], layers: Any) -> dict[str, int]:
    wanted = [layers] if isinstance(layers, str) else list(widths if layers is None else layers)
    if unknown := [name for name in wanted if name not in widths]:
        raise ArgumentError(f"The model has no layer {some(unknown)}. It has {some(widths, 8)}.")
    if widths and not wanted:
        raise ArgumentError(f"layers must name one or more of {some(widths, 8)}.")
    return {name: width for name, width in widths.items() if name in wanted}
