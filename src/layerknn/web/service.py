"""What the app's routes share: the run that is served, who asks, and the work in the background."""

import hashlib
import json
import threading
from concurrent.futures import Future
from typing import Annotated, Any

from fastapi import Depends, Header, HTTPException, Request
from fastapi.responses import Response

from layerknn.journal import class_notes
from layerknn.run import Run
from layerknn.web import app_content, pages
from layerknn.web.app_content import AppState
from layerknn.web.guard import Visitor
from layerknn.web.labelling import Labelling


class Service:
    """A run as one app serves it."""

    def __init__(self, run: Run, second_share: float) -> None:
        self.run, self.auditor = run, app_content.Auditor()
        self._last = AppState(run._current(), second_share)
        self._lock = threading.Lock()
        self._learning: Future[str] | None = None
        self._learnings = 0
        self._labelling = Labelling(self.start_learning)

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
                self._learning = app_content.in_background(lambda: str(self.run.learn().last_learn))

    def pool(self, app: AppState) -> dict[str, Any] | None:
        """How far the run's pool is, if it has one. Asking keeps its rounds going."""
        job = self._learning
        return self._labelling.news(app.state, job is not None and not job.done())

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
