"""The routes, tried on a server that the test starts itself."""

import json
import secrets
import signal
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from click.testing import CliRunner

import layerknn as lk
from layerknn.cli import main
from layerknn.journal import recorder
from layerknn.server import api, assessor, background, backlog, bodies, watch
from tests.server import tickets
from tests.server.conftest import PATIENCE, TOKEN, Client, launch, until

GOOD = {"text": "invoice charged refund card price"}


class Held:
    """The model, which waits at a text with "hold" in it until it may go on."""

    def __init__(self):
        self.entered, self.go, self.requests = threading.Event(), threading.Event(), []

    def __call__(self, texts):
        if any("hold" in text for text in texts):
            self.entered.set()
            self.go.wait(PATIENCE)
        return tickets.scores(texts)


@pytest.fixture
def held(run, monkeypatch):
    """Its `requests` have been read and wait for a batch. The server counts one before that."""
    model, call = Held(), backlog.Batcher.__call__

    async def noted(self, inputs):
        model.requests.append(inputs)
        return await call(self, inputs)

    monkeypatch.setattr(backlog.Batcher, "__call__", noted)
    model.monitor = tickets.opened(run, model)
    yield model
    model.go.set()


def waiting(client, count):
    until(lambda: client.figures()["layerknn_requests_waiting"] == count)


def test_results_are_the_monitors_and_are_recorded(client, monitor, built):
    inputs, _ = tickets.inputs(100, 1)
    expected = tickets.opened(built).assess([x["text"] for x in inputs])
    results = client.assess(inputs)
    assert [x["id"] for x in results] == [x["id"] for x in inputs]
    assert [x["record"] for x in results] == list(range(1, 101))
    assert [x["answer"] for x in results] == [tickets.NAMES[x] for x in expected.answer]
    assert [x["accepted"] for x in results] == expected.accepted.tolist()
    doubts = [x["answer_error_probability"] for x in results]
    assert doubts == pytest.approx(expected.answer_error_probability, abs=1e-6)
    assert {x["record"] for x in results if not x["accepted"]} <= set(monitor.queue().index)
    status = client.get("/v1/status").json()
    assert status["inputs"] == 100 and status.keys() == monitor.status().to_dict().keys()


@pytest.mark.both_databases
def test_a_record_shows_the_answer_once_there_is_one(client, monitor):
    inputs, _ = tickets.inputs(60, 1)
    results = client.assess([x | {"segment": "acme", "time": "2026-01-31T12:00Z"} for x in inputs])
    doubtful = next(x for x in results if not x["accepted"])
    path = f"/v1/records/{doubtful['record']}"
    before = client.get(path).json()
    assert before.items() >= doubtful.items() and before["label"] is None
    assert (before["segment"], before["time"]) == ("acme", "2026-01-31T12:00:00+00:00")
    monitor.review([doubtful["record"]], ["login"], reviewer="Ada")
    assert client.get(path).json().items() >= {"label": "login", "reviewer": "Ada"}.items()
    for number in (0, 61, 10**30):
        assert client.get(f"/v1/records/{number}").status_code == 404


def test_late_labels_are_stored_all_or_none(client):
    client.assess(tickets.inputs(3, 1)[0])
    good = [{"id": "t0", "label": "login"}, {"record": 2, "label": "billing"}]
    for bad in ({"id": "t9", "label": "login"}, {"id": "t2", "label": "x"}, {"label": "login"}, 3):
        assert client.post("/v1/outcomes", json={"outcomes": [*good, bad]}).status_code == 422
    assert client.get("/v1/records/1").json()["label"] is None
    assert client.post("/v1/outcomes", json={"outcomes": good}).json()["new"] == 2
    assert [client.get(f"/v1/records/{x}").json()["label"] for x in (1, 2)] == ["login", "billing"]


def test_a_number_is_a_name_where_the_classes_are_called_by_numbers(serve, monitor):
    client = serve(monitor.rename_classes(dict(zip(tickets.NAMES, "123", strict=True))))
    client.assess([GOOD])
    for label, status in (1, 200), (0, 422):
        body = {"outcomes": [{"record": 1, "label": label}]}
        assert client.post("/v1/outcomes", json=body).status_code == status
    assert client.get("/v1/records/1").json()["label"] == "1"


