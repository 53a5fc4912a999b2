import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import layerknn as lk
from benchmarks.shared.models import paper_cnn, small_resnet
from layerknn.models.networks.frameworks import adapt

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore::FutureWarning",
    "ignore:Exporting",
)
IMAGES = torch.rand(60, 1, 16, 16, generator=torch.manual_seed(1))


def export(model, example, path, fixed=False):
    axes = None if fixed else {"x": {0: "batch"}}
    torch.onnx.export(
        model.eval(), example, path, dynamo=False, input_names=["x"], dynamic_axes=axes
    )
    return path


@pytest.fixture
def cnn():
    return paper_cnn(1, 16, 3)


@pytest.fixture
def file(cnn, tmp_path):
    return export(cnn, IMAGES[:2], tmp_path / "cnn.onnx")


def assert_same_vectors(acts, expected):
    assert len(acts) == len(expected)
    for ours, theirs in zip(acts.values(), expected.values(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    np.testing.assert_allclose(acts.outputs, expected.outputs, atol=1e-4)


def test_the_export_has_the_neighbours_of_the_original(cnn, tmp_path):
    path = tmp_path / "cnn.onnx"
    options = {"dynamic_shapes": [{0: "batch"}], "dynamo": True, "verbose": False}
    torch.onnx.export(cnn.eval(), (IMAGES[:2],), path, **options)
    tables = []
    for name, model in (("torch", cnn), ("onnx", path)):
        monitor = lk.Monitor.build(model, (IMAGES[:40], torch.arange(40) % 3), tmp_path / name)
        tables.append(monitor.repository.search(lk.capture(model, IMAGES[40:]), 3))
    assert tables[0].ids.shape == (20, 6, 3)
    np.testing.assert_array_equal(tables[0].ids, tables[1].ids)


def test_a_path_or_an_object_and_neither_is_changed(cnn, file, end_to_end):
    content, proto = file.read_bytes(), onnx.load(file)
    end_to_end(str(file), IMAGES.numpy().astype(np.float64), cnn(IMAGES).detach(), proto)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert_same_vectors(lk.capture(session, IMAGES), lk.capture(cnn, IMAGES))
    assert file.read_bytes() == content == proto.SerializeToString()


def test_a_used_model_can_be_sent_to_a_worker(file):
    model = adapt(file)
    expected = lk.capture(model, IMAGES)
    assert_same_vectors(lk.capture(pickle.loads(pickle.dumps(model)), IMAGES), expected)


def test_a_tensor_that_is_no_output(cnn, file):
    name = onnx.load(file).graph.node[0].output[0]
    found = lk.capture(file, IMAGES, [name], "flatten")[name]
    np.testing.assert_allclose(found, cnn.conv1[0](IMAGES).detach().flatten(1), atol=1e-5)
    with pytest.raises(lk.Error, match=f'closest names to use are "{name}"'):
        lk.capture(file, IMAGES, [name[:-1]])


@pytest.mark.parametrize("size", [1, 4])
def test_a_fixed_batch_size(cnn, tmp_path, size):
    path = export(cnn, IMAGES[:size], tmp_path / "fixed.onnx", fixed=True)
    assert_same_vectors(lk.capture(path, IMAGES[:7]), lk.capture(cnn, IMAGES[:7]))


def test_residual_blocks_are_single_stages(tmp_path):
    model, images = small_resnet(3), torch.rand(3, 3, 32, 32)
    acts = lk.capture(export(model, images, tmp_path / "resnet.onnx"), images)
    assert not [name for name in acts if "branch" in name]
    expected = lk.capture(model, images)["block2"]
    np.testing.assert_allclose(acts["/block2/Add_output_0"], expected, atol=1e-4)


def test_an_lstm_whose_fixed_batch_size_is_its_length(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.fc = nn.LSTM(3, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, x):
            return self.fc(self.lstm(x)[0][:, -1])

    model, x = Recurrent(), torch.randn(9, 4, 3)
    path = export(model, x[:4], tmp_path / "lstm.onnx", fixed=True)
    assert_same_vectors(lk.capture(path, x), lk.capture(model, x))


def test_a_transformer_with_padding_on_the_left(texts, tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model, path = transformers.BertForSequenceClassification(config).eval(), tmp_path / "bert.onnx"
    axes = {name: {0: "batch", 1: "tokens"} for name in texts}
    torch.onnx.export(
        model, (), path, kwargs=texts, dynamo=False, input_names=list(texts), dynamic_axes=axes
    )
    expected = lk.capture(model, texts)
    for values in texts.values():
        values[0] = values[0].roll(5)
    acts = lk.capture(path, {**texts, "token_type_ids": 0 * texts["input_ids"]})
    # A flat graph also shows points inside the embeddings, the blocks and the pooler.
    vectors = list(acts.values())
    for ours, layer in zip([vectors[i] for i in (1, 3, 5, 7, 8)], expected, strict=True):
        np.testing.assert_allclose(ours, expected[layer], atol=1e-4)


def test_other_weights_are_refused(file, tmp_path):
    lk.Monitor.build(file, (IMAGES, torch.arange(60) % 3), tmp_path / "run")
    other = export(paper_cnn(1, 16, 3), IMAGES[:2], tmp_path / "other.onnx")
    with pytest.raises(lk.Error, match="other weights"):
        lk.Monitor.open(tmp_path / "run", other)


@pytest.mark.parametrize("content", [None, b"", b"not a model"])
def test_a_missing_or_broken_file(tmp_path, content):
    path = tmp_path / "model.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(lk.Error, match=r"Cannot read .*model\.onnx"):
        lk.capture(path, IMAGES)


def test_wrong_inputs(file):
    with pytest.raises(lk.Error, match=r"failed on samples of .*\(1, 15, 16\)"):
        lk.capture(file, IMAGES[:, :, 1:])
    with pytest.raises(lk.Error, match='inputs are "x", but the batch has "a", "b"'):
        lk.capture(file, {"a": IMAGES, "b": IMAGES})


@pytest.mark.parametrize("linked", ["both", "model", "data", "hard"])
def test_links_to_the_model_and_its_data(file, tmp_path, linked):
    store, shown = tmp_path / "store", tmp_path / "shown"
    store.mkdir(), shown.mkdir()
    onnx.save(onnx.load(file), store / "m", "protobuf", save_as_external_data=True, location="w")
    if linked in ("both", "model"):
        (shown / "cnn.onnx").symlink_to(store / "m")
    else:
        (store / "m").rename(shown / "cnn.onnx")
    if linked != "model":
        blob = (store / "w").rename(store / "blob")
        (shown / "w").hardlink_to(blob) if linked == "hard" else (shown / "w").symlink_to(blob)
    assert_same_vectors(lk.capture(shown / "cnn.onnx", IMAGES), lk.capture(file, IMAGES))


@pytest.mark.parametrize(
    ("location", "cause"),
    [("../w", "outside its folder"), ("v", "missing"), ("short", "cut short")],
)
def test_data_files_that_cannot_serve(file, tmp_path, location, cause):
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="w")
    proto = onnx.load(file, load_external_data=False)
    for weight in filter(lambda weight: weight.external_data, proto.graph.initializer):
        weight.external_data[0].value = location
    file.write_bytes(proto.SerializeToString())
    (tmp_path / "short").write_bytes(b"0")
    with pytest.raises(lk.Error, match=cause):
        lk.capture(file, IMAGES)


def test_a_decoder_ends_with_its_last_token(texts, text_model, exported):
    model = text_model("gpt2", use_cache=False)
    acts, expected = lk.capture(exported(model, texts), texts), lk.capture(model, texts)
    for ours, theirs in zip(list(acts)[-2:], ["score:input", "score"], strict=True):
        np.testing.assert_allclose(acts[ours], expected[theirs], atol=1e-4)
