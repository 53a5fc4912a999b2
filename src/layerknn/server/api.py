"""The routes for programs, behind their token."""

import asyncio
import hashlib
import hmac
import json
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

import anyio.to_thread
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerknn.core.errors import ArgumentError, Error, warn
from layerknn.core.tasks import task_of
from layerknn.journal import outcomes, recorder
from layerknn.journal.payloads import storable
from layerknn.journal.queue import Applied
from layerknn.run import Run, RunState
from layerknn.server import bodies
from layerknn.server.assessor import Assessor
from layerknn.server.background import Pulse
from layerknn.server.backlog import Batcher, Quota, unavailable, unless_stalled
from layerknn.server.inputs import Input
from layerknn.server.metrics import Metrics
from layerknn.server.watch import Watch

TOKEN_VARIABLE = "LAYERKNN_API_TOKEN"
_SEND_TOKEN = f'Send "Authorization: Bearer" with the token in {TOKEN_VARIABLE}.'
# A client that sends slowly would otherwise keep its place for ever.
BODY_SECONDS = 30.0
_OPEN = ("/healthz", "/readyz", "/docs", "/openapi.json")
_GUARDED = re.compile(r"/v1(?:/(assess|outcomes|status|records)\b|/|$)|/(metrics)$")
T = TypeVar("T")


