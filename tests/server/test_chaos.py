"""Two servers, two reviewers and a scheduled `learn` on one PostgreSQL journal, under SIGKILL.

LAYERKNN_CHAOS_ROUNDS=20 makes it longer, and LAYERKNN_CHAOS_SEED gives other moments.
"""

import os
import random
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count

import httpx
import psutil
import pytest

import layerknn as lk
from layerknn.journal import class_notes, outbox
from tests.server import tickets
from tests.server.conftest import PATIENCE, TOKEN, Client, launch, until

ROUNDS = int(os.environ.get("LAYERKNN_CHAOS_ROUNDS", 1))
SEED = int(os.environ.get("LAYERKNN_CHAOS_SEED", 0))
# A dead server's turn to learn goes to the other one sooner.
SHORT_LEASE = "from layerknn.server import schedule; schedule.LEASE_SECONDS = 2"


class Machine:
    """A server that is started again when it has ended."""

    def __init__(self, start):
        self._start, self.address, self._ended = start, "", False
        self._process = start()
        self._keeper = threading.Thread(target=self._keep)
        self._keeper.start()

    def _keep(self):
        while True:
            with self._process as process:
                self.address = process.stdout.readline().strip()
                process.wait()
            self.address = ""
            if self._ended:
                return
            self._process = self._start()

    def learns(self):
        with suppress(psutil.NoSuchProcess):
            return bool(psutil.Process(self._process.pid).children())

    def kill(self):
        """Also ends its `learn`, as a power cut would."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self):
        self._ended = True
        while self._keeper.is_alive():
            self.kill()
            self._keeper.join(0.1)


class Traffic:
    """Programs and reviewers, who try either server until one has acknowledged."""

    def __init__(self, machines, run):
        self.machines, self.run, self.ending = machines, run, threading.Event()
        self.results, self.truth, self.answers, self.failures = {}, {}, {}, 0
        self.client = httpx.Client(trust_env=False, timeout=PATIENCE)

    def post(self, path, body, headers):
        end = time.monotonic() + PATIENCE
        while time.monotonic() < end:
            with suppress(httpx.TransportError):
                address = secrets.choice(self.machines).address
                response = self.client.post(f"{address}{path}", json=body, headers=headers)
                if response.status_code != 503:
                    return response.raise_for_status().json()
            self.failures += 1
            time.sleep(0.05)
        raise TimeoutError(path)

    def send(self, name):
        headers = {"authorization": f"Bearer {TOKEN}"}
        for turn in count():
            inputs, labels = tickets.inputs(3, [SEED, ord(name), turn], f"{name}{turn}-")
            self.truth |= zip((x["id"] for x in inputs), labels, strict=True)
            results = self.post("/v1/assess", {"inputs": inputs}, headers)["results"]
            self.results |= {x["id"]: x for x in results}
            if turn % 4 == 0:  # As if the reply had been lost.
                assert self.post("/v1/assess", {"inputs": inputs}, headers)["results"] == results
            if self.ending.wait(0.15):
                return

    def review(self, name, link, identity, numbers):
        headers = {"x-layerknn-token": link.partition("token=")[2], "x-layerknn-journal": identity}
        seat = {"holder": name, "reviewer": name}
        while not self.ending.wait(0.2):
            hand = self.post("/api/next", seat | {"count": 2, "have": []}, headers)
            for item in hand["items"]:
                record, label = item["record"], self.truth[item["id"]]
                step = {"kind": "answer", "key": secrets.token_hex(), "records": [record]}
                self.post("/api/act", seat | step | {"label": numbers[label]}, headers)
                self.answers[record] = label


@pytest.mark.slow
def test_nothing_that_was_acknowledged_is_lost_or_doubled(run, inbox, tmp_path):
    from benchmarks.postgres import PostgresServer

    draws, log = random.Random(SEED), tmp_path / "log"
    inbox.status = lambda message: 500 if len(inbox.attempts) % 7 == 0 else 200
    with ExitStack() as stack:
        database = stack.enter_context(PostgresServer(fsync="off", synchronous_commit="off"))
        shared = lk.Run.open(run, journal=(url := database.journal()))
        journal, rows = shared._state.journal, len(shared.repository)
        options = "--journal", url, "--webhook", inbox.url, "--learn-every", "5s"
        machines = []
        for _ in range(2):
            machines.append(Machine(lambda: launch(run, log, *options, before=SHORT_LEASE)))
            stack.callback(machines[-1].close)
        links = {name: lk.make_link(shared, name) for name in ("Ada", "Bo")}
        page = (
            journal.identity(),
            dict(zip(tickets.NAMES, class_notes.numbers(journal, 3)[0], strict=True)),
        )
        until(lambda: all(x.address for x in machines))
        traffic = Traffic(machines, shared)
        stack.enter_context(traffic.client)
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(traffic.send, name) for name in "ab"]
            jobs += [pool.submit(traffic.review, *x, *page) for x in links.items()]

            def amid_traffic(condition):
                done = len(traffic.answers) + 2
                until(
                    lambda: (
                        len(traffic.answers) >= done or any(x.result() for x in jobs if x.done())
                    )
                )
                time.sleep(draws.uniform(0, 1))
                return until(lambda: time.sleep(0.1) or condition())

            def kill(victim):
                victim.kill()
                if victim is database:
                    time.sleep(draws.uniform(0, 0.5))
                    database.start()

            try:
                for _ in range(ROUNDS):
                    # One learn is cut short, and another gets through before the next kills.
                    amid_traffic(lambda: True)
                    kill(database)
                    learner = amid_traffic(lambda: next(filter(Machine.learns, machines), None))
                    kill(learner)
                    size = len(shared._current().repository)
                    amid_traffic(lambda x=size: len(shared._current().repository) > x)
                    others = [database, *(x for x in machines if x is not learner)]
                    for victim in draws.sample(others, 2):
                        kill(victim)
                        amid_traffic(lambda: True)
            finally:
                traffic.ending.set()
        for job in jobs:
            job.result()
        assert traffic.failures and len(traffic.answers) >= 8

        def announced():
            return {x["data"]["record"]: x["data"]["label"] for x in inbox.of_type("item.answered")}

        until(lambda: announced() == traffic.answers and not outbox.waiting(journal))
        assert len({x["id"] for x in inbox.of_type("item.answered")}) == len(traffic.answers)
        repeats = len(inbox.taken) - len({x["id"] for x in inbox.taken})
        assert repeats <= 6 * ROUNDS, "Only a kill repeats one, and at most one on each server."
        until(lambda: time.sleep(0.2) or len(shared.repository) == rows + len(traffic.answers))

        records = journal.records()["number"].tolist()
        assert journal.ids(records) == {x["record"]: name for name, x in traffic.results.items()}
        assert len(records) == len(traffic.results) == len(traffic.truth)
        assert {
            x: tickets.NAMES[y] for x, y in shared.reviews()["label"].items()
        } == traffic.answers
        doubtful = {x["record"] for x in traffic.results.values() if not x["accepted"]}
        assert doubtful <= {*shared.queue().index, *traffic.answers}
        until(lambda: all(x.address for x in machines))
        own = shared.status().to_dict()
        for machine in machines:
            with Client(machine.address) as client:
                for name in ("inputs", "open_items", "budgets", "unlearnt"):
                    until(lambda x=name, y=client: y.get("/v1/status").json().get(x) == own[x])
                for result in draws.sample(list(traffic.results.values()), 10):
                    record = client.get(f"/v1/records/{result['record']}").json()
                    assert record.items() >= result.items()
    said = log.read_text()
    assert "Traceback" not in said, said
    assert not [x for x in (database.password, TOKEN, "secret-path") if x in said]
