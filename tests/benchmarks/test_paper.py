import re

import numpy as np
import pytest

import layerknn as lk
from benchmarks.paper import experiment, protocol
from benchmarks.paper.protocol import KS, MEASURES, Predictions
from benchmarks.shared import memory


@pytest.fixture
def predictions():
    """Softmax is noise. DC gives the errors away at k = 5 only, and LU hints at them at k = 10."""
    rng = np.random.default_rng(0)
    correct = np.arange(1000) >= 250
    measures = {(measure, k): rng.normal(size=(1000, 2)) for measure in MEASURES for k in KS}
    measures["DC", 5][:, 1] = ~correct
    measures["LU", 10][:, 0] += 2 * ~correct
    return Predictions(correct, rng.random((1000, 1)), measures)


def test_each_measure_gets_its_own_best_k(predictions):
    rows = protocol.one_split(predictions, seed=0, hard=False)
    assert (rows["DC"]["k"], rows["LU"]["k"]) == (5, 10)
    assert rows["DC"]["AUROC"] == rows["SM+DC+LU"]["AUPR⁻"] == pytest.approx(100)
    assert rows["SM"]["AUROC"] == pytest.approx(50, abs=15)
    assert rows["None"] == pytest.approx({"AUROC": 50, "AUPR⁺": 75, "AUPR⁻": 25})


def test_hard_decisions_score_below_the_ranking_that_they_come_from(predictions):
    results = protocol.repeat(predictions, splits=3)
    auroc = results[results["row"] == "LU"].groupby("scoring")["AUROC"].mean()
    # Two unit normals that lie 2 apart: Φ(2 / √2) as a ranking, Φ(1) at the best threshold.
    assert auroc["continuous scores"] == pytest.approx(92.1, abs=4)
    assert auroc["hard decisions"] == pytest.approx(84.1, abs=4)


@pytest.mark.skipif(not memory.STATUS.exists(), reason="only Linux counts anonymous memory")
def test_the_memory_figure_counts_arrays_but_not_mapped_files(tmp_path):
    np.save(tmp_path / "file.npy", np.ones(2**23))
    before = memory.anonymous_bytes()
    mapped = np.load(tmp_path / "file.npy", mmap_mode="r")
    assert mapped.sum() == 2**23
    assert memory.anonymous_bytes() - before < mapped.nbytes / 4
    copy = np.array(mapped)
    assert memory.anonymous_bytes() - before > copy.nbytes / 2


@pytest.mark.slow
def test_the_whole_experiment_runs_on_small_digits(small_digits, tmp_path, capsys):
    experiment.main(["mnist", "--splits", "2", "--out", str(tmp_path / "run")])

    printed = capsys.readouterr().out
    assert "| **SM+DC+LU** | paper | 92.9 | 99.7 | 27.9 |" in printed
    ours = re.search(r"\*\*DC\+LU\*\*.*\n.*\n.*continuous scores \| ([\d.]+)", printed)
    assert float(ours[1]) > 60
    repo = lk.Repository.open(tmp_path / "run")
    assert len(repo) == 1200
    assert list(repo._widths.values()) == [
        32 * 10 * 10,
        32 * 5 * 5,
        64 * 3 * 3,
        64,
        64,
        10,
    ]
    assert repo._vectors("softmax", np.arange(5)).sum(axis=1) == pytest.approx(1)
