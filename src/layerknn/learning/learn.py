"""Stores reviewed inputs as rows, fits the detector again, and calibrates it on spot checks.

Once enough spot checks are answered, their outcome stands, good or bad. Otherwise a daily `learn`
would try until it was lucky, and then keep that detector.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from layerknn.core.errors import Error, warn
from layerknn.core.wording import counted
from layerknn.detector.detector import Detector
from layerknn.journal import database
from layerknn.journal.journal import Journal
from layerknn.learning import cursor, undo
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.refit import Refit, accepts_nothing
from layerknn.learning.row_edits import Edit
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.status import build
from layerknn.store import attachments

RESTARTED = (
    "The inputs have drifted or the errors have risen, so only labels since then can prove the "
    "guarantee."
)


@dataclass(frozen=True)
class LearnResult:
    """What `learn` did.

    Attributes:
        changed: Whether the run has changed at all.
        stored, corrected, removed: Rows that were added, relabelled, and taken out again.
        fitted_on: The labelled inputs that the detector was fitted on, or 0 if it was not.
        spot_checks: How many calibrate, including the `unanswered` that count as errors.
        held_out: How many held-out samples calibrate with them, since they are too few.
        missing: About how many more it takes to prove the guarantees by spot checks alone.
        review_share: The share of inputs that will need a person, under a budget.
        restarted: Whether a drift or a rise of the errors has put the earlier labels out of date.
    """

    changed: bool
    stored: int = 0
    corrected: int = 0
    removed: int = 0
    fitted_on: int = 0
    spot_checks: int = 0
    unanswered: int = 0
    held_out: int = 0
    missing: int = 0
    review_share: float | None = None
    restarted: bool = False

    def sentences(self) -> list[str]:
        waiting = f"waits for {_more(self.missing)}."
        if not self.changed:
            idle = self.held_out or not self.missing
            return ["The run is as it was. " + ("No answer is new." if idle else f"It {waiting}")]
        said = [RESTARTED] if self.restarted and not self.missing else []  # Or the warning says it.
        said.append(f"Stored {counted(self.stored, 'reviewed input')} beside the training data.")
        if self.corrected or self.removed:
            earlier = counted(self.corrected, "earlier one")
            said.append(f"Relabelled {earlier} and removed {self.removed:,}.")
        if self.fitted_on:
            said.append(f"Fitted the detector on {self.fitted_on:,} labelled inputs.")
        if self.missing and not self.held_out:
            said.append(f"The guarantee {waiting}")
        elif self.review_share is not None:
            more = f" and {self.held_out:,} held-out samples" * bool(self.held_out)
            if self.unanswered:
                more += f", with {counted(self.unanswered, 'skipped one')} counted as wrong"
            said.append(
                f"The budget is proven on {counted(self.spot_checks, 'spot check')}{more}. "
                f"About {self.review_share:.0%} of inputs will need review."
            )
        return said


class _Waits(Exception):
    """Abandons the transaction, since new rows would cost a standing guarantee."""


def learn(folder: Repository, journal: Journal, search: SearchOptions | None = None) -> LearnResult:
    """Changes the rows and the detector in one commit, or not at all. Warns if it has to wait."""
    identity, plan, new = journal.identity(create=False), None, None
    try:
        with folder._transaction() as change:
            folder._check_current()
            old = Detector.load(file) if (file := folder._detector_file) else None
            before = LearnCursor.of(folder, identity)
            edit, last = Edit.due(folder, journal, before)
            progress, standing = replace(before, change=last, action=before.checked(journal)), False
            changed_at = build.changed_at(folder, old, journal) if old else None
            if old:
                plan = Refit.planned(folder, journal, old, progress, changed_at)
                stands = (
                    changed_at is None and old._scorer.origin.revision == folder._origin.revision
                )
                progress, standing = plan.progress, stands and not accepts_nothing(old)
                if standing and plan.lacking and not plan.stand_ins:
                    raise _Waits
                if stands and last == before.change:
                    return _reported(LearnResult(False), old, plan)
                if progress.outdated:
                    # Only spot checks show the new inputs that the detector accepts by mistake.
                    edit = edit.with_spot_checks(plan.window.usual, folder, journal, progress)
            elif not edit:
                return LearnResult(False)
            lesson = LearnResult(True, len(edit.add), len(edit.relabel), len(edit.remove))
            edit.apply(change, folder, journal, progress)
            if plan:
                new, fitted = plan.carried_out(Repository(change.staged()), search or {})
                if standing and plan.risky and new._policy.missing and not plan.old._policy.missing:
                    raise _Waits
                lesson = replace(lesson, fitted_on=fitted, restarted=changed_at is not None)
                change.attach(attachments.DETECTOR, new.save)
            undo.prepare(change, folder, identity, edit, old)
            progress.keep(change.metadata, identity)
            cursor.advance(change.metadata, detector=new and new._digest)
    except _Waits:
        assert plan
        return _wait(plan, edit)
    folder._prepare()
    # This only lets a full journal free some space, and the next `learn` says it again.
    with suppress(Error), journal.database.writing(durable=False) as connection:
        database.put(connection, "learnt", last)
    return _reported(lesson, new, plan) if new and plan else lesson


def warn_if_waiting(detector: Detector, plan: Refit, restarted: bool = False) -> None:
    have = len(plan.window.calibrating)
    if detector._policy.missing:
        warn(
            f"The guarantee is waiting for {_more(detector._policy.missing, have)}.",
            f" {RESTARTED}" * restarted,
            _open_ones(plan),
            " Until then, nothing is accepted, and at least half of the recorded inputs become "
            "spot checks."
            if accepts_nothing(detector)
            else "",
            " Record and review more inputs, and learn again.",
        )
    elif plan.stand_ins:
        warn(
            "The guarantee stands, but it still rests on the held-out data, and holds while inputs "
            f"are like those. Proving it by spot checks alone takes {_more(plan.lacking, have)}.",
            _open_ones(plan),
        )


def _wait(plan: Refit, edit: Edit) -> LearnResult:
    have, missing = len(plan.window.calibrating), plan.lacking or _passed_over(plan)
    warn(
        "Nothing was learnt yet: new rows would void the present guarantee, and proving it again "
        f"takes answers to {_more(missing, have)}.",
        _open_ones(plan),
        f" The present detector stays, and the journal keeps {counted(len(edit.add), 'answer')} "
        "for the next learn.",
    )
    return LearnResult(False, spot_checks=have, unanswered=_passed_over(plan), missing=missing)


def _reported(lesson: LearnResult, detector: Detector, plan: Refit) -> LearnResult:
    warn_if_waiting(detector, plan, lesson.restarted)
    return replace(
        lesson,
        spot_checks=len(plan.window.calibrating),
        unanswered=_passed_over(plan),
        held_out=0 if detector._policy.missing else plan.stand_ins,
        missing=detector._policy.missing or (plan.lacking if plan.stand_ins else 0),
        review_share=detector._policy.budget.review_share if detector._policy.budget else None,
    )


def _more(missing: int, have: int = 0) -> str:
    after = f", after the {counted(have, 'recent one')}" if have else ""
    return f"about {counted(missing, 'more spot check')}{after}"


def _passed_over(plan: Refit) -> int:
    return int(plan.window.calibrating.passed_over.sum())


def _open_ones(plan: Refit) -> str:
    skipped, waiting, said = _passed_over(plan), plan.window.waiting, ""
    if skipped:
        said += (
            f" Of those, {skipped:,} were skipped or left behind in the queue, and count as errors "
            "until they are answered."
        )
    return said + (f" The queue has {waiting:,} to answer." if waiting else "")
