import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers

import layerknn as lk
from layerknn.models.networks.frameworks import adapt

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
IMAGES = np.random.default_rng(0).random((24, 12, 12, 1))


@pytest.fixture(autouse=True)
def fresh_names():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)


def outputs(model, inputs):
    return keras.ops.convert_to_numpy(model(inputs))


def cnn(declared=True):
    return keras.Sequential(
        [
            *([keras.Input((12, 12, 1))] if declared else []),
            layers.Rescaling(2.0),
            layers.Conv2D(4, 5, activation="tanh"),
            layers.MaxPooling2D(),
            layers.Conv2D(6, 3),
            layers.BatchNormalization(),
            layers.LeakyReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(8, activation="tanh"),
            layers.Dropout(0.5),
            layers.Dense(3, activation="softmax"),
        ]
    )


def test_a_sequential_model_and_its_reloaded_copy(tmp_path, end_to_end):
    model, path = cnn(), tmp_path / "cnn.keras"
    model.save(path)
    repository = end_to_end(model, IMAGES, outputs(model, IMAGES), keras.saving.load_model(path))
    names = "conv2d max_pooling2d leaky_re_lu max_pooling2d_1 dense dense_1"
    assert list(repository.layers) == names.split()
    assert not [layer for layer in model.layers if "call" in vars(layer)]


@pytest.mark.parametrize("declared", [True, False])
def test_feature_maps_have_their_channels_last(declared):
    model = cnn(declared)
    acts = lk.capture(model, IMAGES)
    maps = outputs(model.layers[1], 2 * IMAGES)
    expected = maps.reshape(24, 4, 2, 4, 2, 4).mean((2, 4)).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(acts["conv2d"], expected.reshape(24, -1), atol=1e-5)


def test_a_functional_model_around_a_residual_base(end_to_end):
    x = given = keras.Input((12, 12, 1))
    x = layers.Conv2D(4, 3, name="stem")(x)
    for block in "ab":
        branch = layers.Conv2D(4, 3, padding="same", activation="relu")(x)
        x = layers.Activation("tanh", name=block)(layers.Add()([x, branch]))
    base, given = keras.Model(given, x, name="base"), keras.Input((12, 12, 1))
    pooled = layers.GlobalAveragePooling2D(name="pool")(base(given))
    model = keras.Model(given, layers.Dense(3, name="head")(pooled))
    repository = end_to_end(model, IMAGES, outputs(model, IMAGES))
    assert repository.layers == ("base/stem", "base/a", "base/b", "pool", "head")


@pytest.mark.parametrize("keyed", [True, False])
def test_several_inputs_and_a_shared_layer(keyed):
    given = {name: keras.Input((4,), name=name) for name in "ba"}
    tower = layers.Dense(5, name="tower")
    scores = layers.Dense(3)(layers.Concatenate()([tower(x) for x in given.values()]))
    model = keras.Model(given if keyed else list(given.values()), scores)
    a, b = np.random.default_rng(0).random((2, 6, 4))
    acts = lk.capture(model, {"a": a, "b": b}, ["tower", "tower#2"])
    np.testing.assert_allclose(acts["tower"], outputs(tower, b), atol=1e-6)
    np.testing.assert_allclose(acts["tower#2"], outputs(tower, a), atol=1e-6)


def test_a_subclassed_model():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = layers.Dense(5, name="hidden"), layers.Dense(3, name="head")

        def call(self, x):
            return self.head(self.hidden(x))

    assert list(lk.capture(Subclassed(), np.ones((2, 4)))) == ["hidden", "head"]


