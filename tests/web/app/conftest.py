import shutil
import socket
import threading
import time

import httpx
import pytest
import torch
import uvicorn
from playwright.sync_api import expect

import layerknn as lk
from layerknn.journal.journal import Journal
from layerknn.journal.queue import Queue
from layerknn.repository import Repository
from layerknn.web import app, guard, links
from tests.web.browsing import new_context, strike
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
UNLABELLED = """[...document.querySelectorAll("button, input, a, select, audio")]
  .filter((x) => x.checkVisibility())
  .filter((x) => !(x.innerText || x.ariaLabel || x.title || x.labels?.length))"""


def sign_in(context, address, name="Ada"):
    page = context.new_page()
    page.goto(address)
    if name:
        expect(page.locator("form input")).to_be_focused()
        page.keyboard.type(f"{name}\n")
    return page


def on_screen(page, queue):
    """The item that the page shows."""
    heading = page.locator(".heading h2").text_content()
    return next(x for x in queue.items(range(300), evidence=False) if heading == f"Input #{x.id}")


def press(page, queue, *bursts):
    """Acts on the item on the screen, and returns it."""
    item = on_screen(page, queue)
    strike(page, *bursts)
    return item


def saved(page):
    expect(page.locator("#last")).to_contain_text("✓ Saved")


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


class Server:
    """The app on a free port of this machine, in a thread. `client` has the app's own token."""

    def __init__(self, run):
        self.run, self.port = lk.Run.open(run), 0
        self.start()
        self.base = f"http://127.0.0.1:{self.port}/"
        self.address = f"{self.base}?token={TOKEN}"
        identity = self.run._state.journal.identity()
        headers = {"X-Layerknn-Token": TOKEN, "X-Layerknn-Journal": identity}
        self.client = httpx.Client(base_url=self.base, headers=headers, trust_env=False, timeout=60)

    def start(self, second_share=0, wrap=lambda served: served, **rules):
        listener = socket.create_server(("127.0.0.1", self.port))
        # As in `layerknn review`. Without it each small answer waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        rules = guard.Rules(TOKEN, frozenset(["proxy.test"]), **rules)
        served = wrap(app.application(self.run, rules, second_share))
        # By default it closes an idle connection just when the client last reuses one, and waits
        # for ever for one that a browser opened as it stopped.
        patience = {"timeout_keep_alive": 600, "timeout_graceful_shutdown": 10}
        config = uvicorn.Config(served, log_config=None, lifespan="off", ws="none", **patience)
        self._running = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._running.run, args=[[listener]])
        self._thread.start()

    def stop(self):
        self._running.should_exit = True
        self._thread.join()

    def restart(self, **options):
        self.stop()
        self.start(**options)

    def learnt(self):
        """Waits for the end of the `learn` that is running or due."""
        while not self.client.get("api/news").json()["learning"]["result"]:
            time.sleep(0.05)

    def link(self, name, lead=False):
        return links.make_link(self.run, name, lead=lead, address=self.base)

    def post(self, route, holder="tab", reviewer="Ada", link=None, **body):
        headers = link and {"X-Layerknn-Token": link.partition("token=")[2]}
        body = {"holder": holder, "reviewer": reviewer, **body}
        return self.client.post(f"api/{route}", json=body, headers=headers)


@pytest.fixture
def server(run):
    server = Server(run)
    with server.client:
        yield server
    server.stop()


@pytest.fixture
def contexts(browser):  # noqa: F811
    """Makes browsers that share nothing, one for each person.

    The test fails if a script throws, or a page asks for anything from another machine.
    """
    made, complaints, allowed = [], [], ("http://127.0.0.1:", "data:", "blob:", "file:")

    def new(width=1280):
        made.append(context := new_context(browser, width))
        context.on("weberror", lambda error: complaints.append(error.error))
        context.on("request", lambda x: x.url.startswith(allowed) or complaints.append(x.url))
        return context

    yield new
    for context in made:
        context.close()
    assert not complaints


@pytest.fixture
def context(contexts):
    return contexts()