def test_a_retry_gives_the_first_verdict_although_the_run_has_changed(client, monitor):
    inputs = [*tickets.inputs(20, 1)[0], GOOD | {"id": 7}]
    first = client.assess(inputs)
    monitor.repository.remove(monitor.repository.ids[:1])
    with pytest.warns(match="void"):
        again, new = client.assess(inputs), client.assess([GOOD | {"id": 8}])
    assert again == first and first[-1]["accepted"] and not new[0]["accepted"]
    assert monitor.journal_info()["records"] == 22


def test_without_a_budget_nothing_is_accepted(serve, tmp_path):
    texts, labels = tickets.labelled(300, 0)
    data = texts[:150], labels[:150]
    monitor = lk.Monitor.build(
        tickets.scores, data, tmp_path / "run", encoder=tickets.vectors, class_names=tickets.NAMES
    )
    (result,) = serve(monitor.fit((texts[150:], labels[150:]))).assess([GOOD])
    assert (result["accepted"], result["needs_review"]) == (False, False)


BAD = [
    "no object",
    {},
    {"text": 3},
    {"text": None},
    {"image": "AAAA"},
    GOOD | {"text_pair": "another"},
    GOOD | {"id": 1.5},
    GOOD | {"id": "\0"},
    GOOD | {"id": 2**70},
    GOOD | {"segment": ["a"]},
    GOOD | {"segment": "\n\0"},
    GOOD | {"time": "soon"},
    GOOD | {"time": 10**400},
    GOOD | {"time": {}},
]


def test_bad_inputs_fail_alone(client, monitor):
    unjudged = [{"text": "\ud800"}, {"text": "a\0b"}, {"text": "poison"}]
    alone = client.assess([GOOD])[0]
    # So many failures in one call of the monitor would count as the model's.
    inputs = [GOOD, *BAD, *unjudged, *[{"text": "poison"}] * 20, GOOD]
    first, *others, last = client.assess(inputs)
    for result in first, last:
        assert result.items() >= {x: alone[x] for x in alone if x not in ("id", "record")}.items()
    assert all(x["error"] and not x["accepted"] for x in others)
    assert ["record" in x for x in others] == [False] * len(BAD) + [True] * 23
    assert len(monitor.queue().query("problem != ''")) == 23


def test_waiting_requests_share_a_batch_whatever_their_side_data(serve, held):
    client = serve(held.monitor)
    requests = [
        [GOOD],
        [GOOD],
        [GOOD | {"id": 0}],
        [GOOD | {"id": "a", "segment": "acme"}],
        [GOOD | {"id": "a", "segment": "acme"}],
        [GOOD | {"id": "a", "time": 1_700_000_000}],
        [{"text": "poison"}, {"text": "parcel courier late track ship"}],
    ]
    with ThreadPoolExecutor(8) as pool:
        pool.submit(client.assess, [{"text": "hold"}])
        held.entered.wait(PATIENCE)
        jobs = [pool.submit(client.assess, inputs) for inputs in requests]
        until(lambda: len(held.requests) == 8)
        waiting(client, 8)
        held.go.set()
    results = [job.result()[-1] for job in jobs]
    assert client.figures()["layerknn_batch_inputs_count"] == 2
    assert [x["id"] for x in results] == [None, None, 0, "a", "a", "a", None]
    assert [x["answer"] for x in results] == ["billing"] * 6 + ["delivery"]
    assert results[3] == results[4] and len({x["record"] for x in results}) == 6
    records = [client.get(f"/v1/records/{x['record']}").json() for x in results]
    assert [x["id"] for x in records] == [x["id"] for x in results]
    assert [x["segment"] for x in records] == [None] * 3 + ["acme"] * 2 + [None] * 2
    assert [x["time"].startswith("2023") for x in records] == [False] * 5 + [True, False]
    held.monitor.outcomes([0], ["login"])  # The two others were at the position 0.
    assert held.monitor.reviews().index.tolist() == [results[2]["record"]]


def test_an_input_that_cannot_be_recorded_fails_alone(client, monitor, monkeypatch):
    record = recorder.record

    def choosy(journal, detector, observation, result, *more, **options):
        assert "odd" not in result.ids
        return record(journal, detector, observation, result, *more, **options)

    monkeypatch.setattr(recorder, "record", choosy)
    with pytest.warns(match="could not be judged or recorded"):
        results = client.assess([GOOD, GOOD | {"id": "odd"}, GOOD])
    assert [x.get("record") for x in results] == [1, None, 2]


def test_one_segment_too_many_fails_alone(client, monkeypatch):
    monkeypatch.setattr(assessor, "MAX_SEGMENTS", 2)
    results = client.assess([GOOD | {"segment": name} for name in "abca"])
    assert ["error" in x for x in results] == [False, False, True, False]


