import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import layerknn as lk

INPUTS = torch.randn(900, 6, generator=torch.manual_seed(0))
LABELS = torch.arange(900) % 3

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts the label of only")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))


def assert_same(remote, local):
    remote, local = lk.Repository.open(remote.repository.path), local.repository
    remote.verify()
    assert np.array_equal(remote.ids, local.ids) and np.array_equal(remote.labels, local.labels)
    for layer in local.layers:
        rows = np.arange(len(local))
        np.testing.assert_allclose(
            remote._vectors(layer, rows),
            local._vectors(layer, rows),
            1e-4,
        )
    assert remote._previews(local.ids) == local._previews(local.ids)
    assert remote._metadata == local._metadata
    (shard,) = remote._snapshot.manifest.shards
    assert len(list((remote.path / "shards").iterdir())) == len(shard.files)


@pytest.mark.slow
def test_a_build_equals_the_local_one_and_is_usable(client, model, tmp_path):
    ids = [f"row {i}" for i in range(900)]
    remote = lk.Monitor.build(model, (INPUTS, LABELS), tmp_path / "a", ids=ids, client=client)
    assert_same(remote, lk.Monitor.build(model, (INPUTS, LABELS), tmp_path / "b", ids=ids))
    remote.fit((INPUTS + 0.3, LABELS), client=client)
    scores = (remote.assess(INPUTS[:9], client=c).error_probability for c in (client, None))
    assert np.array_equal(*scores)


def test_a_stream_of_unknown_length_builds_too(client, model, tmp_path):
    stream = zip(INPUTS.split(64), LABELS.split(64), strict=True)
    remote = lk.Monitor.build(model, stream, tmp_path / "a", client=client)
    assert_same(remote, lk.Monitor.build(model, (INPUTS, LABELS), tmp_path / "b"))


def test_bad_input_leaves_no_folder(client, model, tmp_path):
    inputs = INPUTS.clone()
    inputs[700, 0] = np.nan
    with pytest.raises(lk.Error, match="Sample 700 has the value nan"):
        lk.Monitor.build(model, (inputs, LABELS), tmp_path / "run", client=client)
    model.lock = threading.Lock()
    with pytest.raises(lk.Error, match="cannot be sent to the workers"):
        lk.Monitor.build(model, (INPUTS, LABELS), tmp_path / "run", client=client)
    assert not (tmp_path / "run").exists()


def test_a_worker_that_cannot_see_the_folder_says_so(client, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lk.Error, match="cannot see the folder"):
        lk.Monitor.build(model, (INPUTS, LABELS), Path("/proc/self/cwd/run"), client=client)


def test_a_worker_killed_between_writing_and_reporting_leaves_each_row_once(
    client, killing, model, tmp_path
):
    with killing("layerknn.store.shards", "ShardWriter", "close"):
        remote = lk.Monitor.build(model, (INPUTS, LABELS), tmp_path / "a", client=client)
    assert_same(remote, lk.Monitor.build(model, (INPUTS, LABELS), tmp_path / "b"))


@pytest.mark.slow
def test_an_encoder_of_texts_runs_on_the_workers(client, tmp_path):
    def counts(texts):
        return np.array([[text.count(digit) for digit in "012"] for text in texts], float)

    data = [f"{index % 3}" * (1 + index % 7) for index in range(200)], LABELS[:200]
    local, remote = (
        lk.Monitor.build(counts, data, tmp_path / name, encoder=counts, client=where)
        for name, where in (("local", None), ("remote", client))
    )
    assert_same(remote, local)
