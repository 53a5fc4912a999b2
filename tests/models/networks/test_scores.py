"""The tensor that is taken for the scores really classifies the data."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import layerknn as lk
from layerknn.models.agreement import warn_if_failing
from layerknn.models.networks import vetting
from layerknn.models.networks.sampling import MOST_ROWS, LabelledSample

pytestmark = pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")


def linear(inputs, outputs, passes=False):
    """With `passes`, each input goes to the output of its number."""
    layer = nn.Linear(inputs, outputs)
    if passes:
        layer.weight.data, layer.bias.data = torch.eye(outputs, inputs), torch.zeros(outputs)
    return layer


@pytest.fixture
def data():
    """It is sorted by class, and the class is the largest of the first three inputs."""
    x = torch.rand(900, 6)
    labels, order = x[:, :3].argmax(1).sort()
    return x[order], labels


def stream(data):
    return zip(data[0].split(50), data[1].split(50), strict=True)


@pytest.fixture
def net(module):
    """Makes a classifier of `data` that returns `pack(scores, other(early, late))`."""

    def make(other, pack=lambda scores, extra: (extra, scores), **layers):
        def forward(m, x):
            early = m.first(x)
            late = m.second(early)
            scores = m.head(late)
            return pack(scores, other(m, early, late))

        body = {"first": linear(6, 8, True), "second": linear(8, 7, True)}
        return module(forward, **body, head=linear(7, 3, True), **layers)

    return make


OTHERS = {
    "projection": (lambda m, early, late: m.extra(late), lambda: linear(7, 32)),
    "features": (lambda m, early, late: late, nn.Identity),
    "reconstruction": (lambda m, early, late: m.extra(late), lambda: linear(7, 6)),
    "value": (lambda m, early, late: m.extra(late), lambda: linear(7, 1)),
    "another task": (lambda m, early, late: m.extra(late), lambda: linear(7, 3)),
    "auxiliary": (lambda m, early, late: m.extra(early) * 2, lambda: linear(8, 3, True)),
}


def assert_reads_the_head(monitor, data):
    assert monitor.repository.layers == ("first", "second", "head")
    labels = torch.where(torch.arange(900) % 9 == 0, (data[1] + 1) % 3, data[1])
    x = data[0] + 0.01
    result = monitor.fit((x, labels), k=3).assess(x[::30])
    np.testing.assert_allclose(result.confidence, x[::30, :3].softmax(1).amax(1), atol=1e-5)


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_the_scores_are_found_behind_another_output(name, framework, net, data, exported, tmp_path):
    other, extra = OTHERS[name]
    model = net(other, extra=extra())
    model = model if framework == "torch" else exported(model, data[0][:2])
    repository = lk.Monitor.build(model, stream(data), tmp_path / "run").repository
    assert len(repository.layers) == 3
    stored = repository._vectors
    for layer, width in zip(repository.layers, (8, 7, 3), strict=True):
        expected = nn.functional.pad(data[0], (0, 2))[:, :width]
        np.testing.assert_allclose(stored(layer, np.arange(900)), expected, atol=1e-5)


def test_the_choice_is_kept_with_the_run(net, data, tmp_path):
    model = net(OTHERS["another task"][0], extra=linear(7, 3))
    lk.Monitor.build(model, data, tmp_path / "run")
    assert_reads_the_head(lk.Monitor.open(tmp_path / "run", model), data)


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (lambda scores, extra: (extra, scores), 1),
        (lambda scores, extra: (extra, None, scores), "2"),
        (lambda scores, extra: (extra, scores), "head"),
        (lambda scores, extra: {"logits": extra, "own": scores}, "own"),
        (lambda scores, extra: {"a": extra, "b": scores}, -1),
        (lambda scores, extra: (extra, {"b": [scores]}), "1.b.0"),
    ],
)
def test_the_user_names_the_output(net, data, pack, output):
    acts = lk.capture(
        net(OTHERS["projection"][0], pack, extra=linear(7, 32)), data[0], output=output
    )
    assert list(acts) == ["first", "second", "head"]
    np.testing.assert_allclose(acts.outputs, data[0][:, :3], atol=1e-6)


def test_without_labels_a_doubt_is_told(net, data):
    model = net(OTHERS["projection"][0], extra=linear(7, 32))
    with pytest.warns(UserWarning, match=r'"0" of shape \(32,\) is taken.*output="1"'):
        lk.capture(model, data[0])
    with pytest.raises(lk.Error, match=r'output="5". It returns "0" of shape \(32,\), "1" of'):
        lk.capture(model, data[0], output=5)


def test_a_wrong_name_is_followed_but_told(net, data, tmp_path):
    model = net(OTHERS["projection"][0], extra=linear(7, 32))
    with pytest.warns(UserWarning, match=r'only \d+% of its training.*predicts 100%.*output="1"'):
        lk.Monitor.build(model, data, tmp_path / "run", output=0)


def test_a_choice_that_the_rest_of_the_data_refutes(net, data, tmp_path, monkeypatch):
    monkeypatch.setattr(vetting, "FURTHEST_ROW", 100)
    model = net(lambda m, early, late: m.extra(late) * 0 - torch.arange(3), extra=linear(7, 3))
    with pytest.raises(lk.Error, match=r'was taken for its class scores.*output="1"'):
        lk.Monitor.build(model, stream(data), tmp_path / "run")
    assert_reads_the_head(lk.Monitor.build(model, data, tmp_path / "run", output=1), data)


def test_sorted_data_that_is_too_large_to_hold(net, data, tmp_path, monkeypatch):
    monkeypatch.setattr(vetting, "MOST_BYTES", 2_000)
    model = net(lambda m, early, late: m.extra(late) * 0 - torch.arange(3), extra=linear(7, 3))
    monitor = lk.Monitor.build(model, data, tmp_path / "run")
    np.testing.assert_array_equal(monitor.repository.labels, data[1])
    assert_reads_the_head(monitor, data)


def test_two_outputs_that_both_classify(net, data, tmp_path):
    model = net(lambda m, early, late: m.extra(late), extra=linear(7, 3, True))
    model.extra.bias.data[0] = 0.02
    with pytest.warns(UserWarning, match='labels fit as well to "1"'):
        lk.Monitor.build(model, data, tmp_path / "run")


def test_a_model_that_is_right_only_at_the_start(net, data, tmp_path):
    model = net(lambda *_: None, lambda scores, _: scores[:, [0, 2, 1]])
    with pytest.warns(UserWarning, match=r"only 3\d% of its training.*label 1, the model says 2"):
        lk.Monitor.build(model, stream(data), tmp_path / "run")


def test_labels_that_are_names_are_checked_too(data, tmp_path):
    model, names = nn.Sequential(linear(6, 6, True), linear(6, 3, True)), np.array(["A", "B", "C"])
    with pytest.warns(UserWarning, match="only 0% of its training data"):
        lk.Monitor.build(
            model, (data[0], names[data[1]]), tmp_path / "run", class_names=list("bca")
        )


def test_unseen_data_may_be_harder():
    labels = np.arange(100) % 10
    predictions = np.where(np.arange(100) < 40, labels, 0)
    warn_if_failing(labels, predictions, 10, unseen=True)
    with pytest.warns(UserWarning, match="only 46% of its training data"):
        warn_if_failing(labels, predictions, 10, unseen=False)
    with pytest.warns(UserWarning, match="only 10% of this data"):
        warn_if_failing(labels, labels * 0, 10, unseen=True)


def test_the_sample_is_bounded_and_even():
    sample = LabelledSample()
    for start in range(0, 20_000, 500):
        rows = np.arange(start, start + 500)
        sample.add({"x": rows[:, None]}, rows // 2_000 - 1)
    inputs, labels = zip(*sample.batches(), strict=True)
    np.testing.assert_array_equal(inputs[0]["x"][:, 0] // 2_000 - 1, labels[0])
    counts = np.bincount(np.concatenate(labels))
    assert MOST_ROWS / 2 < counts.sum() == len(sample) <= MOST_ROWS
    assert counts.min() > counts.max() / 2
    assert len(set(labels[0])) > 5


def mlp(*last):
    return nn.Sequential(linear(6, 8), nn.ReLU(), *last)


@pytest.mark.parametrize(
    ("model", "labels", "name"),
    [
        (mlp(linear(8, 3)), lambda x, y: (x[:, :3] > 0.5).long(), "multi-label"),
        (nn.Sequential(linear(6, 3, True), nn.Sigmoid()), lambda x, y: y, "multi-label"),
        (mlp(linear(8, 1)), lambda x, y: x[:, 0], "regression"),
        (mlp(linear(8, 2)), lambda x, y: x[:, :2] * 9, "regression"),
        (mlp(linear(8, 1)), lambda x, y: y, "regression"),
        (mlp(linear(8, 16), nn.ReLU()), lambda x, y: y, "no classification head"),
        (mlp(linear(8, 16), nn.LayerNorm(16)), lambda x, y: y, "no classification head"),
    ],
)
@pytest.mark.filterwarnings("ignore:No hidden layer")
def test_other_tasks_are_refused_by_name(model, labels, name, data, tmp_path):
    with pytest.raises(lk.Error, match=name):
        lk.Monitor.build(model, {"x": data[0], "labels": labels(*data)}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "problem", "name"),
    [
        ("ForSequenceClassification", "multi_label_classification", "a multi-label model"),
        ("ForSequenceClassification", "regression", "a regression model"),
        ("ForTokenClassification", None, "like a token classifier"),
        ("", None, "no classification head"),
    ],
)
def test_hugging_face_models_for_other_tasks(kind, problem, name, texts, text_model, tmp_path):
    config = text_model("bert", problem_type=problem).config
    model = getattr(transformers, f"AutoModel{kind}").from_config(config)
    with pytest.raises(lk.Error, match=name):
        lk.Monitor.build(model, {**texts, "labels": np.arange(24) % 3}, tmp_path / "run")


def test_sigmoids_that_choose_one_class_are_a_classifier(module, data, tmp_path):
    def forward(m, x):
        scores = m.head(m.body(x))
        return torch.sigmoid(scores - scores.amax(1, keepdim=True) + 0.01)

    model = module(forward, body=linear(6, 6, True), head=linear(6, 3, True))
    assert len(lk.Monitor.build(model, data, tmp_path / "run").repository) == 900


def test_missing_hidden_layers_are_told(module, data, tmp_path):
    with pytest.warns(UserWarning, match="No hidden layer"):
        lk.Monitor.build(linear(6, 3, True), data, tmp_path / "bare")
    model = module(
        lambda m, x: m.body(x) @ torch.eye(6, 5) @ torch.eye(5, 3), body=linear(6, 6, True)
    )
    with pytest.warns(UserWarning, match='head reads was not found: the last is "body"'):
        lk.Monitor.build(model, data, tmp_path / "functions")
    lk.Monitor.build(model, data, tmp_path / "chosen", layers=["body"])
