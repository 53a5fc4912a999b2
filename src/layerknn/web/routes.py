"""What any reviewer can ask for. No route takes a path, and `guard` stands before all of them."""

import secrets
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse, Response
from pydantic import BaseModel, Field

from layerknn.core.errors import ArgumentError
from layerknn.journal import answers, class_notes, latest
from layerknn.journal.items import Item
from layerknn.run import no_detector
from layerknn.web import app_content, pages, status_page, steps
from layerknn.web.app_content import AppState
from layerknn.web.guard import Visitor
from layerknn.web.service import Current, Serving, Visiting, as_response, version
from layerknn.web.steps import LEASE_SECONDS, MOST_RECORDS, Label, Name, Record, ReviewStep, Seat

GROUP_SECONDS = 600
SIMILAR, GROUP, PAGE = 24, 48, 30
ONLY_A_LEAD = "Only a lead can do that."
POLICY = (
    "default-src 'none'; script-src 'nonce-{}'; style-src 'unsafe-inline'; img-src data:; "
    "media-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
Moment = Annotated[float, Field(allow_inf_nan=False)]


class Wish(Seat):
    count: int = Field(ge=0, le=100)
    have: list[Record] = Field(max_length=100)


class Gathering(Seat):
    """The items `like` one, or else those of `records` that are free."""

    like: Record | None = None
    records: list[Record] = Field([], max_length=MOST_RECORDS)


class Groups(BaseModel):
    holder: Name
    groups: list[list[Record]]


class Query(Seat):
    """A search of the answers that were given `by` somebody, or by anybody."""

    text: str = Field("", max_length=200)
    label: Label | None = None
    by: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    after: tuple[Record, Record] | None = None
    records: list[Record] | None = Field(None, max_length=MOST_RECORDS)


class Closeup(BaseModel):
    """An item, whose card is also to offer these classes."""

    record: Record
    labels: list[Label] = Field(max_length=9)


router = APIRouter()


@router.get("/")
def page(request: Request, service: Serving, visitor: Visiting) -> Response:
    """Only a ticket brings the key and the data along, since the cookie alone gets the page."""
    nonce, key = secrets.token_urlsafe(), getattr(request.state, "key", None)
    given = key and _run_data(service.current(), visitor)
    html = pages.render("app.html", key=key, given=given, nonce=nonce)
    return HTMLResponse(html, headers={"content-security-policy": POLICY.format(nonce)})


@router.get("/api/run")
def run_data(service: Serving, visitor: Visiting) -> Response:
    return as_response(_run_data(service.current(), visitor))


@router.get("/api/news")
def news(app: Current, service: Serving) -> Response:
    """What the page asks for every few seconds. `stamp` differs whenever the status may."""
    journal = app.queue.journal
    with journal.snapshot():
        proposals = [
            {"name": x.name, "count": len(x.numbers), "reviewers": x.reviewers}
            for x in class_notes.proposals(journal)
        ]
        found: dict[str, Any] = {"disputes": answers.disputed(journal), "proposals": proposals}
        stamp = str([app.state.stamps, latest.position(journal)])
    found["pool"] = service.pool(app)
    return as_response(found | {"stamp": stamp, "learning": service.learning()})


@router.post("/api/next")
def next_items(wish: Wish, app: Current, service: Serving, visitor: Visiting) -> Response:
    """Leases items to a tab, and sends those that it does not have yet."""
    queue, name, audit = app.queue, named(wish, visitor), service.auditor.verdicts(app)
    held = queue.take(wish.holder, name, wish.count, LEASE_SECONDS, wish.have[: wish.count])
    new = queue.items(number for number in held if number not in wish.have)
    counts = asdict(queue.counts(name))
    # Counted apart, they would tell a reviewer which items have an answer already.
    counts["open"] += queue.seconds_for(name)
    cards = [app_content.card(app, item, audit) for item in new]
    return as_response({"held": held, "items": cards, "counts": counts})


@router.post("/api/act")
def act(step: ReviewStep, app: Current, visitor: Visiting) -> Response:
    """Answers only once the step is on disk. `late` names those who answered an item first."""
    named(step, visitor)
    if step.kind == "ruling" and not visitor.lead:
        raise HTTPException(403, ONLY_A_LEAD)
    decision = steps.perform(app, step)
    return as_response({"answered": len(decision.answered), "late": [*decision.late.values()]})


@router.post("/api/unskip")
def unskip(seat: Seat, app: Current, visitor: Visiting) -> Response:
    app.queue.unskip(named(seat, visitor))
    return as_response({})


@router.post("/api/card")
def card(wanted: Closeup, app: Current, service: Serving) -> Response:
    labels = list(map(app.editor.checked_class, wanted.labels))
    item, audit = _item(app, wanted.record), service.auditor.verdicts(app)
    return as_response(app_content.card(app, item, audit, labels))


@router.get("/api/layers")
def layers(record: Record, app: Current, service: Serving) -> Response:
    return as_response(app_content.trace(app, _item(app, record), service.auditor.verdicts(app)))


@router.post("/api/history")
def history(query: Query, app: Current, visitor: Visiting) -> Response:
    """A page of answered items, the newest first, and the place `after` which the next begins."""
    journal, label = app.queue.journal, query.label
    wanted = answers.Search(
        query.text,
        label if label is None else app.editor.checked_class(label),
        query.by,
        query.since,
        query.until,
        query.after,
        query.records,
    )
    count = PAGE if query.records is None else 2 * MOST_RECORDS
    found = answers.search(journal, wanted, named(query, visitor), count)
    after = found[-1].place if len(found) == count else None
    cases = app_content.cases(app, [x.case for x in found])
    return as_response({"cases": cases, "after": after, "reviewers": answers.reviewers(journal)})


@router.post("/api/gather")
def gather(wanted: Gathering, app: Current) -> Response:
    """Items to answer together, in place of the tab's last such group. None is a spot check."""
    app.editor.task.refuse(steps.TOGETHER)
    queue, holder = app.queue, _group_of(wanted.holder)
    queue.release(holder)
    if wanted.like is None:
        numbers = queue.for_bulk(wanted.records, wanted.holder)
    else:
        numbers = [number for number, _ in queue.similar(wanted.like, SIMILAR, wanted.holder)]
    # Another tab may have taken some meanwhile. Those in this tab's hand stay there.
    first = numbers[:GROUP]
    ours = {*queue.hold(first, holder, GROUP_SECONDS), *queue.for_bulk(first, wanted.holder)}
    group = app_content.group(app, queue.items((x for x in first if x in ours), evidence=False))
    return as_response(group | {"more": len(numbers) - len(first)})


@router.post("/api/open")
def still_open(wanted: Groups, app: Current) -> Response:
    """How many of each group are `open` to be answered together, and `free` for this tab."""
    queue, holders, counts = app.queue, (wanted.holder, _group_of(wanted.holder)), []
    for group in wanted.groups:
        free = {x for holder in holders for x in queue.for_bulk(group, holder)}
        counts.append({"open": len(queue.for_bulk(group, None)), "free": len(free)})
    return as_response(counts)


@router.get("/api/status")
def status(app: Current) -> Response:
    if app.state.detector is None:
        raise ArgumentError(no_detector(app.state.repository.path))
    found = app.state.status()
    content = status_page.content(found, app.state, app.gallery)
    for at, group in enumerate(content["groups"]):
        group["records"] = list(map(int, found.unfamiliar["records"].iloc[at]))[:MOST_RECORDS]
    return as_response(content)


def named(seat: Seat, visitor: Visitor) -> str:
    """The seat's reviewer. Somebody with a name of their own works under no other.

    The page then finds out who has signed in, and keeps the steps of the person before.
    """
    if visitor.name not in (None, seat.reviewer):
        raise HTTPException(
            412, f"This browser is signed in as {visitor.name}, not {seat.reviewer}."
        )
    return seat.reviewer


def _run_data(app: AppState, visitor: Visitor) -> dict[str, Any]:
    """The `data` of the page's scripts."""
    # Read first, so that a change in between makes the page ask again.
    own = {"version": version(app, visitor), "name": visitor.name, "lead": visitor.lead}
    return {
        **pages.vocabulary(app.classes, app.editor.who),
        **own,
        **dict.fromkeys(("identity", "repository"), app.identity),
        "run": app.repository.path.resolve().name,
        "numbers": app.numbers,
        "indices": app.indices,
        "guidance": class_notes.guidance(app.queue.journal),
    }


def _item(app: AppState, record: int) -> Item:
    if not (found := app.queue.items([record])):
        raise ArgumentError("This input is no longer in the journal.")
    return found[0]


def _group_of(holder: str) -> str:
    """Who holds a tab's group, which is leased apart from its hand."""
    return f"{holder} group"
