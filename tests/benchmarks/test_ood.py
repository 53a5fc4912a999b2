from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from benchmarks.quality import ood
from benchmarks.shared import captures
from layerknn.evaluate import baselines


def test_left_out_classes_reach_neither_training_nor_the_known_inputs(small_digits):
    known, kept = ood.without_classes(small_digits, count=4, seed=0)
    assert known.class_names == tuple(map(str, kept))
    assert len(kept) == 6
    train, test = (np.isin(x, kept) for x in (small_digits.train_labels, small_digits.test_labels))
    np.testing.assert_array_equal(kept[known.train_labels], small_digits.train_labels[train])
    np.testing.assert_array_equal(known.train_inputs, small_digits.train_inputs[train])
    np.testing.assert_array_equal(kept[known.test_labels], small_digits.test_labels[test])


@pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")
@pytest.mark.slow
def test_noise_is_told_from_digits_and_not_accepted(small_digits, tmp_path, monkeypatch):
    monkeypatch.setattr(ood, "RISK", 0.1)
    noise = np.random.default_rng(0).integers(256, size=(100, 1, 12, 12), dtype=np.uint8)
    strangers = captures.activations("cnn:mnist:0", tmp_path, noise)
    task = replace(ood.task("cnn:mnist:0", tmp_path, tmp_path), strangers=strangers)
    cells = ood.column(ood.measure(task))
    assert float(cells["layerknn"]) > 99
    assert float(cells["Mahalanobis"]) > 90
    assert cells["Unknown inputs, accepted"] == "0.0%"
    assert float(cells["Known inputs, accepted"][:-1]) > 50

    rows, layer = task.repository, task.repository.layers[-2]
    ours = baselines.mahalanobis_distances(rows, layer, task.known[layer]).min(axis=1)
    assert stats.spearmanr(ours, ood.peers(task.repository, task.known)["Mahalanobis"])[0] > 0.99
