"""The run folders in data/run-v3 give the answers that they first gave. Its README describes them.

Never write these files again: make new code read them.
"""

import json
import runpy
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import layerknn as lk
from layerknn.web import app, guard
from tests.stored_release_2 import assert_same

V3 = Path(__file__).parent / "data" / "run-v3"
MODELS = runpy.run_path(str(V3 / "v3_models.py"))
# Each run's model, encoder and second model.
PARTS = {
    "run": ("insect_scores", None, "expert"),
    "tags": ("tag_scores", None, None),
    "entities": ("find_cities", "encode", None),
    "pool": (None, "encode", None),
}
FITTED = ["run", "tags", "entities"]
COLUMNS = [
    *("prediction", "confidence", "error_probability", "second_opinion", "answer"),
    *("answer_error_probability", "accepted", "asked", "ood_score", "ood_p_value"),
]
FIGURES = [
    *("inputs", "since", "until", "drift", "budget", "review_share", "asked_share"),
    *("spot_checks", "unanswered", "open_items", "unlearnt"),
]
ACCOUNT = ["kind", "classes", "limit", "verdict", "errors", "labels", "late", "covered"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def stored(file):
    return json.loads((V3 / f"{file}.json").read_text("utf-8"))


def opened(name, scratch):
    model, encoder, ask = map(MODELS.get, PARTS[name])
    folder = shutil.copytree(V3 / name, scratch / name)
    return lk.Monitor.open(folder, model, encoder=encoder, ask=ask)


def inputs(name, part="new"):
    given = stored("inputs")[name][part]
    return pd.DataFrame(given) if name == "run" else np.array(given) if name == "tags" else given


def plain(value):
    """As JSON holds it, with times in UTC."""

    def converted(x):
        if isinstance(x, datetime):
            return x.astimezone(UTC).isoformat()
        return x.tolist()

    return json.loads(json.dumps(value, default=converted))


def columns(frame):
    frame = frame.reset_index().astype(object)
    return frame.where(frame.notna(), None).to_dict("list")


def contents(monitor):
    repository = monitor.repository
    return {
        "rows": {x: getattr(repository, x) for x in ("ids", "labels", "class_names")},
        "queue": columns(monitor.queue()),
        "reviews": columns(monitor.reviews()),
    }


def verdicts(name, monitor):
    result = monitor.assess(inputs(name))
    return {x: getattr(result, x) for x in COLUMNS}


def figures(status):
    budgets = [
        {x: getattr(budget, x) for x in ACCOUNT} | {"allowance": float(budget.allowance)}
        for budget in status.budgets
    ]
    return {x: getattr(status, x) for x in FIGURES} | {"budgets": budgets}


def team(monitor):
    """What the review app shows to the lead whose personal link the journal has."""
    client = TestClient(
        app.application(monitor, guard.Rules("the-token-of-another-person"), 0),
        base_url="http://127.0.0.1",
        headers={"X-Layerknn-Token": stored("inputs")["link"]},
    )
    run = client.get("/api/run").json()
    client.headers["X-Layerknn-Journal"] = run["identity"]
    agreement = monitor.status().agreement
    return {
        **{x: run[x] for x in ("name", "lead", "guidance")},
        "proposals": client.get("/api/news").json()["proposals"],
        "disputes": [x["record"] for x in client.get("/api/disputes").json()],
        "reviewers": sorted(x.name for x in agreement.reviewers),
        "agreement": agreement.overall.value,
    }


@pytest.mark.parametrize("name", PARTS)
def test_it_has_the_same_rows_queue_and_reviews(name, tmp_path):
    monitor = opened(name, tmp_path)
    lk.Run.verify(monitor.repository.path)
    found = plain(contents(monitor))
    for table, expected in stored("answers")[name]["contents"].items():
        assert {column: found[table][column] for column in expected} == expected, table


@pytest.mark.parametrize("name", FITTED)
def test_it_gives_the_same_status_and_verdicts(name, tmp_path):
    monitor, expected = opened(name, tmp_path), stored("answers")[name]
    assert_same(plain(figures(monitor.status())), expected["status"])
    assert_same(plain(verdicts(name, monitor)), expected["verdicts"])
    # A journal knows a detector by this.
    assert monitor.detector._digest == expected["digest"]


@pytest.mark.parametrize("name", FITTED)
def test_its_last_learn_can_be_undone(name, tmp_path):
    monitor, expected = opened(name, tmp_path).undo_learn(), stored("answers")[name]["undone"]
    assert monitor.repository.ids.tolist() == expected["ids"]
    assert_same(plain(verdicts(name, monitor)), expected["verdicts"])


@pytest.mark.parametrize("name", FITTED)
def test_it_goes_on_learning(name, tmp_path):
    monitor = opened(name, tmp_path)
    before, queue = len(monitor.repository), monitor.queue()
    monitor.review(queue.index, queue["second_opinion"].tolist())
    assert monitor.learn().last_learn.stored >= len(queue) > 0
    assert monitor.queue().empty
    assert len(monitor.repository) > before


def test_it_knows_its_segments_and_its_team(tmp_path):
    monitor, expected = opened("run", tmp_path), stored("answers")["run"]
    assert_same(plain(figures(monitor.status(segment="north"))), expected["north"])
    assert_same(plain(team(monitor)), expected["team"])


def test_it_knows_recorded_inputs_and_does_not_ask_about_them_again(tmp_path):
    monitor = opened("run", tmp_path)
    MODELS["ASKED"].clear()
    assert monitor.assess(inputs("run", "recorded")).asked.any()
    assert not MODELS["ASKED"]
    again = monitor.assess(inputs("run", "recorded"), record=True)
    assert again.records.tolist() == stored("answers")["run"]["records"]


def test_the_pool_can_be_finished(tmp_path):
    monitor, truth = opened("pool", tmp_path), np.array(stored("inputs")["pool"]["truth"])
    assert not monitor.labels().attrs["proven"]
    while len(queue := monitor.queue()):
        monitor.review(queue.index, truth[queue["id"]]).learn()
    labels = monitor.labels()
    assert labels.attrs["proven"]
    assert labels.index.tolist() == list(range(len(truth)))
    assert (labels["label"] != truth).mean() <= 0.2
