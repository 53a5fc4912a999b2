"""Quantised models have the stages of their float originals."""

import numpy as np
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.ao import quantization as torch_quantization

import layerknn as lk

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:::torch",
    "ignore:A sample's values in .* depend on the other samples",
)
IMAGES = torch.randn(24, 1, 8, 8, generator=torch.manual_seed(0))


@pytest.fixture
def cnn():
    features = [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, 3)).eval()


def assert_near(acts, expected, tolerance=0.1):
    assert len(acts) == len(expected), list(acts)
    for ours, theirs in zip(acts.values(), expected.values(), strict=True):
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def test_dynamic_quantisation_in_torch(cnn):
    model = torch_quantization.quantize_dynamic(cnn, {nn.Linear})
    acts = lk.capture(model, IMAGES)
    np.testing.assert_array_equal(acts.outputs[:1], model(IMAGES[:1]).detach())
    assert_near(acts, lk.capture(cnn, IMAGES))


def test_static_quantisation_in_torch(cnn):
    expected = lk.capture(cnn, IMAGES)
    model = torch_quantization.QuantWrapper(torch_quantization.fuse_modules(cnn, [["0", "1"]]))
    model.qconfig = torch_quantization.get_default_qconfig()
    torch_quantization.prepare(model, inplace=True)(IMAGES)
    assert_near(lk.capture(torch_quantization.convert(model), IMAGES), expected)


@pytest.mark.parametrize("how", ["dynamic", "QDQ", "QOperator"])
def test_quantisation_in_onnx(cnn, how, exported, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": IMAGES.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    paths, unsigned = (exported(cnn, IMAGES), tmp_path / "int8.onnx"), quantization.QuantType.QUInt8
    if how == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=unsigned)
    else:
        kinds = {"activation_type": unsigned, "weight_type": unsigned}
        quantization.quantize_static(*paths, Reader(), quantization.QuantFormat[how], **kinds)
    assert_near(lk.capture(paths[1], IMAGES), lk.capture(cnn, IMAGES))


@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_a_monitor_gives_a_text_the_same_vectors_in_any_batch(
    framework, texts, text_model, exported, tmp_path
):
    original = text_model("bert", initializer_range=0.1)
    if framework == "torch":
        model = torch_quantization.quantize_dynamic(original, {nn.Linear})
    else:
        original, model = exported(original, texts), tmp_path / "int8.onnx"
        quantization.quantize_dynamic(original, model)
    assert_near(lk.capture(model, texts), lk.capture(original, texts), 0.2)
    lengths = texts["attention_mask"].sum(1)
    alone = [{k: x[i : i + 1, :n] for k, x in texts.items()} for i, n in enumerate(lengths)]
    expected = lk.capture(model, alone)
    data = {**texts, "labels": expected.outputs.argmax(1)}
    lk.Monitor.build(model, data, tmp_path / "run")
    monitor = lk.Monitor.open(tmp_path / "run", model, batch_size=5)
    assert monitor.repository.search(expected, 1).distances.max() < 1e-6
    with pytest.raises(lk.Error, match="look like training data"):
        monitor.fit(data, k=3)
