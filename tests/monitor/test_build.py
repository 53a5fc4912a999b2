import copy
import multiprocessing
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data as td

import layerknn as lk
from layerknn.repository import Repository


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("layerknn.monitor.build.LONGEST_CHECKPOINT_SECONDS", 0)
    return tmp_path / "run"


def batches(pair, stop=None, at=4):
    for index, batch in enumerate(zip(pair[0].split(50), pair[1].split(50), strict=True)):
        if stop and index == at:
            stop()
        yield batch


def interrupt():
    raise KeyboardInterrupt


def interrupted(model, pair, run):
    with pytest.raises(KeyboardInterrupt):
        lk.Monitor.build(model, batches(pair, interrupt), run)


def assert_holds(repository, model, pair):
    assert repository.ids.tolist() == list(range(len(pair[1])))
    np.testing.assert_array_equal(repository.labels, pair[1])
    stored = repository._vectors("2", np.arange(len(repository)))
    np.testing.assert_allclose(stored, model(pair[0]).detach(), atol=1e-5)


def test_a_shuffled_loader_that_drops_is_stored_whole(model, splits, run):
    loader = td.DataLoader(td.TensorDataset(*splits[0]), 64, shuffle=True, drop_last=True)
    assert_holds(lk.Monitor.build(model, loader, run).repository, model, splits[0])


def test_ids_and_class_names(model, splits, run):
    ids = [f"s{i}" for i in range(300)]
    lk.Monitor.build(model, batches(splits[0]), run, ids=ids, class_names=["a", "b", "c"])
    repository = lk.Repository.open(run)
    assert (repository.ids.tolist(), repository.class_names) == (ids, ("a", "b", "c"))


def test_a_killed_build_resumes_without_capturing_again(model, splits, run):
    def build():
        torch.set_num_threads(1)
        lk.Monitor.build(
            model, batches(splits[0], lambda: os.kill(os.getpid(), signal.SIGKILL)), run
        )

    process = multiprocessing.get_context("fork").Process(target=build)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with pytest.raises(lk.Error, match="has not finished"):
        lk.Monitor.open(run, model)
    sizes = []
    with model.register_forward_hook(lambda module, x, output: sizes.append(len(output))):
        monitor = lk.Monitor.build(model, batches(splits[0]), run)
    assert sizes.count(50) == 2
    assert_holds(monitor.repository, model, splits[0])
    lk.Repository.open(run).verify()


@pytest.mark.parametrize("changed", ["model", "inputs", "labels", "length"])
def test_another_model_or_other_data_starts_over(model, splits, run, changed):
    interrupted(model, splits[0], run)
    model, (inputs, labels) = copy.deepcopy((model, splits[0]))
    if changed == "model":
        model[0].bias.data += 1
    elif changed == "inputs":
        inputs[170] += 1
    elif changed == "labels":
        labels[170] = (labels[170] + 1) % 3
    else:
        inputs, labels = inputs[:100], labels[:100]
    with pytest.warns(UserWarning, match="starts over"):
        monitor = lk.Monitor.build(model, (inputs, labels), run, batch_size=50)
    assert_holds(monitor.repository, model, (inputs, labels))


def test_another_generator_is_refused_and_loses_nothing(model, splits, run):
    interrupted(model, splits[0], run)
    with pytest.raises(lk.Error, match="began with other data"):
        lk.Monitor.build(model, batches(splits[1]), run)
    assert len(Repository._begin(run, "braycurtis", None, finished=False)) == 200


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("label", "include -100 .first at sample 290"),
        ("class", "from 0 to 2, but they include 3"),
        ("nan", 'Sample 29 has the value nan in layer "1"'),
        ("unlabelled", "no labels"),
        ("ids", "300 samples but 301 ids"),
        ("names", "3 classes, but class_names has 2"),
        ("metric", "hamming"),
    ],
)
def test_bad_input_before_a_commit_leaves_nothing_behind(model, splits, run, fault, message):
    inputs, labels = copy.deepcopy(splits[0])
    labels[290] = {"label": -100, "class": 3}.get(fault, 0)
    inputs[29] = np.nan if fault == "nan" else 0
    data = inputs if fault == "unlabelled" else (inputs, labels)
    options = {
        "ids": {"ids": np.arange(301)},
        "names": {"class_names": ["a", "b"]},
        "metric": {"metric": "hamming"},
    }
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.build(model, data, run, **options.get(fault, {}))
    assert not run.exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("model", "out of memory"),
        ("label", "starts at sample 250.*include -100"),
        ("nan", 'Sample 290 has the value nan in layer "1"'),
    ],
)
def test_a_late_error_keeps_what_was_committed(model, splits, run, fault, message):
    inputs, labels = copy.deepcopy(splits[0])
    if fault == "label":
        labels[290] = -100
    else:
        inputs[290] = np.nan

    def fail(module, x, output):
        if fault == "model" and output.isnan().any():
            raise RuntimeError("out of memory")

    with model.register_forward_hook(fail), pytest.raises(lk.Error, match=message):
        lk.Monitor.build(model, batches((inputs, labels)), run)
    sizes = []
    with model.register_forward_hook(lambda module, x, output: sizes.append(len(output))):
        monitor = lk.Monitor.build(model, batches(splits[0]), run)
    assert sizes.count(50) == 1
    assert_holds(monitor.repository, model, splits[0])


def test_a_stream_with_too_many_ids_is_never_finished(model, splits, run):
    with pytest.raises(lk.Error, match="300 samples but 301 ids"):
        lk.Monitor.build(model, batches(splits[0]), run, ids=np.arange(301))
    with pytest.raises(lk.Error, match="has not finished"):
        lk.Repository.open(run)


def test_a_second_build_in_the_same_folder_is_refused(model, splits, run):
    def second():
        with pytest.raises(lk.Error, match="Another writer"):
            lk.Monitor.build(model, splits[1], run)

    monitor = lk.Monitor.build(model, batches(splits[0], second, at=1), run)
    assert_holds(monitor.repository, model, splits[0])


def test_a_folder_in_use_is_left_alone(model, splits, run):
    lk.Monitor.build(model, splits[0], run)
    with pytest.raises(lk.Error, match="already holds"):
        lk.Monitor.build(model, splits[1], run)
    assert len(lk.Repository.open(run)) == 300


def test_what_cannot_fit_is_refused_after_the_first_batch(run):
    class Images(td.Dataset):
        furthest = 0

        def __len__(self):
            return 50_000_000

        def __getitem__(self, index):
            self.furthest = max(self.furthest, index)
            return torch.zeros(1, 224, 224), 0

    model, images = nn.Sequential(nn.Conv2d(1, 64, 1), nn.AdaptiveAvgPool2d(1)), Images()
    message = r'need 642\.3 TB.*"0".*pool="auto"'
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.build(model, images, run, ["0"], "flatten")
    with pytest.raises(lk.Error, match=message):
        lk.capture(model, images, ["0"], "flatten")
    assert images.furthest == 63
    assert not run.exists()


def test_a_model_without_a_head_is_refused(run):
    with pytest.raises(lk.Error, match="one score per class"):
        lk.Monitor.build(nn.Conv2d(1, 3, 1), (torch.ones(2, 1, 8, 8), [0, 1]), run)
