import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from torch import nn

import layerknn as lk
from examples.serve_fastapi import create_app

INPUTS = np.random.default_rng(0).normal(size=(700, 4))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))


@pytest.fixture(scope="module")
def monitor(model, tmp_path_factory):
    labels = lk.capture(model, INPUTS).outputs.argmax(1)
    labels[::20] = (labels[::20] + 1) % 3
    monitor = lk.Monitor.build(model, (INPUTS[:200], labels[:200]), tmp_path_factory.mktemp("run"))
    return monitor.fit((INPUTS[200:], labels[200:]), max_risk=0.2, coverage=0.9)


@pytest.fixture
def client(monitor):
    with TestClient(create_app(monitor)) as client:
        yield client


def test_concurrent_requests_get_their_own_answers(client, monitor, model):
    def post(inputs):
        return client.post("/assess", json={"inputs": inputs.tolist()}).json()

    parts = np.split(INPUTS[300:348], 24)
    expected = [monitor.assess(part) for part in parts]
    # Each forward pass waits until three others are under way.
    together = threading.Barrier(4, timeout=60)

    def meet(*_):
        together.wait()

    with model[0].register_forward_hook(meet), ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(post, parts))
    for rows, result in zip(answers, expected, strict=True):
        assert [row["error_probability"] for row in rows] == result.error_probability.tolist()
        assert [row["accepted"] for row in rows] == result.accepted.tolist()
        assert [row["needs_review"] for row in rows] == (~result.accepted).tolist()
        assert [row["nearest_ids"] for row in rows] == result.table.ids[:, -1, :5].tolist()


@pytest.mark.parametrize(
    "inputs",
    [
        [],
        [[1.0, 2.0]],
        [[1.0] * 4, [1.0]],
        [["a"] * 4],
        [[0.5] * 4] * 257,
    ],
)
def test_bad_inputs_are_the_clients_error(client, inputs):
    assert client.post("/assess", json={"inputs": inputs}).status_code == 422


@pytest.mark.parametrize("odd", [[1.0, None, 1, 1], [1e39] * 4])
def test_an_input_that_cannot_be_judged_needs_review(client, odd):
    usual, row = client.post("/assess", json={"inputs": [[0.5] * 4, odd]}).json()
    assert not usual["problem"]
    assert row["needs_review"]
    assert "NaN or infinite" in row["problem"]


def test_without_a_valid_budget_everything_needs_review(monitor, model, tmp_path):
    changed = lk.Monitor.open(shutil.copytree(monitor.repository.path, tmp_path / "run"), model)
    changed.repository.remove([0])
    with TestClient(create_app(changed, record=True)) as client, pytest.warns(match="void"):
        rows = client.post("/assess", json={"inputs": INPUTS[:3].tolist()}).json()
    assert [row["needs_review"] for row in rows] == [True] * 3
    assert changed.status().inputs == 3


def test_whole_numbers_are_as_good_as_floats(client):
    whole, floats = (client.post("/assess", json={"inputs": [[x] * 4]}) for x in (1, 1.0))
    assert whole.status_code == 200
    assert whole.json() == floats.json()
