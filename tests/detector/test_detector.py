import warnings
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import layerknn as lk
from layerknn.core.neighbours import Origin

pytestmark = pytest.mark.filterwarnings("error")
METHODS = ["evidence", "paper"]


@pytest.mark.parametrize("method", METHODS)
def test_an_assessment_keeps_the_models_answer_and_adds_its_own(simulate, method):
    table, logits, labels = simulate(3_000)
    result = lk.Detector.fit(*simulate(1_000, seed=1), method=method).assess(table, logits)
    assert (result.prediction == logits.argmax(1)).all()
    assert result.confidence == pytest.approx(special.softmax(logits, axis=1).max(1))
    assert result.error_probability.dtype == np.float64
    errors = (result.prediction != labels).mean()
    assert result.error_probability.mean() == pytest.approx(errors, abs=0.03)
    assert (result.second_opinion != labels).mean() < errors
    assert not result.accepted.any()
    assert result.prediction_set is None
    assert (result.decision_change == lk.decision_change(table)).all()
    assert (result.layer_uncertainty == lk.layer_uncertainty(table)).all()


@pytest.mark.parametrize("method", METHODS)
def test_an_input_is_judged_the_same_alone_and_in_a_batch(simulate, method):
    detector = lk.Detector.fit(*simulate(300, seed=1, classes=30), method=method)
    table, logits, _ = simulate(20, classes=30)
    alone = [detector.assess(table[i], logits[[i]]).error_probability[0] for i in range(20)]
    assert alone == pytest.approx(detector.assess(table, logits).error_probability, rel=1e-9)
    assert len(detector.assess(table[:0], logits[:0]).to_frame()) == 0


def test_calibration_adds_decisions_and_leaves_the_scores(fitted, calibrated, simulate):
    table, logits, labels = simulate(4_000)
    before, after = fitted.assess(table, logits), calibrated.assess(table, logits)
    assert (before.error_probability == after.error_probability).all()
    assert (before.ood_p_value == after.ood_p_value).all()
    assert not before.accepted.any()
    assert after.accepted.mean() > 0.85
    assert (after.prediction != labels)[after.accepted].mean() == pytest.approx(0.015, abs=0.01)
    assert after.prediction_set[np.arange(4_000), labels].mean() > 0.95


def test_each_guarantee_can_be_calibrated_on_its_own(fitted, simulate):
    table, logits, labels = simulate(1_000, seed=2)
    budgeted = fitted.calibrate(table, logits, labels, max_risk=0.05)
    assert budgeted.assess(table, logits).prediction_set is None
    both = budgeted.calibrate(table, logits, labels, coverage=0.9).assess(table, logits)
    assert both.accepted.any()
    assert both.prediction_set.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "max_risk=, coverage= or both"),
        ({"max_risk": 2}, "max_risk must be between 0 and 1"),
        ({"coverage": float("nan")}, "coverage must be between 0 and 1"),
        ({"max_risk": 0.1, "confidence_level": 90}, "confidence_level must be between 0 and 1"),
    ],
)
def test_bad_guarantees_are_refused(fitted, simulate, arguments, message):
    with pytest.raises(lk.Error, match=message):
        fitted.calibrate(*simulate(50), **arguments)


def test_the_kind_of_output_is_settled_at_fit(fitted, simulate):
    table, logits, labels = simulate(200)
    probabilities = special.softmax(logits, axis=1)
    assert fitted.assess(table[0], [[0.1, 0.2, 0.3, 0.4]]).confidence < 0.3
    with pytest.raises(lk.Error, match="look like probabilities"):
        fitted.assess(table, probabilities)
    detector = lk.Detector.fit(table, probabilities, labels)
    from_logits = lk.Detector.fit(table, logits, labels).assess(table, logits).error_probability
    assert detector.assess(table, probabilities).error_probability == pytest.approx(
        from_logits, abs=1e-4
    )
    with pytest.raises(lk.Error, match="Probabilities are expected"):
        detector.assess(table, logits)
    forced = lk.Detector.fit(table, probabilities, labels, output_kind="logits")
    assert forced.assess(table[0], probabilities[:1]).confidence < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_a_single_column_equals_two(simulate, method):
    table, logits, labels = simulate(400, classes=2)
    one, two = (
        lk.Detector.fit(table, outputs, labels, method).assess(table, outputs).error_probability
        for outputs in (np.diff(logits), logits)
    )
    assert one == pytest.approx(two, abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_class_without_any_example_still_counts(simulate, method):
    table, logits, labels = simulate(600)
    logits = np.column_stack([logits, np.full(600, -5.0)])
    detector = lk.Detector.fit(table[:300], logits[:300], labels[:300], method)
    detector = detector.calibrate(table[300:], logits[300:], labels[300:], coverage=0.9)
    result = detector.assess(table[0], [[0, 0, 0, 0, 9.0]])
    assert result.prediction == 4
    assert result.prediction_set.shape == (1, 5)
    assert 0 < result.error_probability < 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: np.append(labels[1:], 4), "from 0 to 3, but they include 4"),
        (lambda labels: np.append(labels[1:], -100), "include -100"),
        (lambda labels: labels[1:], "50 samples but 49 labels"),
    ],
)
def test_bad_labels_are_refused(fitted, simulate, change, message):
    table, logits, labels = simulate(50)
    with pytest.raises(ValueError, match=message):
        lk.Detector.fit(table, logits, change(labels))
    with pytest.raises(ValueError, match=message):
        fitted.calibrate(table, logits, change(labels), max_risk=0.1)


