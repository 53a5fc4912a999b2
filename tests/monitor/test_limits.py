"""Many classes and long work."""

import tracemalloc

import numpy as np
import pytest
import tqdm

import layerknn as lk
from layerknn.core import checks
from layerknn.monitor import pipeline

pytestmark = pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")


def rows(count):
    random = np.random.default_rng(count)
    return random.normal(size=(count, 4)), random.integers(3, size=count)


def scoring(classes):
    weights = np.random.default_rng(0).normal(size=(4, classes))
    return lambda inputs: inputs @ weights


def test_assess_holds_the_scores_of_one_block_at_a_time(tmp_path, monkeypatch):
    monitor = lk.Monitor.build(scoring(500), rows(100), tmp_path).fit(rows(50), k=3)
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 128)
    peaks = []
    for count in (256, 256, 2_256):
        tracemalloc.start()
        monitor.assess(rows(count)[0])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    one_array = 2_000 * 500 * 8
    assert peaks[2] - peaks[1] < 1.5 * one_array


def test_too_many_classes_are_refused_before_anything_is_stored(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(checks, "MAX_CLASSES", 5)
    for model in (scoring(6), torch.nn.Linear(4, 6)):
        with pytest.raises(lk.Error, match="6 classes, and the limit is 5"):
            lk.Monitor.build(model, rows(20), tmp_path / "run")
        assert not (tmp_path / "run").exists()


def test_fitting_and_evaluating_show_their_progress(tmp_path, monkeypatch):
    monitor, shown, start = lk.Monitor.build(scoring(3), rows(60), tmp_path), [], tqdm.tqdm.__init__

    def started(bar, **options):
        shown.append(options["desc"])
        start(bar, **options)

    monkeypatch.setattr(tqdm.tqdm, "__init__", started)
    monitor.fit(rows(80), k=3).evaluate(rows(40))
    assert {"Fitting", "Scoring the baselines", "Resampling"} <= set(shown)
