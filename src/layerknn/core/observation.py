"""Everything that is known about some inputs, joined in one type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from layerknn.core import neighbours
from layerknn.core import outputs as model_outputs
from layerknn.core.classes import UNKNOWN, checked_indices, renumbered
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.outputs import NO_MODEL, Outputs
from layerknn.core.parts import parts_of

# What stands in place of the class that a second model has named: there was no need to ask it, it
# was asked and named none, or it should have been asked and could not be.
UNASKED, NO_REPLY, UNREACHED = -1, UNKNOWN, -3


def were_asked(replies: np.ndarray) -> np.ndarray:
    """Which of these replies come from a call of the second model."""
    return (replies >= 0) | (replies == NO_REPLY)


def first_classes(labels: np.ndarray) -> np.ndarray:
    """Each label's class. That of a set of parts is its lowest, or `UNKNOWN` if it is empty."""
    if labels.dtype != object:
        return labels
    each = (min((part.kind for part in parts_of(label)), default=UNKNOWN) for label in labels)
    return np.fromiter(each, np.int64)


class PerInput:
    """The base of data classes whose fields are all arrays with n inputs along their first axis."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Those of successive blocks of inputs, as one."""
        return cls(*map(np.concatenate, zip(*(vars(x).values() for x in parts), strict=True)))


@dataclass(frozen=True, eq=False)
class Observation:
    """n inputs. Every field has them along its first axis, and has been checked.

    A task whose labels are sets of parts has a subclass, which reads `outputs` in its own way. So
    code for all tasks asks the observation, and not its outputs, for a prediction.

    Attributes:
        ids: The data's own ids, or else the inputs' positions in it.
        labels: The true classes, if they are known. An input of no known class has `UNKNOWN`.
        vectors: The activations of those layers that a later step needs.
        previews: An object array of each input's preview, if one may be shown.
        views: The model's raw outputs for changed copies of each input, (n, views, columns).
        segments: An object array of each input's segment, which is empty for one that has none.
        replies: What a second model has said about each input, if there is one to ask.
        parts: Object arrays with a plain array for each input, such as the spans of its words.
        texts: The whole texts, where parts are spans of them. They are never stored.
    """

    table: NeighborTable
    outputs: Outputs
    ids: np.ndarray
    labels: np.ndarray | None = None
    vectors: Mapping[str, np.ndarray] = field(default_factory=dict)
    previews: np.ndarray | None = None
    views: np.ndarray | None = None
    segments: np.ndarray | None = None
    replies: np.ndarray | None = None
    texts: np.ndarray | None = None
    parts: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.outputs.kind == NO_MODEL and self.outputs.stand_in is None:
            stand_in = Outputs(neighbours.logits(self.table), "logits")
            object.__setattr__(self, "outputs", replace(self.outputs, stand_in=stand_in))

    @classmethod
    def of(
        cls,
        table: Any,
        outputs: Any,
        kind: str = "auto",
        labels: Any = None,
        classes: int = 0,
        parts: Mapping[str, np.ndarray] | None = None,
    ) -> Self:
        """Checks a table, outputs and labels against one another, and any number of `classes`.

        The outputs are as the model gave them, and are read in the classes of the table's run.
        """
        read = model_outputs.read(outputs, len(neighbours.checked(table)), kind)
        found = cls(table, read.in_classes(table._classes), np.arange(len(table)))
        read = found.outputs
        if classes not in (0, read.classes):
            raise ArgumentError(
                f"The detector was fitted on {classes} classes, but the outputs have "
                f"{read.classes}. Pass the outputs of the same model, or fit again."
            )
        if (largest := table.labels.max(initial=0)) >= read.classes:
            raise ArgumentError(
                f"The repository has the label {largest}, but the outputs have only {read.classes} "
                "classes. Pass the model's score for every class, and number the labels from 0."
            )
        if labels is None:
            return found
        return replace(found, labels=checked_indices(labels, len(table), read.classes))

    @property
    def truth(self) -> np.ndarray:
        """The labels, for a step that cannot do without them."""
        if self.labels is None:
            raise ArgumentError("Labels must be one class index per sample, not None.")
        return self.labels

    @property
    def segment_names(self) -> np.ndarray:
        """The segments, also where nobody has given any."""
        return np.full(len(self), "", object) if self.segments is None else self.segments

    @property
    def reply_codes(self) -> np.ndarray:
        """The replies, also where there is no second model."""
        return np.full(len(self), UNREACHED) if self.replies is None else self.replies

    @property
    def wrong(self) -> np.ndarray:
        """Which of the model's predictions are errors. Any answer to `UNKNOWN` is one."""
        return self.prediction != self.truth

    @property
    def prediction(self) -> np.ndarray:
        """The model's own labels."""
        return self.outputs.prediction

    @property
    def confidence(self) -> np.ndarray:
        """The model's own probability of each."""
        return self.outputs.confidence

    @property
    def marks(self) -> np.ndarray:
        """A few numbers from 0 to 1 by which the outputs tell inputs apart, (n, m)."""
        return self.confidence[:, None]

    @property
    def class_count(self) -> int:
        return self.outputs.classes

    @property
    def leading(self) -> np.ndarray:
        """The one class that the model finds likeliest for each input, which drift counts."""
        return self.outputs.prediction

    @property
    def plain(self) -> "Observation":
        """These inputs with one class each, which is all that their novelty is read from."""
        return self

    @property
    def blank(self) -> np.ndarray:
        """Marks the inputs in which there is nothing to label, and so nothing to search for."""
        return np.zeros(len(self), bool)

    @property
    def agreeing(self) -> np.ndarray:
        """Which neighbours have the input's label, (n, layers, k)."""
        return self.table.labels == self.truth[:, None, None]

    @property
    def outvoted(self) -> np.ndarray:
        """Whether a vote of the neighbours would be wrong, (n, layers)."""
        return neighbours.dominant_class(self.table) != self.truth[:, None]

    @property
    def known(self) -> Self:
        """Those inputs that are not labelled `UNKNOWN`."""
        if self.labels is None or (known := self.labels != UNKNOWN).all():
            return self
        return self[known]

    @property
    def evidence(self) -> neighbours.Evidence:
        """What `layerknn.search.geometry` measured, for a step that cannot do without it."""
        return neighbours.required_evidence(self.table)

    def without(self, classes: Sequence[int]) -> Self:
        """These inputs without some classes that the model lacks, whose labels become `UNKNOWN`."""
        if not classes:
            return self
        kept = np.delete(np.arange(self.outputs.classes), classes)
        places = np.full(self.outputs.classes, UNKNOWN)
        places[kept] = np.arange(len(kept))
        return replace(
            self,
            table=neighbours.relabelled(self.table, places),
            outputs=self.outputs.without(classes),
            labels=None if self.labels is None else renumbered(self.labels, places),
            replies=None if self.replies is None else renumbered(self.replies, places),
        )

    def answered_by(self, shares: np.ndarray) -> Self:
        """Without a model, the classes' `shares` become the outputs. A model's stay as they are."""
        if self.outputs.kind != NO_MODEL:
            return self
        stand_in = Outputs(shares, "probabilities")
        return replace(self, outputs=replace(self.outputs, stand_in=stand_in))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        optional = self.labels, self.previews, self.views, self.segments, self.replies
        labels, *others = (None if x is None else x[rows] for x in (*optional, self.texts))
        parts = {name: array[rows] for name, array in self.parts.items()}
        vectors = {layer: array[rows] for layer, array in self.vectors.items()}
        table, outputs = self.table[rows], self.outputs[rows]
        return type(self)(table, outputs, self.ids[rows], labels, vectors, *others, parts=parts)  # type: ignore[misc, arg-type]