def test_bad_fits_are_refused(simulate):
    table, logits, labels = simulate(50)
    with pytest.raises(lk.Error, match='"evidence", "paper", not \'best\''):
        lk.Detector.fit(table, logits, labels, method="best")
    with pytest.raises(lk.Error, match="at least 10 held-out samples"):
        lk.Detector.fit(table[:9], logits[:9], labels[:9])
    with pytest.raises(lk.Error, match="the label 3, but the outputs have only 3 classes"):
        lk.Detector.fit(table, logits[:, :3], labels % 3)
    with pytest.raises(lk.Error, match="NeighborTable"):
        lk.Detector.fit(logits, table, labels)


def test_data_without_errors_works_or_says_what_is_needed(simulate):
    table, logits, labels = simulate(300)
    right = logits.argmax(1) == labels
    result = lk.Detector.fit(table[right], logits[right], labels[right]).assess(table, logits)
    assert np.median(result.error_probability[~right]) > np.median(result.error_probability[right])
    with pytest.raises(lk.Error, match=r"0 errors on these .* more held-out data"):
        lk.Detector.fit(table[right], logits[right], labels[right], method="paper")


def test_data_sorted_by_class_fits_as_well_as_shuffled_data(fitted, simulate):
    table, logits, labels = simulate(1_000, seed=1)
    order = labels.argsort()
    detector = lk.Detector.fit(table[order], logits[order], labels[order])
    expected = fitted.assess(table, logits).error_probability
    assert np.abs(detector.assess(table, logits).error_probability - expected).mean() < 0.01


def test_paths_that_cannot_hold_a_detector(fitted, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fitted.save("~/detector.json")
    assert lk.Detector.load(tmp_path / "detector.json").k == fitted.k
    for path, cause in ((None, "path of a file"), (".", "a folder"), ("~/a/b.json", "no folder")):
        with pytest.raises(lk.Error, match=cause):
            fitted.save(path)


def test_probabilities_rounded_to_two_decimals_are_probabilities(simulate):
    table, logits, labels = simulate(300, classes=40, margin=1)
    rounded = special.softmax(logits, axis=1).round(2)
    assert np.abs(rounded.sum(axis=1) - 1).max() > 0.03
    assert lk.Detector.fit(table, rounded, labels).output_kind == "probabilities"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: replace(table, layers=table.layers[::-1]), "fitted on the layers"),
        (lambda table: replace(table, _origin=Origin("cosine")), '"braycurtis".*"cosine"'),
        (lambda table: table.top(5), "k=10, but the table has k=5"),
    ],
)
def test_other_layers_metric_or_k_are_refused(calibrated, simulate, change, message):
    table, logits, labels = simulate(50)
    with pytest.raises(lk.Error, match=message):
        calibrated.assess(change(table), logits)
    with pytest.raises(lk.Error, match=message):
        calibrated.calibrate(change(table), logits, labels, coverage=0.9)


def test_another_number_of_classes_is_refused(fitted, simulate):
    with pytest.raises(lk.Error, match="fitted on 4 classes, but the outputs have 5"):
        fitted.assess(*simulate(5, classes=5)[:2])


@pytest.mark.parametrize(
    ("origin", "message"),
    [(Origin(revision="new"), "repository has changed"), (Origin(approximate=True), "search mode")],
)
def test_a_changed_search_voids_the_guarantees_until_calibrated_again(
    calibrated, simulate, origin, message
):
    table, logits, labels = simulate(500)
    moved = replace(table, _origin=origin)
    with pytest.warns(UserWarning, match=message):
        result = calibrated.assess(moved, logits)
    assert result.prediction_set is None
    assert not len(result.answer[result.accepted])
    assert result.needs_review.all()
    assert (result.error_probability == calibrated.assess(table, logits).error_probability).all()
    with warnings.catch_warnings(action="error"):
        result = calibrated.calibrate(moved, logits, labels, max_risk=0.05).assess(moved, logits)
    assert result.accepted.any()
    assert result.prediction_set[np.arange(500), labels].mean() >= 0.95


def test_calibrating_after_a_change_renews_the_p_values(calibrated, simulate):
    def thinned(seed):
        table, logits, labels = simulate(1_000, seed)
        table = replace(table, distances=2 * table.distances, _origin=Origin(revision="fewer"))
        return table, logits, labels

    result = calibrated.calibrate(*thinned(3), max_risk=0.05).assess(*thinned(4)[:2])
    assert (result.ood_p_value <= 0.1).mean() == pytest.approx(0.1, abs=0.04)
    assert result.accepted.mean() > 0.9


def test_a_detector_without_guarantees_is_not_sent_to_calibration(fitted, simulate):
    table, logits, _ = simulate(5)
    with pytest.warns(UserWarning, match=r"may be off\. Fit it again"):
        fitted.assess(replace(table, _origin=Origin(revision="new")), logits)
