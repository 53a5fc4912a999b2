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
from pathlib import Path

from layerknn.core.errors import ArgumentError, Error, Option, require, warn
from layerknn.core.files import replacing
from layerknn.journal.queue import Queue
from layerknn.run import Run

PORT = 8077
TOKEN_VARIABLE = "LAYERKNN_REVIEW_TOKEN"
_FORWARD = '<meta http-equiv="refresh" content="0; url={0}"><a href="{0}">Open the review app</a>'


def serve_review(
    run: Run,
    *,
    host: str = "127.0.0.1",
    port: int = PORT,
    browser: bool = True,
    allow_hosts: Iterable[str] = (),
    announce: Callable[[str], object] = print,
) -> None:
    """Serves the review app until the process is interrupted.

    Args:
        run: A `Run` or a `Monitor`. The app follows its folder, and needs no model.
        host, port: Where to listen. Port 0 takes any that is free.
        browser: Whether to open the app in a browser.
        allow_hosts: Further names under which browsers reach it, such as a proxy's.
        announce: Gets the lines that tell the user the address.
    """
    require("fastapi", "app")
    uvicorn = require("uvicorn", "app")
    from layerknn.web import guard, routes

    token, names = _token(), list(map(guard.checked_name, allow_hosts))
    with _listening(host, port) as listener:
        application = routes.application(run)
        address, port = listener.getsockname()[:2]
        bound = ipaddress.ip_address(address)
        if not bound.is_loopback:
            warn(
                "With ",
                Option("host", host),
                ", other machines can reach the app, and nothing is encrypted: whoever can watch "
                "the network sees the token and your data, and can then change labels. Unless you "
                "trust the whole network, leave it out and use an SSH tunnel or a proxy with TLS.",
            )
            names += [socket.gethostname().lower()]
        rules = guard.Rules(token, frozenset([host.lower(), *names]), not bound.is_loopback)
        # The log of requests would hold the token.
        config = uvicorn.Config(
            guard.Guard(application, rules),
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=5,
        )
        local = "localhost" if bound.is_unspecified else address
        url = f"http://{f'[{local}]' if ':' in local else local}:{port}/?token={token}"
        routes.warm_up(app := routes.current(application))
        announce(_summary(app.queue))
        announce("The address holds the key to your data, so give it to reviewers only.")
        announce(f"Open it, and stop the app with Ctrl-C:\n{url}")
        with _in_browser(url) if browser else nullcontext(), suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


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
