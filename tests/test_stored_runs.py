"""A run folder in format version 1 gives the answers that it gave when it was written.

The command line built data/run-v1/run from made-up images. Rows were then added, removed and
relabelled, and the detector was fitted. Never write these files again: make new code read them.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import layerknn as lk
from layerknn.cli import main
from layerknn.data.settings import Settings
from layerknn.web.gallery import Gallery

V1 = Path(__file__).parent / "data" / "run-v1"
ANSWERS = dict(np.load(V1 / "answers.npz"))
INPUTS = torch.tensor(np.load(V1 / "inputs.npz")["x"])
EXACT = ["prediction", "second_opinion", "accepted", "prediction_set", "decision_change"]
ROUNDED = ["confidence", "error_probability", "ood_score", "ood_p_value", "layer_uncertainty"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(V1 / "run", tmp_path / "run")


@pytest.fixture(scope="module")
def model():
    return runpy.run_path(V1 / "v1_model.py")["make"]()


def test_the_repository_is_whole(run):
    repo = lk.Repository.open(run)
    repo.verify()
    assert (repo.metric, repo.class_names) == ("braycurtis", ("ant", "bee", "çigale"))
    np.testing.assert_array_equal(repo.ids, ANSWERS["stored_ids"])
    np.testing.assert_array_equal(repo.labels, ANSWERS["stored_labels"])
    gallery = Gallery(repo, [])
    picture = gallery.read(*gallery.stored(["000"]))
    np.testing.assert_allclose(picture.pixels[:, :, 0], 255 * ANSWERS["first_image"][0], atol=1)


def test_the_monitor_gives_the_same_answers(run, model):
    result = lk.Monitor.open(run, model).assess(INPUTS)
    for name in ("ids", "labels", "distances"):
        np.testing.assert_array_equal(getattr(result.table, name), ANSWERS[f"table_{name}"])
    for name in EXACT:
        np.testing.assert_array_equal(getattr(result, name), ANSWERS[name], name)
    for name in ROUNDED:
        np.testing.assert_allclose(getattr(result, name), ANSWERS[name], rtol=1e-5, err_msg=name)


def test_the_papers_detector_gives_the_same_answers(run, model):
    activations = lk.capture(model, INPUTS)
    table = lk.Repository.open(run).search(activations, k=5)
    result = lk.Detector.load(V1 / "paper-detector.json").assess(table, activations.outputs)
    np.testing.assert_allclose(result.error_probability, ANSWERS["paper_error_probability"], 1e-5)


def test_the_command_line_gives_the_same_answers(run):
    arguments = ["assess", run, V1 / "inputs.npz", "--model", V1 / "v1_model.py:make", "--json"]
    rows = json.loads(CliRunner().invoke(main, list(map(str, arguments))).stdout)
    found = [row["error_probability"] for row in rows]
    np.testing.assert_allclose(found, ANSWERS["error_probability"], rtol=1e-5)
    assert [row["accepted"] for row in rows] == ANSWERS["accepted"].tolist()


def test_every_setting_of_version_1_is_read():
    stored = {
        **{"model": "timm:resnet18", "preprocessor": "/models/tokens", "input_kind": "image"},
        **{"max_length": 128, "image_size": [32, 24], "channels": 3, "pixel_max": 255.0},
        **{"mean": [0.5], "std": [0.2, 0.3, 0.4], "feature_columns": ["height", "weight"]},
        **{f"{role}_column": role.title() for role in ("text", "label", "id", "image")},
    }
    settings = Settings.from_metadata({"cli": {"version": 1, **stored}}, V1)
    assert {name: getattr(settings, name) for name in stored} == stored


def test_it_can_still_be_changed(run, model):
    repo = lk.Repository.open(run)
    repo.add(lk.capture(model, INPUTS[:1]), [2], ids=["new"])
    repo.remove(["NA"])
    changed = lk.Repository.open(run)
    changed.verify()
    assert changed.ids.tolist() == [*ANSWERS["stored_ids"][:-1], "new"]
