import numpy as np
import pytest

import layerknn as lk
from layerknn.detector.proof import Coverage


def overall(scores, coverage, unknown=0):
    truth = np.append(np.zeros(len(scores), int), np.full(unknown, lk.UNKNOWN))
    rule, message = Coverage.overall(np.append(scores, np.zeros(unknown)), truth, coverage)
    return rule.threshold, "".join(map(str, message))


@pytest.mark.parametrize(("coverage", "threshold"), [(0.9, 90), (0.55, 55), (0.99, 99)])
def test_the_threshold_is_an_exact_order_statistic(coverage, threshold):
    scores = np.random.default_rng(0).permutation(np.arange(1.0, 100))
    assert overall(scores, coverage) == (threshold, "")


def test_too_few_samples_give_full_sets_and_say_how_many_are_needed():
    assert overall(np.full(19, 0.5), 0.95) == (0.5, "")
    threshold, message = overall(np.full(18, 0.5), 0.95)
    assert threshold == 1
    assert "at least 19 calibration samples and there are 18" in message


def test_unknown_inputs_count_as_uncovered_until_no_set_could_make_up_for_them():
    assert overall(np.arange(1.0, 95), 0.9, unknown=5) == (90, "")
    threshold, message = overall(np.arange(1.0, 80), 0.9, unknown=20)
    assert threshold == 72
    assert "only among inputs of the known classes" in message


def test_sets_cover_at_the_promised_rate_and_no_more(simulate):
    hard = {"signal": 0.3, "margin": 1.0}
    detector = lk.Detector.fit(*simulate(300, seed=1, **hard))
    table, logits, labels = simulate(3_000, seed=3, **hard)
    random, covered = np.random.default_rng(0), []
    for _ in range(150):
        known, new = np.split(random.permutation(len(labels))[:299], [49])
        ready = detector.calibrate(table[known], logits[known], labels[known], coverage=0.9)
        sets = ready.assess(table[new], logits[new]).prediction_set
        covered.append(sets[np.arange(len(new)), labels[new]].mean())
    # One rank more or less would move the mean by 0.02; its standard error is 0.004.
    assert np.mean(covered) == pytest.approx(0.9, abs=0.012)
