"""Keeps private data private: no request reaches the app before it has passed here.

A token is the app's own, which makes its holder a lead, or that of a personal link. A browser
trades it for two secrets, and needs both to get any data. One is a cookie, which no script can
read, but which the browser also shows to servers on this host's other ports. The other is the
page's key, which the browser stores for this origin alone, and which no other site can put into a
request. The key is handed over in two random halves: a ticket in the page's address, and a cookie
that the page's response deletes. So no address but the link is worth recording, and any server
behind a load balancer can join the halves.
"""

import hashlib
import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerknn.core.errors import ArgumentError, Error, Option
from layerknn.journal.journal import Journal
from layerknn.journal.links import LEAD
from layerknn.web.links import LONGEST_NAME, Credentials

TOKEN_HEADER = "x-layerknn-token"
MOST_BYTES = 2**20
COOKIE_SECONDS, TICKET_SECONDS = 365 * 24 * 3600, 60
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
_HALF = re.compile("[0-9a-f]{64}")
Refusal = tuple[int, str]


@dataclass(frozen=True)
class Visitor:
    """Who sends a request. Without a `name`, they say themselves who they are."""

    name: str | None
    lead: bool


@dataclass(frozen=True)
class Rules:
    """Who may reach the app, and under which host names.

    Attributes:
        names: The hosts that a request may name besides this machine's loopback.
        exposed: Whether it also answers to any IP address. Only a name can be made to point at it
            by a hostile site.
        name_header: The header in which a proxy names the person that it has signed in. It counts
            only beside the `token`, since anybody who reaches the port could send it.
        leads: Those of the proxy's people who are leads.
        cookie: Tells its cookie from another app's. By default the port does.
    """

    token: str
    names: frozenset[str] = frozenset()
    exposed: bool = False
    name_header: str | None = None
    leads: frozenset[str] = frozenset()
    cookie: str | None = None

    def visitor(
        self, offered: list[Credentials], headers: Headers, journal: Journal
    ) -> Visitor | Refusal:
        """Whom the first known one of these credentials stands for."""
        for credentials in offered:
            if credentials.match(Credentials.of(self.token)):
                return self._proxied(headers) if self.name_header else Visitor(None, True)
            if link := credentials.link(journal):
                if link.revoked:
                    return 401, "Your link to the app has been revoked. Ask a lead for a new one."
                return Visitor(link.name, link.role == LEAD)
        return 401, (
            "This browser lacks a token for the app, or has an old one. Open your personal link, "
            "or the whole address that `layerknn review` printed when it last started."
        )

    def refusal(self, scope: Scope) -> Refusal | None:
        """The status and the message for a request that must not pass, whoever sends it."""
        headers = Headers(scope=scope)
        if not self._is_ours(headers.get("host", "")):
            return (
                403,
                "The app does not answer to this host name. Start it with --allow-host NAME.",
            )
        if scope["method"] != "GET" and self._is_cross_site(headers):
            return 403, "The app takes no changes from other sites."
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or not re.fullmatch(r"[0-9]{1,20}", length):
            return 411, "A request must state its length."
        if int(length) > MOST_BYTES:
            return 413, f"A request may have at most {MOST_BYTES:,} bytes."
        return None

    def _proxied(self, headers: Headers) -> Visitor | Refusal:
        # A proxy that appends to the header, rather than setting it, lets a client name itself.
        given = headers.getlist(str(self.name_header))
        name = (
            given[0].encode("latin-1").decode(errors="replace").strip() if len(given) == 1 else ""
        )
        if not 0 < len(name) <= LONGEST_NAME:
            return 401, f"The proxy did not say in one header {self.name_header} who you are."
        return Visitor(name, name.casefold() in map(str.casefold, self.leads))

    def _is_ours(self, authority: str) -> bool:
        name = _name(authority)
        if name in LOCAL_NAMES or (name and name in self.names):
            return True
        try:
            return bool(ipaddress.ip_address(name)) and self.exposed
        except ValueError:
            return False

    def _is_cross_site(self, headers: Headers) -> bool:
        if headers.get("sec-fetch-site", "same-origin") != "same-origin":
            return True
        if "origin" not in headers:
            return False
        authority = headers["origin"].partition("://")[2]
        # A proxy may put its own target in the Host header.
        proxied = _name(authority) in self.names.difference(LOCAL_NAMES)
        return authority.lower() != headers["host"].lower() and not proxied


