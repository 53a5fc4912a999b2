"""Makes a row and a lesson of every answer, and of the held-out data, in one commit."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from layerknn.core.errors import Either, warn
from layerknn.core.wording import counted
from layerknn.detector.detector import Detector
from layerknn.journal import latest
from layerknn.journal.journal import Journal
from layerknn.learning import heldout, undo
from layerknn.learning.cursor import KEY, Edit, LearnCursor, advance, unseen
from layerknn.learning.refit import GROWTH, Refit
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store import attachments

_RECENT = 1_000


@dataclass(frozen=True)
class LearnResult:
    """What `learn` did. `print` gives it in sentences.

    Attributes:
        changed: Whether the run has changed at all.
        stored, corrected, removed: Answers that became rows, were relabelled, and were taken out.
        held_out: The held-out samples that became rows. The first `learn` after a `fit` adds them.
        fitted_on: The labelled inputs that the detector was fitted on, or 0 if it was not.
        review_share: The share of the usual inputs that will need a person, under a budget.
    """

    changed: bool
    stored: int = 0
    corrected: int = 0
    removed: int = 0
    held_out: int = 0
    fitted_on: int = 0
    review_share: float | None = None

    def __str__(self) -> str:
        if not self.changed:
            return "The run is as it was. No answer is new."
        more = f" and {counted(self.held_out, 'held-out sample')}" * bool(self.held_out)
        lines = [f"Stored {counted(self.stored, 'reviewed input')}{more} beside the training data."]
        if self.corrected or self.removed:
            earlier = counted(self.corrected, "earlier one")
            lines.append(f"Relabelled {earlier} and removed {self.removed:,}.")
        if self.fitted_on:
            lines.append(f"Fitted the detector on {self.fitted_on:,} labelled inputs.")
        if self.review_share is not None:
            lines.append(
                f"About {self.review_share:.0%} of the usual inputs will need review. Spot checks "
                "hold the accepted answers to the budget, so keep recording and reviewing."
            )
        return "\n".join(lines)


def learn(repository: Repository, journal: Journal, search: SearchOptions) -> LearnResult:
    """Changes the rows and the detector in one commit, or not at all."""
    with repository._transaction() as change, ExitStack() as reading:
        repository._check_current()
        # It is read under the lock, since another process may just have calibrated.
        old = Detector.load(file) if (file := repository._detector_file) else None
        void = old is not None and old._is_void(repository._origin)
        if void:  # The commit names its journal, which has no lasting name without a file.
            journal.identity()
        reading.enter_context(journal.snapshot())
        journal.check_answers()
        _warn_of_unseen(repository, journal)
        identity, state = journal.identity(create=False), change.metadata.get(KEY, {})
        before = LearnCursor.of(repository, identity)
        edit, last = Edit.due(repository, journal, before)
        cursor = replace(before, change=last, action=before.checked(journal), with_checks=True)
        if not (edit or void):
            if last > journal.learnt():
                reading.close()
                journal.mark_learnt(last)
            return LearnResult(False)
        kept = heldout.load(repository)
        entries: dict[str, object] = {}
        added = kept.store(change, repository) if old else kept.ids[:0]
        edit.apply(change, repository, journal, cursor)
        result = LearnResult(True, len(edit.add), len(edit.relabel), len(edit.remove), len(added))
        if old:
            staged = Repository(change.staged())
            budget, measured = old._policy.budget, state.get("measured") or len(repository)
            stuck = void or (budget is not None and budget.threshold is None)
            # A second model's thresholds hold only for the trust that is put in it now.
            stuck |= old._scorer.reliability is not None
            if again := stuck or abs(len(staged) - measured) >= GROWTH * measured:
                measured = len(staged)
            plan = Refit(old, staged, journal, cursor, search)
            new, count = plan.carried_out(kept if again else None, len(edit))
            change.attach(attachments.DETECTOR, new.save)
            if budget := new._policy.budget:
                _warn_of_no_checks(journal)
                result = replace(result, review_share=budget.review_share)
            result = replace(result, fitted_on=count)
            entries |= {"detector": new._digest, "measured": measured}
        undo.prepare(change, repository, identity, edit, added)
        cursor.keep(change.metadata, identity)
        advance(change.metadata, **entries)
    repository._prepare()
    journal.mark_learnt(last)
    return result


def _warn_of_no_checks(journal: Journal) -> None:
    recent = latest.verdicts(journal, latest.position(journal)[1], _RECENT)
    if not recent["spot_rate"].any():
        warn(
            "The new thresholds are estimates, and no spot checks are being drawn to hold them to "
            "the budget. Record inputs with ",
            Either('spot_check="auto"', "--spot-check auto"),
            ", or calibrate on new labelled data.",
        )


def _warn_of_unseen(repository: Repository, journal: Journal) -> None:
    # Late labels come for inputs that nobody may have kept, so each is mentioned only once.
    told = journal.learnt()
    if left := [x for x in unseen(repository, journal) if x.late is None or x.late > told]:
        warn(
            f"{counted(len(left), 'reviewed input')} cannot be learnt from yet. The journal lacks "
            "this model's vectors of inputs that an earlier model recorded, that were labelled "
            "outside the queue, or that had to make room. Give them, with the same content or ids "
            "as then, to ",
            Either("learn(inputs)", "learn with --data"),
            ".",
        )
