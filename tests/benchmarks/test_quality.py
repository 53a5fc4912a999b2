import numpy as np
import pytest

from benchmarks.quality import errors as quality
from benchmarks.quality import many_classes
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


def test_review_load_is_that_of_the_best_threshold_short_of_what_is_never_accepted():
    wrong = np.isin(np.arange(100), [0, 60, 70])
    assert quality.Score(np.arange(100.0), wrong).load(0.02) == pytest.approx(40)
    assert quality.Score(np.arange(100.0), wrong).load(0.001) == 100
    never = np.where(np.arange(100) < 90, np.arange(100), np.inf)
    assert quality.Score(never, wrong).load(0.5) == pytest.approx(10)


@pytest.mark.slow
def test_the_benchmark_runs_on_a_small_model(small_digits, tmp_path, monkeypatch, capsys):
    additions = {"cnn:mnist": [("mnist", "view")]}
    for name, value in {"RESAMPLES": 20, "DRAWS": 1, "FOLDS": 2, "ADDITIONS": additions}.items():
        monkeypatch.setattr(quality, name, value)
    quality.main(["cnn:mnist:0", "--data", str(tmp_path), "--figure", str(tmp_path / "load.png")])
    rows = printed_rows(capsys)
    softmax, rival, ours = map(float, rows[2][4:7])
    assert softmax >= rival
    assert softmax > ours
    aurocs = {row[0]: row[-1] for row in rows}
    assert float(aurocs["layerknn"]) > float(aurocs["softmax"]) > 50
    assert ["CNN, MNIST", "view"] in [row[:2] for row in rows]
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_the_scale_benchmark_runs(capsys):
    many_classes.main(["--inputs", "200", "--classes", "40", "--layers", "2"])
    steps = [row[0].split(":")[0] for row in printed_rows(capsys)]
    assert steps == ["fit", "assess", "assess 1", "assess 64"]
