"""What the app's routes share: the run that is served, who asks, and the work in the background."""

import hashlib
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, TypeVar

import pandas as pd
from fastapi import Depends, Header, HTTPException, Request
from fastapi.responses import Response

from layerknn.journal import class_notes, latest
from layerknn.learning.pool.standing import Standing
from layerknn.repository import Repository
from layerknn.run import Run, RunState
from layerknn.web import app_content, cards, pages
from layerknn.web.app_content import AppState
from layerknn.web.cards import PageAudit
from layerknn.web.guard import Visitor

Result = TypeVar("Result")


class Service:
    """A run as one app serves it."""

    def __init__(self, run: Run, second_share: float) -> None:
        self.run, self.auditor = run, Auditor()
        self._last = AppState(run._current(), second_share)
        self._lock = threading.Lock()
        self._learning: Future[str] | None = None
        self._learnings = 0
        self._rounds = PoolRounds(self.start_learning)

    def current(self) -> AppState:
        """The run as it is now. Its samples are surveyed again only when it has changed."""
        state, last = self.run._current(), self._last
        if last.state is not state:
            self._last = last = AppState(state, last.queue.second_share)
        return last

    def start_learning(self) -> None:
        """Runs `learn` in the background, unless it is running."""
        with self._lock:
            if self._learning is None or self._learning.done():
                self._learnings += 1
                self._learning = in_background(lambda: str(self.run.learn().last_learn))

    def pool(self, app: AppState) -> dict[str, Any] | None:
        """How far the run's pool is, if it has one. Asking keeps its rounds going."""
        job = self._learning
        return self._rounds.news(app.state, job is not None and not job.done())

    def learning(self) -> dict[str, Any] | None:
        """The latest `learn` that was started here: its `number`, and its `result` once it ends."""
        with self._lock:
            if (job := self._learning) is None:
                return None
            result = None
            if job.done():
                result = (
                    f"Nothing was learnt. {job.exception()}" if job.exception() else job.result()
                )
            return {"number": self._learnings, "result": result}


class PoolRounds:
    """Follows the pool of a run, if it has one, and learns between its rounds."""

    def __init__(self, start_learning: Callable[[], None]) -> None:
        self._start_learning, self._lock = start_learning, threading.Lock()
        self._seen: Any = None
        self._learnt: Any = None
        self._news: dict[str, Any] | None = None
        self._due = False

    def news(self, state: RunState, learning: bool) -> dict[str, Any] | None:
        """The progress. Unless the app is `learning`, this starts that when a round is over."""
        with self._lock:
            answers, last = latest.position(state.journal)
            # The end of a `learn` may change nothing that the first three show.
            if (mark := (answers, last, state.stamps, learning)) != self._seen:
                standing = Standing.of(state.repository, state.journal)
                self._seen, self._due = mark, bool(standing and standing.due)
                progress = standing.progress if standing else None
                self._news = asdict(progress) | {"text": str(progress)} if progress else None
            # Where a round has brought nothing, only further answers can.
            if self._due and not learning and answers != self._learnt:
                self._learnt, self._seen = answers, None
                self._start_learning()
            return self._news


class Auditor:
    """Audits the newest rows in the background, once somebody asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._job: tuple[Repository, Future[PageAudit]] | None = None

    def page(self, app: AppState) -> dict[str, Any] | None:
        """What the audit's view shows, or None while it is being worked out."""
        repository = app.repository
        layers = list(map(cards.layer_label, repository.layers))
        if len(repository) < 2:
            return {"audit": None, "suspects": [], "rows": [], "layers": layers}
        with self._lock:
            if self._job is None or (self._job[0] is not repository and self._job[1].done()):
                work = partial(PageAudit, repository, repository.ids[:0], {})
                self._job = repository, in_background(work)
            audited, future = self._job
            if audited is not repository or not future.done():
                return None
            if future.exception():
                self._job = None
        audit = future.result()
        pool = app.editor.pool(audit.verdicts)
        suspects = app.editor.suspects(audit, pool)
        shown = app_content.shown_rows(app, pool)
        return {"audit": audit.counts, "suspects": suspects, "rows": shown, "layers": layers}

    def verdicts(self, app: AppState) -> pd.DataFrame | None:
        """The audit of these rows, if it is at hand."""
        job = self._job
        if job is None or job[0] is not app.repository or not job[1].done():
            return None
        return None if job[1].exception() else job[1].result().verdicts


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Starts `work` in a thread that, unlike an executor's, lets the server end."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # The request that asks for the result reports it.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def version(app: AppState, visitor: Visitor) -> str:
    """Differs whenever a page's `data` would: with the classes, their guidance and the visitor."""
    notes = class_notes.guidance_version(app.queue.journal)
    parts = json.dumps([app.titles, app.numbers, notes, visitor.name, visitor.lead])
    return hashlib.sha256(parts.encode()).hexdigest()[:20]


def as_response(content: Any) -> Response:
    return Response(pages.as_json(content).encode(errors="replace"), media_type="application/json")


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _visitor(request: Request) -> Visitor:
    return request.state.visitor


Serving = Annotated[Service, Depends(_service)]
Visiting = Annotated[Visitor, Depends(_visitor)]


def _checked_state(
    service: Serving,
    visitor: Visiting,
    x_layerknn_journal: Annotated[str, Header()] = "",
    x_layerknn_version: Annotated[str, Header()] = "",
) -> AppState:
    """A request states its page's version if its classes, or those of the reply, are indices."""
    app = service.current()
    if x_layerknn_journal != app.identity:
        raise HTTPException(409, "The app now serves another journal.")
    if x_layerknn_version and x_layerknn_version != version(app, visitor):
        raise HTTPException(412, "The classes have changed meanwhile. Close this, and try again.")
    return app


Current = Annotated[AppState, Depends(_checked_state)]
