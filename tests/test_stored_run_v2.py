"""A run folder in format version 2, with its journal, gives the answers that it first gave.

data/run-v2/run has an encoder, a view, budgets of classes, rows of no class, and open and answered
items, and it has learnt once. Never write these files again: make new code read them.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import layerknn as lk

V2 = Path(__file__).parent / "data" / "run-v2"
INPUTS = torch.tensor(np.load(V2 / "inputs.npz")["x"])
COLUMNS = [
    *("prediction", "confidence", "error_probability", "second_opinion", "probabilities"),
    *("answer", "accepted", "prediction_set", "ood_score", "ood_p_value"),
]


def opened(scratch):
    parts, run = runpy.run_path(V2 / "v2_model.py"), shutil.copytree(V2 / "run", scratch / "run")
    return lk.Monitor.open(run, parts["make"](), encoder=parts["encode"])


def answers(monitor):
    result, status = monitor.assess(INPUTS), monitor.status()
    queue, reviews = monitor.queue().reset_index(), monitor.reviews().reset_index()
    return {
        **{name: getattr(result, name).tolist() for name in COLUMNS},
        "nearest": result.table.ids[:, :, 0].tolist(),
        "stored_ids": monitor.repository.ids.tolist(),
        "stored_labels": monitor.repository.labels.tolist(),
        **{f"queue_{x}": queue[x].tolist() for x in ("record", "id", "prediction")},
        **{f"reviews_{x}": reviews[x].tolist() for x in ("record", "id", "label")},
        "status": [status.inputs, status.spot_checks, status.review_share],
    }


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_gives_the_same_answers(tmp_path):
    monitor = opened(tmp_path)
    monitor.repository.verify()
    found = answers(monitor)
    for name, expected in json.loads((V2 / "answers.json").read_text("utf-8")).items():
        if np.array(expected).dtype.kind == "f":
            np.testing.assert_allclose(found[name], expected, 1e-3, 1e-5, err_msg=name)
        else:
            assert found[name] == expected, name


def test_its_last_learn_can_be_undone(tmp_path):
    monitor = opened(tmp_path)
    assert lk.UNKNOWN in monitor.repository.labels
    assert monitor.undo_learn().repository.ids.tolist() == [f"t{row}" for row in range(60)]


def test_it_goes_on_learning(tmp_path):
    monitor = opened(tmp_path)
    before, queue = len(monitor.repository), monitor.queue()
    monitor.review(queue.index, queue["second_opinion"]).learn()
    assert monitor.queue().empty
    assert len(monitor.repository) > before
