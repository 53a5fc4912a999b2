import numpy as np
import pytest
from sklearn.neighbors import NearestCentroid

import layerknn as lk

MEANS = np.random.default_rng(0).normal(size=(3, 8))
NAMES = ["ham", "spam", "fraud"]


def data(count, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    return (MEANS[labels] + random.normal(size=(count, 8))).astype(np.float32), labels


def model(inputs):
    """It was made for other data, and so sees only three of the features."""
    return np.asarray(inputs)[:, :3] @ MEANS[:, :3].T


@pytest.mark.slow
def test_one_call_stores_every_row_and_beats_a_split_by_hand(tmp_path):
    (x, y), (new, truth) = data(1_000, 1), data(3_000, 2)
    monitor = lk.Monitor.from_labelled(model, (x, y), tmp_path / "run", class_names=NAMES)
    result = monitor.assess(new)
    assert len(monitor.repository) == 1_000
    assert (result.answer == result.second_opinion).all()
    assert (result.answer != truth).mean() < (result.prediction != truth).mean() / 2
    # One draw may exceed the 5% by chance. The simulation among the benchmarks counts how often.
    assert (result.answer != truth)[result.accepted].mean() < 0.06
    by_hand = lk.Monitor.build(model, (x[:500], y[:500]), tmp_path / "split")
    by_hand.fit((x[500:], y[500:]), max_risk=0.05, answer="corrected")
    assert result.accepted.mean() > max(by_hand.assess(new).accepted.mean(), 0.5)
    again = lk.Monitor.open(tmp_path / "run", model).assess(new)
    assert again.to_frame().equals(result.to_frame())


@pytest.mark.filterwarnings("ignore:The model predicts")
def test_a_row_does_not_vouch_for_itself(tmp_path):
    x, y = data(500, 1)
    with pytest.warns(UserWarning, match="nothing is accepted"):
        monitor = lk.Monitor.from_labelled(model, (x, np.roll(y, 1)), tmp_path / "run")
    assert not monitor.assess(data(200, 2)[0]).accepted.any()


@pytest.mark.parametrize("times", [2, 5])
def test_repeated_samples_get_a_warning(tmp_path, times):
    x, y = data(150, 1)
    with pytest.warns(UserWarning, match="have a copy among the others"):
        lk.Monitor.from_labelled(model, (x.repeat(times, 0), y.repeat(times)), tmp_path / "run")


@pytest.mark.parametrize(
    ("count", "arguments", "message"),
    [
        (15, {}, "at least 20 labelled samples"),
        (100, {"max_risk": 5}, "between 0 and 1"),
        (100, {"class_miss": {"frod": 0.1}}, '"frod" is not one of.*"fraud"'),
    ],
)
def test_a_refusal_leaves_no_folder(tmp_path, count, arguments, message):
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.from_labelled(
            model, data(count, 1), tmp_path / "run", class_names=NAMES, **arguments
        )
    assert not (tmp_path / "run").exists()


def test_a_budget_names_a_class_as_the_labels_do(tmp_path):
    x, y = data(400, 1)
    estimator = NearestCentroid().fit(x[:100], y[:100] + 1)
    monitor = lk.Monitor.from_labelled(
        estimator, (x[100:], y[100:] + 1), tmp_path / "run", max_risk=None, class_miss={1: 0.3}
    )
    assert 'inputs of class "1"' in monitor.detector.summary()
