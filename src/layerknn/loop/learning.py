"""Stores reviewed inputs as rows, fits the detector again, and calibrates it on spot checks.

Whether to go ahead is decided by counting the spot checks, never by trying them. Otherwise a daily
`learn` would try until it was lucky, and then keep that detector.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from layerknn.backends.options import SearchOptions
from layerknn.detect.judge import Judge
from layerknn.errors import Error, warn
from layerknn.loop import database, heldout, undoing
from layerknn.loop import progress as progresses
from layerknn.loop.examples import Examples, together
from layerknn.loop.journal import Journal
from layerknn.loop.progress import Progress
from layerknn.loop.storing import Edit
from layerknn.loop.window import Window
from layerknn.rows import StoredRows
from layerknn.run import DETECTOR_FILE, RunFolder

MOST_LEARNT = 4_000
# Without held-out data, fewer reviews than this would make a worse detector than the present one.
LEAST_TO_REFIT = 500
# So many random inputs since a drift can stand for the usual ones without the held-out data.
LEAST_USUAL = 100
LEAST_REFERENCE = 30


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
        progress, new = replace(before, change=last), None
        if old is None:
            if not edit:
                return Lesson(False)
            edit.apply(change, folder, journal, progress)
        else:
            own = progresses.made(folder, old)
            stands = changed_at is None and old.origin.revision == folder.rows.origin.revision
            progress = moved_on(progress, journal, old, own, changed_at)
            kept = heldout.load(folder)
            needed = old.needed(old.asked)
            window = Window.of(journal, progress, progress.drifted or not kept, needed)
            if stands and not own and not old.missing and len(window.calibrating) < needed:
                return _wait(window, needed, edit)
            if stands and last == before.change:
                return _reported(Lesson(False), old, window)
            edit.apply(change, folder, journal, progress)
            staged = StoredRows(change.staged())
            new, fitted = refitted(old, staged, journal, progress, window, kept, search or {})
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


def refitted(
    old: Judge,
    rows: StoredRows,
    journal: Journal,
    progress: Progress,
    window: Window,
    kept: Mapping[str, np.ndarray],
    search: SearchOptions,
) -> tuple[Judge, int]:
    """The detector for `rows`, and how many inputs it was fitted on."""
    examples = Examples.like(old, rows, journal, progress, search)
    held_out, usual = examples.held_out(kept), examples.spot_checks(window.usual)
    others = examples.learnt(MOST_LEARNT) + examples.spot_checks(window.earlier)
    if progress.drifted and sum(map(len, usual)) >= LEAST_USUAL:
        others += held_out
    else:
        usual += held_out
    seen, count = together(usual + others), sum(map(len, usual))
    if seen is None or not (held_out or (len(seen) >= LEAST_TO_REFIT and count >= LEAST_USUAL)):
        return recalibrated(old, old, examples, window), 0
    judge = Judge.fit(seen, old.method, usual=np.arange(len(seen)) < count)
    return recalibrated(judge, old, examples, window), len(seen)


def recalibrated(judge: Judge, old: Judge, examples: Examples, window: Window) -> Judge:
    """`judge` with the guarantees of `old`, as far as the spot checks prove them."""
    spots = together(examples.spot_checks(window.calibrating))
    if spots is None or not old.asked:
        approximate = bool(examples.search.get("approximate"))
        origin = replace(examples.rows.origin, approximate=approximate)
        # A reference of distances belongs to the rows that it was measured in.
        drift = judge.drift if judge.origin == origin else None
        judge = replace(judge, origin=origin, drift=drift).waiting(old.asked)
        if spots is None or len(spots) < LEAST_REFERENCE:
            return judge
        judge = replace(judge, ood=judge.ood.referred_to(spots))
        errors = judge.assess(spots).error_probability
        return replace(judge, drift=judge.drift_reference(spots, errors))
    passed_over = window.calibrating["number"][window.calibrating.passed_over]
    return judge.calibrated(spots, old.asked, unanswered=np.isin(spots.ids, passed_over))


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
        nothing = judge.budget and judge.budget.threshold is None
        warn(
            f"The guarantee is waiting for about {judge.missing:,} more spot checks, after the "
            f"{len(window.calibrating):,} recent ones.",
            _open_ones(window),
            " Until then, nothing is accepted." if nothing else "",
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
