import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import layerknn as lk
from layerknn.data.previews import Previewer
from layerknn.monitor import pipeline


@pytest.fixture
def monitor(model, splits, tmp_path):
    return lk.Monitor.build(model, splits[0], tmp_path)


def test_it_does_what_the_steps_do(monitor, model, splits):
    def steps(pair):
        acts = lk.capture(model, pair[0])
        return monitor.repository.search(acts, 7), acts.outputs

    expected = lk.Detector.fit(*steps(splits[1]), splits[1][1], "paper").assess(*steps(splits[2]))
    result = monitor.fit(splits[1], k=7, method="paper").assess(splits[2][0], threads=1)
    pd.testing.assert_frame_equal(result.to_frame(), expected.to_frame())
    np.testing.assert_array_equal(result.prediction, model(splits[2][0]).argmax(1))


def test_a_reopened_run_gives_the_same_answers(monitor, model, splits):
    expected = monitor.fit(splits[1], max_risk=0.1, coverage=0.9).assess(splits[2][0])
    assert 0 < expected.accepted.sum() < 200
    opened = lk.Monitor.open(monitor.repository.path, copy.deepcopy(model))
    ignored = torch.full((200,), -100)
    pd.testing.assert_frame_equal(
        opened.assess((splits[2][0], ignored)).to_frame(), expected.to_frame()
    )


def test_held_out_data_that_is_sorted_by_class(monitor, splits):
    order = splits[1][1].argsort()
    monitor.fit((splits[1][0][order], splits[1][1][order]), coverage=0.9)
    sets = monitor.assess(splits[2]).prediction_set
    assert 0.8 < sets[np.arange(200), splits[2][1]].mean() < 0.98


def test_blocks_are_bounded_and_change_nothing(monitor, splits, monkeypatch):
    expected = monitor.fit(splits[1]).evaluate(splits[2])
    assert "softmax" in expected.index
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 100)
    sizes = [len(block) for block in monitor.stream(splits[2])]
    assert sizes == [128, 72]
    pd.testing.assert_frame_equal(monitor.evaluate(splits[2]), expected)


def test_the_stream_is_the_assessment_in_blocks(monitor, splits, monkeypatch):
    whole = monitor.fit(splits[1], max_risk=0.2, coverage=0.9).assess(splits[2]).to_frame()
    monkeypatch.setattr(pipeline, "BLOCK_ROWS", 60)
    pd.testing.assert_frame_equal(pd.concat(x.to_frame() for x in monitor.stream(splits[2])), whole)
    pd.testing.assert_frame_equal(monitor.assess(splits[2]).to_frame(), whole)


def test_previews_wait_until_they_are_shown_and_show_the_input_as_it_was(
    monitor, splits, monkeypatch
):
    monitor.fit(splits[1])
    inputs = splits[2][0][:3].clone()
    expected = monitor.assess(inputs)._repr_html_()
    with monkeypatch.context() as patch:
        patch.setattr(Previewer, "__call__", lambda *_: pytest.fail("A preview was made."))
        result, _ = monitor.assess(inputs), list(monitor.stream(inputs))
    inputs.zero_()
    assert result._repr_html_() == expected


def test_no_inputs(monitor, splits):
    assert len(monitor.fit(splits[1]).assess(splits[2][0][:0])) == 0


def test_one_input_costs_one_forward_pass(monitor, model, splits):
    monitor.fit(splits[1])
    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        monitor.assess(splits[2][0][:1])
    assert passes == [1]


def test_threads_share_a_monitor(monitor, splits):
    expected = monitor.fit(splits[1]).assess(splits[2]).error_probability
    with ThreadPoolExecutor(8) as pool:
        found = [r.error_probability for r in pool.map(monitor.assess, splits[2][0].split(2))]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-4)


def test_calibrating_again_renews_the_guarantees(monitor, model, splits):
    monitor.fit(splits[1], max_risk=0.2, coverage=0.9)
    monitor.repository.remove([0, 1])
    with pytest.warns(UserWarning, match="void"):
        assert not monitor.assess(splits[2]).accepted.any()
    monitor.calibrate(splits[2])
    result = lk.Monitor.open(monitor.repository.path, model).assess(splits[2])
    assert result.accepted.any()
    assert (result._background.budget.max_risk, result._background.coverage.coverage) == (
        0.2,
        0.9,
    )


@pytest.mark.parametrize("changed", ["rows", "detector"])
def test_an_outdated_monitor_does_not_undo_newer_work(monitor, model, splits, changed):
    path = monitor.fit(splits[1], max_risk=0.2).repository.path

    def meanwhile():
        other = lk.Monitor.open(path, model)
        if changed == "rows":
            other.repository.remove([5])
        other.fit(splits[1], k=7, max_risk=0.1)
        yield splits[2]

    with pytest.raises(lk.Error, match=f"changed the {changed}"):
        monitor.calibrate(meanwhile())
    assert monitor.detector.k == 7
    opened = lk.Monitor.open(path, model)
    assert opened.detector.k == 7
    assert opened.assess(splits[2]).accepted.any()


