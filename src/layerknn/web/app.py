"""The review app as an ASGI application, which any server can run or mount.

`router` has what any reviewer can ask for, and `lead_router` what only a lead can. No route takes a
path, and `guard` stands before all of them.
"""

import io
import secrets
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from pydantic import BaseModel, Field, StringConstraints

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError, Error
from layerknn.core.wording import loose
from layerknn.data.tables import writers
from layerknn.journal import answers, class_notes, latest
from layerknn.journal.items import Item
from layerknn.run import Run, no_detector
from layerknn.web import app_content, links, pages, status_page, steps
from layerknn.web.app_content import AppState
from layerknn.web.guard import Guard, Rules, Visitor
from layerknn.web.service import Current, Service, Serving, Visiting, as_response, version
from layerknn.web.steps import (
    LEASE_SECONDS,
    MOST_RECORDS,
    Label,
    Name,
    Parts,
    Record,
    ReviewStep,
    Seat,
)

GROUP_SECONDS = 600
SIMILAR, GROUP, PAGE = 24, 48, 30
ONLY_A_LEAD = "Only a lead can do that."
POLICY = (
    "default-src 'none'; script-src 'nonce-{}'; style-src 'unsafe-inline'; img-src data:; "
    "media-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
Moment = Annotated[float, Field(allow_inf_nan=False)]


class ItemQuery(Seat):
    count: int = Field(ge=0, le=100)
    have: list[Record] = Field(max_length=100)


class GroupQuery(Seat):
    """The items `like` one, or else those of `records` that are free."""

    like: Record | None = None
    records: list[Record] = Field([], max_length=MOST_RECORDS)


class Groups(BaseModel):
    holder: Name
    groups: list[list[Record]]


class HistoryQuery(Seat):
    """A search of the answers that were given `by` somebody, or by anybody."""

    text: str = Field("", max_length=200)
    label: Label | None = None
    by: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    after: tuple[Record, Record] | None = None
    records: list[Record] | None = Field(None, max_length=MOST_RECORDS)


class CardQuery(BaseModel):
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
def next_items(wanted: ItemQuery, app: Current, service: Serving, visitor: Visiting) -> Response:
    """Leases items to a tab, and sends those that it does not have yet."""
    queue, name, audit = app.queue, _reviewer(wanted, visitor), service.auditor.verdicts(app)
    held = queue.take(wanted.holder, name, wanted.count, LEASE_SECONDS, wanted.have[: wanted.count])
    new = queue.items(number for number in held if number not in wanted.have)
    counts = asdict(queue.counts(name))
    # Counted apart, they would tell a reviewer which items have an answer already.
    counts["open"] += queue.seconds_for(name)
    cards = [app_content.card(app, item, audit) for item in new]
    return as_response({"held": held, "items": cards, "counts": counts})


@router.post("/api/act")
def act(step: ReviewStep, app: Current, visitor: Visiting) -> Response:
    """Answers only once the step is on disk. `late` names those who answered an item first."""
    _reviewer(step, visitor)
    if step.kind == "ruling" and not visitor.lead:
        raise HTTPException(403, ONLY_A_LEAD)
    decision = steps.perform(app, step)
    return as_response({"answered": len(decision.answered), "late": [*decision.late.values()]})


@router.post("/api/unskip")
def unskip(seat: Seat, app: Current, visitor: Visiting) -> Response:
    app.queue.unskip(_reviewer(seat, visitor))
    return as_response({})


@router.post("/api/card")
def card(wanted: CardQuery, app: Current, service: Serving) -> Response:
    labels = list(map(app.editor.checked_class, wanted.labels))
    item, audit = _item(app, wanted.record), service.auditor.verdicts(app)
    return as_response(app_content.card(app, item, audit, labels))


@router.get("/api/layers")
def layers(record: Record, app: Current, service: Serving) -> Response:
    return as_response(app_content.trace(app, _item(app, record), service.auditor.verdicts(app)))


@router.post("/api/history")
def history(query: HistoryQuery, app: Current, visitor: Visiting) -> Response:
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
    found = answers.search(journal, wanted, _reviewer(query, visitor), count)
    after = found[-1].place if len(found) == count else None
    cases = app_content.cases(app, [x.case for x in found])
    return as_response({"cases": cases, "after": after, "reviewers": answers.reviewers(journal)})


@router.post("/api/gather")
def gather(wanted: GroupQuery, app: Current) -> Response:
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


def _reviewer(seat: Seat, visitor: Visitor) -> str:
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


Line = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class Corrections(BaseModel):
    changes: list[tuple[str, int | Parts | str, int | Parts | str]] = Field(min_length=1)
    confirmed: Literal[True]


class CandidateQuery(Seat):
    """The items of a group, or else of the proposal with this name."""

    records: list[Record] = Field([], max_length=MOST_RECORDS)
    proposal: Name | None = None


class ByName(BaseModel):
    name: Name


class NewClass(ByName):
    guidance: Line = ""


class ClassEdit(BaseModel):
    label: Label
    name: Annotated[Line, StringConstraints(min_length=1)]
    guidance: Line


class Merge(BaseModel):
    label: Label
    into: Label
    confirmed: Literal[True]


class Member(ByName):
    lead: bool


async def _only_a_lead(visitor: Visiting) -> None:
    if not visitor.lead:
        raise HTTPException(403, ONLY_A_LEAD)


lead_router = APIRouter(dependencies=[Depends(_only_a_lead)])


@lead_router.get("/api/disputes")
def disputes(app: Current) -> Response:
    return as_response(app_content.cases(app, answers.disputes(app.queue.journal, PAGE)))


@lead_router.get("/api/audit")
def audit(app: Current, service: Serving) -> Response:
    return as_response(service.auditor.page(app))


@lead_router.get("/api/guarantees")
def guarantees(app: Current) -> Response:
    return as_response(app_content.guarantees(app))


@lead_router.post("/api/relabel")
def relabel(corrections: Corrections, app: Current) -> Response:
    return as_response({"changed": app_content.relabel(app, corrections.changes)})


@lead_router.post("/api/learn")
def learn(_: Current, service: Serving) -> Response:
    """Starts it. The page learns of its end from the news."""
    service.start_learning()
    return as_response(service.learning())


@lead_router.get("/api/labels")
def labels(app: Current) -> Response:
    """What `write_labels` puts in a CSV file."""
    text = io.StringIO()
    writers.delimited([app.state.pool().file(app.state.journal)], text, ",")
    return Response(text.getvalue().encode("utf-8-sig"), media_type="text/csv")


@lead_router.post("/api/candidates")
def candidates(wanted: CandidateQuery, app: Current, visitor: Visiting) -> Response:
    """Those of some items that could join a new class: the open ones, and those without a class."""
    queue, records = app.queue, wanted.records
    if wanted.proposal:
        proposals = class_notes.proposals(queue.journal)
        records = [
            x for y in proposals if loose(y.name) == loose(wanted.proposal) for x in y.numbers
        ]
    search = answers.Search(label=UNKNOWN, numbers=records)
    found = answers.search(queue.journal, search, _reviewer(wanted, visitor), 2 * MOST_RECORDS)
    fitting = {x.case.number for x in found if x.case.label == UNKNOWN and not x.case.disputed}
    fitting.update(queue.for_bulk(records, None))
    members = queue.items([x for x in records if x in fitting][:MOST_RECORDS], evidence=False)
    return as_response([app_content.plain(app, x) | {"open": x.label is None} for x in members])


@lead_router.post("/api/classes/add")
def add_class(wanted: NewClass, app: Current, service: Serving) -> Response:
    """Gives the journal's `number` for the class, also if it exists, so it can be sent again."""
    if (label := _called(app, wanted.name)) is None:
        service.run.add_classes([wanted.name])
        app = service.current()
        label = app.classes.index(wanted.name)
    if wanted.guidance:
        class_notes.guide(app.queue.journal, label, wanted.guidance)
    return as_response({"number": app.numbers[label]})


@lead_router.post("/api/classes/edit")
def edit_class(wanted: ClassEdit, app: Current, service: Serving) -> Response:
    label = _class(app, wanted.label)
    if wanted.name != app.titles[label]:
        if _called(app, wanted.name) not in (None, label):
            raise ArgumentError(
                f'There is a class "{wanted.name}" already. To join them, merge them.'
            )
        service.run.rename_classes({app.classes.spelling(label): wanted.name})
    class_notes.guide(service.current().queue.journal, label, wanted.guidance)
    return as_response({})


@lead_router.post("/api/classes/merge")
def merge_classes(wanted: Merge, app: Current, service: Serving) -> Response:
    """The class that remains keeps its guidance, or takes the other's if it has none."""
    label, into = _class(app, wanted.label), _class(app, wanted.into)
    lines, number = class_notes.guidance(app.queue.journal), app.numbers[into]
    service.run.rename_classes({app.classes.spelling(label): app.classes.name(into)})
    merged = service.current()
    line = lines.get(into) or lines.get(label, "")
    class_notes.guide(merged.queue.journal, merged.label_of(number), line)
    return as_response({})


@lead_router.get("/api/classes/rows")
def class_sizes(app: Current) -> Response:
    """How many training rows each class has."""
    return as_response(app.editor.class_sizes())


@lead_router.post("/api/classes/decline")
def decline(proposal: ByName, app: Current) -> Response:
    class_notes.decline(app.queue.journal, proposal.name)
    return as_response({})


@lead_router.get("/api/links")
def team(_: Current, service: Serving) -> Response:
    return as_response(
        [
            {"name": x.name, "role": x.role, "made": x.made.timestamp(), "revoked": bool(x.revoked)}
            for x in links.list_links(service.run)
        ]
    )


@lead_router.post("/api/links/make")
def make_link(member: Member, app: Current) -> Response:
    return as_response({"token": links.new_token(app.queue.journal, member.name, member.lead)})


@lead_router.post("/api/links/revoke")
def revoke_link(member: ByName, _: Current, service: Serving) -> Response:
    links.revoke_link(service.run, member.name)
    return as_response({})


def _called(app: AppState, name: str) -> int | None:
    """The class of this name, or else of one that differs only in case and spacing."""
    alike = (label for label, title in enumerate(app.titles) if loose(title) == loose(name))
    return app.titles.index(name) if name in app.titles else next(alike, None)


def _class(app: AppState, label: int) -> int:
    if app.editor.checked_class(label) == UNKNOWN:
        raise ArgumentError('"None of these" is no class, so it cannot be changed.')
    return label


def application(run: Run, rules: Rules, second_share: float) -> Guard:
    """The routes behind their guard. A mount's path must end in a slash in the browser."""
    server = FastAPI(openapi_url=None)
    server.state.service = service = Service(run, second_share)
    server.include_router(router)
    server.include_router(lead_router)
    for kind in (Error, HTTPException, RequestValidationError):
        server.add_exception_handler(kind, _refused)
    _warm_up(service)
    return Guard(server, rules, run._state.journal)


def _warm_up(service: Service) -> None:
    """Does what the first request would wait for: the templates, and the scale of the images."""
    app = service.current()
    pages.render("app.html", key=None, given=None, nonce="")
    for preview in app.gallery.stored(app.repository.ids[:1]):
        app.gallery.if_readable(preview)


def _refused(request: Request, error: Exception) -> Response:
    """The browser sets a step aside on a status of 400 or 403, and tries anything else again."""
    if isinstance(error, HTTPException):
        return PlainTextResponse(error.detail, error.status_code)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return PlainTextResponse(f"The request's {first['loc'][-1]} is wrong: {first['msg']}.", 400)
    text = str(error).encode(errors="replace")
    return PlainTextResponse(text, 400 if isinstance(error, ArgumentError) else 503)
