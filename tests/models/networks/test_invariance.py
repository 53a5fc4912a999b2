"""A sample has the same vectors alone, in a batch and padded."""

import re
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import layerknn as lk
from layerknn.models.layer_list import list_layers
from layerknn.models.networks import padding
from layerknn.models.networks.frameworks import adapt

pytestmark = pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")
LENGTHS = [30, 9, 14, 21]
MASK = (torch.arange(30) < torch.tensor(LENGTHS)[:, None]).long()
TOKENS = torch.randint(1, 20, (4, 30), generator=torch.manual_seed(0)) * MASK


@pytest.fixture
def sequence_model(module):
    """Its layer `mix` sees `change` of the embedded tokens, and its outputs ignore padding."""

    def make(change):
        def forward(m, x, mask):
            tokens = m.embed(x)
            first = m.mix(change(tokens))[:, 0]
            return m.head((tokens * mask[..., None]).sum(1) + first)

        return module(forward, embed=nn.Embedding(20, 4), mix=nn.Linear(4, 4), head=nn.Linear(4, 3))

    return make


def added(before, after):
    return lambda tokens: F.pad(tokens, (0, 0, before, after), value=1)


def pooled(*sizes):
    return lambda tokens: F.avg_pool1d(tokens.transpose(1, 2), *sizes).transpose(1, 2)


CHANGES = {
    "prepended": added(1, 0),
    "appended": added(0, 3),
    "both": added(2, 1),
    "shortened": pooled(3, 1),
    "frames": pooled(5, 3),
    "skipped": lambda tokens: tokens[:, ::4],
    "frames behind a token": lambda tokens: added(1, 0)(pooled(2, 2)(tokens)),
    "fixed": lambda tokens: tokens[:, :1] * torch.arange(40)[:, None],
    "as long by chance": lambda tokens: tokens[:, :1] * torch.arange(30)[:, None],
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("first_is_padded", [True, False])
def test_a_mask_of_another_length_than_the_layer(name, first_is_padded, sequence_model):
    model = sequence_model(CHANGES[name])
    batches = [{"x": TOKENS[rows], "mask": MASK[rows]} for rows in (np.s_[:1], np.s_[:])]
    found = lk.capture(model, batches[first_is_padded:], ["mix"])["mix"][-4:]
    for vector, tokens, length in zip(found, TOKENS, LENGTHS, strict=True):
        alone = model.mix(CHANGES[name](model.embed(tokens[None, :length])))
        np.testing.assert_allclose(vector, alone[0].mean(0).detach(), atol=1e-5)


def test_the_mended_pooling_is_kept_with_an_onnx_run(sequence_model, exported, tmp_path):
    model, batch = sequence_model(CHANGES["frames"]), {"x": TOKENS, "mask": MASK}
    path = exported(model, batch)
    layer = next(x.name for x in list_layers(adapt(path), batch) if x.name.startswith("/mix"))
    lk.Monitor.build(path, {**batch, "labels": model(**batch).argmax(1)}, tmp_path / "run", [layer])
    [stored] = lk.Monitor.open(tmp_path / "run", path).repository._recipe.layers
    assert (stored.stride, stored.offset) == (3, -2)


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 10), st.integers(1, 5)), min_size=1, max_size=4))
def test_the_frames_of_any_convolutions_are_learnt(convolutions):
    def count(length):
        for kernel, stride in convolutions:
            length = (length - kernel) // stride + 1
        return {"layer": length} if length > 0 else None

    stride, offset = padding.learn_lengths(count, ["layer"], 16_000)["layer"]
    for length in range(2_000, 40_000, 97):
        assert (length + offset) // stride == count(length)["layer"]


@pytest.mark.parametrize("how", ["token", "ones", "zeros"])
def test_padding_that_no_known_name_marks(how, module):
    class Net(module):
        def forward(self, x, other=None):
            real = {"token": lambda: x != 19, "ones": lambda: other, "zeros": lambda: ~other}[how]()
            return self.head((self.embed(x) * real[..., None]).sum(1))

    model = Net(None, embed=nn.Embedding(20, 4), head=nn.Linear(4, 3))
    tokens = torch.where(
        MASK > 0, TOKENS.clip(max=18), 19 if how == "token" else torch.arange(30) % 9
    )
    other = {"token": {}, "ones": {"other": MASK > 0}, "zeros": {"other": MASK == 0}}[how]
    found = lk.capture(model, {"x": tokens, **other})["embed"]
    np.testing.assert_allclose(found[1], model.embed(tokens[1, :9]).mean(0).detach(), atol=1e-5)


def test_a_token_that_counts_is_no_padding(module):
    model = module(
        lambda m, x: m.head(m.embed(x).mean(1)), embed=nn.Embedding(20, 4), head=nn.Linear(4, 3)
    )
    expected = model.embed(TOKENS).mean(1).detach()
    np.testing.assert_allclose(lk.capture(model, TOKENS)["embed"], expected, atol=1e-5)


def test_padding_that_pooling_cannot_leave_out_is_cut_off(sequence_model):
    model = sequence_model(lambda x: x.repeat_interleave(2, 1))
    found = lk.capture(model, {"x": TOKENS, "mask": MASK}, ["embed", "mix"])["mix"]
    alone = model.mix(model.embed(TOKENS[1, :9])).mean(0).detach()
    np.testing.assert_allclose(found[1], alone, atol=1e-5)


