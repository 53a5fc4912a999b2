"""What a detector says about some predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from layerknn.core import checks, neighbours
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import ArgumentError
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import UNASKED, Observation, Unjudged, joined, were_asked
from layerknn.core.parts import column
from layerknn.core.tasks import task_of
from layerknn.detector.guarantees import (
    ANSWERS,
    Budget,
    Guarantees,
    Rating,
    miss_probability,
)
from layerknn.detector.proof import Coverage
from layerknn.detector.wholes import PART, PartedObservation, PartRating, any_missed

if TYPE_CHECKING:
    import pandas as pd

    from layerknn.repository import Repository

_COLUMNS = (
    "prediction",
    "confidence",
    "error_probability",
    "second_opinion",
    "ood_score",
    "ood_p_value",
    "accepted",
    "prediction_set",
    "answer",
    "records",
    "problem",
    "_replies",
    "_unaided",
)
# Only an assessment of labels with several parts has these.
_OF_PARTS = "_labels", "_doubt", "_likeliest", "_missed", "_parts", "_texts", "_words"
_LABELS = "prediction", "second_opinion", "answer"
MOST_KEPT = 128


class AnswerLabels(NamedTuple):
    """The labels of an assessment, as class indices or as sets of parts."""

    prediction: np.ndarray
    second_opinion: np.ndarray
    answer: np.ndarray


@dataclass(frozen=True, eq=False)
class Probabilities:
    """The shares of the `MOST_KEPT` likeliest classes, and the mean share of all others.

    So the memory does not grow with the number of classes.

    Attributes:
        kept: (n, m).
        columns: The class of each, (n, m), or None if all classes are kept.
        rest: The share of each other class, (n,).
    """

    classes: int
    kept: np.ndarray
    columns: np.ndarray | None
    rest: np.ndarray

    @classmethod
    def of(cls, shares: np.ndarray, prediction: np.ndarray) -> Self:
        """Keeps the likeliest classes, and always the model's `prediction`."""
        count, classes = shares.shape
        if classes <= MOST_KEPT:
            return cls(classes, shares, None, np.zeros(count))
        rows, merit = np.arange(count), shares.copy()
        merit[rows, prediction] = np.inf
        columns = np.argpartition(merit, -MOST_KEPT)[:, -MOST_KEPT:].astype(np.int32)
        merit[rows[:, None], columns] = 0
        rest = merit.sum(axis=1) / (classes - MOST_KEPT)
        return cls(classes, shares[rows[:, None], columns], columns, rest)

    def __getitem__(self, rows: Any) -> Self:
        columns = None if self.columns is None else self.columns[rows]
        return replace(self, kept=self.kept[rows], columns=columns, rest=self.rest[rows])

    def dense(self) -> np.ndarray:
        """Spells out every class, (n, classes)."""
        if self.columns is None:
            return self.kept
        shares = np.repeat(self.rest[:, None], self.classes, axis=1)
        np.put_along_axis(shares, self.columns, self.kept, axis=1)
        return shares

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Joins those of successive blocks of inputs."""
        names = "kept", "columns", "rest"
        return replace(parts[0], **{x: joined([getattr(part, x) for part in parts]) for x in names})


@dataclass(frozen=True, eq=False)
class Background:
    """What it takes to show an assessment, besides its own columns.

    Attributes:
        budgeted: Whether the detector has a budget, even one that is void.
        budget, coverage: The guarantees behind `accepted` and `prediction_set`.
        previews: An object array of the inputs' previews.
        output_kind: The detector's.
        repository: Has the training examples, if a monitor made the assessment.
        display: That monitor's display of an assessment in a notebook.
    """

    classes: Classes
    budgeted: bool
    budget: Budget | None
    coverage: Coverage | None
    previews: np.ndarray | None
    output_kind: str = "logits"
    repository: "Repository | None" = None
    display: Callable[["Assessment"], str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may not have the run folder, so a copy goes without it."""
        rules = self.budgeted, self.budget, self.coverage
        return type(self), (self.classes, *rules, self.previews, self.output_kind)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assessment:
    """The verdict on n predictions. `Detector.assess` and `Monitor.assess` return one.

    In a run without a model, the detector is the classifier: `prediction`, `second_opinion` and
    `answer` are all its likeliest class, and `confidence` is that class's probability.

    With several tags, those three are (n, classes) booleans. With entities, they have a list of
    `(start, end, type)` for each text. An answer is then wrong if any part of it is, `confidence`
    is a product over the tags or words, and `parts` tells which are doubtful.

    Attributes:
        ids: The inputs' own ids, or else their positions in the assessed data, (n,). A selection
            keeps them.
        prediction: The model's own class, (n,).
        confidence: The model's own probability of that class, (n,).
        error_probability: The calibrated probability that `prediction` is wrong, (n,) float64.
        second_opinion: The most likely class once the neighbours are weighed in, (n,).
        ood_score: Higher for inputs that are less like the training data, (n,).
        ood_p_value: (1 + held-out scores at least as high) / (their count + 1), (n,). It is not the
            probability that the input is unusual. A level of 0.01 needs 99 held-out inputs, and a
            steady rate of false alarms ten times as many. With few of them, that rate is a little
            too high.
        answer: The class that `accepted` vouches for, (n,). It is `prediction`, or
            `second_opinion` if the detector was calibrated with `answer="corrected"`.
        accepted: Whether `answer` is within the error budgets, (n,). All are false while no
            budget is in force.
        prediction_set: Which classes are in the conformal set, (n, classes). `None` without a valid
            `coverage`.
        table: The neighbours that are the evidence. For entities, it has the words' mean distances,
            and the neighbours of the word that is the likeliest to be in an entity. Drift and
            `ood_p_value` are read from those.
        records: The inputs' record numbers in the journal, (n,). `None` without `record=True`.
        problem: Why an input could not be judged, or else an empty text, (n,). Such an input is
            never accepted. Its classes are `UNKNOWN`, its error probability is 1, its set is full,
            its other figures are NaN, and its row of `table` holds no neighbours.
    """

    ids: np.ndarray
    prediction: np.ndarray
    confidence: np.ndarray
    error_probability: np.ndarray
    second_opinion: np.ndarray
    ood_score: np.ndarray
    ood_p_value: np.ndarray
    answer: np.ndarray
    accepted: np.ndarray
    prediction_set: np.ndarray | None
    table: NeighborTable
    records: np.ndarray | None = None
    problem: np.ndarray
    _background: Background
    _probabilities: Probabilities
    # With a second model: its replies, and the three columns of `_before_reply`.
    _replies: np.ndarray | None = None
    _unaided: np.ndarray | None = None
    # With several parts: the three columns of `_answers`, the answer's error probability,
    # `_leading`, `WholeAnswer.missed`, each input's `PART`s, and its text and `shown_words`.
    _labels: np.ndarray | None = None
    _doubt: np.ndarray | None = None
    _likeliest: np.ndarray | None = None
    _missed: np.ndarray | None = None
    _parts: np.ndarray | None = None
    _texts: np.ndarray | None = None
    _words: np.ndarray | None = None

    @property
    def asked(self) -> np.ndarray:
        """Whether the second model was asked about the input, (n,). A kept reply counts too."""
        return np.zeros(len(self), bool) if self._replies is None else were_asked(self._replies)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The detector's calibrated probability of each class, (n, classes).

        What a row lacks of 1 is the probability of `UNKNOWN`. With more than 128 classes, those
        beyond each input's likeliest 128 share their total evenly.

        With several tags, each has its own probability. With entities, each text has an array of
        its words' probabilities of O, and then of B and I for each type.
        """
        return self._probabilities.dense()

    @cached_property
    def answer_error_probability(self) -> np.ndarray:
        """The probability that `answer` is wrong, (n,)."""
        if self._doubt is not None:
            return self._doubt
        corrected = 1 - self._probabilities.kept.max(axis=1)
        return np.where(self.answer == self.prediction, self.error_probability, corrected)

    @property
    def needs_review(self) -> np.ndarray:
        """Whether a person should see the input, (n,). It does not reveal spot checks.

        While a budget is void, all do. Without any, those do that are more likely wrong than right.
        """
        return ~self.accepted if self._background.budgeted else self.answer_error_probability >= 0.5

    @cached_property
    def decision_change(self) -> np.ndarray:
        """Whether the neighbours' dominant class differs from the previous layer's, (n, layers)."""
        return neighbours.decision_change(self.table)

    @cached_property
    def layer_uncertainty(self) -> np.ndarray:
        """The entropy of the neighbours' classes in nats, (n, layers)."""
        return neighbours.layer_uncertainty(self.table)

    def __len__(self) -> int:
        """The number of inputs."""
        return len(self.prediction)

    def __getitem__(self, rows: Any) -> Self:
        """The assessment of some inputs. `rows` is a position, a slice, positions or a mask."""
        rows = checks.selection(rows, len(self))
        selected: dict[str, Any] = {name: array[rows] for name, array in self._columns().items()}
        if (previews := self._background.previews) is not None:
            selected["_background"] = replace(self._background, previews=previews[rows])
        selected["_probabilities"] = self._probabilities[rows]
        return replace(self, ids=self.ids[rows], table=self.table[rows], **selected)

    def parts(self) -> "pd.DataFrame":
        """One row for each tag of each input, or for each span that is answered or likely.

        It is indexed by the inputs' `id`. A span is listed if it is predicted, answered or at least
        about 5% likely, and so are at least three of each text. A span has its `start`, `end` and
        `text`. All parts have their class's name in `label`, and whether they are in the
        `prediction` and in the `answer`. `confidence` is the model's probability that the part is
        true, and `probability` is the detector's. `error_probability` is the chance that the answer
        is wrong to have this part, or to lack it. A run of single labels has no parts.
        """
        import pandas as pd

        if self._parts is None:
            raise ArgumentError("parts() is for several tags or entities. Use to_frame().")
        rows = np.concatenate([np.empty(0, PART), *self._parts])
        inputs = np.repeat(np.arange(len(self)), np.fromiter(map(len, self._parts), int))
        classes = self._background.classes
        columns = {"label": np.array([*map(classes.name, range(classes.count))])[rows["kind"]]}
        if self._texts is not None:
            spans = zip(self._texts[inputs], rows["start"], rows["end"], strict=True)
            columns |= {name: rows[name].astype(int) for name in ("start", "end")}
            columns["text"] = column(text[start:end] for text, start, end in spans)
        columns |= {name: rows[name] for name in ("prediction", "answer")}
        columns |= {name: rows[name].astype(float) for name in ("confidence", "probability")}
        columns["error_probability"] = abs(columns["answer"] - columns["probability"])
        return pd.DataFrame(columns, pd.Index(self.ids[inputs], name="id"))

    def to_frame(self) -> "pd.DataFrame":
        """One row per input, indexed by `ids`, with a column for each attribute that is not `None`.

        `prediction_set` holds lists of class indices, and `records` is the column `record`, as in
        the queue. `asked` is there if there is a second model. The paper's measures have a column
        per layer: `decision_change_LAYER` and `layer_uncertainty_LAYER`. Tags are lists of names.
        """
        import pandas as pd

        columns: dict[str, Any] = self._columns()
        for name in ("_unaided", *_OF_PARTS):
            columns.pop(name, None)
        if self.answer.ndim == 2:
            names = task_of(self._background.classes).to_json
            columns |= {x: column(map(names, y)) for x, y in self._answers._asdict().items()}
        if columns.pop("_replies", None) is not None:
            columns["asked"] = self.asked
        if self.records is not None:
            columns["record"] = columns.pop("records")
        if self.prediction_set is not None:
            sets = [np.flatnonzero(row).tolist() for row in self.prediction_set]
            columns["prediction_set"] = pd.Series(sets, dtype=object)
        for name in ("answer_error_probability", "needs_review"):
            columns[name] = getattr(self, name)
        for measure in ("decision_change", "layer_uncertainty"):
            for layer, values in zip(self.table.layers, getattr(self, measure).T, strict=True):
                columns[f"{measure}_{layer}"] = values
        return pd.DataFrame(columns).set_axis(pd.Index(self.ids))

    def __repr__(self) -> str:
        accepted = f", {self.accepted.sum()} accepted" if self._background.budgeted else ""
        errors = self.error_probability.sum()
        return f"Assessment({len(self)} inputs, {errors:.1f} errors expected{accepted})"

    def _repr_html_(self) -> str:
        if display := self._background.display:
            return display(self)
        return f"<p>{self!r}</p>{self.to_frame().to_html(max_rows=20)}"

    @property
    def _judged(self) -> Self:
        """Those inputs that have no problem."""
        return self[self.problem == ""] if any(self.problem) else self

    @property
    def _answers(self) -> AnswerLabels:
        if self._labels is None:
            return AnswerLabels(self.prediction, self.second_opinion, self.answer)
        return AnswerLabels(*self._labels.T)

    @property
    def _leading(self) -> np.ndarray:
        """The one class that the model finds likeliest for each input."""
        return self.prediction if self._likeliest is None else self._likeliest

    def _misses(self, classes: Sequence[int]) -> np.ndarray:
        """The chance that each answer misses one of the classes, or `NOTHING` where it cannot."""
        if self._missed is not None:
            return any_missed(self._missed[:, list(classes)])
        return miss_probability(self.probabilities, self.answer, classes)

    @property
    def _before_reply(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`_leading`, the error probability and the answer's, as they were before any reply."""
        if self._unaided is None:
            return self._leading, self.error_probability, self.answer_error_probability
        return self._unaided[:, 0].astype(int), self._unaided[:, 1], self._unaided[:, 2]

    def _columns(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self, name) for name in _COLUMNS + _OF_PARTS}
        return {name: array for name, array in arrays.items() if array is not None}