@pytest.mark.filterwarnings("ignore:Layer .gru.")
def test_masked_tokens_are_left_out():
    recurrent = [layers.Dense(5), layers.GRU(5)]
    model = keras.Sequential([layers.Embedding(9, 4, mask_zero=True), *recurrent, layers.Dense(3)])
    alone = lk.capture(model, np.array([[1, 2]]))
    padded = lk.capture(model, np.array([[1, 2, 0, 0], [0, 0, 1, 2]]))
    assert list(padded) == ["embedding", "dense", "gru", "dense_1"]
    for layer in alone:
        np.testing.assert_allclose(padded[layer], alone[layer][[0, 0]], atol=1e-5)


def test_threads_get_their_own_activations():
    model = cnn()
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda x: lk.capture(model, x)["dense"], np.split(IMAGES, 8)))
    np.testing.assert_allclose(np.concatenate(parts), lk.capture(model, IMAGES)["dense"], atol=1e-5)


def test_the_jax_back_end_agrees(tmp_path):
    model = keras.Sequential([layers.Conv2D(3, 3), layers.GlobalMaxPooling2D()])
    np.savez(tmp_path / "expected.npz", images=IMAGES[:5], **lk.capture(model, IMAGES[:5]))
    model.save(tmp_path / "cnn.keras")
    script = """if True:
        import keras, numpy as np, layerknn as lk
        expected = dict(np.load("expected.npz"))
        acts = lk.capture(keras.saving.load_model("cnn.keras"), expected.pop("images"))
        assert list(acts) == list(expected)
        for layer in acts:
            np.testing.assert_allclose(acts[layer], expected[layer], atol=1e-5)
    """
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)


@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip("ab", pair, strict=True))])
def test_the_labels_choose_among_several_outputs(pack, tmp_path):
    given = keras.Input((4,))
    hidden = layers.Dense(8, name="hidden")(given)
    scores, other = layers.Dense(3, name="head")(hidden), layers.Dense(5, name="other")(hidden)
    model, x = keras.Model(given, pack([other, scores])), IMAGES.reshape(-1, 4)[:60] - 0.5
    expected = outputs(keras.Model(given, scores), x)
    monitor = lk.Monitor.build(model, (x, expected.argmax(1)), tmp_path / "run")
    assert monitor.repository.layers == ("hidden", "head")
    np.testing.assert_allclose(lk.capture(model, x, output="head").outputs, expected, atol=1e-6)


def test_what_the_head_reads_after_a_function():
    given = keras.Input((5, 4))
    hidden = keras.ops.max(layers.Dense(8, name="hidden")(given), 1)
    model, x = keras.Model(given, layers.Dense(3, name="head")(hidden)), IMAGES[:, :5, :4, 0]
    acts = lk.capture(model, x)
    assert list(acts) == ["hidden", "head:input", "head"]
    np.testing.assert_allclose(
        acts["head:input"], outputs(keras.Model(given, hidden), x), atol=1e-6
    )


@pytest.mark.parametrize(
    ("first", "white"),
    [
        (lambda: layers.Rescaling(1 / 255), 255),
        (lambda: layers.Rescaling(2, -1), 1),
        # As in ConvNeXt.
        (lambda: layers.Normalization(mean=[124, 116, 104], variance=[58**2, 57**2, 57**2]), 255),
        (lambda: layers.Normalization(mean=[0.5, 0.5, 0.4], variance=[0.05] * 3), 1),
        (lambda: layers.Conv2D(3, 1), 1),
    ],
)
def test_the_range_of_pixels_follows_from_the_first_layers(first, white):
    base = keras.Sequential([keras.Input((4, 4, 3)), first(), layers.Conv2D(2, 1)])
    model = keras.Sequential([keras.Input((4, 4, 3)), base, layers.Rescaling(0.01)])
    assert adapt(model).expected().pixel_max == white


def test_training_under_an_open_monitor_is_noticed(tmp_path):
    model = cnn()
    data = (IMAGES, outputs(model, IMAGES).argmax(1))
    monitor = lk.Monitor.build(model, data, tmp_path / "run")
    model.layers[-1].bias.assign([0, 1, 2])
    with pytest.raises(lk.Error, match="other weights"):
        monitor.fit(data)
