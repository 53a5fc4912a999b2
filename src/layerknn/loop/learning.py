"""Stores reviewed inputs as rows, fits the detector again, and calibrates it on spot checks.

Once enough spot checks are answered, their outcome stands, good or bad. Otherwise a daily `learn`
would try until it was lucky, and then keep that detector.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from layerknn.backends.options import SearchOptions
from layerknn.detect.judge import Judge
from layerknn.errors import Error, warn
from layerknn.loop import database, undoing
from layerknn.loop import progress as progresses
from layerknn.loop.journal import Journal
from layerknn.loop.progress import Progress
from layerknn.loop.refitting import Refit, accepts_nothing
from layerknn.loop.storing import Edit
from layerknn.rows import StoredRows
from layerknn.run import DETECTOR_FILE, RunFolder


@dataclass(frozen=True)
class Lesson:
    """What `learn` did.

    Attributes:
        changed: Whether the run has changed at all.
        stored, corrected, removed: Rows that were added, relabelled, and taken out again.
        fitted_on: The labelled inputs that the detector was fitted on, or 0 if it was not.
        spot_checks: How many calibrate, including the `unanswered` that count as errors.
        held_out: How many held-out samples calibrate with them, since they are too few.
        missing: About how many more it takes to prove the guarantees by spot checks alone.
        review_share: The share of inputs that will need a person, under a budget.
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

    def sentences(self) -> list[str]:
        waiting = f"waits for about {self.missing:,} more spot checks."
        if not self.changed:
            idle = self.held_out or not self.missing
            return ["The run is as it was. " + ("No answer is new." if idle else f"It {waiting}")]
        said = [f"Stored {self.stored:,} reviewed inputs as rows."]
        if self.corrected or self.removed:
            said.append(f"Relabelled {self.corrected:,} earlier ones and removed {self.removed:,}.")
        if self.fitted_on:
            said.append(f"Fitted the detector on {self.fitted_on:,} labelled inputs.")
        if self.missing and not self.held_out:
            said.append(f"The guarantee {waiting}")
        elif self.review_share is not None:
            more = f" and {self.held_out:,} held-out samples" * bool(self.held_out)
            more += f", counting {self.unanswered:,} skipped ones as errors" * bool(self.unanswered)
            said.append(
                f"The budget is proven on {self.spot_checks:,} spot checks{more}. "
                f"About {self.review_share:.0%} of inputs will need review."
            )
        return said


class _Waits(Exception):
    """Abandons the transaction, since new rows would cost a standing guarantee."""


def learn(
    folder: RunFolder,
    journal: Journal,
    changed_at: int | None = None,
    search: SearchOptions | None = None,
) -> Lesson:
    """Changes the rows and the detector in one commit, or not at all. Warns if it has to wait.

    Args:
        folder: Freshly opened. Open it again afterwards.
        changed_at: The first record after a drift or a broken budget, if `status` shows one.
    """
    identity, plan, new = journal.identity(create=False), None, None
    try:
        with folder.rows.transaction(folder.classes) as change:
            folder.check_current(amending=True)
            old = Judge.load(file) if (file := folder.detector_file) else None
            before = Progress.of(folder, identity)
            edit, last = Edit.due(folder, journal, before)
            progress, standing = replace(before, change=last, action=before.checked(journal)), False
            if old:
                plan = Refit.planned(folder, journal, old, progress, changed_at)
                stands = changed_at is None and old.origin.revision == folder.rows.origin.revision
                progress, standing = plan.progress, stands and not accepts_nothing(old)
                if standing and plan.lacking and not plan.stand_ins:
                    raise _Waits
                if stands and last == before.change:
                    return _reported(Lesson(False), old, plan)
                if progress.outdated:
                    # Only spot checks show the new inputs that the detector accepts by mistake.
                    edit = edit.with_spot_checks(plan.window.usual, folder, journal, progress)
            elif not edit:
                return Lesson(False)
            lesson = Lesson(True, len(edit.add), len(edit.relabel), len(edit.remove))
            edit.apply(change, folder, journal, progress)
            if plan:
                new, fitted = plan.carried_out(StoredRows(change.staged()), search or {})
                if standing and plan.risky and new.missing and not plan.old.missing:
                    raise _Waits
                lesson = replace(lesson, fitted_on=fitted)
                change.attach(DETECTOR_FILE, new.save)
            undoing.prepare(change, folder, identity, edit, old)
            progress.keep(change.metadata, identity)
            progresses.advance(change.metadata, detector=new and new.digest)
    except _Waits:
        assert plan
        return _wait(plan, edit)
    folder.rows.prepare()
    # This only lets a full journal free some space, and the next `learn` says it again.
    with suppress(Error), journal.database.writing(durable=False) as connection:
        database.put(connection, "learnt", last)
    return _reported(lesson, new, plan) if new and plan else lesson


def warn_if_waiting(judge: Judge, plan: Refit) -> None:
    have = f"the {len(plan.window.calibrating):,} recent ones"
    if judge.missing:
        warn(
            f"The guarantee is waiting for about {judge.missing:,} more spot checks, after {have}.",
            _open_ones(plan),
            " Until then, nothing is accepted." if accepts_nothing(judge) else "",
            " Record and review more inputs, and learn again.",
            stacklevel=6,
        )
    elif plan.stand_ins:
        warn(
            f"A proof on today's inputs is waiting for about {plan.lacking:,} more spot checks, "
            f"after {have}.",
            _open_ones(plan),
            " Until then the guarantee rests on the held-out data too, and holds while inputs are "
            "like those.",
            stacklevel=6,
        )


def _wait(plan: Refit, edit: Edit) -> Lesson:
    have, missing = len(plan.window.calibrating), plan.lacking or _passed_over(plan)
    warn(
        "Nothing was learnt yet: new rows would void the present guarantee, and proving it again "
        f"takes answers to about {missing:,} more spot checks, after the {have:,} recent ones.",
        _open_ones(plan),
        f" The present detector stays, and {len(edit.add):,} reviewed inputs wait in the journal.",
        stacklevel=5,
    )
    return Lesson(False, spot_checks=have, unanswered=_passed_over(plan), missing=missing)


def _reported(lesson: Lesson, judge: Judge, plan: Refit) -> Lesson:
    warn_if_waiting(judge, plan)
    return replace(
        lesson,
        spot_checks=len(plan.window.calibrating),
        unanswered=_passed_over(plan),
        held_out=0 if judge.missing else plan.stand_ins,
        missing=judge.missing or (plan.lacking if plan.stand_ins else 0),
        review_share=judge.budget.review_share if judge.budget else None,
    )


def _passed_over(plan: Refit) -> int:
    return int(plan.window.calibrating.passed_over.sum())


def _open_ones(plan: Refit) -> str:
    skipped, waiting, said = _passed_over(plan), plan.window.waiting, ""
    if skipped:
        said += (
            f" Of those, {skipped:,} were skipped or left behind in the queue, and count as errors "
            "until they are answered."
        )
    return said + (f" Another {waiting:,} are in the queue." if waiting else "")
