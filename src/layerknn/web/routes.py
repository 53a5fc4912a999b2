"""What the browser can ask for. No route takes a path, and `guard` stands before all of them."""

import secrets
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from pydantic import BaseModel, Field, StringConstraints

from layerknn.core.errors import ArgumentError, Error
from layerknn.run import Run
from layerknn.web import app_content, pages, status_page
from layerknn.web.app_content import AppState

# A tab renews its leases every few seconds. Those of one that was closed soon go to others.
LEASE_SECONDS = 120
GROUP_SECONDS = 600
SIMILAR, GROUP, GROUP_RECORDS = 24, 48, 2_000
POLICY = (
    "default-src 'none'; script-src 'nonce-{}'; style-src 'unsafe-inline'; img-src data:; "
    "media-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]
Record = Annotated[int, Field(ge=0, lt=2**53)]


class Seat(BaseModel):
    """`holder` is a browser tab, and `reviewer` the person at it."""

    holder: Name
    reviewer: Name


class Wish(Seat):
    count: int = Field(ge=0, le=100)
    have: list[Record] = Field(max_length=100)


class Action(Seat):
    """An answer or a skip under a new `key`, or the undoing of the one that has `key`."""

    kind: Literal["answer", "skip", "undo"]
    key: Name
    records: list[Record] = Field(min_length=1, max_length=GROUP)
    label: int | None = None
    bulk: bool = False


class Gathering(Seat):
    """The items `like` one, or else those of `records` that are free."""

    like: Record | None = None
    records: list[Record] = Field([], max_length=GROUP_RECORDS)


class Groups(BaseModel):
    holder: Name
    groups: list[list[Record]]


class Corrections(BaseModel):
    changes: list[tuple[str, int, int]] = Field(min_length=1)
    confirmed: Literal[True]


def current(server: FastAPI) -> AppState:
    """The run as it is now. Its samples are surveyed again only when it has changed."""
    state, last = server.state.run._current(), server.state.last
    if last.state is not state:
        server.state.last = last = AppState(state)
    return last


def _checked_state(request: Request, x_layerknn_journal: Annotated[str, Header()] = "") -> AppState:
    app = current(request.app)
    if x_layerknn_journal != app.identity():
        raise HTTPException(409, "The app now serves another journal or other classes.")
    return app


def _auditor(request: Request) -> app_content.Auditor:
    return request.app.state.auditor


Current = Annotated[AppState, Depends(_checked_state)]
Auditing = Annotated[app_content.Auditor, Depends(_auditor)]
router = APIRouter()


def application(run: Run) -> FastAPI:
    server = FastAPI(openapi_url=None)
    server.state.run, server.state.last = run, AppState(run._current())
    server.state.auditor = app_content.Auditor()
    server.include_router(router)
    for kind in (Error, HTTPException, RequestValidationError):
        server.add_exception_handler(kind, _refused)
    return server


def warm_up(app: AppState) -> None:
    """Does what the first request would wait for: the templates, and the scale of the images."""
    pages.render("app.html", key=None, given=None, nonce="")
    for preview in app.gallery.stored(app.repository.ids[:1]):
        app.gallery.if_readable(preview)


def _refused(request: Request, error: Exception) -> Response:
    """The browser gives up on a status of 400, and tries anything else again."""
    if isinstance(error, HTTPException):
        return PlainTextResponse(error.detail, error.status_code)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return PlainTextResponse(f"The request's {first['loc'][-1]} is wrong: {first['msg']}.", 400)
    text = str(error).encode(errors="replace")
    return PlainTextResponse(text, 400 if isinstance(error, ArgumentError) else 503)


def _json(content: Any) -> Response:
    return Response(pages.as_json(content).encode(errors="replace"), media_type="application/json")


@router.get("/")
def page(request: Request) -> Response:
    """Only a ticket brings the key and the data along, since the cookie alone gets the page."""
    nonce = secrets.token_urlsafe()
    key = getattr(request.state, "key", None)
    html = pages.render("app.html", key=key, given=key and _run_data(request), nonce=nonce)
    return HTMLResponse(html, headers={"content-security-policy": POLICY.format(nonce)})


@router.get("/api/run")
def run_data(request: Request) -> Response:
    return _json(_run_data(request))


def _run_data(request: Request) -> dict[str, Any]:
    """The `data` of the page's scripts."""
    app = current(request.app)
    data = pages.vocabulary(app.classes) | {"run": app.repository.path.resolve().name}
    return data | dict.fromkeys(("identity", "repository"), app.identity())


@router.post("/api/next")
def next_items(wish: Wish, app: Current, auditor: Auditing) -> Response:
    """Leases items to a tab, and sends those that it does not have yet."""
    held = app.queue.take(wish.holder, wish.reviewer, wish.count, LEASE_SECONDS)
    new = app.queue.items(number for number in held if number not in wish.have)
    cards = [app_content.card(app, item, auditor.verdicts(app)) for item in new]
    return _json({"held": held, "items": cards, "counts": asdict(app.queue.counts(wish.reviewer))})


@router.post("/api/act")
def act(action: Action, app: Current) -> Response:
    """Answers only once the action is on disk. `late` names those who answered first."""
    queue = app.queue
    if action.kind == "undo":
        # The items of a group go back to everybody.
        queue.undo(action.key, *(("", 0) if action.bulk else (action.holder, LEASE_SECONDS)))
    elif action.kind == "skip":
        queue.skip(action.records[0], action.reviewer, action.key)
    elif action.label is None:
        raise ArgumentError("An answer needs a label.")
    else:
        label = app.checked_label(action.label)
        decision = queue.decide(action.records, label, action.reviewer, action.key, action.bulk)
        return _json({"answered": len(decision.answered), "late": list(decision.late.values())})
    return _json({})


@router.post("/api/unskip")
def unskip(seat: Seat, app: Current) -> Response:
    app.queue.unskip(seat.reviewer)
    return _json({})


@router.get("/api/layers")
def layers(record: Record, app: Current, auditor: Auditing) -> Response:
    if not (found := app.queue.items([record])):
        raise ArgumentError("This input is no longer in the journal.")
    return _json(app_content.trace(app, found[0], auditor.verdicts(app)))


@router.post("/api/gather")
def gather(wanted: Gathering, app: Current) -> Response:
    """Items to answer together, in place of the tab's last such group. None is a spot check."""
    queue, holder = app.queue, f"{wanted.holder} group"
    queue.release(holder)
    if wanted.like is None:
        numbers = queue.for_bulk(wanted.records, wanted.holder)
    else:
        numbers = [number for number, _ in queue.similar(wanted.like, SIMILAR, wanted.holder)]
    # Another tab may have taken some meanwhile. Those in this tab's hand stay there.
    first = numbers[:GROUP]
    ours = {*queue.hold(first, holder, GROUP_SECONDS), *queue.for_bulk(first, wanted.holder)}
    group = app_content.group(app, queue.items((x for x in first if x in ours), evidence=False))
    return _json(group | {"more": len(numbers) - len(first)})


@router.post("/api/open")
def still_open(wanted: Groups, app: Current) -> Response:
    """How many of each group's items this tab could answer together."""
    return _json([len(app.queue.for_bulk(x, wanted.holder)) for x in wanted.groups])


@router.get("/api/status")
def status(app: Current) -> Response:
    if app.state.detector is None:
        raise ArgumentError("This run has no detector yet. Run layerknn fit first.")
    found = app.state.status()
    content = status_page.content(found, app.state, app.gallery)
    for at, group in enumerate(content["groups"]):
        group["records"] = list(map(int, found.unfamiliar["records"].iloc[at]))[:GROUP_RECORDS]
    return _json(content)


@router.get("/api/audit")
def audit(app: Current, auditor: Auditing) -> Response:
    return _json(auditor.page(app))


@router.get("/api/guarantees")
def guarantees(app: Current) -> Response:
    return _json(app_content.guarantees(app))


@router.post("/api/relabel")
def relabel(corrections: Corrections, app: Current) -> Response:
    return _json({"changed": app_content.relabel(app, corrections.changes)})
