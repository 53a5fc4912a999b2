"""What a detector says about some predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerknn.core import checks, neighbours
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import UNASKED, Unjudged, joined, were_asked
from layerknn.detector.guarantees import Budget
from layerknn.detector.proof import Coverage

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
MOST_KEPT = 128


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

    Attributes:
        ids: The inputs' own ids, or else their positions in the assessed data, (n,).
        prediction: The model's own class, (n,).
        confidence: The model's own probability of that class, (n,).
        error_probability: The calibrated probability that `prediction` is wrong, (n,) float64.
        second_opinion: The most likely class once the neighbours are weighed in, (n,).
        ood_score: Higher for inputs that are less like the training data, (n,).
        ood_p_value: (1 + held-out scores at least as high) / (their count + 1), (n,).
        answer: The class that `accepted` vouches for, (n,). It is `prediction`, or
            `second_opinion` if the detector was calibrated with `answer="corrected"`.
        accepted: Whether `answer` is within the error budgets, (n,). All are false while no
            budget is in force.
        prediction_set: Which classes are in the conformal set, (n, classes). `None` until the
            detector is calibrated with `coverage`.
        table: The neighbours that are the evidence.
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

    @property
    def asked(self) -> np.ndarray:
        """Whether the second model was asked about the input, (n,). A kept reply counts too."""
        return np.zeros(len(self), bool) if self._replies is None else were_asked(self._replies)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The detector's calibrated probability of each class, (n, classes).

        What a row lacks of 1 is the probability of `UNKNOWN`. With more than 128 classes, those
        beyond each input's likeliest 128 share their total evenly.
        """
        return self._probabilities.dense()

    @cached_property
    def answer_error_probability(self) -> np.ndarray:
        """The probability that `answer` is wrong, (n,)."""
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
        return len(self.prediction)

    def __getitem__(self, rows: Any) -> Self:
        """The assessment of some inputs: a position, a slice, positions or a boolean mask."""
        rows = checks.selection(rows, len(self))
        selected: dict[str, Any] = {name: array[rows] for name, array in self._columns().items()}
        if (previews := self._background.previews) is not None:
            selected["_background"] = replace(self._background, previews=previews[rows])
        selected["_probabilities"] = self._probabilities[rows]
        return replace(self, ids=self.ids[rows], table=self.table[rows], **selected)

    def to_frame(self) -> "pd.DataFrame":
        """One row per input, indexed by `ids`, with a column for each attribute that is not `None`.

        `prediction_set` holds lists of class indices, and `records` is the column `record`, as in
        the queue. `asked` is there if there is a second model. The paper's measures have a column
        per layer: `decision_change_LAYER` and `layer_uncertainty_LAYER`.
        """
        import pandas as pd

        columns: dict[str, Any] = self._columns()
        columns.pop("_unaided", None)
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
        return self[self.problem == ""] if (self.problem != "").any() else self

    @property
    def _before_reply(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`prediction`, its error probability and the answer's, as they were before any reply."""
        if self._unaided is None:
            return self.prediction, self.error_probability, self.answer_error_probability
        return self._unaided[:, 0].astype(int), self._unaided[:, 1], self._unaided[:, 2]

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: array for name in _COLUMNS if (array := getattr(self, name)) is not None}


def with_unjudged(result: Assessment, others: Sequence[Unjudged]) -> Assessment:
    """`result` with the inputs that could not be judged, each in its place."""
    if not others:
        return result
    # So many judged inputs come before each.
    places = [x.position - earlier for earlier, x in enumerate(others)]

    def filled(array: Any, value: Any) -> Any:
        return None if array is None else np.insert(array, places, value, axis=0)

    values: dict[str, Any] = dict.fromkeys(("prediction", "second_opinion", "answer"), UNKNOWN) | {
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
    compact = replace(
        compact, **{x: filled(getattr(compact, x), 0) for x in ("kept", "columns", "rest")}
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
    columns = {name: joined([getattr(x, name) for x in parts]) for name in ("ids", *_COLUMNS)}
    previews = joined([part._background.previews for part in parts])
    background = replace(parts[0]._background, previews=previews)
    table = neighbours.concatenate([part.table for part in parts])
    compact = Probabilities.joined([part._probabilities for part in parts])
    return Assessment(**columns, table=table, _background=background, _probabilities=compact)
