import numpy as np
import pytest

from benchmarks.quality import errors as quality
from benchmarks.quality import guarantees, many_classes
from benchmarks.shared import tables


def printed_rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]


def test_no_figure_is_scored_on_rows_used_for_development_or_fitting():
    development, scored = tables.parts(1_000)
    folds = quality.splits(1_000)
    assert not np.intersect1d(development, scored).size
    assert np.concatenate([rows for _, rows in folds]).tolist() == scored.tolist()
    for known, rows in folds:
        assert sorted([*known, *rows]) == list(range(1_000))
    for known, rows in quality.small_splits(2_000):
        assert (len(set(known)), len(rows)) == (500, 1_200)
        assert not np.intersect1d(known, rows).size


def test_the_benchmarks_run_on_a_small_model(small_digits, tmp_path, monkeypatch, capsys):
    for module, name, value in [
        (quality, "RESAMPLES", 20),
        (quality, "DISTANCES", ("braycurtis", "manhattan")),
        (quality, "NEIGHBOURS", (3,)),
        (guarantees, "RISKS", (0.05,)),
        (guarantees, "PEER_RUNS", 2),
    ]:
        monkeypatch.setattr(module, name, value)
    arguments = ["cnn:mnist:0", "--data", str(tmp_path)]

    quality.main(arguments)
    cells = {row[0]: row[-1].strip("*") for row in printed_rows(capsys)}
    assert float(cells["AUROC of layerknn"]) > float(cells["AUROC of softmax"]) > 50

    quality.main([*arguments, "--study"])
    default, *others = (row[2] for row in printed_rows(capsys)[2:])
    assert default == f"{cells['layerknn']} ({cells['SM+DC+LU']})" not in others

    guarantees.main(arguments)
    rows = printed_rows(capsys)
    broken, accepted, *peers = map(float, rows[2][2:])
    assert broken <= 12
    assert accepted > max(peers) > 0
    assert float(rows[-1][1]) == pytest.approx(95, abs=0.5)


def test_the_scale_benchmark_runs(capsys):
    many_classes.main(["--inputs", "200", "--classes", "40", "--layers", "2"])
    assert [row[0].split(":")[0] for row in printed_rows(capsys)] == [
        "fit",
        "assess 1",
        "assess 64",
    ]
