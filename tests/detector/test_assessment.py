import numpy as np
import pandas as pd
import pytest
import torch

import layerknn as lk


@pytest.fixture
def result(calibrated, simulate):
    return calibrated.assess(*simulate(20)[:2])


def test_the_frame_has_a_column_for_each_attribute(result):
    frame = result.to_frame()
    assert len(frame) == len(result) == 20
    for name in frame.columns[:7]:
        assert (frame[name] == getattr(result, name)).all()
    assert frame.prediction_set.tolist() == [list(np.flatnonzero(s)) for s in result.prediction_set]
    assert (frame.filter(like="decision_change") == result.decision_change).all(axis=None)
    assert (frame.layer_uncertainty_layer1 == result.layer_uncertainty[:, 1]).all()


def test_the_frame_leaves_out_what_is_not_calibrated(fitted, simulate):
    frame = fitted.assess(*simulate(200)[:2]).to_frame()
    assert "prediction_set" not in frame
    assert not frame["accepted"].any()
    assert 0 < frame["needs_review"].sum() == (frame["error_probability"] >= 0.5).sum() < 200


@pytest.mark.parametrize("rows", [3, -1, slice(2, 9), [5, 1, 1], np.arange(20) % 3 == 0])
def test_rows_can_be_selected(result, rows):
    rows_of_frame = result.to_frame().iloc[[rows] if isinstance(rows, int) else rows]
    pd.testing.assert_frame_equal(result[rows].to_frame(), rows_of_frame)
    assert (result[rows].table.ids == result.table[rows].ids).all()


@pytest.mark.parametrize("rows", [None, np.ones((1, 20), int)])
def test_a_missing_mask_does_not_select_everything(result, rows):
    for selectable in (result, result.table):
        with pytest.raises(lk.Error, match=r"None|one axis"):
            selectable[rows]


def test_a_tensor_of_one_truth_value_is_a_mask(result):
    assert len(result[:1][torch.tensor([False])]) == 0
    assert len(result.table[:1][torch.tensor([True])]) == 1
