"""What a model computed: its activations, and its logits or probabilities in one form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, Option
from layerknn.core.tasks import ENTITIES, MULTILABEL

KINDS = ("logits", "probabilities")
# The kind of the outputs in a run without a model, which have no columns.
NO_MODEL = "none"
# Probabilities that were rounded to bfloat16 still count as summing to one.
_SUM_TOLERANCE = 0.02
# A probability of exactly 0 is read as one that underflowed float32.
_LEAST_PROBABILITY = 1e-45
# Masked classes have logits like −1e9 or −inf. The exponential of this is still above 0 in float64.
_LEAST_LOG_PROBABILITY = -700.0
LARGEST_LOGIT = -_LEAST_LOG_PROBABILITY
# What a class gets that the model lacks. Evidence can overrule it, as it could not a zero.
_LACKING = float(np.log(1e-4))


@dataclass(frozen=True, eq=False)
class Outputs:
    """What a model said about n inputs. Its other forms are worked out when they are first used.

    Attributes:
        values: The checked outputs as the model gave them, (n, its classes) or (n, 1).
        kind: `"logits"`, `"probabilities"` or `NO_MODEL`.
        columns: The run's class for each of the model's, unless they are the same. All other forms
            are in the run's classes.
        added: How many of those the model lacks.
        stand_in: Gives all other forms where there is no model. An `Observation` sets it.
    """

    values: np.ndarray
    kind: str
    columns: tuple[int, ...] | None = None
    added: int = 0
    stand_in: "Outputs | None" = None

    @cached_property
    def classes(self) -> int:
        if self.stand_in:
            return self.stand_in.classes
        return len(set(self.columns)) + self.added if self.columns else max(self.values.shape[1], 2)

    @property
    def lacking(self) -> np.ndarray:
        """Which classes the model has no score for, (classes,). None of them is a `prediction`."""
        return ~np.isin(np.arange(self.classes), self.columns or range(self.classes))

    @property
    def own(self) -> Self:
        """These outputs in the model's own classes."""
        return replace(self, columns=None, added=0) if self.columns else self

    def in_classes(self, classes: Classes) -> "Outputs":
        """These outputs, read in the classes of a run. For entities, those are the words' tags."""
        found, columns, count = self, classes.columns, classes.count
        if classes.task == MULTILABEL and self.kind != NO_MODEL:
            found = IndependentOutputs(self.values, "logits", thresholds=classes.thresholds)
        if columns is None or self.kind == NO_MODEL:
            return found
        if classes.task == ENTITIES:
            columns, count = (0, *(2 * x + tag for x in columns for tag in (1, 2))), 1 + 2 * count
        if (own := max(self.values.shape[1], 2)) != len(columns):
            raise ArgumentError(
                f"The run's model has {len(columns)} classes, but the outputs have {own}. "
                "Pass them as the model gives them, also after classes were added or merged."
            )
        return found._with(columns, count)

    def without(self, classes: Sequence[int]) -> Self:
        """These outputs as if some `lacking` classes had never been added."""
        if inner := self.stand_in:
            return replace(self, stand_in=Outputs(np.delete(inner.values, classes, 1), inner.kind))
        columns = np.array(self.columns or range(self.classes))
        columns -= np.searchsorted(classes, columns)
        return self._with(tuple(columns.tolist()), self.classes - len(classes))

    @property
    def prediction(self) -> np.ndarray:
        """The class with the largest output, (n,)."""
        return self._converted[0]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of that class, (n,)."""
        return self._converted[1]

    @property
    def log_probabilities(self) -> np.ndarray:
        """Finite float64 values of shape (n, classes)."""
        return self._converted[2]

    @property
    def logits(self) -> np.ndarray | None:
        """Finite values of shape (n, classes), or `None` if the model gave probabilities."""
        return self._converted[3]

    def __getitem__(self, rows: Any) -> Self:
        return replace(
            self, values=self.values[rows], stand_in=self.stand_in and self.stand_in[rows]
        )

    def _with(self, columns: tuple[int, ...], count: int) -> Self:
        if columns == tuple(range(count)):
            return replace(self, columns=None, added=0)
        return replace(self, columns=columns, added=count - len(set(columns)))

    @cached_property
    def _converted(self) -> tuple[Any, ...]:
        if self.stand_in:
            return self.stand_in._converted
        own = (_from_logits if self.kind == "logits" else _from_probabilities)(self.values)
        return _in_classes(np.array(self.columns), self.classes, *own) if self.columns else own


@dataclass(frozen=True, eq=False)
class IndependentOutputs(Outputs):
    """A multi-label model's logits, of which each stands by itself.

    `prediction` is (n, classes) booleans, and `confidence` the product over these decisions.

    Attributes:
        thresholds: From which probability each of the run's classes is given. By default it has to
            be above a half.
    """

    thresholds: tuple[float, ...] | None = None

    @property
    def own(self) -> Self:
        if not self.columns:
            return self
        kept = self.thresholds and tuple(self.thresholds[index] for index in self.columns)
        return replace(self, columns=None, added=0, thresholds=kept)

    def without(self, classes: Sequence[int]) -> Self:
        kept = self.thresholds and tuple(np.delete(self.thresholds, classes).tolist())
        return replace(super().without(classes), thresholds=kept)

    @property
    def probabilities(self) -> np.ndarray:
        """Each label's, (n, classes)."""
        return np.exp(self.log_probabilities)

    @cached_property
    def _converted(self) -> tuple[Any, ...]:
        logits = np.full((len(self.values), self.classes), _LACKING)
        logits[:, self.columns or slice(None)] = self.values.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
        prediction = logits >= cuts_of(self.thresholds) if self.thresholds else logits > 0
        doubts = np.logaddexp(0, np.where(prediction, -logits, logits)).sum(axis=1)
        return prediction, np.exp(-doubts), -np.logaddexp(0, -logits), logits


