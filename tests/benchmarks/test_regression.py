import numpy as np
import pytest
from sklearn.datasets import load_digits

from benchmarks.labels import regression


@pytest.mark.slow
def test_labels_alone_need_less_review_than_logistic_regression(monkeypatch, capsys):
    pixels, digits = load_digits(return_X_y=True)
    noisy = pixels + np.random.default_rng(0).normal(scale=4, size=pixels.shape)
    monkeypatch.setattr(regression, "SETS", {"Digits": lambda folder: (noisy, digits)})
    regression.main(["--seeds", "2", "--labels", "400"])
    row = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    rival, ours = map(float, row[2:4])
    assert 0 < ours < rival < 50
