"""The review app as an ASGI application, which any server can run or mount."""

from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response

from layerknn.core.errors import ArgumentError, Error
from layerknn.run import Run
from layerknn.web import lead_routes, pages, routes
from layerknn.web.guard import Guard, Rules
from layerknn.web.service import Service


def application(run: Run, rules: Rules, second_share: float) -> Guard:
    """The routes behind their guard. A mount's path must end in a slash in the browser."""
    server = FastAPI(openapi_url=None)
    server.state.service = service = Service(run, second_share)
    server.include_router(routes.router)
    server.include_router(lead_routes.router)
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
