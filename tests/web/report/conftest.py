import json
import re
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import layerknn as lk
from tests.web.browsing import new_context

MARKUP = '</script><img src=x onerror="document.title=1"><!-- & {{ 7*7 }}'
CLASSES = ['=cat, "tabby"', f"dog {MARKUP}", "pájaro"]
FLIPPED = [0, 1, 2]


def clusters(count, seed, noise):
    generator = torch.manual_seed(seed)
    labels = torch.arange(count) % 3
    return noise * torch.randn(count, 4, generator=generator) + 3 * torch.eye(3, 4)[labels], labels


def texts(kind, inputs, labels):
    """A batch whose texts and ids are full of markup."""
    numbers = range(len(labels))
    return {
        "inputs": inputs,
        "labels": labels,
        "text": [f"{kind} número {number} {MARKUP}" for number in numbers],
        "id": [f"-{kind}{number}</script>" for number in numbers],
    }


@pytest.fixture(scope="session")
def class_names():
    return CLASSES


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def model():
    """Says the class of the largest of the first three features."""
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3))
    for layer in model[0], model[2]:
        nn.init.eye_(layer.weight)
        nn.init.constant_(layer.bias, 1)
    return model


@pytest.fixture(scope="session")
def build(model):
    """Builds and fits a run whose first three training labels are wrong."""

    def build(path, max_risk=0.1, **options):
        inputs, labels = clusters(300, 0, 0.8)
        inputs[FLIPPED] = 3 * torch.eye(3, 4)
        labels[FLIPPED] = (labels[FLIPPED] + 1) % 3
        data = texts("train", inputs, labels)
        monitor = lk.Monitor.build(model, data, path, class_names=CLASSES, **options)
        return monitor.fit(clusters(600, 1, 1.4), max_risk=max_risk)

    return build


@pytest.fixture(scope="session")
def monitor(build, tmp_path_factory):
    return build(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def test_data():
    """400 inputs. The last is far from everything, and the model is sure of it."""
    inputs, labels = clusters(400, 2, 1.4)
    inputs[-1] = torch.tensor([60, 0, 0, 40])
    return texts("test", inputs, labels)


@pytest.fixture(scope="session")
def report(monitor, test_data, tmp_path_factory):
    return monitor.report(test_data, tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture(scope="session")
def content():
    """Reads the data that a report's script gets."""

    def content(path):
        page = path.read_text(encoding="utf-8")
        return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])

    return content


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page logs anything or asks for another address."""
    context = new_context(browser, offline=True)
    complaints, allowed = [], ["data:", "blob:"]
    context.on("console", lambda message: complaints.append(message.text))
    context.on("weberror", lambda error: complaints.append(error.error))
    context.on(
        "request", lambda sent: sent.url.startswith(tuple(allowed)) or complaints.append(sent.url)
    )

    def visit(path, view="overview"):
        allowed.append(path.as_uri())
        page = context.new_page()
        page.goto(f"{path.as_uri()}#{view}")
        return page

    yield visit
    context.close()
    assert not complaints