@dataclass(frozen=True, eq=False)
class Unjudged:
    """An input that cannot be observed. `position` counts the observed ones too."""

    position: int
    id: Any
    problem: str
    preview: Any = b""


def concatenate(parts: Sequence[Observation]) -> Observation:
    """One observation from those of successive blocks of inputs."""
    if len(parts) == 1:
        return parts[0]
    replied = any(part.replies is not None for part in parts)
    shared = [name for name in parts[0].parts if all(name in part.parts for part in parts)]
    return type(parts[0])(
        neighbours.concatenate([part.table for part in parts]),
        model_outputs.concatenate([part.outputs for part in parts]),
        np.concatenate([part.ids for part in parts]),
        joined([part.labels for part in parts]),
        {x: np.concatenate([part.vectors[x] for part in parts]) for x in parts[0].vectors},
        joined([part.previews for part in parts]),
        joined([part.views for part in parts]),
        joined([part.segment_names for part in parts]),
        joined([part.reply_codes if replied else None for part in parts]),
        joined([part.texts for part in parts]),
        {name: np.concatenate([part.parts[name] for part in parts]) for name in shared},
    )


def joined(arrays: Sequence[Any]) -> Any:
    """Successive arrays as one, or None if they are."""
    return None if arrays[0] is None else np.concatenate(arrays)
