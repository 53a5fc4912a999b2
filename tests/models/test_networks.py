"""Encoders, views, class names and data frames, with plain torch models."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

import layerknn as lk
from layerknn.data.batches import Batch
from layerknn.models.networks.frameworks import Expected
from layerknn.models.views import mirror
from layerknn.monitor.pipeline import ObserveOptions

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts the label")

IMAGES = torch.rand(40, 3, 8, 6, generator=torch.manual_seed(0))
LABELS = torch.arange(40) % 2


@pytest.fixture(scope="module")
def cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(96, 2))


def observed(monitor, data):
    pipeline = monitor._pipeline(monitor._state)
    (block,) = pipeline.observe(data, ObserveOptions(3, {}, "auto"))
    return block.observation


def darken(images):
    return images.mul_(0.5)


def means(images):
    return images.mean((2, 3))


def test_views_are_the_outputs_for_changed_inputs(cnn, run):
    images = IMAGES.clone()
    lk.Monitor.build(cnn, (images, LABELS), run, views=["mirror", darken])
    expected = torch.stack([cnn(IMAGES.flip(3)), cnn(IMAGES / 2)], 1).detach()
    for views in ([darken], ["mirror", darken], darken):
        monitor = lk.Monitor.open(run, cnn, views=views)
        for data in (images, torch.utils.data.TensorDataset(images, LABELS)):
            np.testing.assert_allclose(observed(monitor, data).views, expected, atol=1e-6)
    assert torch.equal(images, IMAGES)
    assert observed(monitor, images[:0]).views.shape == (0, 2, 2)
    for views, message in [
        (None, r'views \["mirror", a function\]'),
        ([darken, "mirror"], "the same again"),
        ([lambda x: x * 0.6], "view number 2 gives other results"),
    ]:
        with pytest.raises(lk.Error, match=message):
            lk.Monitor.open(run, cnn, views=views)


@pytest.mark.parametrize(
    ("shape", "expected", "axis"),
    [
        ((2, 3, 8, 8), None, 3),
        ((2, 8, 8, 3), Expected(), 2),
        ((2, 1, 8, 5), Expected(channels_first=False), 3),
        ((2, 8, 5, 1), None, 2),
        ((2, 8, 5), None, 2),
        ((2, 13, 6, 6), None, 3),
        ((2, 6, 6, 13), None, 2),
        ((2, 6, 6, 6), Expected(), 3),
        ((2, 6, 6, 6), Expected(channels_first=False), 2),
        ((2, 6, 6, 9), Expected(image=(6, None, None)), 3),
        ((2, 3, 3, 3), Expected(image=(3, None, None)), 3),
        ((2, 5, 3, 8, 8), None, 4),
        ((2, 3, 5, 8, 8), None, 4),
        ((2, 5, 8, 8, 3), None, 3),
    ],
)
def test_mirror_flips_the_width(shape, expected, axis):
    array = np.random.default_rng(0).random(shape)
    np.testing.assert_array_equal(mirror(expected, array), np.flip(array, axis))
    np.testing.assert_array_equal(mirror(expected, torch.tensor(array)), np.flip(array, axis))


def test_mirror_takes_the_mask_along_and_follows_the_camera():
    given = {"pixels": IMAGES, "mask": IMAGES[:, 0], "tokens": torch.rand(40, 5, 7), "n": LABELS}
    changed = mirror(None, given)
    assert [torch.equal(changed[key], given[key]) for key in given] == [False, False, True, True]
    assert torch.equal(changed["mask"], changed["pixels"][:, 0])
    image = Image.fromarray(np.arange(12, dtype=np.uint8).reshape(3, 4))
    for orientation in (1, 3, 6, 8):
        exif = image.getexif()
        exif[0x112] = orientation
        image.info["exif"] = exif.tobytes()
        seen, original = map(ImageOps.exif_transpose, (mirror(None, [image])[0], image))
        np.testing.assert_array_equal(seen, np.fliplr(original))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": ["flip"]}, 'A view must be "mirror"'),
        ({"views": [lambda x: x[:1]]}, "must return as many samples"),
        ({"views": [lambda x: x.nothing]}, "A view failed"),
        ({"encoder": 3}, "encoder must be"),
        ({"encoder": lambda x: x.sum((1, 2, 3))}, r"encoder returned float32 of shape \(2,\)"),
        ({"encoder": lambda x: np.ones((len(x), len(x)))}, "vectors have a fixed length"),
        ({"encoder": lambda x: means(x) * np.nan}, 'nan in layer "encoder"'),
    ],
)
def test_bad_views_and_encoders(cnn, run, options, message):
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.build(cnn, (IMAGES, LABELS), run, **options)
    assert not run.exists()


def test_flat_inputs_cannot_be_mirrored(run):
    model = nn.Sequential(nn.Linear(144, 4), nn.ReLU(), nn.Linear(4, 2))
    with pytest.raises(lk.Error, match="needs images"):
        lk.Monitor.build(model, (IMAGES.flatten(1), LABELS), run, views=["mirror"])


def test_an_encoder_adds_layers_and_has_to_be_given_again(cnn, run):
    plain = lk.Monitor.build(cnn, (IMAGES, LABELS), run / "plain").repository
    assert "classifier" not in plain._metadata
    lk.Monitor.build(cnn, (IMAGES, LABELS), run / "more", encoder=means)
    monitor = lk.Monitor.open(run / "more", cnn, encoder=means)
    assert monitor.repository.layers == (*plain.layers, "encoder")
    stored = monitor.repository._vectors("encoder", np.arange(40))
    np.testing.assert_allclose(stored, means(IMAGES))
    assert observed(monitor, IMAGES).table.ids[:, -1, 0].tolist() == list(range(40))
    for folder, encoder, message in [
        ("more", None, "Give it again with encoder="),
        ("more", lambda x: means(x) + 0.1, "encoder gives other results"),
        ("more", lambda x: means(x)[:, :2], "gives 2 values per sample here, and gave 3"),
        ("plain", means, "built without an encoder"),
    ]:
        with pytest.raises(lk.Error, match=message):
            lk.Monitor.open(run / folder, cnn, encoder=encoder)


def test_an_encoder_sees_the_original_text(cnn, bag, run):
    texts = [f"word{index}" for index in range(40)]
    data = {"pixels": IMAGES, "text": texts, "labels": LABELS}
    monitor = lk.Monitor.build(cnn, data, run, encoder=lambda x: {"a": bag(x), "b": -bag(x)})
    stored = monitor.repository._vectors("encoder.b", np.arange(40))
    np.testing.assert_array_equal(stored, -bag(texts))


def test_a_layer_of_the_model_may_be_called_encoder(run):
    model = nn.Sequential()
    model.encoder, model.head = nn.Linear(3, 5), nn.Linear(5, 2)
    lk.Monitor.build(model, (means(IMAGES), LABELS), run, ["encoder"], encoder=torch.sin)
    rows = lk.Monitor.open(run, model, encoder=torch.sin).repository
    assert rows._widths == {"encoder": 5, "encoder#2": 3}


@pytest.mark.parametrize("form", ["names", "one-hot", "numbers as names"])
def test_labels_of_a_network(cnn, run, form):
    names = ["1", "0"] if form == "numbers as names" else ["no", "yes"]
    labels = {"names": [names[x] for x in LABELS], "one-hot": torch.eye(2)[LABELS]}.get(
        form, LABELS
    )
    monitor = lk.Monitor.build(cnn, (IMAGES, labels), run, class_names=names)
    assert monitor.repository.labels.tolist() == LABELS.tolist()
    with pytest.raises(lk.Error, match='"maybe" is not one of the model'):
        monitor.fit((IMAGES, ["maybe"] * 40))


def test_columns_are_matched_by_name(run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))
    frame = pd.DataFrame(means(IMAGES).numpy(), columns=["a", "b", "c"])
    lk.Monitor.build(model, (frame, LABELS), run)
    monitor, expected = lk.Monitor.open(run, model), model(means(IMAGES)).detach()
    for data in (frame[["c", "a", "b"]], frame.assign(note="x"), frame.to_numpy()):
        np.testing.assert_allclose(observed(monitor, data).outputs.values, expected, atol=1e-6)
    with pytest.raises(lk.Error, match='"b", which these samples lack'):
        observed(monitor, frame.rename(columns={"b": "d"}))
    with pytest.raises(lk.Error, match="which these samples lack"):
        observed(monitor, frame.set_axis(["x", "y", "z"], axis=1))
    numbered = observed(monitor, pd.DataFrame(frame.to_numpy()))
    np.testing.assert_allclose(numbered.outputs.values, expected, atol=1e-6)


def test_an_argument_that_would_be_dropped_is_named(run):
    class Scaled(nn.Sequential):
        def forward(self, x, scale=1):
            return super().forward(x) * scale

    model = Scaled(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))
    with pytest.raises(lk.Error, match='argument for "scale"'):
        lk.Monitor.build(model, {"x": means(IMAGES), "scale": -1, "labels": LABELS}, run)
    with pytest.raises(lk.Error, match='argument for "scale"'):
        lk.capture(model, {"x": means(IMAGES), "scale": -1})


def test_a_number_per_sample_under_a_misspelt_key_is_named():
    class Shifted(nn.Sequential):
        def forward(self, x, site=None):
            return super().forward(x) + (0 if site is None else site[:, None])

    with pytest.raises(lk.Error, match='no argument for "Sites", and gets nothing for "site"'):
        lk.capture(Shifted(nn.Linear(3, 2)), {"x": means(IMAGES), "Sites": LABELS, "index": LABELS})


def test_large_feature_maps_go_through_in_several_passes(classifiers, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 2))
    images, sizes = torch.randn(13, 3, 8, 8), []
    classifier = classifiers(model, (images, model(images).argmax(1)))[0]
    whole = classifier(Batch(images))
    monkeypatch.setattr("layerknn.models.networks.recipe._MAP_BYTES", 1)
    model.register_forward_hook(lambda _, x, found: sizes.append(len(found)))
    parted = classifier(Batch(images))
    assert sizes == [3, 3, 3, 4]
    np.testing.assert_allclose(parted.outputs, whole.outputs, atol=1e-5)
    for layer in whole:
        np.testing.assert_allclose(parted[layer], whole[layer], atol=1e-5)
