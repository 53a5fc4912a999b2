"""Starts the server, and says where it is."""

import html
import ipaddress
import os
import re
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerknn.core.errors import ArgumentError, Either, Error, Option, require, warn
from layerknn.core.files import replacing
from layerknn.journal.queue import Queue
from layerknn.run import Run, checked_run
from layerknn.web.links import PORT

if TYPE_CHECKING:
    from layerknn.web.guard import Rules

SECOND_ANSWERS = 0.05
TOKEN_VARIABLE = "LAYERKNN_REVIEW_TOKEN"
_FORWARD = '<meta http-equiv="refresh" content="0; url={0}"><a href="{0}">Open the review app</a>'


@dataclass(frozen=True)
class Site:
    """A port that is being listened on, its `address`, and who may reach the app there."""

    listener: socket.socket
    address: str
    rules: "Rules"
    second_answers: float

    def config(self, application: Any, draining_seconds: int, **more: Any) -> Any:
        """For uvicorn. Its log of requests would hold the token."""
        return require("uvicorn", "app").Config(
            application,
            log_level="warning",
            access_log=False,
            server_header=False,
            # uvicorn would prefer httptools, which keeps headers of any length in memory.
            http="h11",
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=draining_seconds,
            **more,
        )


@dataclass(frozen=True)
class Hosting:
    """The arguments of `serve_review` that any server of the app takes."""

    host: str
    port: int
    allow_hosts: Iterable[str]
    second_answers: float
    name_header: str | None
    leads: Iterable[str]

    @contextmanager
    def site(self) -> Iterator[Site]:
        """Checks them, and listens."""
        from layerknn.web import guard

        token, names = _token(), list(map(guard.checked_name, self.allow_hosts))
        leads, share = _checked_leads(self.name_header, self.leads), self.second_answers
        if isinstance(share, bool) or not (isinstance(share, int | float) and 0 <= share <= 1):
            raise ArgumentError(Option("second_answers", share), " is no share from 0 to 1.")
        with _listening(self.host, self.port) as listener:
            address, port = listener.getsockname()[:2]
            bound = ipaddress.ip_address(address)
            if not bound.is_loopback:
                warn(
                    "With ",
                    Option("host", self.host),
                    ", other machines can reach the app, and nothing is encrypted: whoever can "
                    "watch the network sees the token and your data, and can then change labels. "
                    "Unless you trust the whole network, leave it out and use an SSH tunnel or a "
                    "proxy with TLS.",
                )
                names += [socket.gethostname().lower()]
            hosts = frozenset([self.host.lower(), *names])
            rules = guard.Rules(token, hosts, not bound.is_loopback, self.name_header, leads)
            local = "localhost" if bound.is_unspecified else address
            place = f"http://{f'[{local}]' if ':' in local else local}:{port}/"
            yield Site(listener, place, rules, share)


def serve_review(
    run: Run,
    *,
    host: str = "127.0.0.1",
    port: int = PORT,
    browser: bool = True,
    allow_hosts: Iterable[str] = (),
    second_answers: float = SECOND_ANSWERS,
    name_header: str | None = None,
    leads: Iterable[str] = (),
    announce: Callable[[str], object] = print,
) -> None:
    """Serves the review app until the process is interrupted.

    Args:
        run: A `Run` or a `Monitor`. The app follows its folder, and needs no model.
        host, port: Where to listen. Port 0 takes any that is free.
        browser: Whether to open the app in a browser.
        allow_hosts: Further names under which browsers reach it, such as a proxy's.
        second_answers: The share of items that a second reviewer answers too, without knowing it.
        name_header: The header in which a single-sign-on proxy names each person. The proxy must
            also send the token of `LAYERKNN_REVIEW_TOKEN` in the header X-Layerknn-Token. That
            token has 20 to 200 letters, digits, hyphens and underscores. A request with it but
            without exactly one name is refused.
        leads: Those of the proxy's names that are leads.
        announce: Gets the lines that tell the user the address.
    """
    require("fastapi", "app")
    uvicorn = require("uvicorn", "app")
    from layerknn.web import app

    with Hosting(host, port, allow_hosts, second_answers, name_header, leads).site() as site:
        config = site.config(app.application(checked_run(run), site.rules, second_answers), 5)
        place, url = site.address, f"{site.address}?token={site.rules.token}"
        announce(_summary(Queue(run._state.journal)))
        if name_header:
            announce(f"Point the proxy at this address, and stop the app with Ctrl-C:\n{place}")
        else:
            announce(
                "Whoever has this address is a lead, who may also settle disputes, change classes "
                "and learn. Give reviewers their own with layerknn link."
            )
            announce(f"Open it, and stop the app with Ctrl-C:\n{url}")
        opened = _in_browser(url) if browser and not name_header else nullcontext()
        with opened, suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([site.listener])


@contextmanager
def _in_browser(url: str) -> Iterator[None]:
    """Opens `url` through a private file, since every user can read a program's arguments."""
    with tempfile.TemporaryDirectory(prefix="layerknn-", ignore_cleanup_errors=True) as folder:
        with replacing(path := Path(folder, "review.html")) as temporary:
            temporary.write_text(_FORWARD.format(html.escape(url)), encoding="utf-8")
        # A browser in the terminal would not return.
        threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()
        yield


def _summary(queue: Queue) -> str:
    counts, path = queue.counts(), queue.journal.path
    if counts.open or counts.answered:
        return f"Open items in {path}: {counts.open:,}."
    return f"Nothing is queued in {path} yet. Items appear when inputs are assessed with --record."


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{20,200}", token):
        raise ArgumentError(
            f"{TOKEN_VARIABLE} must be 20 to 200 random letters, digits, hyphens and underscores. "
            "Change it, or unset it to get a new token at every start."
        )
    return token


def _checked_leads(name_header: str | None, leads: Iterable[str]) -> frozenset[str]:
    names = frozenset([leads] if isinstance(leads, str) else leads)
    if name_header is None:
        if names:
            raise ArgumentError(
                Either("leads", "--lead"),
                " is for names from a proxy, so it needs ",
                Option("name_header"),
                ". Otherwise give each lead a personal link.",
            )
    elif not re.fullmatch(r"[A-Za-z0-9-]+", name_header):
        raise ArgumentError(
            Option("name_header", name_header), " is no name like X-Forwarded-User."
        )
    elif not os.environ.get(TOKEN_VARIABLE):
        raise ArgumentError(
            Option("name_header"),
            f" needs a secret that only the proxy knows. Set {TOKEN_VARIABLE}, and have the proxy "
            "send it in the header X-Layerknn-Token.",
        )
    return names


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise Error(
            f"Cannot listen on port {port} of {host}: {error}. If the app is already running "
            "there, use that one. Otherwise choose another ",
            Option("port"),
            ".",
        ) from error
    # Connections inherit this. Without it a small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
