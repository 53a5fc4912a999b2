"""Where the labelling of a pool stands, by the answers as they are now, and its labels."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Either
from layerknn.core.wording import counted, percent
from layerknn.data.previews import Original
from layerknn.journal import items, pool
from layerknn.journal.journal import FILE, Journal
from layerknn.journal.pool import Stage
from layerknn.journal.schema import NO_LABEL
from layerknn.learning.pool import proof
from layerknn.learning.pool.inputs import PoolInputs
from layerknn.repository import Repository

if TYPE_CHECKING:
    import pandas as pd

# A round is over although this share of it, or so many items, have not had their turn.
_LATE_SHARE, _LATE_ITEMS = 0.15, 5
# A detector that is fitted on inputs which were chosen as hard is too gloomy about the others. So
# the draws begin as if it had foreseen so many errors, and this share of them had come true.
_PRIOR_ERRORS, _USUAL_RATIO = 6, 0.55


@dataclass(frozen=True)
class Progress:
    """How far the labelling of a pool has come. `print` gives it in sentences.

    Attributes:
        inputs, answered, waiting: Those in the pool, those that people have labelled, and those
            that they were asked about and have left open, skipped or disputed.
        left: How many more answers it will probably take, or None while that cannot be told.
        proven: Whether at most `max_risk` of all labels are wrong, at the `confidence_level`.
    """

    inputs: int
    answered: int
    waiting: int
    left: int | None
    proven: bool
    max_risk: float
    confidence_level: float

    def __str__(self) -> str:
        done = f"People have labelled {self.answered:,} of the {counted(self.inputs, 'input')}."
        if self.proven:
            return (
                f"The work is done. {done} With {percent(self.confidence_level)} confidence, at "
                f"most {percent(self.max_risk)} of all labels are wrong."
            )
        if self.left is None:
            return f"{done} The first round will tell how many more it takes."
        if not self.left:
            return f"{done} The next round will tell whether that is enough."
        if self.left == self.waiting:
            them = counted(self.waiting, "item")
            return f"{done} It now takes answers to the {them} in the queue or in dispute."
        return f"{done} It will probably take about {round(self.left, -1) or self.left:,} more."


@dataclass(frozen=True, eq=False)
class Standing:
    """A pool and one snapshot of its journal.

    Attributes:
        asked: Of the type `pool.QUESTION`.
        guesses: Of the type `pool.GUESS`, by position.
        named: How many classes the journal has met.
    """

    repository: Repository
    inputs: PoolInputs
    stage: Stage
    asked: np.ndarray
    guesses: np.ndarray
    named: int

    @classmethod
    def of(cls, repository: Repository, journal: Journal) -> Self | None:
        """None if the run has no pool, or the pool has its answers in another journal."""
        if (inputs := PoolInputs.of(repository.path)) is None:
            return None
        with journal.snapshot():
            stage = pool.stage(journal)
            if not stage.round and journal.path != repository.path / FILE:
                return None
            found = pool.questions(journal), pool.guesses(journal, inputs.size)
            return cls(repository, inputs, stage, *found, len(journal.names()))

    @classmethod
    def required(cls, repository: Repository, journal: Journal) -> Self:
        if (found := cls.of(repository, journal)) is None:
            raise ArgumentError(
                f"{repository.path} has no pool of inputs whose answers are in {journal.path}. ",
                Either("Monitor.from_unlabelled", "layerknn label"),
                " begins one, with the journal in the run's folder.",
            )
        return found

    @cached_property
    def rows(self) -> np.ndarray:
        """Those of the inputs that were `asked` about, or −1 for an erased one."""
        return self.inputs.rows_of(self.asked["position"])

    @cached_property
    def outdated(self) -> np.ndarray:
        """The questions whose answer was "none of these" before there were today's classes."""
        asked = self.asked
        earlier = (asked["label"] == UNKNOWN) & (asked["classes"] < self.named)
        # Whoever has proposed a class has said what the input is.
        return earlier & ~asked["proposed"] & (self.rows >= 0) & (not self.stage.closed)

    @cached_property
    def answered(self) -> np.ndarray:
        """Which questions have an answer that counts."""
        return (self.asked["label"] != NO_LABEL) & (self.rows >= 0) & ~self.outdated

    @property
    def waiting(self) -> int:
        return int((~self.answered & (self.rows >= 0)).sum())

    @cached_property
    def unasked(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.inputs)), self.rows)

    @property
    def budget(self) -> int:
        """How many labels may be wrong."""
        return math.floor(self.inputs.terms.max_risk * len(self.inputs) + 1e-9)

    @property
    def attempting(self) -> bool:
        """Whether the guesses are fixed. Other classes mean other true labels, and end that."""
        stage = self.stage
        same = (stage.named, stage.classes) == (self.named, self.repository._classes.count)
        return bool(stage.attempt) and (same or stage.closed)

    @cached_property
    def audit(self) -> proof.Audit:
        asked = self.asked
        wrong = self.answered & (asked["label"] != self.guesses["label"][asked["position"]])
        stakes = np.where(asked["attempt"] == self.stage.attempt, asked["stake"], 0)
        return proof.Audit(asked["chance"], stakes, wrong, ~self.answered, self.rows < 0)

    @cached_property
    def late(self) -> np.ndarray:
        """The questions of the last round that have not had their turn."""
        return (self.asked["round"] == self.stage.round) & ~self.asked["reached"]

    @cached_property
    def outlook(self) -> proof.Audit:
        """The `audit` to plan by, which supposes that the late ones will be answered."""
        audit, late = self.audit, self.late
        return replace(audit, stakes=np.where(late, 0, audit.stakes), missing=audit.missing & ~late)

    def corrected(self, doubts: np.ndarray) -> np.ndarray:
        """The doubts as the attempt's draws bear them out. One without an answer is an error."""
        audit = self.outlook
        drawn = (audit.stakes > 0) & self.attempting
        found = (audit.wrong | audit.missing)[drawn].sum() + _USUAL_RATIO * _PRIOR_ERRORS
        return (doubts * found / (self.asked["doubt"][drawn].sum() + _PRIOR_ERRORS)).clip(0, 1)

    def needed(self, attempt: int) -> float:
        return proof.needed(1 - self.inputs.terms.confidence_level, attempt)

    @cached_property
    def proven(self) -> bool:
        if not (guessed := len(self.inputs) - int(self.answered.sum())):
            return True
        if not self.attempting:
            return False
        return self.audit.bound(self.needed(self.stage.attempt), guessed) <= self.budget

    @property
    def due(self) -> bool:
        """Whether `learn` would go on to another round, or find the work done."""
        if self.proven:
            return not self.stage.closed
        last, late = (self.asked["round"] == self.stage.round).sum(), self.late.sum()
        few = bool(late <= min(max(_LATE_SHARE * last, _LATE_ITEMS), last / 2))
        return self.stage.closed or few

    @property
    def progress(self) -> Progress:
        terms, foreseen, waiting = self.inputs.terms, self.stage.foreseen, self.waiting
        left = 0 if self.proven else None if foreseen is None else foreseen + waiting
        counts = len(self.inputs), int(self.answered.sum()), waiting, left
        return Progress(*counts, self.proven, terms.max_risk, terms.confidence_level)

    def labels(self, spelt: bool = False) -> "pd.DataFrame":
        """What `Run.labels` gives. If `spelt`, each class is given as a file has to have it."""
        import pandas as pd

        guesses, classes = self.guesses[self.inputs.positions], self.repository._classes
        labels = guesses["label"].astype(np.int64)
        doubts = np.where(self.inputs.readable, self.corrected(guesses["doubt"].astype(float)), 1)
        by, given = np.full(len(labels), "layerknn", object), self.rows[self.answered]
        labels[given], doubts[given], by[given] = self.asked["label"][self.answered], 0, "person"
        index = pd.Index(self.inputs.store.ids, name="id")
        table = pd.DataFrame({"label": labels, "by": by, "error_probability": doubts}, index)
        if spelt:
            table["label"] = np.array(list(map(classes.spelling, labels.tolist())), object)
        else:
            table = items.for_people(items.Listing(table, table[[]], False), classes)
        if not self.proven:
            table = table.astype({"label": "Int64" if table["label"].dtype.kind == "i" else object})
            table = table.where(table["by"] == "person", axis=0)
        table.attrs["proven"] = self.proven
        return table

    def file(self, journal: Journal) -> "pd.DataFrame":
        """The labels beside their inputs. A cell without a label is empty."""
        import pandas as pd

        def columns(one: Original) -> dict[str, Any]:
            cells = json.dumps(one.cells) if one.cells else None
            return items._input(journal, one.is_file, one.source, cells, None)

        table = self.labels(spelt=True).reset_index()
        shown = [columns(x) for x, _ in self.inputs.originals(np.arange(len(table)))]
        whole = items.Listing(table, pd.DataFrame(shown, dtype=object), False).frame()
        whole = whole[[x for x in whole if x not in table or x == "id"] + list(table)[1:]]
        return whole.astype(object).where(whole.notna(), None)
