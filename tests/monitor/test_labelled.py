import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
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
    assert (result.answer != truth)[result.accepted].mean() < 0.07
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


@pytest.mark.filterwarnings("ignore:No threshold")
@pytest.mark.parametrize("times", [2, 30, [1, 1, 4] * 50])
def test_duplicates_count_once(tmp_path, times):
    x, y = data(150, 1)
    with pytest.warns(UserWarning, match="are duplicates of others.* 150 remain"):
        monitor = lk.Monitor.from_labelled(
            model, (x.repeat(times, 0), y.repeat(times)), tmp_path / "run"
        )
    np.testing.assert_array_equal(monitor.repository.labels, y)
    assert "fitted on 38 samples, and calibrated on 112" in monitor.detector.summary()


@pytest.mark.filterwarnings("ignore:The model predicts")
def test_inputs_that_come_often_all_stay(tmp_path):
    x, y = data(2_000, 1)
    rows = np.random.default_rng(0).zipf(1.2, 600) % 2_000
    monitor = lk.Monitor.from_labelled(model, (x[rows], y[rows]), tmp_path / "run")
    assert len(monitor.repository) == 600


def test_data_that_the_model_knows_by_heart_is_refused_unless_vouched_for(tmp_path):
    x, y = data(900, 1)
    x += np.random.default_rng(2).normal(size=x.shape)
    forest = RandomForestClassifier(20, random_state=0).fit(x[:450], y[:450])
    with pytest.raises(lk.Error, match=r"seems to have been trained on them.*really_unseen=True"):
        lk.Monitor.from_labelled(forest, (x[:450], y[:450]), tmp_path / "run")
    vouched = lk.Monitor.from_labelled(
        forest, (x[:450], y[:450]), tmp_path / "run", really_unseen=True
    )
    assert vouched.assess(x).accepted.any()
    assert lk.Monitor.from_labelled(
        forest, (x[450:], y[450:]), tmp_path / "new", max_risk=0.2
    ).detector


def test_a_flawless_model_of_an_easy_task_is_not_refused(tmp_path):
    x, y = data(300, 1)
    x += 20 * np.eye(3, 8)[y]
    monitor = lk.Monitor.from_labelled(lambda x: x[:, :3], (x, y), tmp_path / "run")
    assert monitor.assess(x + 0.5).accepted.any()


def test_stored_samples_do_not_flatter_a_status_or_a_report(tmp_path):
    (x, y), (new, truth) = data(400, 1), data(300, 2)
    monitor = lk.Monitor.from_labelled(model, (x, y), tmp_path / "run", max_risk=0.2)
    with pytest.warns(UserWarning, match="400 are in the repository.* 300 remain"):
        mixed = monitor.status((np.vstack([x, new]), np.append(y, truth)))
    assert mixed.accepted_error_rate == monitor.status((new, truth)).accepted_error_rate
    with pytest.warns(UserWarning, match="The labels were not used"):
        assert not monitor.status((x, y)).error_rate.labelled
    with pytest.warns(UserWarning, match="The labels were not used"):
        assert "By their labels" not in monitor.report((x, y), tmp_path / "a.html").read_text()
    with pytest.raises(lk.Error, match="training data"):
        monitor.evaluate((x, y))


def test_a_model_without_confidences_is_not_compared_with_softmax(tmp_path):
    monitor = lk.Monitor.from_labelled(
        lambda x: model(x).argmax(1), data(400, 1), tmp_path / "run", max_risk=0.2
    )
    assert "Expect to review" in monitor.detector.summary()
    assert "softmax" not in monitor.detector.summary() + repr(monitor.detector)
    assert monitor.info()["detector"]["softmax_review_share"] is None
    frame = monitor.evaluate(data(150, 2))
    assert "softmax" not in frame.index
    assert frame.attrs["against"] == frame.index[0] == "answer alone"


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
