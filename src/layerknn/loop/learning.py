"""Stores reviewed inputs as rows, fits the detector again, and calibrates it on spot checks.

Whether to go ahead is decided by counting the spot checks, never by trying them. Otherwise a daily
`learn` would try until it was lucky, and then keep that detector.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from layerknn.backends.options import SearchOptions
from layerknn.detect.judge import Judge
from layerknn.errors import Error, warn
from layerknn.loop import database, heldout, refitting, undoing
from layerknn.loop import progress as progresses
from layerknn.loop.examples import Examples
from layerknn.loop.journal import Journal
from layerknn.loop.progress import Progress
from layerknn.loop.storing import Edit
from layerknn.loop.window import Window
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
        missing: About how many more it takes to prove the guarantees.
        review_share: The share of inputs that will need a person, under a budget.
    """

    changed: bool
    stored: int = 0
    corrected: int = 0
    removed: int = 0
    fitted_on: int = 0
    spot_checks: int = 0
    unanswered: int = 0
    missing: int = 0
    review_share: float | None = None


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
    identity = journal.identity(create=False)
    with folder.rows.transaction(folder.classes) as change:
        folder.check_current(amending=True)
        old = Judge.load(file) if (file := folder.detector_file) else None
        before = Progress.of(folder, identity)
        edit, last = Edit.due(folder, journal, before)
        lesson = Lesson(True, len(edit.add), len(edit.relabel), len(edit.remove))
        progress, new = replace(before, change=last, action=before.checked(journal)), None
        if old is None:
            if not edit:
                return Lesson(False)
            edit.apply(change, folder, journal, progress)
        else:
            own = progresses.made(folder, old)
            stands = changed_at is None and old.origin.revision == folder.rows.origin.revision
            progress = moved_on(progress, journal, old, own, changed_at)
            kept = heldout.load(folder)
            needed = spot_checks_needed(old)
            window = Window.of(journal, progress, progress.drifted or not kept, needed)
            worth_keeping = stands and not own and not refitting.accepts_nothing(old)
            if worth_keeping and len(window.calibrating) < needed:
                return _wait(window, needed, edit)
            if stands and last == before.change:
                return _reported(Lesson(False), old, window)
            edit.apply(change, folder, journal, progress)
            staged = StoredRows(change.staged())
            examples = Examples.like(old, staged, journal, progress, search or {})
            new, fitted = refitting.refitted(old, examples, window, kept)
            lesson = replace(lesson, fitted_on=fitted)
            if len(window.calibrating):
                progress = replace(progress, start=int(window.calibrating["call"].min()))
            change.attach(DETECTOR_FILE, new.save)
        undoing.prepare(change, folder, identity, edit, old)
        progress.keep(change.metadata, identity)
        progresses.advance(change.metadata, detector=new and new.digest)
    folder.rows.prepare()
    # This only lets a full journal free some space, and the next `learn` says it again.
    with suppress(Error), journal.database.writing(durable=False) as connection:
        database.put(connection, "learnt", last)
    return lesson if new is None else _reported(lesson, new, window)


def moved_on(
    progress: Progress, journal: Journal, old: Judge, own: bool, changed_at: int | None
) -> Progress:
    """Leaves behind the spot checks from before a drift, or from before the user's own fit.

    That fit may have been the answer to a drift, which its detector would then not show.
    """
    if not own:
        progress = replace(progress, since=journal.first_record(old.digest), drifted=False)
    if changed_at is not None:
        progress = replace(progress, since=max(progress.since, changed_at), drifted=True)
    return progress


def spot_checks_needed(judge: Judge) -> int:
    """Twice what makes a proof likely, since failing costs a day's verdicts.

    It is never more than the samples that gave the present proof.
    """
    if not judge.asked:
        return 0
    likely = 2 * judge.needed(judge.asked)
    return min(likely, judge.calibrated_samples or likely)


def _wait(window: Window, needed: int, edit: Edit) -> Lesson:
    have = len(window.calibrating)
    warn(
        f"Nothing was learnt yet: new rows would void the present guarantee, and proving it again "
        f"takes about {needed - have:,} more spot checks than the {have:,} that there are.",
        _open_ones(window),
        f" The present detector stays, and {len(edit.add):,} reviewed inputs wait in the journal.",
        stacklevel=5,
    )
    return Lesson(False, spot_checks=have, unanswered=_passed_over(window), missing=needed - have)


def _reported(lesson: Lesson, judge: Judge, window: Window) -> Lesson:
    warn_if_waiting(judge, window)
    return replace(
        lesson,
        spot_checks=len(window.calibrating),
        unanswered=_passed_over(window),
        missing=judge.missing,
        review_share=judge.budget.review_share if judge.budget else None,
    )


def warn_if_waiting(judge: Judge, window: Window) -> None:
    if judge.missing:
        warn(
            f"The guarantee is waiting for about {judge.missing:,} more spot checks, after the "
            f"{len(window.calibrating):,} recent ones.",
            _open_ones(window),
            " Until then, nothing is accepted." if refitting.accepts_nothing(judge) else "",
            " Record and review more inputs, and learn again.",
            stacklevel=6,
        )


def _passed_over(window: Window) -> int:
    return int(window.calibrating.passed_over.sum())


def _open_ones(window: Window) -> str:
    skipped, said = _passed_over(window), ""
    if skipped:
        said += f" Of those, {skipped:,} were skipped, and count as errors until they are answered."
    return said + (f" Another {window.waiting:,} are in the queue." if window.waiting else "")