def test_outputs_that_depend_on_padding_are_named(module):
    batch = {"x": TOKENS, "mask": MASK}
    layers = {"embed": nn.Embedding(20, 4), "head": nn.Linear(4, 3)}
    with pytest.warns(UserWarning, match="own outputs change when a sample is padded"):
        lk.capture(module(lambda m, x, mask: m.head(m.embed(x).mean(1)), **layers), batch)


@pytest.fixture
def around(module):
    def make(middle):
        layers = {"body": nn.Linear(4, 8), "head": nn.Linear(8, 3)}
        return module(lambda m, x: m.head(middle(m.body(x))), **layers)

    return make


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(8, track_running_stats=False), nn.Softmax(0)])
def test_predictions_that_depend_on_the_batch_are_refused(middle, around, tmp_path):
    data = torch.randn(20, 4), np.arange(20) % 3
    with pytest.raises(lk.Error, match=r"depend on the other samples.*batch_size=1"):
        lk.Monitor.build(around(middle), data, tmp_path / "run")


def test_a_slight_dependence_on_the_batch_is_mended(around):
    model, x = around(lambda x: x + x.mean(0) / 50), torch.randn(20, 4)
    alone = torch.cat([model(row) for row in x.split(1)]).detach()
    np.testing.assert_allclose(lk.capture(model, x).outputs, alone, atol=1e-6)


def test_random_vectors_are_named(around, tmp_path):
    model, data = around(lambda x: F.dropout(x, training=True)), (torch.randn(20, 4), [0, 1] * 10)
    with pytest.warns(UserWarning) as seen:
        lk.Monitor.build(model, data, tmp_path / "run")
    assert re.search("other values .* each time", str(seen[0].message))
    lk.Monitor.open(tmp_path / "run", model)


def test_a_run_that_was_built_singly_stays_so(module, tmp_path):
    layers = {"body": nn.Linear(4, 8), "head": nn.Linear(8, 3)}
    model, x = module(lambda m, x: m.head(m.body(x / x.abs().max())), **layers), torch.randn(90, 4)
    alone = torch.cat([model(row) for row in x.split(1)]).detach()
    lk.Monitor.build(model, (x[:9], alone[:9].argmax(1)), tmp_path / "run", batch_size=1)
    with warnings.catch_warnings(action="ignore"):  # There are few samples to fit on.
        monitor = lk.Monitor.open(tmp_path / "run", model).fit((x[9:], np.arange(81) % 3), k=3)
        found = monitor.assess(x).confidence
    np.testing.assert_allclose(found, alone.softmax(1).amax(1), atol=1e-6)


@pytest.fixture
def video_model(module):
    def make(by_frame):
        def forward(m, x):
            x = x.transpose(0, 1) if by_frame else x
            frames = m.body(x.flatten(0, 1)).unflatten(0, x.shape[:2])
            return m.head(frames.amax(0 if by_frame else 1))

        body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 6))
        return module(forward, body=body, head=nn.Linear(6, 3))

    return make


@pytest.mark.parametrize("by_frame", [False, True])
@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_frames_that_are_folded_into_the_batch(by_frame, framework, video_model, exported):
    model, videos = video_model(by_frame), torch.randn(6, 3, 1, 6, 6)
    acts = lk.capture(model if framework == "torch" else exported(model, videos), videos)
    maps, vectors = (
        x(videos.flatten(0, 1)).reshape(6, 3, -1) for x in (model.body[:2], model.body)
    )
    expected = [maps.mean(1), vectors.mean(1), vectors.amax(1), model(videos)]
    for ours, theirs in zip(acts.values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_flattening_keeps_every_frame(video_model):
    model, videos = video_model(True), torch.randn(6, 3, 1, 6, 6)
    expected = model.body(videos.flatten(0, 1)).reshape(6, -1).detach()
    found = lk.capture(model, videos, ["body"], "flatten")["body"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("framework", ["torch", "onnx"])
def test_a_cube_is_pooled_over_space(framework, module, exported):
    def forward(m, x):
        return m.head(m.norm(m.conv(x).permute(0, 2, 3, 1)).mean((1, 2)))

    model = module(forward, conv=nn.Conv2d(1, 8, 1), norm=nn.LayerNorm(8), head=nn.Linear(8, 3))
    x = torch.randn(3, 1, 8, 8)
    expected = F.avg_pool2d(model.norm(model.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2), 2)
    name = "norm" if framework == "torch" else "/norm/LayerNormalization_output_0"
    found = lk.capture(model if framework == "torch" else exported(model, x), x, [name])[name]
    np.testing.assert_allclose(found, expected.flatten(1).detach(), atol=1e-5)


def test_the_sum_of_two_towers_is_the_penultimate_layer(module):
    layers = {"a": nn.Linear(4, 8), "b": nn.Linear(4, 8), "head": nn.Linear(8, 3)}
    model = module(lambda m, x: m.head(m.a(x) + m.b(x)), **layers)
    assert list(lk.capture(model, torch.randn(3, 4)))[-3:] == ["b", "head:input", "head"]


def test_layers_before_a_detour_through_numpy_stay(module):
    def forward(m, x):
        return m.head(torch.from_numpy(m.body(x).numpy() * 2) + x)

    model = module(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 3))
    assert list(lk.capture(model, torch.randn(3, 4))) == ["body", "head"]
