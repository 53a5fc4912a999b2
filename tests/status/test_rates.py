import numpy as np
import pytest
from scipy import stats

from benchmarks.shift import simulation
from layerknn.status import budgets, rates
from layerknn.status.budgets import Trials
from layerknn.status.rates import Outcomes


def labelled(errors, size):
    yes = np.ones(size, bool)
    return Outcomes(np.linspace(0, 1, size), np.ones(size), yes, yes, np.arange(size) < errors)


@pytest.mark.parametrize(
    ("errors", "size"), [(0, 1), (1, 1), (0, 50), (3, 50), (50, 50), (9, 10**5)]
)
def test_with_every_label_the_interval_is_clopper_and_pearsons(errors, size):
    found = rates.estimate(labelled(errors, size), 500, drifted=False)
    expected = stats.binomtest(errors, size).proportion_ci()
    assert (found.value, found.low, found.high) == pytest.approx((errors / size, *expected))
    assert found.labels == size


@pytest.mark.parametrize("name", simulation.CASES)
def test_intervals_cover_and_are_narrower_than_the_spot_checks_own(name):
    case = simulation.CASES[name]
    found = simulation.intervals(case, 150)
    assert found["covered"] >= 0.92
    if case.skipped or case.chances[0] != case.chances[1]:
        assert found["plain_covered"] < 0.6
    else:
        assert found["width"] < found["plain_width"] * (0.75 if case.reviewed else 1)


def test_without_labels_an_estimate_says_so_and_after_drift_promises_nothing():
    no = np.zeros(400, bool)
    outcomes = Outcomes(np.full(400, 0.1), np.zeros(400), no, no, no)
    calm, drifted = (rates.estimate(outcomes, 500, x) for x in (False, True))
    assert not calm.labelled
    assert 0.05 < calm.low < 0.1 < calm.high < 0.16
    assert (drifted.value, drifted.low, drifted.high) == pytest.approx((0.1, 0, 1))
    assert all("without labels" in str(x) for x in (calm, drifted))


def test_verdicts_do_not_err_more_for_being_asked_daily():
    broken, kept = simulation.false_verdicts(20)
    assert broken <= 0.05
    assert kept <= 0.25


def test_a_long_good_record_does_not_hide_recent_errors():
    errors = np.zeros(5_040, bool)
    errors[:5_000:50] = errors[5_000::2] = True
    order = np.arange(len(errors))
    trials = Trials(order, order // 20, np.ones(len(errors)), errors)
    assert budgets.kept(trials.between(0, 5_000), 0.05, 0.1)
    assert not budgets.kept(trials.between(0, 5_010), 0.05, 0.1)
    assert budgets.broken_from(trials, 0.05, 0.01).likely == 5_000


def test_heavily_checked_good_days_do_not_outweigh_a_lightly_checked_bad_one():
    errors, order = np.arange(2_010) < 2, np.arange(2_010)
    assert budgets.kept(Trials(order, order // 10, np.ones(2_010), errors), 0.05, 0.1)
    weights = np.where(order < 10, 1_000, 1)
    assert not budgets.kept(Trials(order, order // 10, weights, errors), 0.05, 0.1)


def test_the_labels_said_to_be_needed_are_about_enough():
    needed = budgets.labels_needed(4, 160, 0.05, 0.1)
    for more, enough in [(needed // 2, False), (needed + 40, True)]:
        order = np.arange(160 + more)
        trials = Trials(order, 0 * order, 1 + 0 * order, order % 40 == 20)
        assert budgets.kept(trials, 0.05, 0.1) == enough
    assert budgets.labels_needed(495, 10_000, 0.05, 0.1) is None
