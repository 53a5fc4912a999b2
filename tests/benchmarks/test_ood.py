import numpy as np

from benchmarks.quality import ood


def test_left_out_classes_reach_neither_training_nor_the_known_inputs(small_digits):
    known, strangers = ood.without_classes(small_digits, count=4, seed=0)
    digits = np.array(known.class_names, dtype=int)
    assert len(digits) == 6
    train = np.isin(small_digits.train_labels, digits)
    test = np.isin(small_digits.test_labels, digits)
    np.testing.assert_array_equal(digits[known.train_labels], small_digits.train_labels[train])
    np.testing.assert_array_equal(known.train_inputs, small_digits.train_inputs[train])
    np.testing.assert_array_equal(digits[known.test_labels], small_digits.test_labels[test])
    np.testing.assert_array_equal(strangers, small_digits.test_inputs[~test])


def test_noise_is_told_from_digits(small_digits):
    noise = np.random.default_rng(0).integers(256, size=(100, 1, 12, 12), dtype=np.uint8)
    summary = ood.summary([ood.measure(small_digits, noise, seed=0)], resamples=3)
    rows = [line.strip("| ").split(" | ") for line in summary.splitlines()[2:7]]
    aurocs = {row[0]: float(row[1]) for row in rows}
    assert list(aurocs) == ["layerknn", "Softmax", "Energy", "KNN", "Mahalanobis"]
    assert aurocs["layerknn"] > 99
    assert aurocs["Mahalanobis"] > 90
    assert "100.0% of unknown" in summary