def logit(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities) - np.log1p(-probabilities)


def cuts_of(thresholds: Sequence[float] | None) -> np.ndarray:
    """The logits of a multi-label model's thresholds."""
    return logit(np.array(thresholds or [0.5])).astype(np.float32)


def concatenate(parts: Sequence[Outputs]) -> Outputs:
    """The outputs of successive batches. They are probabilities only if all batches' are."""
    kind = "logits" if any(part.kind == "logits" for part in parts) else parts[0].kind
    values = np.concatenate([part.values for part in parts])
    stand_in = parts[0].stand_in and concatenate([part.stand_in or part for part in parts])
    return replace(parts[0], values=values, kind=kind, stand_in=stand_in)


def read(outputs: Any, count: int, kind: str = "auto") -> Outputs:
    """Checks `count` rows of outputs. A single column is the score of class 1 of two."""
    if kind not in ("auto", NO_MODEL, *KINDS):
        raise ArgumentError(
            f'output_kind must be "auto", "logits" or "probabilities", not {kind!r}.'
        )
    array = checks.as_array(outputs, "the outputs")
    if array.shape == (count, 0):
        return Outputs(array, NO_MODEL)
    if kind == NO_MODEL:
        raise ArgumentError(
            f"The detector was fitted without a model, so the outputs must have the shape "
            f"({count}, 0), not {array.shape}."
        )
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not array.shape[1] or not np.can_cast(array.dtype, float, "same_kind"):
        raise ArgumentError(
            "The outputs must be logits or probabilities of shape (samples, classes), not "
            f"{array.dtype} of shape {array.shape}. Pass the `outputs` of what capture returns."
        )
    if array.shape[1] > checks.MAX_CLASSES:
        raise ArgumentError(
            f"The outputs have {array.shape[1]:,} classes, and the limit is "
            f"{checks.MAX_CLASSES:,}. Pass one score per class."
        )
    if len(array) != count:
        raise ArgumentError(
            f"The table has {count} samples but the outputs have {len(array)} rows. "
            "Pass both for the same inputs."
        )
    largest = array.max(axis=1).astype(np.float64)
    if not (usable := np.abs(largest) <= checks.MAX_MAGNITUDE).all():
        raise ArgumentError(
            f"Sample {usable.argmin()} has the output {largest[usable.argmin()]}. Outputs must not "
            "be NaN or infinite: check that input and the model's weights."
        )
    if kind == "logits":
        return Outputs(array, kind)
    fitting = _could_be_probabilities(array)
    if fitting.all() or kind == "auto":
        return Outputs(array, "probabilities" if fitting.all() else "logits")
    raise ArgumentError(
        f"Probabilities are expected, but the outputs of sample {fitting.argmin()} are outside 0 "
        "to 1 or do not sum to 1. Pass probabilities, or fit with ",
        Option("output_kind", "logits"),
        ".",
    )


def look_like_probabilities(outputs: Outputs) -> bool:
    """Whether what was read as logits is, beyond coincidence, probabilities."""
    logits = None if isinstance(outputs, IndependentOutputs) else outputs.own.logits
    return logits is not None and len(logits) >= 8 and bool(_could_be_probabilities(logits).all())


def _could_be_probabilities(array: np.ndarray) -> np.ndarray:
    in_range = (array.min(axis=1) >= 0) & (array.max(axis=1) <= 1 + 1e-6)
    if array.shape[1] == 1:
        return in_range
    miss = np.abs(array.sum(axis=1, dtype=np.float64) - 1)
    fitting = in_range & (miss <= _SUM_TOLERANCE)
    # Rounding to two decimals moves each class by up to 0.005.
    near = in_range & ~fitting & (miss <= min(0.005 * array.shape[1], 0.9))
    fitting[near] = np.isclose(array[near], array[near].round(2), rtol=0, atol=1e-6).all(axis=1)
    return fitting


def _from_probabilities(array: np.ndarray) -> tuple[Any, ...]:
    values = array.astype(np.float64)
    if values.shape[1] == 1:
        values = np.hstack([1 - values, values])
    prediction, confidence = values.argmax(axis=1), values.max(axis=1)
    values /= values.sum(axis=1, keepdims=True)
    np.log(np.maximum(values, _LEAST_PROBABILITY, out=values), out=values)
    return prediction, confidence, values, None


