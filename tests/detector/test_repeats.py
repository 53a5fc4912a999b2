import numpy as np
import pytest

import layerknn as lk
from layerknn.detector import repeats

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = np.random.default_rng(0).normal(size=(16, 32))


def layers(x, noise=0.0, seed=0):
    """With `noise`, each value is rounded to about that relative precision."""
    hidden = np.maximum(x @ WEIGHTS[: x.shape[1]], 0)
    found = {"hidden": hidden, "logits": hidden[:, :2] - hidden[:, 2:4] + x[:, :2]}
    random = np.random.default_rng(seed)
    return {name: y * (1 + noise * random.normal(size=y.shape)) for name, y in found.items()}


def stored(path, x, metric="braycurtis"):
    repository = lk.Repository.create(path, metric)
    repository.add(layers(x), np.arange(len(x)) % 2)
    return repository


def fitted_on(table, sketch):
    return bool(sketch.recognised(table))


def test_training_data_is_left_out(fitted, simulate):
    table, logits, labels = simulate(200)
    table.distances[:4, :, 0] = 0
    lk.Detector.fit(table, logits, labels)
    table.distances[:100, :, 0], table.labels[:100, :, 0] = 1e-7, labels[:100, None]
    with pytest.warns(UserWarning, match="200 samples, 100 .* training data.* left out"):
        assert "fitted on 100 " in lk.Detector.fit(table, logits, labels).summary()
    with pytest.warns(UserWarning, match="training data"):
        fitted.calibrate(table, logits, labels, coverage=0.9)


def test_calibrating_on_the_fitting_data_is_refused(fitted, simulate):
    table, logits, labels = simulate(1_000, seed=1)
    with pytest.raises(lk.Error, match="also used to fit"):
        fitted.calibrate(table[700:], logits[700:], labels[700:], coverage=0.9)


@pytest.mark.parametrize(
    ("width", "metric"), [(4, "braycurtis"), (16, "braycurtis"), (16, "cosine")]
)
def test_leaks_show_in_another_precision_and_fresh_data_passes(tmp_path, width, metric):
    x = np.random.default_rng(1).normal(size=(1_600, width))
    repository = stored(tmp_path, x[:1_000], metric)
    fit, fresh = (
        repository.search(layers(x[rows])) for rows in (np.s_[1_000:1_300], np.s_[1_300:])
    )
    sketch = repeats.Sketch.of(fit)
    assert not repeats.copies(fresh).any()
    assert not fitted_on(fresh, sketch)
    for noise in (0.003, 0.03):  # About bfloat16, and 8-bit integers.
        assert repeats.copies(repository.search(layers(x[:300], noise))).sum() > 200
        assert fitted_on(repository.search(layers(x[1_000:1_300], noise)), sketch)


@pytest.mark.parametrize("width", [3, 6, 7, 8, 9])
def test_rows_of_few_discrete_features_may_coincide(tmp_path, width):
    x = np.random.default_rng(1).integers(1, 4, (3_000, width)).astype(float)
    repository = stored(tmp_path, x[:2_000])
    table = repository.search(layers(x[2_000:]))
    assert not any(
        repeats.copies(table[rows]).any() for rows in (np.s_[:], np.s_[:100], np.s_[100:130])
    )
    assert not fitted_on(table[500:], repeats.Sketch.of(table[:500]))
    if width > 6:
        assert repeats.copies(repository.search(layers(x[:1_000]))).any()
    if width > 7:
        assert fitted_on(table[:500], repeats.Sketch.of(table[:500]))
