import numpy as np
import pytest

from benchmarks.labels import scarce, unseen
from benchmarks.quality import guarantees


def printed_rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]


@pytest.mark.slow
def test_the_simulations_run_on_a_small_model(small_digits, tmp_path, monkeypatch, capsys):
    for name, value in {"RISKS": (0.05,), "RUNS": 30, "PEER_RUNS": 2}.items():
        monkeypatch.setattr(guarantees, name, value)
    monkeypatch.setattr(guarantees, "P_VALUES", np.logspace(-50, 0, 30))
    arguments = ["cnn:mnist:0", "--data", str(tmp_path)]
    guarantees.main(arguments)
    rows = printed_rows(capsys)
    broken, accepted, broken_if_corrected, _, _, on_softmax = map(float, rows[2][2:])
    assert max(broken, broken_if_corrected, float(rows[6][3])) <= 24
    assert accepted > on_softmax > 0
    assert float(rows[-1][1]) == pytest.approx(97, abs=2.5)

    scarce.main([*arguments, "--runs", "1"])
    assert printed_rows(capsys)[2][2].endswith("of 1")


@pytest.mark.slow
def test_rows_that_are_one_anothers_neighbours_keep_their_budget(monkeypatch):
    monkeypatch.setattr(unseen, "JUDGED", 500)
    world = unseen.WORLDS["60 clusters"]
    errors, accepted = unseen.simulate(world, labels=700, runs=10).T
    assert (errors > unseen.MAX_RISK).sum() <= 3
    assert accepted.mean() > unseen.simulate(world, 700, runs=4, stored=0.5)[:, 1].mean() + 0.05
