"""The tensor that is taken for the scores really classifies the data."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import layerknn as lk
from layerknn.core.classes import Classes
from layerknn.data.streams import Data
from layerknn.models import agreement, survey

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


def test_without_labels_a_doubt_is_refused(net, data):
    model = net(OTHERS["projection"][0], extra=linear(7, 32))
    with pytest.raises(lk.Error, match=r'"0" of shape \(32,\) may be.*output="1"'):
        lk.capture(model, data[0])
    with pytest.raises(lk.Error, match=r'output="5". It returns "0" of shape \(32,\), "1" of'):
        lk.capture(model, data[0], output=5)


def test_a_named_output_that_knows_nothing_is_refused(net, data, tmp_path):
    model = net(OTHERS["projection"][0], extra=linear(7, 32))
    with pytest.raises(lk.Error, match=r'only \d+% of the labels.*predicts 100%.*output="1"'):
        lk.Monitor.build(model, data, tmp_path / "run", output=0)


def test_a_choice_that_the_rest_of_the_data_refutes(net, data, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "FURTHEST_ROW", 100)
    model = net(lambda m, early, late: m.extra(late) * 0 - torch.arange(3), extra=linear(7, 3))
    with pytest.raises(lk.Error, match=r'was taken for its class scores.*output="1"'):
        lk.Monitor.build(model, stream(data), tmp_path / "run")
    assert_reads_the_head(lk.Monitor.build(model, data, tmp_path / "run", output=1), data)


def test_sorted_data_that_is_too_large_to_hold(net, data, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "BYTES", 2_000)
    model = net(lambda m, early, late: m.extra(late) * 0 - torch.arange(3), extra=linear(7, 3))
    monitor = lk.Monitor.build(model, list(stream(data)), tmp_path / "run")
    np.testing.assert_array_equal(monitor.repository.labels, data[1])
    assert_reads_the_head(monitor, data)


def test_two_outputs_that_both_classify(net, data, tmp_path):
    model = net(lambda m, early, late: m.extra(late), extra=linear(7, 3, True))
    model.extra.bias.data[0] = 0.02
    with pytest.raises(lk.Error, match='labels fit as well to "1"'):
        lk.Monitor.build(model, data, tmp_path / "run")
    assert_reads_the_head(lk.Monitor.build(model, data, tmp_path / "run", output=1), data)


def test_a_weak_head_may_be_named(net, data, tmp_path):
    model = net(lambda m, early, late: m.extra(late), extra=linear(7, 3, True))
    model.extra.bias.data[0] = 0.4
    repository = lk.Monitor.build(model, data, tmp_path / "run", output=0).repository
    assert repository.layers[-1] == "extra"


def test_a_model_that_is_right_only_at_the_start(net, data, tmp_path):
    model = net(lambda *_: None, lambda scores, _: scores[:, [0, 2, 1]])
    with pytest.raises(lk.Error, match="in the order 0, 2, 1"):
        lk.Monitor.build(model, stream(data), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_head_for_other_classes_is_refused(data, tmp_path):
    model = mlp(linear(8, 100))
    model[-1].bias.data[:3] = -9
    with pytest.raises(lk.Error, match="100 outputs, and the labels go up to 2"):
        lk.Monitor.build(model, data, tmp_path / "run")


def test_labels_that_are_names_are_checked_too(data, tmp_path):
    model, names = nn.Sequential(linear(6, 6, True), linear(6, 3, True)), np.array(["A", "B", "C"])
    with pytest.raises(lk.Error, match='in the order "a", "b", "c"'):
        lk.Monitor.build(
            model, (data[0], names[data[1]]), tmp_path / "run", class_names=list("bca")
        )


def test_unseen_data_may_be_harder():
    labels = np.arange(100) % 10
    predictions = np.where(np.arange(100) < 40, labels, 0)
    agreement.check(labels, predictions, Classes(10), unseen=True)
    with pytest.warns(UserWarning, match="only 46% of its training data"):
        agreement.check(labels, predictions, Classes(10), unseen=False)
    with pytest.warns(UserWarning, match="only 10% of this data"):
        agreement.check(labels, labels * 0, Classes(10), unseen=True)


def predicted(random, shares, confusion, count):
    labels = random.choice(len(shares), count, p=np.divide(shares, np.sum(shares)))
    bounds = np.cumsum(confusion / np.sum(confusion, 1, keepdims=True), 1)[labels]
    return labels, (random.random((count, 1)) > bounds).sum(1)


def two_alike(classes):
    confusion = np.eye(classes)
    confusion[:2, :2] = 1
    return confusion


HONEST = {
    "chance": ([1, 1], np.ones((2, 2))),
    "chance among many": ([1] * 30, np.ones((30, 30))),
    "noisy labels": ([1] * 3, np.eye(3) + 2),
    "two classes that it cannot tell apart": ([1] * 10, two_alike(10)),
    "always the rare class": ([95, 5], np.array([[1, 30], [1, 30]])),
    "mostly a class that the data lacks": ([1, 1, 0], np.array([[2, 1, 7], [1, 2, 7], [1, 1, 1]])),
}


@pytest.mark.parametrize("name", HONEST)
def test_a_weak_model_is_not_taken_for_a_misnumbered_one(name):
    random, classes = np.random.default_rng(0), Classes(len(HONEST[name][0]))
    for count in [12, 40, 150, 600] * 50:
        assert not agreement.better_order(*predicted(random, *HONEST[name], count), classes)


@pytest.mark.parametrize(
    ("shares", "right", "order", "count"),
    [
        ([1, 1], 0.95, [1, 0], 48),
        ([98, 2], 0.995, [1, 0], 512),
        ([1] * 3, 0.6, [1, 2, 0], 512),
        ([1] * 10, 0.9, [0, 1, 2, 7, 4, 5, 6, 3, 8, 9], 256),
        ([1] * 12, 0.5, [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9], 512),
        ([1] * 100, 0.8, [*range(1, 100), 0], 1_024),
    ],
)
def test_another_order_is_found(shares, right, order, count):
    random, size = np.random.default_rng(0), len(shares)
    confusion = np.where(np.eye(size), right, (1 - right) / (size - 1))[:, order]
    for _ in range(10):
        labels, predictions = predicted(random, shares, confusion, count)
        assert agreement.better_order(labels, predictions, Classes(size)) == order


def test_two_swapped_classes_among_ten_are_refused(tmp_path):
    labels = torch.arange(600) % 10
    x = nn.functional.one_hot(labels)[:, [1, 0, *range(2, 10)]] + torch.rand(600, 10) / 2
    model = nn.Sequential(linear(10, 10, True), linear(10, 10, True))
    with pytest.raises(lk.Error, match="in the order 1, 0, 2, 3"):
        lk.Monitor.build(model, (x, labels), tmp_path / "run")


def test_the_sample_is_bounded_and_even():
    rows = np.arange(20_000).reshape(-1, 500)
    found = survey.Survey(Data({"x": x[:, None], "labels": x // 2_000} for x in rows))
    found.look_ahead()
    assert not found.complete
    assert sum(map(len, found.watched())) == 20_000
    sample, few = found.sample(lambda x: x), next(found.in_batches(lambda x: x, 100))
    np.testing.assert_array_equal(sample.inputs["x"][:, 0] // 2_000, sample.labels)
    counts = np.bincount(sample.labels)
    assert counts.sum() == survey.ROWS
    assert counts.min() > 0.8 * counts.max()
    assert len(set(few.labels)) > 5


def mlp(*last):
    return nn.Sequential(linear(6, 8), nn.ReLU(), *last)


@pytest.mark.parametrize(
    ("model", "labels", "name"),
    [
        (mlp(linear(8, 3), nn.Softmax(1)), lambda x, y: (x[:, :3] > 0.5).long(), "softmax"),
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
        ("ForSequenceClassification", "regression", "a regression model"),
        ("ForTokenClassification", None, "takes text samples"),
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
