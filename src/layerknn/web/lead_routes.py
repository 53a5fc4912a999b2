"""What only a lead's browser can ask for: disputes, training labels, classes, `learn` and links."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, HTTPException
from fastapi.responses import Response
from pydantic import BaseModel, Field, StringConstraints

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.core.wording import loose
from layerknn.journal import answers, class_notes
from layerknn.web import app_content, labelling, links
from layerknn.web.app_content import AppState
from layerknn.web.routes import ONLY_A_LEAD, PAGE, named
from layerknn.web.service import Current, Serving, Visiting, as_response
from layerknn.web.steps import MOST_RECORDS, Label, Name, Parts, Record, Seat

Line = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


class Corrections(BaseModel):
    changes: list[tuple[str, int | Parts | str, int | Parts | str]] = Field(min_length=1)
    confirmed: Literal[True]


class Nominees(Seat):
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


router = APIRouter(dependencies=[Depends(_only_a_lead)])


@router.get("/api/disputes")
def disputes(app: Current) -> Response:
    return as_response(app_content.cases(app, answers.disputes(app.queue.journal, PAGE)))


@router.get("/api/audit")
def audit(app: Current, service: Serving) -> Response:
    return as_response(service.auditor.page(app))


@router.get("/api/guarantees")
def guarantees(app: Current) -> Response:
    return as_response(app_content.guarantees(app))


@router.post("/api/relabel")
def relabel(corrections: Corrections, app: Current) -> Response:
    return as_response({"changed": app_content.relabel(app, corrections.changes)})


@router.post("/api/learn")
def learn(_: Current, service: Serving) -> Response:
    """Starts it. The page learns of its end from the news."""
    service.start_learning()
    return as_response(service.learning())


@router.get("/api/labels")
def labels(app: Current) -> Response:
    return Response(labelling.labels_file(app.state), media_type="text/csv")


@router.post("/api/candidates")
def candidates(wanted: Nominees, app: Current, visitor: Visiting) -> Response:
    """Those of some items that could join a new class: the open ones, and those without a class."""
    queue, records = app.queue, wanted.records
    if wanted.proposal:
        proposals = class_notes.proposals(queue.journal)
        records = [
            x for y in proposals if loose(y.name) == loose(wanted.proposal) for x in y.numbers
        ]
    search = answers.Search(label=UNKNOWN, numbers=records)
    found = answers.search(queue.journal, search, named(wanted, visitor), 2 * MOST_RECORDS)
    fitting = {x.case.number for x in found if x.case.label == UNKNOWN and not x.case.disputed}
    fitting.update(queue.for_bulk(records, None))
    members = queue.items([x for x in records if x in fitting][:MOST_RECORDS], evidence=False)
    return as_response([app_content.plain(app, x) | {"open": x.label is None} for x in members])


@router.post("/api/classes/add")
def add_class(wanted: NewClass, app: Current, service: Serving) -> Response:
    """Gives the journal's `number` for the class, also if it exists, so it can be sent again."""
    if (label := _called(app, wanted.name)) is None:
        service.run.add_classes([wanted.name])
        app = service.current()
        label = app.classes.index(wanted.name)
    if wanted.guidance:
        class_notes.guide(app.queue.journal, label, wanted.guidance)
    return as_response({"number": app.numbers[label]})


@router.post("/api/classes/edit")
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


@router.post("/api/classes/merge")
def merge_classes(wanted: Merge, app: Current, service: Serving) -> Response:
    """The class that remains keeps its guidance, or takes the other's if it has none."""
    label, into = _class(app, wanted.label), _class(app, wanted.into)
    lines, number = class_notes.guidance(app.queue.journal), app.numbers[into]
    service.run.rename_classes({app.classes.spelling(label): app.classes.name(into)})
    merged = service.current()
    line = lines.get(into) or lines.get(label, "")
    class_notes.guide(merged.queue.journal, merged.label_of(number), line)
    return as_response({})


@router.get("/api/classes/rows")
def class_sizes(app: Current) -> Response:
    """How many training rows each class has."""
    return as_response(app.editor.class_sizes())


@router.post("/api/classes/decline")
def decline(proposal: ByName, app: Current) -> Response:
    class_notes.decline(app.queue.journal, proposal.name)
    return as_response({})


@router.get("/api/links")
def team(_: Current, service: Serving) -> Response:
    return as_response(
        [
            {"name": x.name, "role": x.role, "made": x.made.timestamp(), "revoked": bool(x.revoked)}
            for x in links.list_links(service.run)
        ]
    )


@router.post("/api/links/make")
def make_link(member: Member, app: Current) -> Response:
    return as_response({"token": links.new_token(app.queue.journal, member.name, member.lead)})


@router.post("/api/links/revoke")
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