def test_only_the_probes_and_the_docs_need_no_token(client):
    routes = client.get("/openapi.json").json()["paths"]
    assert len(routes) == 7
    for given in ("", "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer é"):
        headers = {"authorization": given.encode()}
        for path, methods in routes.items():
            status = client.request(*methods, path.format(record=1), headers=headers).status_code
            assert status == (200 if path in ("/healthz", "/readyz") else 401), path
    page = client.get("/docs", headers={"authorization": ""}).text
    assert all(path in page for path in routes) and "answer_error_probability" in page
    assert "<script" not in page and "http" not in page
    assert client.get("/api/run", headers={"x-layerknn-token": TOKEN}).status_code == 401


def test_malformed_and_large_requests_are_refused(client, monitor):
    for body, status in [
        (b"", 400),
        (b"\xff\xfe{", 400),
        (b"[" * 100_000, 400),
        (b"[]", 422),
        (b'{"inputs": {}}', 422),
        (json.dumps({"inputs": [GOOD], "segment": "acme", "\ud800": 0}), 422),
        (json.dumps({"inputs": [GOOD] * (bodies.MOST_INPUTS + 1)}), 413),
        (b" " * (bodies.MOST_BYTES + 1), 413),
        (iter([b" " * 2**20] * 11), 413),
    ]:
        response = client.post("/v1/assess", content=body)
        assert response.status_code == status and response.json()["detail"]
    assert client.assess([]) == [] and monitor.journal_info()["records"] == 0
    chunked = iter([b'{"inputs": [', json.dumps(GOOD).encode(), b"]}"])
    assert client.post("/v1/assess", content=chunked).json()["results"][0]["accepted"]


def test_headers_without_an_end_are_refused(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 20_000)
        assert connection.recv(100).split()[1] == b"400"


def test_a_body_that_never_comes_gives_up_its_place(serve, monitor, monkeypatch):
    monkeypatch.setattr(api, "BODY_SECONDS", 0.05)
    client = serve(monitor, max_waiting=1)
    head = f"POST /v1/assess HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
    for length, status in (100, b"408"), (10**12, b"413"):
        with socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE) as connection:
            connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode())
            assert connection.recv(100).split()[1] == status
    monkeypatch.setattr(api, "BODY_SECONDS", PATIENCE)
    assert client.assess([GOOD])


@pytest.mark.parametrize("limit", ["WAITING_REQUESTS", "WAITING_INPUTS", "WAITING_BYTES"])
def test_a_full_server_refuses_at_once_and_recovers(serve, held, monkeypatch, limit):
    monkeypatch.setattr(backlog, limit, 70 if limit == "WAITING_BYTES" else 2)
    client = serve(held.monitor)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(client.assess, [{"text": "hold"}]) for _ in range(2)]
        until(lambda: len(held.requests) == 2)
        waiting(client, 2)
        refused = client.send_inputs([GOOD])
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert client.get("/readyz").status_code == 200
        held.go.set()
    assert all(job.result() for job in jobs) and client.assess([GOOD])[0]["record"] == 3


