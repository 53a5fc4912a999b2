import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import layerknn as lk
from layerknn.models.networks.frameworks import adapt
from layerknn.models.networks.pooling import reduce_tokens


def close(actual, expected, tolerance=1e-5):
    expected = expected.detach().flatten(1) if torch.is_tensor(expected) else expected
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=tolerance)


class Model(nn.Module):
    """A module from a function and its layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(216, 4),
    )


@pytest.fixture
def images():
    return torch.randn(7, 3, 8, 8)


def has_hooks(model):
    return any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_later_changes_in_place_do_not_reach_the_vectors():
    def forward(self, x):
        y = self.relu(self.a(x))
        z = self.b(y)
        z += y
        return z

    model = Model(forward, a=nn.Linear(4, 4), relu=nn.ReLU(inplace=True), b=nn.Linear(4, 4))
    x = torch.randn(9, 4)
    acts = lk.capture(model, x, ["a", "b"])
    assert (acts["a"] < 0).any()
    close(acts["a"], model.a(x))
    close(acts["b"], model.b(model.a(x).relu()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_input_reaches_the_model_as_a_copy(dtype):
    x = torch.randn(3, 2**20).to(dtype)
    model = Model(lambda m, x: m.head(m.relu(x)[:, -4:]), relu=nn.ReLU(True), head=nn.Linear(4, 2))
    close(lk.capture(model.to(dtype), x, ["relu"])["relu"], x.relu().float(), 0)
    assert (x < 0).any()


def test_what_a_layer_has_at_padding_does_not_count():
    tokens = torch.tensor([[[1.0], [3], [torch.nan]], [[2], [torch.inf], [5]]])
    mask = torch.tensor([[True, True, False], [True, False, False]])
    for xp, given in ((torch, (tokens, mask)), (np, (tokens.numpy(), mask.numpy()))):
        assert reduce_tokens(xp, *given, last=False).tolist() == [[2], [2]]


def test_a_model_that_overwrites_its_input_leaves_the_data_alone():
    x = -torch.ones(3, 4)
    lk.capture(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), x)
    assert (x == -1).all()


def test_each_call_of_a_module_is_a_layer():
    model = Model(lambda self, x: self.fc(self.fc(x)), fc=nn.Linear(4, 4))
    x = torch.randn(3, 4)
    acts = lk.capture(model, x, ["fc", "fc#2"])
    close(acts["fc"], model.fc(x))
    close(acts["fc#2"], model(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x, x + 1),
        lambda x: [None, x.argmax(1), x],
        lambda x: {"features": x, "other": x + 1},
        lambda x: {"loss": x.sum(), "logits": x},
    ],
)
def test_the_tensor_in_a_container(wrap):
    model = Model(lambda self, x: self.inner(x), inner=Model(lambda self, x: wrap(2 * x)))
    x = torch.randn(3, 4)
    acts = lk.capture(model, x, ["inner"])
    close(acts["inner"], 2 * x)
    close(acts.outputs, 2 * x)


@pytest.mark.parametrize(("count", "length"), [(5, 5), (2, 2), (6, 6), (1, 4), (3, 5)])
def test_the_batch_axis_is_found(count, length):
    def forward(self, x):
        return self.fc(self.lstm(x.transpose(0, 1))[0][-1])

    model = Model(forward, lstm=nn.LSTM(3, 5), fc=nn.Linear(5, 2))
    x = torch.randn(count, length, 3)
    states = model.lstm(x.transpose(0, 1))[0]
    acts = lk.capture(model, x)
    assert list(acts) == ["lstm", "fc:input", "fc"]
    close(acts["lstm"], states.mean(0))
    close(acts["fc:input"], states[-1])
    close(lk.capture(model, x, ["lstm"], "flatten")["lstm"], states.transpose(0, 1))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.gru = nn.GRU(4, 6, bidirectional=True)
        self.fc = nn.Linear(12, 3)

    def forward(self, tokens, lengths):
        packed = rnn.pack_padded_sequence(self.embed(tokens), lengths, True, enforce_sorted=False)
        return self.fc(torch.cat(tuple(self.gru(packed)[1]), 1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.fc = nn.Linear(8, 3)

    def forward(self, tokens, attention_mask):
        states = self.encoder(self.embed(tokens), src_key_padding_mask=attention_mask == 0)
        return self.fc((states * attention_mask[..., None]).sum(1))


def same_first_sample(model, alone, padded):
    expected, acts = lk.capture(model, alone), lk.capture(model, padded)
    assert list(acts) == list(expected)
    for layer in acts:
        close(acts[layer][:1], expected[layer])
    return list(acts)


def test_packed_sequences_leave_out_the_padding():
    alone = {"tokens": [[1, 2]], "lengths": [2]}
    padded = {"tokens": [[1, 2, 0, 0, 0], [3, 4, 5, 6, 0]], "lengths": [2, 4]}
    assert same_first_sample(Packed(), alone, padded) == ["embed", "gru", "fc:input", "fc"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("row", [[1, 2, 0, 0], [0, 0, 1, 2]])
def test_padding_on_either_side_and_nested_tensors(row):
    def batch(tokens):
        return {"tokens": tokens, "attention_mask": np.sign(tokens)}

    names = same_first_sample(Encoder(), batch([[1, 2]]), batch([row, [3, 4, 5, 6]]))
    assert names == ["embed", "encoder.layers.0", "encoder.layers.1", "fc:input", "fc"]


def test_an_embeddings_padding_token_is_a_mask():
    model = Model(lambda self, x: self.embed(x).sum(1), embed=nn.Embedding(9, 4, padding_idx=0))
    same_first_sample(model, np.array([[1, 2]]), np.array([[1, 2, 0], [3, 4, 5]]))


@pytest.mark.parametrize(
    ("channels", "side", "cells"),
    [(8, 3, 3), (8, 8, 4), (128, 9, 4), (200, 7, 3), (512, 7, 2), (2100, 2, 1)],
)
def test_feature_maps_are_averaged_to_a_grid(channels, side, cells):
    model = nn.Sequential(nn.Conv2d(1, channels, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x = torch.randn(3, 1, side, side)
    close(lk.capture(model, x, ["0"])["0"], F.adaptive_avg_pool2d(model[0](x), cells))


@pytest.mark.parametrize("channels", [6, 8])
def test_the_channel_axis_is_followed_through_a_transpose(channels):
    patches = Model(
        lambda self, x: self.conv(x).permute(0, 2, 3, 1), conv=nn.Conv2d(2, channels, 1)
    )
    x = torch.randn(3, 2, 8, 8)
    acts = lk.capture(nn.Sequential(patches, nn.Flatten()), x, ["0", "0.conv"])
    close(acts["0"], acts["0.conv"])


def test_a_one_dimensional_convolution_is_a_feature_map():
    model, x = nn.Sequential(nn.Conv1d(2, 6, 3), nn.Flatten()), torch.randn(3, 2, 30)
    close(lk.capture(model, x, ["0"])["0"], F.adaptive_avg_pool1d(model[0](x), 4))


@pytest.mark.parametrize("how", ["bfloat16", "float16", "float64", "autocast", "channels_last"])
def test_any_precision_or_layout_gives_float32(cnn, images, how):
    expected = lk.capture(cnn, images)
    if how == "channels_last":
        cnn, images = (x.to(memory_format=torch.channels_last) for x in (cnn, images))
    elif how != "autocast":
        cnn.to(getattr(torch, how))
    with torch.autocast("cpu", enabled=how == "autocast"):
        acts = lk.capture(cnn, images)
    for layer in expected:
        close(acts[layer], expected[layer], 0.03)


def test_a_training_model_is_captured_in_evaluation_mode_and_restored(cnn, images):
    expected = copy.deepcopy(cnn).eval()(images)
    cnn[2].eval()
    modes, state = [m.training for m in cnn.modules()], copy.deepcopy(cnn.state_dict())
    close(lk.capture(cnn, images).outputs, expected)
    with pytest.raises(lk.Error, match=r"failed on samples of torch.float32 \(3, 7, 8\).*mat1"):
        lk.capture(cnn, images[:, :, 1:])
    assert [m.training for m in cnn.modules()] == modes
    assert all(torch.equal(state[key], value) for key, value in cnn.state_dict().items())
    assert not has_hooks(cnn)


@pytest.mark.parametrize("how", ["wrapped", "in place", "child", "parallel", "parallel child"])
def test_compiled_and_parallel_models(cnn, images, how):
    model = Model(lambda self, x: self.body(x), body=cnn).eval()
    expected = lk.capture(model, images)
    if how == "wrapped":
        model = torch.compile(nn.DataParallel(model), backend="eager")
    elif how == "in place":
        model.compile(backend="eager")
    elif how == "child":
        model.body = torch.compile(cnn, backend="eager")
    elif how == "parallel":
        model = nn.DataParallel(model)
    else:
        model.body = nn.DataParallel(cnn)
    with torch.no_grad():
        model(images)
    acts = lk.capture(model, images)
    assert list(acts) == list(expected) == ["body.2", "body.5"]
    close(acts["body.2"], expected["body.2"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_says_why_it_cannot_work(cnn, images):
    with pytest.raises(lk.Error, match="TorchScript"):
        lk.capture(torch.jit.trace(cnn.eval(), images), images)


def test_an_exported_model_says_why_it_cannot_work(cnn, images):
    exported = torch.export.export(cnn.eval(), (images,)).module()
    with pytest.raises(lk.Error, match="hides its layers"):
        lk.capture(exported, images)


def test_a_layer_that_never_runs(cnn, images):
    model = Model(lambda self, x: self.body(x), body=cnn, spare=nn.Linear(2, 2))
    with pytest.raises(lk.Error, match='"spare" never runs'):
        lk.capture(model, images, ["spare"])


def test_a_layer_that_runs_for_some_inputs_only():
    model = Model(lambda self, x: self.fc(x) if x.sum() > 0 else x, fc=nn.Linear(2, 2))
    with pytest.raises(lk.Error, match='did not run "fc"'):
        lk.capture(model, [torch.ones(3, 2), -torch.ones(3, 2)])


def test_a_squeezed_binary_output():
    model = Model(lambda self, x: self.fc(x).squeeze(), fc=nn.Linear(3, 1))
    x = torch.randn(5, 3)
    close(lk.capture(model, x, batch_size=2).outputs, model.fc(x))


def test_threads_inside_one_model_get_their_own_activations(cnn, images):
    together = threading.Barrier(2, timeout=30)

    def forward(self, x):
        together.wait()
        y = self.body(x)
        together.wait()
        return y

    model = Model(forward, body=cnn)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: lk.capture(model, x), [images, -images]))
    assert cnn.training
    assert not has_hooks(model)
    for acts, x in zip(found, [images, -images], strict=True):
        close(acts["body.2"], lk.capture(cnn, x)["2"])


def test_the_fingerprint_follows_the_weights_alone(cnn):
    model = adapt(cnn)
    before = model.fingerprint()
    moved = copy.deepcopy(cnn).to(memory_format=torch.channels_last)
    assert adapt(nn.DataParallel(moved)).fingerprint() == before
    with torch.no_grad():
        cnn[0].weight[3, 1, 1, 1] += 1e-3
    assert model.fingerprint() != before


def test_what_is_no_model_or_no_classifier():
    with pytest.raises(lk.Error, match=r"lk\.Repository"):
        lk.capture(lambda x: x, torch.ones(2, 2))
    with pytest.raises(lk.Error, match="argmax"):
        lk.capture(Model(lambda self, x: x.argmax(1)), torch.ones(2, 2))


@pytest.mark.parametrize("pack", [tuple, reversed, lambda pair: dict(zip("ab", pair, strict=True))])
def test_the_output_is_the_heads_where_features_are_returned_too(pack):
    def forward(m, x):
        packed = pack([features := m.body(x), m.head(features)])
        return packed if isinstance(packed, dict) else tuple(packed)

    model, x = Model(forward, body=nn.Linear(4, 6), head=nn.Linear(6, 3)), torch.rand(5, 4)
    acts = lk.capture(model, x)
    close(acts.outputs, model.head(model.body(x)))
    assert list(acts) == ["body", "head"]


def test_a_fused_optimiser_step_changes_the_fingerprint():
    model = nn.Linear(4, 3)
    model.register_buffer("graph", torch.eye(3).to_sparse())
    model.pretrained_cfg = None
    adapted = adapt(model)
    before = adapted.fingerprint()
    model(torch.ones(2, 4)).sum().backward()
    torch.optim.Adam(model.parameters(), fused=True).step()
    assert adapted.fingerprint() != before
    assert adapted.class_names() is None


def test_flattened_nested_tensors_are_as_long_as_the_inputs():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    padding = torch.arange(6) >= torch.tensor([2, 3, 5, 4])[:, None]
    inputs = {"src": torch.rand(4, 6, 8), "src_key_padding_mask": padding}
    acts = lk.capture(model, inputs, ["layers.0"], "flatten", batch_size=2)
    assert acts["layers.0"].shape == (4, 48)


@pytest.mark.filterwarnings("error")
def test_a_mask_under_another_name_is_not_dropped_silently():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 2)

        def forward(self, x, mask=None, labels=None):
            return self.head(x if mask is None else x * mask)

    x, mask = torch.ones(3, 4), torch.eye(3, 4)
    with pytest.raises(lk.Error, match=r'no argument for "attention_mask".*nothing for "mask"'):
        lk.capture(Masked(), {"x": x, "attention_mask": mask})
    lk.capture(Masked(), {"x": x, "mask": mask, "token_type_ids": mask})
    with pytest.warns(UserWarning, match='no argument for "boxes"'):
        lk.capture(Masked(), {"x": x, "boxes": mask})
    lk.capture(Masked(), {"x": x, "weight": torch.ones(3)})
