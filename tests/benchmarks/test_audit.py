import numpy as np
import pytest

from benchmarks.quality import audit


def test_exactly_the_share_asked_for_is_flipped():
    labels = np.arange(1000) % 4
    noisy = audit.flip(labels, classes=4, share=0.1, seed=0)
    assert (noisy != labels).sum() == 100
    assert set(noisy[labels == 0]) == {0, 1, 2, 3}


@pytest.mark.slow
def test_every_method_finds_flips_far_more_often_than_chance(small_digits, monkeypatch, capsys):
    monkeypatch.setattr(audit, "FOLDS", 2)
    audit.main(["--seeds", "0"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:6]]
    ours, *peers = (float(row[1]) for row in rows)
    assert ours > 85
    assert min(peers) > 20
