"""A reviewer's step as the page sends it, or as it saves it in a file if it cannot send it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StringConstraints, ValidationError

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Error
from layerknn.core.wording import counted
from layerknn.journal.queue import Decision
from layerknn.run import Run
from layerknn.web.app_content import AppState
from layerknn.web.links import LONGEST_NAME

# A tab renews its leases every few seconds. Those of one that was closed soon go to others.
LEASE_SECONDS = 120
MOST_RECORDS = 2_000
TOGETHER = "Answering several items together"

Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=LONGEST_NAME)
]
Record = Annotated[int, Field(ge=0, lt=2**53)]
Label = Annotated[int, Field(ge=UNKNOWN, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Parts = list[tuple[Whole, Whole, Whole]]


class Seat(BaseModel):
    """`holder` is a browser tab, and `reviewer` the person at it."""

    holder: Name
    reviewer: Name


class ReviewStep(Seat):
    """An action under a new `key`, or the undoing of the one that has `key`.

    An `answer` is to an item that was handed out, a `change` is made in sight of an item's answers,
    and only a lead makes a `ruling`. `label` has the journal's numbers for its classes, so that a
    step which waits while classes are renamed or merged still means the same.
    """

    kind: Literal["answer", "change", "ruling", "skip", "undo"]
    key: Name
    records: list[Record] = Field(min_length=1, max_length=MOST_RECORDS)
    label: Label | Parts | None = None
    bulk: bool = False
    proposal: Name | None = None


class _Unsent(BaseModel):
    journal: str
    layerknn_steps: list[ReviewStep]


@dataclass(frozen=True)
class Replayed:
    """What came of a file's steps: those that are `stored` now, and why the others are not."""

    stored: int
    refused: tuple[str, ...]

    def __str__(self) -> str:
        left = [f"  Left out {reason}" for reason in self.refused]
        return "\n".join([f"The journal has {counted(self.stored, 'step')} of this file.", *left])


def perform(app: AppState, step: ReviewStep) -> Decision:
    """Stores the step, unless the journal has it already."""
    queue, given = app.queue, (step.reviewer, step.key)
    if step.kind == "undo":
        if queue.author(step.key) not in (None, step.reviewer):
            raise ArgumentError("Only the reviewer who took a step can undo it.")
        # The items of a group go back to everybody.
        queue.undo(step.key, *(("", 0) if step.bulk else (step.holder, LEASE_SECONDS)))
        return Decision([], {})
    if step.kind == "skip":
        queue.skip(step.records[0], *given)
        return Decision([], {})
    if step.label is None:
        raise ArgumentError("An answer needs a label.")
    if step.bulk or len(step.records) > 1:
        app.editor.task.refuse(TOGETHER)
    label = app.editor.read(step.label, app.label_of)
    proposal = (step.proposal or "") if label == UNKNOWN else ""
    if step.kind == "answer":
        return queue.decide(step.records, label, *given, step.bulk, proposal)
    return queue.change(step.records, label, *given, step.kind == "ruling", proposal)


def replay(run: Run, path: Path) -> Replayed:
    """Stores the steps in a file from the page, each as if the page had sent it."""
    app = AppState(run._current())
    try:
        unsent = _Unsent.model_validate(json.loads(path.read_bytes()))
    except (ValueError, ValidationError) as error:
        raise Error(
            f"{path} is not as the review app saved it. Download it again, and leave it unchanged."
        ) from error
    if unsent.journal != app.identity:
        raise Error(
            f"{path} is from another journal than {app.queue.journal.path}, so nothing was stored. "
            "Give it to the run that the app was serving."
        )
    refused = []
    for step in unsent.layerknn_steps:
        try:
            if not perform(app, step).answered and step.label is not None:
                raise ArgumentError("The journal no longer has it.")
        except ArgumentError as error:
            refused.append(f"{step.reviewer}'s {step.kind} for record {step.records[0]}. {error}")
    return Replayed(len(unsent.layerknn_steps) - len(refused), tuple(refused))