class Gate:
    """Hands the API's requests to `api` if they have the token and room, and others to `app`."""

    def __init__(
        self, api: ASGIApp, app: ASGIApp, token: str, requests: Quota, metrics: Metrics
    ) -> None:
        self._api, self._app, self._requests, self._metrics = api, app, requests, metrics
        self._digest = hashlib.sha256(token.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (found := _GUARDED.match(scope["path"])):
            await (self._api if scope["path"] in _OPEN else self._app)(scope, receive, send)
            return
        route, began = found[1] or found[2] or "other", time.perf_counter()

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
            await send(message)

        try:
            if not self._admits(scope):
                raise HTTPException(401, _SEND_TOKEN, {"www-authenticate": "Bearer"})
            # Prometheus has to get through when the server is full.
            with self._requests.holding(route != "metrics"):
                await self._api(scope, receive, send_counted)
        except HTTPException as error:
            refusal = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await refusal(scope, receive, send_counted)

    def _admits(self, scope: Scope) -> bool:
        given = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, token = given.partition(b" ")
        # Digests have one length, so the time does not tell the token's either.
        same = hmac.compare_digest(hashlib.sha256(token.strip()).digest(), self._digest)
        return same and scheme.lower() == b"bearer"


@dataclass(frozen=True, eq=False)
class Routes:
    """The docstrings of the routes are their descriptions in the OpenAPI document."""

    run: Run
    assessor: Assessor
    batcher: Batcher
    watch: Watch
    pulse: Pulse
    figures: Metrics
    body_bytes: Quota

    def application(self) -> FastAPI:
        api = FastAPI(
            title="layerknn",
            version=version("layerknn"),
            description=_SEND_TOKEN,
            docs_url=None,
            redoc_url=None,
            generate_unique_id_function=lambda route: route.name,
        )
        posted, described = (400, 413, 422, 429, 503), bodies.described
        api.post("/v1/assess", **described(bodies.INPUTS, bodies.RESULTS, *posted))(self.assess)
        read = described(None, bodies.RECORD, 404, 422, 429, 503)
        api.get("/v1/records/{record}", **read)(self.record)
        stored = described(bodies.OUTCOMES, bodies.STORED, *posted)
        api.post("/v1/outcomes", **stored)(self.outcomes)
        api.get("/v1/status", **described(None, bodies.STATUS, 429, 503))(self.status)
        text: dict[str, Any] = {"response_class": PlainTextResponse}
        api.get("/metrics", **described(None, None), **text)(self.metrics)
        api.get("/healthz", **text)(self.healthz)
        api.get("/readyz", responses={503: {"description": "It is not."}}, **text)(self.readyz)
        for path, probe in ("/healthz", self.healthz), ("/readyz", self.readyz):
            api.head(path, include_in_schema=False, **text)(probe)  # Some balancers ask so.
        page = HTMLResponse(bodies.page(api.openapi()))
        api.add_route("/docs", lambda _: page, include_in_schema=False)
        schemes = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        api.openapi().setdefault("components", {}).update(schemes)
        return api

    async def assess(self, request: Request) -> Response:
        """Judges and records inputs. Each has a result in its place, with a verdict or an error."""
        async with self._entries(request, "inputs") as given:
            read = [self.assessor.read(one, position) for position, one in enumerate(given)]
            given.clear()  # Numbers in JSON take several times the memory of their arrays.
            inputs = [one for one in read if isinstance(one, Input)]
            judged = iter(await self.batcher(inputs) if inputs else ())
        found = [next(judged) if isinstance(one, Input) else one for one in read]
        self.figures.count(found)
        return _json({"results": found})

    async def record(self, record: int) -> Response:
        """The verdict on one input, and a person's answer once there is one."""

        def look_up(state: RunState) -> dict[str, Any]:
            found = recorder.by_number(state.journal, [record] if 0 < record < 2**63 else [])
            if not found:
                gone = "It was never made, was erased, or has made room for newer ones."
                raise HTTPException(404, f"There is no such record. {gone}")
            return bodies.whole(found[record], task_of(state.classes))

        return _json(await self._with_journal(look_up))

    async def outcomes(self, request: Request) -> Response:
        """Stores true labels that arrived by themselves, all or none, and closes their items."""
        async with self._entries(request, "outcomes") as given:

            def store(state: RunState) -> Applied:
                classes = state.repository._classes
                rows = [
                    bodies.outcome(one, position, classes) for position, one in enumerate(given)
                ]
                return outcomes.store(state.journal, rows, classes)

            applied = await self._with_journal(store)
        return _json({name: getattr(applied, name) for name in bodies.STORED["properties"]})

    async def status(self) -> Response:
        """What `layerknn status --json` prints. The header Age says how many seconds old it is."""
        if not await self.watch.reachable():
            raise unavailable()
        await self.watch.refresh()
        if (kept := self.watch.kept) is None:
            raise unavailable("The status is still being worked out.")
        return Response(
            kept.body, media_type="application/json", headers={"age": f"{kept.age:.0f}"}
        )

    async def metrics(self) -> Response:
        """The figures for Prometheus."""
        figures, watch = self.figures, self.watch
        if is_up := await watch.reachable():
            await watch.refresh()
        figures.kept = watch.kept
        figures.journal_up.set(is_up)
        figures.undelivered.set(watch.undelivered)
        return Response(generate_latest(figures.registry), media_type=CONTENT_TYPE_LATEST)

    async def healthz(self) -> str:
        """Whether the process answers. It needs no token."""
        return "ok"

    async def readyz(self) -> Response:
        """Whether the model is warm and the journal answers. It needs no token."""
        # A full journal counts as ready, since reviewers have to get through to make room.
        is_ready = await self.watch.reachable()
        return PlainTextResponse(*(("ok", 200) if is_ready else ("not ready", 503)))

    @asynccontextmanager
    async def _entries(self, request: Request, name: str) -> AsyncIterator[list[Any]]:
        """The list under `name` in the body. Its bytes count until the block ends."""
        bodies.check_size(int(request.headers.get("content-length", 0)))
        with self.body_bytes.holding(0) as more:
            yield bodies.entries(await self._body(request, more), name)

    async def _body(self, request: Request, more: Callable[[int], None]) -> bytearray:
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    bodies.check_size(len(body) + len(chunk))
                    more(len(chunk))
                    body += chunk
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The body did not come in {BODY_SECONDS:g} s.") from None
        return body

    async def _with_journal(self, work: Callable[[RunState], T]) -> T:
        def watched() -> T | HTTPException:
            try:
                with self.pulse.watching():
                    return work(self.run._current())
            except HTTPException as refusal:
                return refusal
            except ArgumentError as error:
                return HTTPException(422, storable(str(error)))
            except Error as error:
                warn("Requests are refused with status 503. ", error)
                return unavailable()

        if self.pulse.stalled:
            raise unavailable()
        task = asyncio.ensure_future(anyio.to_thread.run_sync(watched, abandon_on_cancel=True))
        if isinstance(found := await unless_stalled(task, self.pulse), HTTPException):
            raise found
        return found


def _json(content: Any) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), media_type="application/json")
