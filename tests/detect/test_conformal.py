import numpy as np
import pytest

from layerknn.detect.conformal import Coverage


@pytest.mark.parametrize(("coverage", "threshold"), [(0.9, 90), (0.55, 55), (0.99, 99)])
def test_the_threshold_is_an_exact_order_statistic(coverage, threshold):
    scores = np.random.default_rng(0).permutation(np.arange(1.0, 100))
    assert Coverage.calibrate(scores, coverage).threshold == threshold


def test_too_few_samples_give_full_sets_and_say_how_many_are_needed():
    assert Coverage.calibrate(np.full(19, 0.5), 0.95).threshold == 0.5
    with pytest.warns(UserWarning, match="at least 19 calibration samples and there are 18"):
        rule = Coverage.calibrate(np.full(18, 0.5), 0.95)
    assert rule.sets(np.array([[1.0, 0.0]])).all()


def test_a_set_may_be_empty_and_includes_a_tie():
    sets = Coverage(0.9, 0.25).sets(np.array([[0.5, 0.5], [0.75, 0.25]]))
    assert sets.tolist() == [[False, False], [True, False]]


def test_sets_cover_at_the_promised_rate_and_no_more(fitted, simulate):
    table, logits, labels = simulate(5_000, seed=3)
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        known, new = np.split(random.permutation(len(labels))[:299], [49])
        detector = fitted.calibrate(table[known], logits[known], labels[known], coverage=0.9)
        sets = detector.assess(table[new], logits[new]).prediction_set
        covered.append(sets[np.arange(len(new)), labels[new]].mean())
    # One rank more or less would move the mean by 0.02; its standard error is 0.003.
    assert np.mean(covered) == pytest.approx(0.9, abs=0.01)