def test_fitting_again_keeps_the_search_mode_and_names_lost_guarantees(monitor, splits):
    monitor.fit(splits[1], max_risk=0.2, coverage=0.9, approximate=True)
    with pytest.warns(UserWarning, match="had max_risk=0.2 and coverage=0.9"):
        monitor.fit(splits[1])
    assert monitor.detector._scorer.origin.approximate


def test_a_selection_remembers_its_inputs(monitor, splits):
    monitor.fit(splits[1])
    assert monitor.assess(splits[2])[[7, 1]].to_frame().index.tolist() == [7, 1]
    named = monitor.assess({"x": splits[2][0][:3], "id": ["a", "b", "c"]})[1:]
    assert named.ids.tolist() == named.to_frame().index.tolist() == ["b", "c"]
    with pytest.raises(lk.Error, match="3 samples but 2 ids"):
        monitor.assess(iter([{"x": splits[2][0][:3], "id": ["a", "b"]}]))


def test_stored_labels_stay_within_the_models_classes(monitor, model, splits):
    with pytest.raises(lk.Error, match="from 0 to 2, but they include 3"):
        monitor.repository.relabel([0], [3])
    with pytest.raises(lk.Error, match="from 0 to 2, but they include 3"):
        monitor.repository.add(lk.capture(model, splits[2][0][:1]), [3])


def test_an_unknown_search_option_is_named(monitor, splits):
    with pytest.raises(lk.Error, match='no argument "k"'):
        monitor.fit(splits[1]).assess(splits[2], k=5)


def test_other_weights_are_refused(monitor, model, splits):
    monitor.fit(splits[1])
    other = copy.deepcopy(model)
    opened = lk.Monitor.open(monitor.repository.path, other)
    with torch.no_grad():
        other[2].bias += 0.1
    with pytest.raises(lk.Error, match="other weights"):
        opened.assess(splits[2])
    with pytest.raises(lk.Error, match="other weights"):
        lk.Monitor.open(monitor.repository.path, other)


def test_a_skipped_step_is_named(monitor, model, splits, tmp_path):
    with pytest.raises(lk.Error, match="Run fit"):
        monitor.assess(splits[2])
    lk.Repository.create(tmp_path / "arrays")
    with pytest.raises(lk.Error, match="filled from arrays"):
        lk.Monitor.open(tmp_path / "arrays", model)


@pytest.mark.parametrize(
    "bad", [{"max_risk": 2}, {"method": "knn"}, {"output_kind": "p"}, {"k": 301}]
)
def test_bad_arguments_are_refused_before_the_data_is_read(monitor, splits, bad):
    data = iter([splits[1]])
    with pytest.raises(ValueError, match=next(iter(bad))):
        monitor.fit(data, **bad)
    assert next(data) is splits[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda recipe: recipe.update(version=3), "Upgrade"),
        (lambda recipe: recipe.pop("output"), "damaged"),
        (lambda recipe: recipe["layers"][0].update(method="mean"), "damaged"),
        (lambda recipe: recipe["layers"][0].update(width="12"), "damaged"),
    ],
)
def test_an_unreadable_recipe(monitor, model, change, message):
    recipe = copy.deepcopy(monitor.repository._metadata["capture"])
    change(recipe)
    with monitor.repository._transaction() as change:
        change.metadata.update(capture=recipe)
    with pytest.raises(lk.Error, match=message):
        lk.Monitor.open(monitor.repository.path, model)


def test_a_damaged_detector_is_named_and_can_be_fitted_again(model, splits, tmp_path):
    lk.Monitor.build(model, splits[0], tmp_path)
    (tmp_path / "detector.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged"):
        monitor = lk.Monitor.open(tmp_path, model)
    with pytest.raises(lk.Error, match="damaged"):
        monitor.assess(splits[2][0])
    monitor.fit(splits[1])
    assert lk.Monitor.open(tmp_path, model).detector.k == 20


def test_the_budget_that_a_warning_suggests_can_be_proven(model, splits, tmp_path):
    monitor = lk.Monitor.build(model, splits[0], tmp_path)
    with pytest.warns(UserWarning, match="which these support") as caught:
        monitor.fit(splits[1], max_risk=0.001)
    suggested = float(str(caught[0].message).rpartition("max_risk=")[2].partition(",")[0])
    assert monitor.fit(splits[1], max_risk=suggested).assess(splits[2][0]).accepted.any()
