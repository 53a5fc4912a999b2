"""Stores reviewed inputs as rows, fits the detector again, and calibrates it on spot checks.

Once enough spot checks are answered, their outcome stands, good or bad. Otherwise a daily `learn`
would try until it was lucky, and then keep that detector.
"""

from dataclasses import dataclass, replace

from layerknn.core.errors import Either, warn
from layerknn.core.wording import counted
from layerknn.detector.detector import Detector
from layerknn.journal.journal import Journal
from layerknn.learning import undo
from layerknn.learning.cursor import Edit, LearnCursor, advance, period_of, unseen
from layerknn.learning.refit import RESTARTED, Refit, more_spot_checks
from layerknn.learning.window import accepts_nothing, changed_at
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.status.history import History
from layerknn.store import attachments


@dataclass(frozen=True)
class LearnResult:
    """What `learn` did. `print` gives it in sentences.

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

    def __str__(self) -> str:
        return "\n".join(self._sentences())

    def _sentences(self) -> list[str]:
        waiting = f"waits for {more_spot_checks(self.missing)}."
        if not self.changed:
            idle = self.held_out or not self.missing
            return ["The run is as it was. " + ("No answer is new." if idle else f"It {waiting}")]
        # While spot checks are missing, the warning says it.
        sentences = [RESTARTED] if self.restarted and not self.missing else []
        sentences.append(
            f"Stored {counted(self.stored, 'reviewed input')} beside the training data."
        )
        if self.corrected or self.removed:
            earlier = counted(self.corrected, "earlier one")
            sentences.append(f"Relabelled {earlier} and removed {self.removed:,}.")
        if self.fitted_on:
            sentences.append(f"Fitted the detector on {self.fitted_on:,} labelled inputs.")
        if self.missing and not self.held_out:
            sentences.append(f"The guarantee {waiting}")
        elif self.review_share is not None:
            more = f" and {self.held_out:,} held-out samples" * bool(self.held_out)
            if self.unanswered:
                more += f", with {counted(self.unanswered, 'skipped one')} counted as wrong"
            sentences.append(
                f"The budget is proven on {counted(self.spot_checks, 'spot check')}{more}. "
                f"About {self.review_share:.0%} of inputs will need review."
            )
        return sentences


class _Waits(Exception):
    """Abandons the transaction, since new rows would cost a standing guarantee."""


def learn(
    repository: Repository, journal: Journal, search: SearchOptions | None = None
) -> LearnResult:
    """Changes the rows and the detector in one commit, or not at all. Warns if it has to wait."""
    plan, new, change_began = None, None, None
    try:
        with repository._transaction() as change, journal.snapshot():
            repository._check_current()
            journal.check_answers()
            _warn_of_unseen(repository, journal)
            identity = journal.identity(create=False)
            # It is read under the lock, since another process may just have calibrated.
            old = Detector.load(file) if (file := repository._detector_file) else None
            before = LearnCursor.of(repository, identity)
            edit, last = Edit.due(repository, journal, before)
            cursor, standing = replace(before, change=last, action=before.checked(journal)), False
            if old:
                period = period_of(repository, old, journal)
                change_began = changed_at(History(repository, old, journal, period))
                plan = Refit.planned(repository, journal, old, cursor, period, change_began)
                stands = change_began is None and not old._is_void(repository._origin)
                cursor, standing = plan.cursor, stands and not accepts_nothing(old)
                if standing and plan.lacking and not plan.stand_ins:
                    raise _Waits
                if stands and last == before.change:
                    return _reported(LearnResult(False), old, plan)
                if cursor.outdated:
                    # Only spot checks show the new inputs that the detector accepts by mistake.
                    edit = edit.with_spot_checks(plan.window.usual, repository, journal, cursor)
            elif not edit:
                return LearnResult(False)
            result = LearnResult(True, len(edit.add), len(edit.relabel), len(edit.remove))
            edit.apply(change, repository, journal, cursor)
            if plan:
                new, fitted = plan.carried_out(Repository(change.staged()), search or {})
                if standing and plan.risky and new._policy.missing and not plan.old._policy.missing:
                    raise _Waits
                result = replace(result, fitted_on=fitted, restarted=change_began is not None)
                change.attach(attachments.DETECTOR, new.save)
            undo.prepare(change, repository, identity, edit, old)
            cursor.keep(change.metadata, identity)
            advance(change.metadata, detector=new and new._digest)
    except _Waits:
        assert plan
        return _wait(plan, edit)
    repository._prepare()
    journal.mark_learnt(last)
    return _reported(result, new, plan) if new and plan else result


def _warn_of_unseen(repository: Repository, journal: Journal) -> None:
    if left := unseen(repository, journal):
        warn(
            f"{counted(len(left), 'reviewed input')} cannot be learnt from yet. The journal lacks "
            "this model's vectors of inputs that an earlier model recorded, that were answered in "
            "a report, or that had to make room. Give them, with the same content or ids as then, "
            "to ",
            Either("learn(inputs)", "learn with --data"),
            ".",
        )


def _wait(plan: Refit, edit: Edit) -> LearnResult:
    have, missing = len(plan.window.calibrating), plan.lacking or plan.passed_over
    warn(
        "Nothing was learnt yet: new rows would void the present guarantee, and proving it again "
        f"takes answers to {more_spot_checks(missing, have)}.",
        plan.open_ones(),
        f" The present detector stays, and the journal keeps {counted(len(edit.add), 'answer')} "
        "for the next learn.",
    )
    return LearnResult(False, spot_checks=have, unanswered=plan.passed_over, missing=missing)


def _reported(result: LearnResult, detector: Detector, plan: Refit) -> LearnResult:
    plan.warn_if_waiting(detector, result.restarted)
    return replace(
        result,
        spot_checks=len(plan.window.calibrating),
        unanswered=plan.passed_over,
        held_out=0 if detector._policy.missing else plan.stand_ins,
        missing=detector._policy.missing or (plan.lacking if plan.stand_ins else 0),
        review_share=detector._policy.budget.review_share if detector._policy.budget else None,
    )
