"""A model whose answers are already in the data, such as a hosted one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerknn.core import checks
from layerknn.core.errors import ArgumentError
from layerknn.core.tasks import MULTILABEL, SINGLE
from layerknn.data.batches import Batch
from layerknn.data.layout import ANSWER
from layerknn.models.calling import Caller, Independent, Layers
from layerknn.models.scores import numbers


class Answers(Caller):
    """Stands for a model whose answers are a column of a data frame or a key of each batch.

    Pass it to `Monitor` as the model. Training data may lack these columns.

    Args:
        column: Holds each sample's class, its scores, its labels or its entities. For several
            labels it may also be a list of columns, with the scores of each.
        scores: The column with each answer's probability, or one column for each class in the order
            of the classes. Of two classes, one column may also hold the probability of either
            class. If each column's name contains a class's name, they are matched by name, and
            their order does not matter.
    """

    framework = "column"
    learnt = "columns of scores"

    def __init__(
        self, column: str | Sequence[str], scores: str | Sequence[str] | None = None
    ) -> None:
        super().__init__(None)
        first = column if isinstance(column, list | tuple) else [column]
        self.answers = [*first, *([scores] if isinstance(scores, str) else scores or ())]
        self.tasks = (SINGLE, MULTILABEL) if self.answers[1:] else self.tasks
        if not first:
            raise ArgumentError("Answers needs the name of a column.")

    def __repr__(self) -> str:
        return f"Answers({self.answers[0]!r}, {list(self.answers[1:])})"

    def can_answer(self, batch: Batch) -> bool:
        return ANSWER + self.answers[0] in batch.originals

    def __call__(self, batch: Batch) -> tuple[Layers, Any]:
        answers, *scores = (self._column(batch, name) for name in self.answers)
        if len(scores) > 1:
            return {}, np.column_stack(list(map(numbers, scores)))
        if not scores:
            return {}, answers
        pairs = zip(np.asarray(answers, object), numbers(scores[0]), strict=True)
        return {}, [{"label": answer, "score": score} for answer, score in pairs]

    def independent(self, batch: Batch) -> Independent:
        answers, *scores = (self._column(batch, name) for name in self.answers)
        if not scores:
            return Independent({}, answers)
        return Independent({}, np.column_stack(list(map(numbers, scores))), answers)

    def stated(self, batch: Batch) -> Any:
        return self._column(batch, self.answers[0]) if len(self.answers) > 2 else None

    def fingerprint(self) -> str:
        """The answers cannot be probed. Only the number of their scores is known."""
        return f"{len(self.answers) - 1} scores"

    def _column(self, batch: Batch, name: str) -> Any:
        if (values := batch.originals.get(ANSWER + name)) is None:
            raise ArgumentError(
                f'The model\'s answers are expected in the column "{name}", which this data lacks. '
                "Pass a data frame or dictionaries that have it."
            )
        return values if isinstance(values, list) else checks.as_array(values, f'"{name}"')
