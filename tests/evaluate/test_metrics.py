from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from layerknn.evaluate.metrics import METRICS, Ranking, bootstrap, interval


def measured(doubt, wrong, max_risk=0.25, rows=None):
    ranking = Ranking(np.array(doubt), np.array(wrong, bool), is_probability=True)
    return dict(zip(METRICS, ranking.metrics(max_risk, rows), strict=True))


def tied_predictions(most):
    rows = st.tuples(st.sampled_from([0.1, 0.2, 0.5, 0.9]), st.booleans())
    mixed = st.lists(rows, min_size=2, max_size=most).filter(lambda r: len({w for _, w in r}) == 2)
    return mixed.map(lambda r: tuple(map(np.array, zip(*r, strict=True))))


@given(tied_predictions(60))
def test_metrics_equal_scikit_learns(predictions):
    doubt, wrong = predictions
    ours = measured(doubt, wrong)
    fpr, tpr, _ = reference.roc_curve(~wrong, -doubt, drop_intermediate=False)
    assert ours["auroc"] == pytest.approx(reference.roc_auc_score(wrong, doubt))
    assert ours["aupr_plus"] == pytest.approx(reference.average_precision_score(~wrong, -doubt))
    assert ours["aupr_minus"] == pytest.approx(reference.average_precision_score(wrong, doubt))
    assert ours["log_loss"] == pytest.approx(reference.log_loss(wrong, doubt))
    assert ours["fpr_at_95_tpr"] == pytest.approx(fpr[tpr >= 0.95][0])
    risk = wrong.mean()
    assert ours["augrc"] == pytest.approx((1 - ours["auroc"]) * risk * (1 - risk) + risk**2 / 2)


@given(tied_predictions(5))
def test_aurc_is_the_mean_over_every_order_of_ties(predictions):
    doubt, wrong = predictions
    orders = [list(order) for order in permutations(range(len(doubt)))]
    areas = [
        (wrong[order].cumsum() / np.arange(1, len(order) + 1)).mean()
        for order in orders
        if (np.diff(doubt[order]) >= 0).all()
    ]
    assert measured(doubt, wrong)["aurc"] == pytest.approx(np.mean(areas))


@given(tied_predictions(60), st.integers(0, 99))
def test_row_order_does_not_matter_and_a_resample_equals_its_rows(predictions, seed):
    doubt, wrong = predictions
    order = np.random.default_rng(seed).permutation(len(doubt))
    assert measured(doubt[order], wrong[order]) == measured(doubt, wrong)
    rows = np.random.default_rng(seed).integers(len(doubt), size=len(doubt))
    expected = pytest.approx(measured(doubt[rows], wrong[rows]), nan_ok=True)
    assert measured(doubt, wrong, rows=rows) == expected


def test_coverage_looks_past_an_early_error_and_never_splits_a_tie():
    wrong = [1, 0, 0, 0, 0, 1]
    assert measured([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], wrong)["coverage_at_risk"] == 5 / 6
    assert measured([0.1, 0.2, 0.3, 0.4, 0.5, 0.5], wrong)["coverage_at_risk"] == 4 / 6
    assert measured([0.1] * 6, wrong)["coverage_at_risk"] == 0


def test_calibration_error_uses_fifteen_bins_of_equal_mass():
    random = np.random.default_rng(0)
    doubt, wrong = np.sort(random.random(300) ** 3), random.random(300) < 0.3
    gaps = (doubt - wrong).reshape(15, 20).mean(axis=1)
    assert measured(doubt, wrong)["calibration_error"] == pytest.approx(np.abs(gaps).mean())


def test_intervals_are_paired_and_skip_resamples_without_errors():
    doubt, wrong = np.linspace(0, 1, 20), np.isin(np.arange(20), [9, 19])
    rankings = {"a": Ranking(doubt, wrong), "b": Ranking(doubt**2, wrong)}
    resampled = bootstrap(rankings, 20, 0.1, resamples=100)
    assert np.isnan(resampled["a"][:, 0]).any()
    low, high = interval(resampled["a"])[:, 0]
    assert low < rankings["a"].auroc() < high
    assert interval(resampled["a"] - resampled["b"])[:, 0].tolist() == [0, 0]
