"""Metrics, webhooks and the scheduled `learn`."""

import base64
import hmac
import json
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from layerknn.cli import main
from layerknn.journal import outbox
from layerknn.run import RunState
from layerknn.server import schedule, watch, webhooks
from tests.server import tickets
from tests.server.conftest import TOKEN, served, until

STRANGE = [{"text": f"{'invoice parcel password ' * 9}{'late ' * x}"} for x in range(150)]


@pytest.fixture(autouse=True)
def prompt(monkeypatch):
    monkeypatch.setattr(webhooks, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(webhooks, "LONGEST_PAUSE", 0.05)


def answer(monitor, count, label="login"):
    records = monitor.queue().index[:count].tolist()
    monitor.review(records, [label] * count, reviewer="Ada")
    return records


def settle(monitor):
    """Waits until nothing is left to send."""
    until(lambda: not outbox.waiting(monitor._state.journal))


@pytest.mark.both_databases
def test_metrics_count_what_happened_and_hold_nothing_of_a_request(client, monitor):
    before = client.figures()
    inputs = [x | {"segment": f"firm-{x['id']}"} for x in tickets.inputs(50, 1)[0]]
    results = client.assess([*inputs, {}, {"text": "poison"}, STRANGE[0] | {"time": 1.7e9}])
    client.get("/v1/firm-1"), client.get("/v1/records/99")
    figures, accepted = client.figures(), sum(x["accepted"] for x in results)
    verdicts = {"accepted": accepted, "not_accepted": 51 - accepted, "refused": 1, "unjudged": 1}
    assert {x: figures[f'layerknn_inputs_total{{verdict="{x}"}}'] for x in verdicts} == verdicts
    assert figures['layerknn_request_seconds_count{route="assess"}'] == 1
    assert figures['layerknn_requests_total{route="records",status="404"}'] == 1
    assert figures["layerknn_queue_length"] == len(monitor.queue())
    assert before["layerknn_queue_age_seconds"] == 0
    assert figures['layerknn_account_limit{budget="max_risk",classes=""}'] == 0.1
    assert all(x.startswith("layerknn_") and "firm" not in x for x in figures)
    assert all("route=" in x or "_account_" in x for x in figures.keys() - before.keys())
    others = monitor.queue().index.drop(results[-1]["record"])
    monitor.review(others, ["login"] * len(others))
    assert 0 < client.figures()["layerknn_queue_age_seconds"] < 1e6, "It arose years ago."


def test_a_long_journals_status_is_made_apart_and_no_request_waits(client, monitor, monkeypatch):
    assert client.get("/v1/status").json()["inputs"] == 0
    monkeypatch.setattr(watch, "FEW_RECORDS", 0)
    monkeypatch.setattr(watch, "_RESPITE", 10**6)
    client.assess(STRANGE[:1])
    assert [client.get("/v1/status").json()["inputs"] for _ in range(2)] == [0, 0]
    expected = json.loads(watch.KeptStatus.of(monitor._state).body)
    monkeypatch.setattr(RunState, "status", None)
    monkeypatch.setattr(watch, "_RESPITE", 0)
    until(lambda: time.sleep(0.2) or client.get("/v1/status").json() == expected)


@pytest.mark.filterwarnings("ignore:The second model failed")
def test_calls_of_the_second_model_are_counted(serve, run):
    def second(texts):
        return [{"late": "delivery", "password": "login"}[text.split()[-1]] for text in texts]

    client = serve(tickets.opened(run, ask=second))
    for inputs in STRANGE[:1], STRANGE[:1], [{"text": "nothing known"}]:
        client.assess(inputs)
    figures = client.figures()
    counts = [figures[f'layerknn_llm_calls_total{{outcome="{x}"}}'] for x in ("replied", "failed")]
    assert counts == [1, 1]


@pytest.mark.slow
def test_the_alert_rules_are_sound_and_name_metrics_that_exist(client, tmp_path):
    rules = CliRunner().invoke(main, ["serve", "--alert-rules"]).output
    client.assess(STRANGE[:1])
    series = client.figures()
    for name, labels in re.findall(r"(layerknn_\w+)(\{.*?\})?", rules):
        own = [x for x in series if x.partition("{")[0] == name]
        assert own and all(f"{x}=" in own[0] for x in re.findall(r"(\w+)!?=", labels)), name
        assert all(any(x in y for y in own) for x in re.findall(r'\w+="\w+"', labels)), name
    (tmp_path / "alerts.yml").write_text(rules)
    shutil.copy(Path(__file__).with_name("alerts_test.yml"), tmp_path)
    for words in "check rules alerts.yml", "test rules alerts_test.yml":
        subprocess.run(["promtool", *words.split()], cwd=tmp_path, check=True)


@pytest.mark.both_databases
def test_an_answer_is_announced_once_signed_and_without_its_input(serve, monitor, run, inbox):
    monitor.assess([x["text"] for x in STRANGE[:3]], record=True)
    answer(monitor, 1)  # Before any server was to announce it.
    client = serve(tickets.opened(run), webhook=inbox.url.replace("//", "//user:pass%21@"))
    serve(tickets.opened(run), webhook=inbox.url.replace("//", "//user:pass%21@"))
    good = client.assess([{"id": "good", "text": "invoice charged refund card price"}])[0]
    client.assess([STRANGE[9] | {"id": "<!channel> & <http://x|y>"}])
    records = answer(monitor, len(monitor.queue()))
    if good["record"] not in records:
        monitor.outcomes(["good"], ["billing"])
    until(lambda: len(inbox.of_type("item.answered")) == len(records))
    settle(monitor)
    messages = inbox.of_type("item.answered")
    assert sorted(x["data"]["record"] for x in messages) == sorted(records)
    assert all(x["data"]["label"] == "login" and x["data"]["reviewer"] == "Ada" for x in messages)
    assert any("&lt;!channel&gt; &amp; &lt;http" in x["text"] for x in messages)
    for path, headers, body in inbox.attempts:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        expected = base64.b64encode(hmac.digest(TOKEN.encode(), signed, "sha256")).decode()
        assert headers["webhook-signature"] == f"v1,{expected}" and b"parcel" not in body
        assert headers["webhook-id"] == json.loads(body)["id"]
        assert (path, headers["authorization"]) == ("/hook/secret-path", "Basic dXNlcjpwYXNzIQ==")
        assert abs(int(headers["webhook-timestamp"]) - time.time()) < 600


@pytest.mark.both_databases
def test_a_webhook_outlasts_failures_and_restarts_and_holds_up_no_other(monitor, inbox):
    inbox.status = lambda message: 302
    with pytest.warns(match="status 302") as caught, served(monitor, webhook=inbox.url) as client:
        client.assess(STRANGE[:3])
        (first,) = answer(monitor, 1)
        until(lambda: len(inbox.attempts) >= 2)
    assert not any("secret-path" in str(x.message) for x in caught)
    assert {(x[0], x[2]) for x in inbox.attempts} == {("/hook/secret-path", inbox.attempts[0][2])}
    (second,) = answer(monitor, 1)  # While no server runs.
    monitor.review([first], ["billing"])
    unwanted, refused = json.loads(inbox.attempts[0][2]), []
    inbox.status = lambda message: refused.append(message) or 400 if message == unwanted else 200
    with pytest.warns(match="status 400"), served(monitor, webhook=inbox.url, webhook_inputs=True):
        until(lambda: inbox.of_type("item.answered") and refused)
        inbox.status = lambda message: 200
        settle(monitor)
    facts = [x["data"] for x in inbox.of_type("item.answered")]
    order = [(x["record"], x["label"], "input" in x) for x in facts]
    assert order == [(second, "login", True), (first, "login", False), (first, "billing", True)]


def test_an_erased_input_is_not_announced(monitor):
    journal = monitor._state.journal
    outbox.begin(journal)
    monitor.assess([STRANGE[0]["text"]], record=True)
    assert answer(monitor, 1) and outbox.add_answers(journal, lambda *_: "body")
    assert outbox.waiting(journal) == 1
    assert not outbox.waiting(monitor.erase(records=[1])._state.journal)


@pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")
def test_two_servers_announce_the_beginning_and_the_end_of_an_alert_once(serve, monitor, inbox):
    run = monitor.repository.path
    clients = [serve(tickets.opened(run), webhook=inbox.url) for _ in range(2)]
    clients[0].assess(tickets.inputs(50, 1)[0])
    for change, alert in [
        (lambda: monitor.repository.remove(monitor.repository.ids[:1]), True),
        (lambda: monitor.calibrate(tickets.labelled(400, 5)), False),
    ]:
        assert len(inbox.taken) == (not alert)
        change()
        assert [x.get("/v1/status").json()["alert"] for x in clients * 2] == [alert] * 4
        settle(monitor)
    assert [x["type"] for x in inbox.taken] == ["alert.began", "alert.ended"]
    assert "Nothing is accepted" in inbox.taken[0]["text"]


@pytest.mark.both_databases
def test_an_older_status_does_not_take_back_an_alert(monitor):
    outbox.begin(journal := monitor._state.journal)
    for _ in range(2):
        outbox.turn_alert(journal, 0, lambda key: "began")
    assert (outbox.alert_turns(journal), outbox.waiting(journal)) == (1, 1)


@pytest.mark.both_databases
def test_one_server_at_a_time_learns_about_once_in_each_period(run, monkeypatch):
    spans, overlaps = [], []

    def learnt(self, state):
        overlaps.append(len(overlaps) > len(spans))
        time.sleep(0.1)
        spans.append(self)
        return "done"

    monkeypatch.setattr(schedule.Schedule, "_learnt", learnt)
    monkeypatch.setattr(schedule, "_has_news", lambda state: True)
    began = time.monotonic()
    with served(tickets.opened(run), learn_every=0.2), served(tickets.opened(run), learn_every=0.2):
        until(lambda: len(spans) >= 5)
    assert not any(overlaps) and len(spans) <= (time.monotonic() - began) / 0.2


def test_a_scheduled_learn_runs_apart_and_only_after_new_answers(serve, monitor, run):
    client = serve(tickets.opened(run), learn_every=0.1)
    turns = 'layerknn_scheduled_learns_total{{outcome="{}"}}'.format
    until(lambda: client.figures()[turns("needless")])
    inputs, labels = tickets.inputs(60, 1)
    client.assess(inputs)
    records, rows = monitor.queue().index, len(monitor.repository)
    monitor.review(records, [labels[x - 1] for x in records])
    until(lambda: time.sleep(0.3) or client.figures()[turns("done")])
    needless = client.figures()[turns("needless")]
    until(lambda: client.figures()[turns("needless")] > needless)
    assert client.figures()[turns("done")] == 1 and len(monitor.repository) == rows + len(records)
    client.assess(tickets.inputs(1, 2, "new")[0])
    assert len(monitor._state.journal.detectors()) == 2
