"""The server's figures for Prometheus.

No label holds anything that a request has sent. That includes segments, which could be thousands.
"""

import time
from collections import Counter as Tally
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from layerknn.models.second import NotCalled, Question, Reply, SecondModel, Setting
from layerknn.server.assessor import Result
from layerknn.server.watch import KeptStatus
from layerknn.status.result import BROKEN

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = tuple(2**power for power in range(11))
_ACCOUNT = {
    "limit": "The share of errors that the budget allows.",
    "labels": "The labels that the budget's verdict rests on.",
    "errors": "The errors among those labels.",
    "unanswered": "The spot checks without an answer that count against the budget.",
    "covered": "The accepted answers that the account's promise is about.",
    "uncovered": "The accepted answers that it does not cover yet.",
    "allowance": "The errors by which the covered answers may exceed the budget.",
    "overrun": "The errors by which they surely do.",
}


class Metrics:
    """The counters are one process's. The figures of `kept` are the same on all servers."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.kept: KeptStatus | None = None

        def counter(name: str, text: str, label: str, *values: str) -> Counter:
            made = Counter(f"layerknn_{name}", text, [label], registry=registry)
            for value in values:  # A series that begins at 1 shows no increase.
                made.labels(value)
            return made

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"layerknn_{name}", text, registry=registry)

        verdicts = "accepted", "not_accepted", "unjudged", "refused"
        self._inputs = counter("inputs", "Inputs by their verdict.", "verdict", *verdicts)
        self.llm_calls = counter(
            "llm_calls", "Questions to the second model.", "outcome", "replied", "failed", "skipped"
        )
        self.webhooks = counter(
            "webhooks", "Attempts to send a webhook.", "outcome", "delivered", "failed"
        )
        self.learns = counter(
            "scheduled_learns", "Turns of --learn-every.", "outcome", "done", "needless", "failed"
        )
        self.requests = Counter(
            "layerknn_requests", "Requests to the API.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "layerknn_request_seconds",
            "The time from a request's headers to its response.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.batches = Histogram(
            "layerknn_batch_inputs", "Inputs judged together.", registry=registry, buckets=_SIZES
        )
        self.waiting = gauge("requests_waiting", "Requests that are under way.")
        self.journal_up = gauge("journal_up", "Whether the journal answers.")
        self.undelivered = gauge("webhooks_waiting", "Webhooks in the journal's outbox.")
        ProcessCollector(namespace="layerknn", registry=registry)
        registry.register(self)

    def count(self, found: Iterable[Result]) -> None:
        for verdict, count in Tally(map(_verdict, found)).items():
            self._inputs.labels(verdict).inc(count)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The figures of the status."""
        if (kept := self.kept) is None:
            return
        status, waited = kept.status, 0 if kept.oldest is None else time.time() - kept.oldest
        for name, value, text in [
            ("status_age_seconds", kept.age, "The age of the figures from the journal."),
            ("records", status.inputs, "The records in the journal."),
            ("queue_length", status.open_items, "The items that wait for a person."),
            ("queue_age_seconds", max(waited, 0), "How long the first of them has waited."),
            ("answers_unlearnt", status.unlearnt, "The answers that learn has yet to read."),
            ("alert", status.alert, "Whether the status raises an alert."),
            ("drift", status.drift, "Whether the inputs have drifted."),
            ("stalled", bool(status.now and status.now.stalled), "Whether little is accepted."),
            ("budget_broken", status.budget == BROKEN, "Whether an error budget is broken."),
            ("broken_segments", len(status.broken_segments), "The segments in which one is."),
            ("review_share", status.review_share, "The share of inputs that needed a person."),
        ]:
            yield GaugeMetricFamily(f"layerknn_{name}", text, value)
        rate, text = status.accepted_error_rate, "How often an accepted answer is wrong."
        family = GaugeMetricFamily("layerknn_accepted_error_rate", text, labels=["estimate"])
        for name in ("value", "low", "high"):
            family.add_metric([name], getattr(rate, name))
        yield family
        for name, text in _ACCOUNT.items():
            family = GaugeMetricFamily(
                f"layerknn_account_{name}", text, labels=["budget", "classes"]
            )
            for budget in status.budgets:
                classes = ",".join(map(str, budget.classes))
                family.add_metric([budget.kind, classes], getattr(budget, name))
            yield family


class Metered(SecondModel):
    """A second model whose calls are counted. A reply that the journal has kept is no call."""

    def __init__(self, model: SecondModel, calls: Counter) -> None:
        self._model, self._calls = model, calls
        self._name, self._identity, self._column = model._name, model._identity, model._column

    def _replies(self, questions: Iterable[Question], setting: Setting) -> Iterator[Reply]:
        for reply in self._model._replies(questions, setting):
            outcome = "failed" if isinstance(reply, Exception) else "replied"
            self._calls.labels("skipped" if isinstance(reply, NotCalled) else outcome).inc()
            yield reply


def _verdict(result: Result) -> str:
    if "error" in result:
        return "unjudged" if "record" in result else "refused"
    return "accepted" if result["accepted"] else "not_accepted"
