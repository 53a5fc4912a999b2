"""Keeps private data private: no request reaches the app before it has passed here.

A browser trades the token in the printed address for two secrets, and needs both to get any data.
One is a cookie, which no script can read, but which the browser also shows to servers on this
host's other ports. The other is the page's key, which the browser stores for this origin alone, and
which no other site can put into a request. The key is handed over for a ticket that works once, so
that no address but the printed one is worth recording.
"""

import hmac
import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerknn.core.errors import ArgumentError, Option

TOKEN_HEADER = "x-layerknn-token"
MOST_BYTES = 2**20
COOKIE_SECONDS = 365 * 24 * 3600
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")


@dataclass(frozen=True)
class Rules:
    """`names` are the hosts that a request may name besides this machine's loopback.

    A server that is `exposed` also answers to any IP address. Only a name can be made to point at
    it by a hostile site.
    """

    token: str
    names: frozenset[str] = frozenset()
    exposed: bool = False

    def secret(self, purpose: str) -> str:
        """The `cookie` or the `key`. Neither gives away the token, and both last as long as it."""
        return hmac.new(self.token.encode(), purpose.encode(), "sha256").hexdigest()

    def refusal(self, scope: Scope, has_ticket: bool = False) -> tuple[int, str] | None:
        """The status and the message for a request that must not pass."""
        request = HTTPConnection(scope)
        headers = request.headers
        if not self._is_ours(headers.get("host", "")):
            return (
                403,
                "The app does not answer to this host name. Start it with --allow-host NAME.",
            )
        if not (has_ticket or self._is_admitted(request)):
            return 401, (
                "This browser lacks the app's token, or has an old one. Open the whole address "
                "that `layerknn review` printed when it last started."
            )
        if scope["method"] != "GET" and self._is_cross_site(headers):
            return 403, "The app takes no changes from other sites."
        length = headers.get("content-length", "0")
        if "transfer-encoding" in headers or not re.fullmatch(r"[0-9]{1,20}", length):
            return 411, "A request must state its length."
        if int(length) > MOST_BYTES:
            return 413, f"A request may have at most {MOST_BYTES:,} bytes."
        return None

    def _is_admitted(self, request: HTTPConnection) -> bool:
        if _signs_in(request):
            return _same(request.query_params["token"], self.token)
        given = request.headers.get(TOKEN_HEADER, "")
        has_cookie = _same(request.cookies.get(_cookie_name(request), ""), self.secret("cookie"))
        # The page itself holds no data.
        has_key = request.scope["path"] == "/" or _same(given, self.secret("key"))
        return (has_cookie and has_key) or _same(given, self.token)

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

    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self._app, self._rules = app, rules
        self._tickets: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app, request = self._app, HTTPConnection(scope)
        ticket = request.query_params.get("ticket", "") if scope["path"] == "/" else ""
        if refusal := self._rules.refusal(scope, ticket in self._tickets):
            app = PlainTextResponse(refusal[1], refusal[0])
        elif _signs_in(request):
            app = self._welcome(request)
        elif ticket in self._tickets:
            self._tickets.remove(ticket)
            request.state.key = self._rules.secret("key")
        await app(scope, receive, send_guarded)

    def _welcome(self, request: HTTPConnection) -> Response:
        """Sets the cookie, and sends the browser on to the page, where it gets the key."""
        self._tickets.add(ticket := secrets.token_urlsafe(16))
        response = RedirectResponse(f"./?ticket={ticket}", 303)
        response.set_cookie(
            _cookie_name(request),
            self._rules.secret("cookie"),
            max_age=COOKIE_SECONDS,
            # The browser then takes the page's own path, which only it knows behind a proxy.
            path=None,
            secure=request.scope["scheme"] == "https",
            httponly=True,
            # A strict one would be held back after a link from a chat, or from the opening file.
            samesite="lax",
        )
        return response


def checked_name(given: str) -> str:
    """The host name in what a user typed, which may be a whole address."""
    if name := _name(given.rpartition("://")[2].partition("/")[0]):
        return name
    raise ArgumentError(
        Option("allow_host", given), " is not one host's name, such as review.example.com."
    )


def _signs_in(request: HTTPConnection) -> bool:
    return request.scope["path"] == "/" and "token" in request.query_params


def _same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _cookie_name(request: HTTPConnection) -> str:
    """Ports share cookies, so two apps need two names, also behind tunnels or a proxy."""
    ports = re.findall(r":(\d+)$", request.headers["host"]) or request.scope["server"][1:]
    return f"layerknn-{ports[0]}"


def _name(authority: str) -> str:
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found[1] or found[2]) if found else ""