@pytest.mark.sqlite
def test_a_locked_journal_gives_503_and_a_retry_is_recorded_once(client, monitor, run, monkeypatch):
    monkeypatch.setattr(background, "STALLED_SECONDS", 0.2)
    with closing(sqlite3.connect(run / "journal.sqlite", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")

        def is_down():
            for _ in range(2):
                assert client.send_inputs([GOOD | {"id": "a"}]).status_code == 503
            probes = [client.get(x).status_code for x in ("/healthz", "/readyz")]
            return probes == [200, 503] and client.figures()["layerknn_journal_up"] == 0

        until(is_down)  # A slow read may get the first requests refused before they have waited.
    monkeypatch.setattr(background, "STALLED_SECONDS", PATIENCE)
    assert client.assess([GOOD | {"id": "a"}])[0]["record"] == 1
    assert client.get("/readyz").status_code == 200 and monitor.journal_info()["records"] == 1


@pytest.mark.slow
@pytest.mark.sqlite
@pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")
def test_a_database_that_hangs_or_is_gone_gives_503_until_it_is_back(serve, run, monkeypatch):
    from benchmarks.postgres import PostgresServer

    monkeypatch.setattr(background, "STALLED_SECONDS", 1)
    monkeypatch.setattr(watch, "_PATIENCE_SECONDS", 2)
    with PostgresServer(fsync="off") as database:
        client = serve(tickets.opened(run, journal=database.journal()))
        for number, (fail, recover) in enumerate(
            [
                (lambda: database.signal(signal.SIGSTOP), lambda: database.signal(signal.SIGCONT)),
                (database.kill, database.start),
            ],
            start=1,
        ):
            inputs = [GOOD | {"id": number}]
            fail()
            try:
                paths = "/readyz", "/v1/status", "/v1/records/1"
                responses = [client.send_inputs(inputs), *map(client.get, paths)]
                assert client.figures()["layerknn_journal_up"] == 0
            finally:
                recover()
            assert [x.status_code for x in responses] == [503] * 4
            until(lambda: client.get("/readyz").is_success)
            assert (
                until(lambda x=inputs: client.send_inputs(x).json().get("results"))[0]["record"]
                == number
            )


@pytest.mark.both_databases
@pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")
def test_it_stays_ready_for_reviewers_until_its_journal_has_moved(serve, monitor, run, tmp_path):
    client = serve(tickets.opened(run, journal=monitor._state.journal.path))
    monitor.limit_journal(10**6)
    large = {"text": f"poison {secrets.token_hex(300_000)}"}  # PostgreSQL cannot compress it.
    with pytest.warns(match="reached its limit"):
        assert client.send_inputs([large] * 2).status_code == 503
    assert [client.head(x).status_code for x in ("/readyz", "/healthz")] == [200, 200]
    assert client.get("/v1/status").status_code == 200
    monitor.limit_journal(10**7)
    assert client.send_inputs([large] * 2).status_code == 200
    old = monitor._state.journal.path
    monitor.copy_journal(tmp_path / "new")
    assert client.get("/readyz").status_code == 503
    with pytest.raises(lk.Error, match="has been copied to"):
        serve(tickets.opened(run, journal=old))


def test_a_model_that_has_changed_gives_503(serve, run):
    sign = [1]
    client = serve(tickets.opened(run, lambda texts: sign[0] * tickets.scores(texts)))
    sign[0] = -1
    with pytest.warns(match="gives other results"):
        assert client.send_inputs([GOOD]).status_code == 503
    sign[0] = 1
    assert client.assess([GOOD])[0]["accepted"]


def test_a_link_and_its_cookie_work_across_two_servers(serve, run):
    one, other = (serve(tickets.opened(run)).base_url for _ in range(2))
    token = lk.make_link(lk.Run.open(run), "Ada").partition("?")[2]
    # A load balancer's own address has no port.
    with httpx.Client(headers={"host": "localhost"}, trust_env=False) as browser:
        ticket = browser.get(f"{one}?{token}").headers["location"].removeprefix("./")
        key = browser.get(f"{other}{ticket}").text.partition('givenKey = "')[2][:64]
        for address in one, other:
            assert key not in browser.get(f"{address}{ticket}").text
            data = browser.get(f"{address}api/run", headers={"x-layerknn-token": key})
            assert data.json()["name"] == "Ada"


@pytest.mark.parametrize(
    ("token", "options", "words"),
    [
        ("", [], "export LAYERKNN_API_TOKEN"),
        (TOKEN, ["--webhook", "file:///secret-path"], "no address"),
        (TOKEN, ["--webhook-inputs"], "needs --webhook"),
        (TOKEN, ["--learn-every", "5"], "like 30m"),
    ],
)
def test_it_does_not_start_with_a_wrong_setting(run, token, options, words):
    arguments = ["serve", str(run), "--port", "0", *options]
    result = CliRunner().invoke(main, arguments, env={"LAYERKNN_API_TOKEN": token})
    assert result.exit_code and words in result.output and "secret-path" not in result.output


def test_sigterm_finishes_the_requests_under_way(run, tmp_path):
    log, body = tmp_path / "log", json.dumps({"inputs": [GOOD]}).encode()
    stopped = threading.Event()

    def slowly():
        yield body[:5]
        stopped.wait(PATIENCE)
        yield body[5:]

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", client.base_url.port))

    with launch(run, log) as process, ThreadPoolExecutor(1) as pool:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:"), log.read_text()
            with Client(address) as client:
                job = pool.submit(client.post, "/v1/assess", content=slowly())
                waiting(client, 1)
                process.send_signal(signal.SIGTERM)
                until(refuses)
                stopped.set()
                assert job.result().json()["results"][0]["record"] == 1
            assert process.wait(PATIENCE) == 0
        finally:
            stopped.set()
            process.kill()
        assert process.stdout.read() == "" and TOKEN not in log.read_text()
