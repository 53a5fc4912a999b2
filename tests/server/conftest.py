import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import uvicorn

import layerknn as lk
from layerknn.server import api, background, lifecycle, watch, webhooks
from layerknn.server.webhooks import Receiver
from layerknn.web.hosting import Hosting
from tests.server import tickets

TOKEN = "a-token-for-the-tests-only"
ROOT = Path(__file__).parents[2]
MODEL = ["--model", "tests.server.tickets:model", "--encoder", "tests.server.tickets:encoder"]
# A server would take a loaded machine for a fault. So time-outs are this long, unless tested.
PATIENCE = 300
# The same, for a server in a process of its own.
PATIENT = (
    "from layerknn.server import background, watch\n"
    f"background.STALLED_SECONDS = watch._PATIENCE_SECONDS = {PATIENCE}; background.NICENESS = 0"
)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(api, "BODY_SECONDS", PATIENCE)
    monkeypatch.setattr(background, "STALLED_SECONDS", PATIENCE)
    monkeypatch.setattr(watch, "_PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", PATIENCE)
    monkeypatch.setattr(webhooks, "LEASE_SECONDS", PATIENCE)
    monkeypatch.setattr(background, "NICENESS", 0)


def until(condition):
    """Returns the first true value of `condition`."""
    end = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < end, "It did not happen in time."
        time.sleep(0.03)
    return found


class Client(httpx.Client):
    def __init__(self, address):
        headers = {"authorization": f"Bearer {TOKEN}"}
        super().__init__(base_url=address, headers=headers, trust_env=False, timeout=PATIENCE)

    def send_inputs(self, inputs):
        return self.post("/v1/assess", content=json.dumps({"inputs": inputs}))

    def assess(self, inputs):
        return self.send_inputs(inputs).raise_for_status().json()["results"]

    def figures(self):
        lines = self.get("/metrics").text.splitlines()
        pairs = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {name: float(value) for name, _, value in pairs}


@contextmanager
def served(monitor, **duties):
    """A client of a server in this process, on a free port."""
    duties = lifecycle.Duties(**duties)
    receiver = duties.webhook and Receiver.of(duties.webhook, TOKEN)
    with Hosting("127.0.0.1", 0, (), 0, None, ()).site() as site:
        gate, chores = lifecycle.assembled(monitor, site, TOKEN, receiver, duties, {"threads": 1})
        server = uvicorn.Server(site.config(gate, 5))
        thread = threading.Thread(target=server.run, args=[[site.listener]], daemon=True)
        thread.start()
        try:
            with lifecycle.running(chores), Client(site.address) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def environment(**more):
    paths = [str(ROOT), str(Path(lk.__file__).parents[1])]
    own = {"PYTHONPATH": os.pathsep.join(paths), "LAYERKNN_API_TOKEN": TOKEN, "no_proxy": "*"}
    return os.environ | own | more


def launch(run, log, *options, before="", **variables):
    """`layerknn serve` in a process of its own, in which torch cannot be imported."""
    code = (
        "import sys\n"
        "class Without:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'torch': raise ImportError(name)\n"
        f"sys.meta_path.insert(0, Without())\n{PATIENT}\n{before}\n"
        "from layerknn.cli import main; main()"
    )
    words = ["serve", run, *MODEL, "--port", 0, *options]
    with Path(log).open("a") as errors:
        return subprocess.Popen(
            [sys.executable, "-c", code, *map(str, words)],
            env=environment(**variables),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )


class Inbox(ThreadingHTTPServer):
    """Receives webhooks. `status` gives the answer to a message, and those with 200 are `taken`."""

    def __init__(self):
        self.attempts, self.taken, self.status = [], [], lambda message: 200
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook/secret-path"

    def of_type(self, kind):
        return [x for x in self.taken if x["type"] == kind]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(length := int(self.headers.get("content-length", 0)))
        if len(body) < length:  # Its sender has been killed.
            return
        self.server.attempts.append((self.path, self.headers, body))
        if (status := self.server.status(message := json.loads(body or "{}"))) == 200:
            self.server.taken.append(message)
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Inbox() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tickets"
    data = tickets.labelled(900, 0)
    lk.Monitor.from_labelled(
        tickets.scores, data, folder, tickets.vectors, 0.1, class_names=tickets.NAMES
    )
    return folder


@pytest.fixture
def run(built, tmp_path):
    return shutil.copytree(built, tmp_path / "tickets")


@pytest.fixture
def monitor(run):
    return tickets.opened(run)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda monitor, **duties: stack.enter_context(served(monitor, **duties))


@pytest.fixture
def client(serve, monitor):
    return serve(monitor)
