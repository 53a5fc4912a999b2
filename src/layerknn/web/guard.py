"""Keeps private data private: no request reaches the app before it has passed here.

The token travels in the page's address and in a header, never in a cookie. A browser therefore
adds it to no request that another site makes, and shows it to no other server on this machine.
"""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerknn.core.errors import ArgumentError, Option

TOKEN_HEADER = "x-layerknn-token"
MOST_BYTES = 2**20
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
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

    def refusal(self, scope: Scope) -> tuple[int, str] | None:
        """The status and the message for a request that must not pass."""
        headers = Headers(scope=scope)
        if not self._is_ours(headers.get("host", "")):
            return (
                403,
                "The app does not answer to this host name. Start it with --allow-host NAME.",
            )
        given = headers.get(TOKEN_HEADER, "")
        if scope["path"] == "/":
            given = QueryParams(scope["query_string"]).get("token", "")
        if not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            return 401, (
                "This address lacks the app's token, or has an old one. Open the whole address "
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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if refusal := self._rules.refusal(scope):
            app = PlainTextResponse(refusal[1], refusal[0])
        await app(scope, receive, send_guarded)


def checked_name(given: str) -> str:
    """The host name in what a user typed, which may be a whole address."""
    if name := _name(given.rpartition("://")[2].partition("/")[0]):
        return name
    raise ArgumentError(
        Option("allow_host", given), " is not one host's name, such as review.example.com."
    )


def _name(authority: str) -> str:
    found = _AUTHORITY.fullmatch(authority.lower())
    return (found[1] or found[2]) if found else ""