class Guard:
    """Applies `rules` before `app`, and keeps browsers from storing or passing on any answer."""

    def __init__(self, app: ASGIApp, rules: Rules, journal: Journal) -> None:
        self._app, self._rules, self._journal = app, rules, journal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(HEADERS)
                if (half := _half_name(request.query_params.get("ticket", ""))) in request.cookies:
                    headers.append("set-cookie", f"{half}=; Max-Age=0")
            await send(message)

        app = await run_in_threadpool(self._next, request := HTTPConnection(scope))
        await app(scope, receive, send_guarded)

    def _next(self, request: HTTPConnection) -> ASGIApp:
        """What answers the request. If that is the app, the request's state has its `visitor`."""
        if refusal := self._rules.refusal(request.scope):
            return PlainTextResponse(refusal[1], refusal[0])
        is_page = request.scope["path"].removeprefix(request.scope.get("root_path", "")) == "/"
        query = request.query_params if is_page else QueryParams()
        cookie, ticket = (
            request.cookies.get(self._cookie_name(request), ""),
            query.get("ticket", ""),
        )
        if "token" in query:
            offered = [Credentials.of(query["token"])]
        elif key := _joined(ticket, request.cookies.get(_half_name(ticket), "")):
            offered, request.state.key = [Credentials(cookie, key)], key
        else:
            given = request.headers.get(TOKEN_HEADER, "")
            # The page itself holds no data.
            offered = [Credentials(cookie, None if is_page else given), Credentials.of(given)]
        try:
            found = self._rules.visitor(offered, request.headers, self._journal)
        except Error:  # Its words name a path, and nobody is signed in yet.
            found = 503, "The app cannot read its journal at the moment."
        if not isinstance(found, Visitor):
            return PlainTextResponse(found[1], found[0])
        request.state.visitor = found
        return self._welcome(request, offered[0]) if "token" in query else self._app

    def _welcome(self, request: HTTPConnection, credentials: Credentials) -> Response:
        """Sets the cookie, and sends the browser on to the page, where it gets the key."""
        ticket = secrets.token_hex(32)
        response = RedirectResponse(f"./?ticket={ticket}", 303)
        for name, value, seconds in [
            (self._cookie_name(request), credentials.cookie, COOKIE_SECONDS),
            (_half_name(ticket), _joined(ticket, str(credentials.key)), TICKET_SECONDS),
        ]:
            response.set_cookie(
                name,
                value,
                max_age=seconds,
                # The browser then takes the page's own path, which only it knows behind a proxy.
                path=None,
                secure=request.scope["scheme"] == "https",
                httponly=True,
                # A strict one would be held back after a link from a chat or the opening file.
                samesite="lax",
            )
        return response

    def _cookie_name(self, request: HTTPConnection) -> str:
        """Ports share cookies, so two apps need two names, also behind tunnels or a proxy."""
        ports = re.findall(r":(\d+)$", request.headers["host"]) or request.scope["server"][1:]
        return f"layerknn-{self._rules.cookie or ports[0]}"


def checked_name(given: str) -> str:
    """The host name in what a user typed, which may be a whole address."""
    if name := _name(given.rpartition("://")[2].partition("/")[0]):
        return name
    raise ArgumentError(
        Option("allow_host", given), " is not one host's name, such as review.example.com."
    )


def _half_name(ticket: str) -> str:
    """That of the cookie that goes with a ticket. Two tabs may be signing in at once."""
    return f"layerknn-half-{hashlib.sha256(ticket.encode(errors='replace')).hexdigest()[:8]}"


def _joined(one: str, other: str) -> str:
    """Of the key and its two halves, any two give the third. It is empty if one is malformed."""
    whole = _HALF.fullmatch(one) and _HALF.fullmatch(other)
    return f"{int(one, 16) ^ int(other, 16):064x}" if whole else ""


def _name(authority: str) -> str:
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found[1] or found[2]) if found else ""
