"""Puts the server together, starts it and stops it."""

import gc
import hashlib
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import uvicorn

from layerknn.core.errors import ArgumentError, warn
from layerknn.core.process import one_blas_thread
from layerknn.monitor.monitor import Monitor
from layerknn.search.options import SearchOptions
from layerknn.server import api, backlog, webhooks
from layerknn.server.assessor import Assessor, Result
from layerknn.server.background import Chore, Pulse
from layerknn.server.backlog import Batcher, Quota
from layerknn.server.inputs import Input
from layerknn.server.metrics import Metered, Metrics
from layerknn.server.schedule import Schedule
from layerknn.server.watch import Watch
from layerknn.server.webhooks import Receiver, Webhooks
from layerknn.web import app
from layerknn.web.hosting import Hosting, Site

SHORTEST_TOKEN = 20
DRAINING_SECONDS = 60
# Longer than load balancers keep a connection, or they would send into one that is being closed.
_KEEP_ALIVE_SECONDS = 75
# A batch that waits for a second model's replies should not hold up all others.
_WORKERS_WHILE_ASKING = 8
_NEW_TOKEN = f"export {api.TOKEN_VARIABLE}=$(openssl rand -hex 24)"


@dataclass(frozen=True, repr=False)
class Duties:
    """What a server does besides answering, and how many requests may wait.

    Attributes:
        webhook: The URL that is told of alerts and answers, `webhook_inputs` with their texts.
        learn_every: In seconds.
    """

    webhook: str | None = None
    webhook_inputs: bool = False
    learn_every: float | None = None
    max_waiting: int | None = None


def serve(
    opened: Callable[[], Monitor],
    hosting: Hosting,
    duties: Duties,
    search: SearchOptions,
    announce: Callable[[str], object],
) -> None:
    """Serves until SIGTERM or Ctrl-C. The monitor is `opened` once all else has been checked."""
    token = _token()
    secret = os.environ.get(webhooks.SECRET_VARIABLE, "").strip() or token
    receiver = Receiver.of(duties.webhook, secret) if duties.webhook else None
    with hosting.site() as site:
        _check_length(token, site)
        gate, chores = assembled(opened(), site, token, receiver, duties, search)
        config = site.config(gate, DRAINING_SECONDS, timeout_keep_alive=_KEEP_ALIVE_SECONDS)
        config.load()
        # A full collection would otherwise stop all requests to go through the frameworks' objects.
        gc.freeze()
        # The BLAS's threads would spin on the model's cores. threadpoolctl lets only one thread
        # limit them, which is this one, so the workers cannot.
        with one_blas_thread(), running(chores), suppress(KeyboardInterrupt):
            server = uvicorn.Server(config)
            # Afterwards uvicorn sends itself the signal again, which must not end the process yet.
            signal.signal(signal.SIGTERM, server.handle_exit)
            announce(site.address.removesuffix("/"))
            server.run([site.listener])


def assembled(
    monitor: Monitor,
    site: Site,
    token: str,
    receiver: Receiver | None,
    duties: Duties,
    search: SearchOptions,
) -> tuple[api.Gate, list[Chore]]:
    metrics, pulse, workers = Metrics(), Pulse(), 1
    if monitor._second and not monitor._second._column:
        monitor._second = Metered(monitor._second, metrics.llm_calls)
        workers = _WORKERS_WHILE_ASKING
    assessor = Assessor(monitor, search, pulse)
    identity = monitor._state.journal.identity()
    monitor._state.journal.refuse_retired()  # A server on it could only refuse.
    assessor.warm_up()
    hooks = None
    if receiver:
        texts = duties.webhook_inputs
        hooks = Webhooks(monitor, receiver, texts, lambda x: metrics.webhooks.labels(x).inc())
    watch = Watch(monitor, pulse, hooks)
    chores = [*watch.chores, *([hooks.chore] if hooks else [])]
    if period := duties.learn_every:
        plan = Schedule(monitor, period, search, lambda x: metrics.learns.labels(x).inc())
        chores.append(plan.chore)

    def judged(inputs: list[Input]) -> list[Result]:
        metrics.batches.observe(len(inputs))
        return assessor(inputs)

    batcher = Batcher(judged, monitor._batch_size, workers, pulse)
    requests = Quota(duties.max_waiting or backlog.WAITING_REQUESTS, "requests")
    metrics.waiting.set_function(lambda: requests.taken)
    body_bytes = Quota(backlog.WAITING_BYTES, "bytes")
    routes = api.Routes(monitor, assessor, batcher, watch, pulse, metrics, body_bytes)
    # Behind a load balancer, the servers of one journal have to read each other's cookies.
    rules = replace(site.rules, cookie=hashlib.sha256(identity.encode()).hexdigest()[:8])
    review = app.application(monitor, rules, site.second_answers)
    return api.Gate(routes.application(), review, token, requests, metrics), chores


@contextmanager
def running(chores: list[Chore]) -> Iterator[None]:
    for chore in chores:
        chore.start()
    try:
        yield
    finally:
        for chore in chores:
            chore.stop()
        for chore in chores:  # A webhook that is on its way would otherwise be sent twice.
            chore.join(webhooks.TIMEOUT_SECONDS)


def _token() -> str:
    """A token of our own making would have to be printed, and so would end up in a log."""
    token = os.environ.get(api.TOKEN_VARIABLE, "").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ArgumentError(
            f"The server needs a token of ASCII characters in {api.TOKEN_VARIABLE}, which programs "
            f"then send with each request. Make one with: {_NEW_TOKEN}"
        )
    return token


def _check_length(token: str, site: Site) -> None:
    if len(token) < SHORTEST_TOKEN:
        said = (
            f"{api.TOKEN_VARIABLE} has fewer than {SHORTEST_TOKEN} characters, so other machines "
            f"could guess it. Make a new one with: {_NEW_TOKEN}"
        )
        if site.rules.exposed:
            raise ArgumentError(said)
        warn(said)
