"""Tells a receiver of alerts and answers. The signature is that of Standard Webhooks.

The URL is a secret, as Slack's is, so no message has any part of it.
"""

import base64
import hmac
import html
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from layerknn.core.errors import ArgumentError, Option, warn
from layerknn.core.tasks import task_of
from layerknn.journal import outbox
from layerknn.journal.outbox import Delivery
from layerknn.journal.recorder import Recorded
from layerknn.run import Run
from layerknn.server import bodies
from layerknn.server.background import Chore
from layerknn.status.result import Status

SECRET_VARIABLE = "LAYERKNN_WEBHOOK_SECRET"
TIMEOUT_SECONDS = 5.0
# A receiver may take that long to connect, and again to answer.
LEASE_SECONDS = 2 * TIMEOUT_SECONDS + 1
LONGEST_PAUSE, _POLL_SECONDS = 300.0, 0.5
SHOWN_CHARACTERS = 2_000


class _Staying(urllib.request.HTTPRedirectHandler):
    """A redirect is a failure. Following it would hand the message to whoever it names."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass(frozen=True, repr=False)
class Receiver:
    """Where webhooks go, and the key that signs them."""

    url: str
    key: bytes
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, url: str, secret: str) -> Self:
        try:
            parts = urlsplit(url := url.strip())
            is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_address = False
        if not (is_address and url.isascii() and url.isprintable() and " " not in url):
            raise ArgumentError(Option("webhook"), " is no address like https://example.com/hook.")
        try:
            coded = secret.startswith("whsec_")
            key = base64.b64decode(secret[6:], validate=True) if coded else secret.encode()
        except ValueError:
            raise ArgumentError(f"In {SECRET_VARIABLE}, base64 has to follow whsec_.") from None
        user, _, host = parts.netloc.rpartition("@")
        login = {"authorization": f"Basic {base64.b64encode(unquote(user).encode()).decode()}"}
        return cls(parts._replace(netloc=host).geturl(), key, login if user else {})

    def failure(self, delivery: Delivery) -> str | None:
        """Sends a message, and says why it was not taken, if it was not."""
        now, body = str(int(time.time())), delivery.body.encode()
        digest = hmac.digest(self.key, f"{delivery.key}.{now}.".encode() + body, "sha256")
        headers = self.headers | {
            "content-type": "application/json",
            "user-agent": "layerknn",
            "webhook-id": delivery.key,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
        }
        request = urllib.request.Request(self.url, body, headers)
        try:
            with urllib.request.build_opener(_Staying).open(request, timeout=TIMEOUT_SECONDS):
                return None
        except urllib.error.HTTPError as error:
            error.close()
            return f"it has answered with status {error.code}"
        except (OSError, HTTPException, ValueError) as error:  # Their words may quote the URL.
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            return type(cause).__name__


class Webhooks:
    """Fills the journal's outbox, and empties it.

    Args:
        with_inputs: Whether a message about an answer has the input's text.
        count: Is told whether each attempt was `delivered` or has `failed`.
    """

    def __init__(
        self, run: Run, receiver: Receiver, with_inputs: bool, count: Callable[[str], None]
    ) -> None:
        self._run, self._receiver = run, receiver
        self._with_inputs, self._count, self._failures = with_inputs, count, 0
        self._name = run._state.repository.path.resolve().name
        self.chore = Chore(self._deliver, "Webhooks wait for the journal.")
        outbox.begin(run._state.journal)

    def announce_alert(self, turns: int, status: Status) -> None:
        """`turns` is what the outbox said before the `status` was worked out."""
        event, words = ("alert.began", "Alert") if status.alert else ("alert.ended", "Alert over")
        names = "alert", "headline", "drift", "budget", "broken_segments", "open_items"
        facts = {name: getattr(status, name) for name in names}
        text = f"{words}. {status.headline}."
        journal = self._run._state.journal
        outbox.turn_alert(journal, turns, lambda key: self._body(key, event, text, facts))

    def _deliver(self) -> float:
        state = self._run._current()
        journal, task = state.journal, task_of(state.classes)

        def worded(key: str, record: Recorded, source: str | None) -> str:
            facts, event = bodies.whole(record, task), "item.answered"
            facts.pop("error", None)  # It may quote the input.
            text = f"Record {record.number} " + ("" if record.id is None else f"(id {record.id}) ")
            if record.label is None:
                event, text = "item.reopened", text + "is disputed, or has lost its answer."
            else:
                text += f"was answered: {task.title(record.label):.{SHOWN_CHARACTERS}}."
            if self._with_inputs and source:
                facts["input"] = source[:SHOWN_CHARACTERS]
                text += f"\n{facts['input']}"
            return self._body(key, event, text, facts)

        more = outbox.add_answers(journal, worded)
        if (delivery := outbox.claim(journal, LEASE_SECONDS)) is None:
            return 0 if more else _POLL_SECONDS
        cause = self._receiver.failure(delivery)
        self._count("failed" if cause else "delivered")
        if cause is None:
            outbox.finish(journal, delivery.key)
            self._failures = 0
            return 0
        warn(f"The receiver has not taken a webhook, which will be sent again: {cause}.")
        outbox.postpone(journal, delivery.key, min(2 ** min(delivery.attempts, 20), LONGEST_PAUSE))
        # A receiver that is down should not get every waiting message in turn.
        self._failures += 1
        return min(0.25 * self._failures, 10)

    def _body(self, key: str, event: str, text: str, facts: dict[str, Any]) -> str:
        """Slack shows `text`, in which only the escaped characters could mention or link."""
        shown = {"text": html.escape(f"layerknn {self._name}: {text}", quote=False)}
        plain = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        head = {"id": key, "type": event, "timestamp": bodies.moment(time.time())}
        return json.dumps(head | {"run": self._name, "data": facts} | shown | plain)
