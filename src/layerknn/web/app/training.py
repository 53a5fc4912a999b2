"""The label audit in the app, and the corrections that it leads to."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import pandas as pd

from layerknn.core.errors import ArgumentError, some
from layerknn.repository import Repository
from layerknn.web import cards, overview, story
from layerknn.web.app import items
from layerknn.web.app.workplace import View
from layerknn.web.audit import Audit


class Auditor:
    """Audits the newest rows in the background, once somebody asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job: tuple[View, Future[Audit]] | None = None

    def page(self, view: View) -> dict[str, Any] | None:
        """What the audit's view shows, or None while it is being worked out."""
        rows = view.folder
        layers = list(map(story.layer_label, rows._widths))
        if len(rows) < 2:
            return {"audit": None, "suspects": [], "rows": [], "layers": layers}
        with self._lock:
            if self._job is None or (self._job[0] is not view and self._job[1].done()):
                self._job = view, Future()
                threading.Thread(target=_audit, args=self._job, daemon=True).start()
            audited, future = self._job
            if audited is not view or not future.done():
                return None
            if future.exception():
                self._job = None
        audit = future.result()
        pool = cards.Pool(audit.verdicts)
        suspects = audit.suspects(pool)
        shown = items.shown_rows(view, pool)
        return {"audit": audit.counts, "suspects": suspects, "rows": shown, "layers": layers}

    def verdicts(self, view: View) -> pd.DataFrame | None:
        """The audit of these rows, if it is at hand."""
        job = self._job
        if job is None or job[0] is not view or not job[1].done() or job[1].exception():
            return None
        return job[1].result().verdicts


def _audit(view: View, future: Future[Audit]) -> None:
    try:
        future.set_result(Audit(view.folder, view.folder.ids[:0], {}))
    except Exception as error:  # The request that asks for the result reports it.
        future.set_exception(error)


def guarantees(view: View) -> list[str]:
    """The promises that a change of training labels would void, in words."""
    detector = view.detector()
    if detector is None or detector._scorer.origin.revision != view.folder._origin.revision:
        return []
    found = overview.promises(detector._policy.budget, view.classes)
    if detector._policy.coverage:
        share = f"{100 * detector._policy.coverage.coverage:g}%"
        found.append(f"prediction sets hold the true class {share} of the time")
    return found


def relabel(view: View, changes: Sequence[tuple[str, int, int]]) -> int:
    """Applies (id, old label, new label) to the repository, all or none. Returns how many changed.

    One that has been applied already is passed over, so the request can be sent again.
    """
    # A folder of its own, since other threads are reading the view's.
    repository = Repository.open(view.folder.path)
    names = [name for name, _, _ in changes]
    try:
        ids = list(map(int, names)) if repository.ids.dtype.kind in "iu" else names
    except ValueError as error:
        raise ArgumentError(f"These are not all ids of training rows: {some(names)}.") from error
    now = repository.labels[repository._positions(ids)].tolist()
    wanted, outdated = {}, []
    for key, current, (name, was, label) in zip(ids, now, changes, strict=True):
        if current != view.checked_label(label):
            wanted[key] = label
            outdated += [name] * (current != was)
    if outdated:
        raise ArgumentError(
            f"Somebody else has changed the label of {some(outdated)}, so nothing was applied. "
            "Drop those corrections, and try again."
        )
    if wanted:
        repository.relabel(list(wanted), list(wanted.values()))
    return len(wanted)
