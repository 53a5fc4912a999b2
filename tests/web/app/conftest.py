import shutil
import socket
import threading
from dataclasses import dataclass

import httpx
import pytest
import torch
import uvicorn

import layerknn as lk
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.repository import Repository
from layerknn.web import guard, routes
from tests.web.report.conftest import (  # noqa: F401
    browser,
    build,
    clusters,
    content,
    markup,
    model,
    texts,
)

TOKEN = "a-token-for-the-tests-only"


@pytest.fixture(scope="session")
def recorded(build, tmp_path_factory):  # noqa: F811
    """A run whose journal has usual inputs, and then a group that is far from the training data."""
    monitor = build(tmp_path_factory.mktemp("recorded"))
    monitor.assess(texts("usual", *clusters(200, 3, 1.4)), record=True, spot_check=0.2)
    noise = 0.1 * torch.randn(40, 4, generator=torch.manual_seed(4))
    strange = texts("strange", torch.tensor([4.0, 3, 0, 30]) + noise, torch.zeros(40, dtype=int))
    monitor.assess(strange, record=True, spot_check=0.3)
    return monitor.repository.path


@pytest.fixture
def run(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "run")


@pytest.fixture
def queue(run):
    return Queue(Journal.of(Repository.open(run)))


@pytest.fixture
def answers(queue):
    """Reads the journal's answers, by record number."""

    def answers():
        records = queue.journal.records()
        answered = records[records.answered]
        return dict(zip(answered["number"].tolist(), answered.labels.tolist(), strict=True))

    return answers


@pytest.fixture
def reopened(run, model):  # noqa: F811
    return lambda: lk.Monitor.open(run, model)


@dataclass
class Server:
    address: str
    client: httpx.Client

    def post(self, route, holder="tab", reviewer="Ada", **body):
        return self.client.post(
            f"api/{route}", json={"holder": holder, "reviewer": reviewer, **body}
        )


@pytest.fixture
def server(run):
    """The app on a free port of this machine, in a thread."""
    served, listener = routes.application(lk.Run.open(run)), socket.create_server(("127.0.0.1", 0))
    app = guard.Guard(served, guard.Rules(TOKEN, frozenset(["proxy.test"])))
    running = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    thread = threading.Thread(target=running.run, args=[[listener]])
    thread.start()
    base = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    headers = {"X-Layerknn-Token": TOKEN, "X-Layerknn-Journal": routes.current(served).identity()}
    with httpx.Client(base_url=base, headers=headers, trust_env=False, timeout=60) as client:
        yield Server(f"{base}?token={TOKEN}", client)
    running.should_exit = True
    thread.join()


@pytest.fixture
def context(browser):  # noqa: F811
    """The test fails if a script throws, or a page asks for anything from another machine."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    complaints, allowed = [], ("http://127.0.0.1:", "data:", "blob:", "file:")
    context.on("weberror", lambda error: complaints.append(error.error))
    context.on("request", lambda sent: sent.url.startswith(allowed) or complaints.append(sent.url))
    yield context
    context.close()
    assert not complaints