def _from_logits(array: np.ndarray) -> tuple[Any, ...]:
    logits = array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    if logits.shape[1] == 1:
        logits = np.hstack([-logits / 2, logits / 2])
    largest = logits.max(axis=1, keepdims=True)
    values = np.subtract(logits, largest, dtype=np.float64)
    if values.min(initial=0) < _LEAST_LOG_PROBABILITY:
        np.maximum(values, _LEAST_LOG_PROBABILITY, out=values)
        logits = values + largest
    totals = np.exp(values).sum(axis=1)
    values -= np.log(totals)[:, None]
    return logits.argmax(axis=1), 1 / totals, values, logits


def _in_classes(
    columns: np.ndarray,
    count: int,
    prediction: np.ndarray,
    confidence: np.ndarray,
    logs: np.ndarray,
    logits: np.ndarray | None,
) -> tuple[Any, ...]:
    """The model's forms in `count` classes. Those that share a class add up their probabilities.

    What an added class gets is not taken from the others, so that adding changes no confidence.
    """
    rows, best = np.arange(len(logs)), logs.max(axis=1)
    found = np.repeat(np.minimum(_LACKING, best - 1)[:, None], count, axis=1)
    found[:, columns] = logs
    prediction = columns[prediction]
    if len(merged := np.flatnonzero(np.bincount(columns) > 1)):
        for index in merged:
            found[:, index] = np.logaddexp.reduce(logs[:, columns == index], axis=1).clip(max=0)
        prediction = np.where(found.max(axis=1) > best, found.argmax(axis=1), prediction)
        confidence = np.minimum(confidence * np.exp(found[rows, prediction] - best), 1)
    if logits is not None:
        logits = found + (logits.max(axis=1) - best)[:, None]
    return prediction, confidence, found, logits


@dataclass(frozen=True, eq=False)
class Words:
    """The words of n texts, one text after the other.

    Attributes:
        counts: How many each text has, (n,). A text may have none.
        spans: Where each starts and ends in its text, in code points, (words, 2).
    """

    counts: np.ndarray
    spans: np.ndarray

    @classmethod
    def of(cls, spans: Sequence[np.ndarray]) -> Self:
        """From the `spans` of each text."""
        counts = np.array(list(map(len, spans)), np.int64)
        return cls(counts, np.concatenate([np.empty((0, 2), np.int64), *spans]))

    @cached_property
    def inputs(self) -> np.ndarray:
        """The number of each word's text, (words,)."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """An array with a row for each word, as one array for each text."""
        return np.split(rows, np.cumsum(self.counts))[:-1]

    def sums(self, rows: np.ndarray) -> np.ndarray:
        """Each text's sum of its words' `rows`."""
        return np.array([own.sum(axis=0) for own in self.split(rows)])

    def take(self, inputs: slice) -> Self:
        """The words of a stretch of the texts."""
        return type(self)(self.counts[inputs], self.spans[self.rows(inputs)])

    def rows(self, inputs: slice) -> slice:
        """Where the words of a stretch of the texts are."""
        start, stop, _ = inputs.indices(len(self.counts))
        return slice(int(self.counts[:start].sum()), int(self.counts[:stop].sum()))


class Activations(Mapping[str, np.ndarray]):
    """Maps each layer's name to float32 vectors of shape (n, d), in execution order.

    `capture` returns one.

    Attributes:
        outputs: The model's own outputs, of shape (n, classes).
    """

    def __init__(
        self,
        layers: Mapping[str, np.ndarray],
        outputs: np.ndarray,
        views: np.ndarray | None = None,
        words: Words | None = None,
    ) -> None:
        self._layers = dict(layers)
        self.outputs = outputs
        # Neither is public: `capture` gives no views, (n, views, classes), and no entities, for
        # which the layers and the outputs have a row for each word.
        self.views = views
        self.words = words
        # The rows whose outputs are NaN since the model named no class, each with what it said.
        self._unanswered: dict[int, str] = {}

    @property
    def _count(self) -> int:
        """The number of inputs."""
        return len(self.outputs if self.words is None else self.words.counts)

    def _take(self, inputs: slice) -> "Activations":
        """Those of a stretch of the inputs."""
        rows = inputs if self.words is None else self.words.rows(inputs)
        views = None if self.views is None else self.views[rows]
        layers = {name: x[rows] for name, x in self.items()}
        return Activations(
            layers, self.outputs[rows], views, self.words and self.words.take(inputs)
        )

    def __getitem__(self, layer: str) -> np.ndarray:
        """The vectors of a `layer`."""
        return self._layers[layer]

    def __iter__(self) -> Iterator[str]:
        """The layers' names."""
        return iter(self._layers)

    def __len__(self) -> int:
        """The number of layers."""
        return len(self._layers)

    def __repr__(self) -> str:
        widths = ", ".join(f"{name}: {array.shape[1]}" for name, array in self.items())
        return f"Activations({self._count} samples; {widths})"