def answer_columns(block: Observation, rating: Rating, asked: Guarantees) -> dict[str, Any]:
    """Those fields of an assessment whose form depends on the task."""
    labels = block.prediction, rating.second_opinion
    if not isinstance(rating, PartRating):
        compact = Probabilities.of(rating.shares[:, :-1], block.prediction)
        named = AnswerLabels(*labels, labels[ANSWERS.index(asked.answer)].copy())
        return named._asdict() | {"_probabilities": compact}
    assert isinstance(block, PartedObservation)
    (answer, doubt), classes = rating.answered(asked), block.table._classes
    named = AnswerLabels(*labels, answer.labels)
    return {name: _public(x, classes) for name, x in named._asdict().items()} | {
        "_probabilities": Probabilities(classes.count, rating.shares, None, np.zeros(len(block))),
        "_labels": np.column_stack(named),
        "_doubt": doubt,
        "_likeliest": block.leading,
        "_missed": answer.missed,
        "_parts": rating.breakdown.parts(answer),
        "_texts": block.texts,
        "_words": block.shown_words,
    }


def _public(labels: np.ndarray, classes: Classes) -> np.ndarray:
    shown = task_of(classes).public(labels)
    return shown if isinstance(shown, np.ndarray) else column(shown)


def with_unjudged(result: Assessment, others: Sequence[Unjudged]) -> Assessment:
    """`result` with the inputs that could not be judged, each in its place."""
    if not others:
        return result
    # So many judged inputs come before each.
    places = [x.position - earlier for earlier, x in enumerate(others)]

    def filled(array: Any, value: Any) -> Any:
        return None if array is None else np.insert(array, places, value, axis=0)

    classes, unknown = result._background.classes, np.full(len(others), UNKNOWN)
    values: dict[str, Any] = {name: _public(unknown, classes) for name in _LABELS} | {
        **dict.fromkeys(("_labels", "_likeliest"), UNKNOWN),
        **dict.fromkeys(("_doubt", "_missed"), 1),
        "_parts": column(np.empty(0, PART) for _ in others),
        "_texts": "",
        "_words": None,
        "error_probability": 1,
        "accepted": False,
        "_replies": UNASKED,
        "_unaided": (UNKNOWN, 1, 1),
        "prediction_set": True,
        "problem": [x.problem for x in others],
    }
    columns = {name: filled(x, values.get(name, np.nan)) for name, x in result._columns().items()}
    own = np.array([x.id for x in others])
    ids = filled(
        result.ids.astype(np.result_type(result.ids, own)) if len(result) else own[:0], own
    )
    table, compact = result.table, result._probabilities
    nothing = "" if table.ids.dtype.kind == "U" else -1
    table = replace(
        table,
        ids=filled(table.ids, nothing),
        labels=filled(table.labels, UNKNOWN),
        distances=filled(table.distances, np.nan),
    )
    wordless = column(np.empty((0, 1 + 2 * classes.count)) for _ in others)
    kept = filled(compact.kept, wordless if compact.kept.dtype == object else 0)
    compact = replace(
        compact, kept=kept, columns=filled(compact.columns, 0), rest=filled(compact.rest, 0)
    )
    previews = filled(result._background.previews, np.fromiter((x.preview for x in others), object))
    background = replace(result._background, previews=previews)
    return replace(
        result, ids=ids, table=table, _background=background, _probabilities=compact, **columns
    )


def concatenate(parts: Sequence[Assessment]) -> Assessment:
    """One assessment from those of successive blocks of inputs."""
    if len(parts) == 1:
        return parts[0]
    columns = {
        name: joined([getattr(x, name) for x in parts]) for name in ("ids", *_COLUMNS, *_OF_PARTS)
    }
    previews = joined([part._background.previews for part in parts])
    background = replace(parts[0]._background, previews=previews)
    table = neighbours.concatenate([part.table for part in parts])
    compact = Probabilities.joined([part._probabilities for part in parts])
    return Assessment(**columns, table=table, _background=background, _probabilities=compact)
