import numpy as np
import pytest
from scipy import stats

from benchmarks.shift import simulation
from layerknn.status import rates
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


@pytest.mark.parametrize("size", [200, 1_000])
def test_intervals_cover_where_each_input_has_its_own_chance_of_a_spot_check(size):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        chance, wrong = random.uniform(0.03, 0.07, size), random.random(size) < 0.05
        spot = random.random(size) < chance
        outcomes = Outcomes(np.full(size, 0.02), chance, spot, spot, wrong & spot)
        found = rates.estimate(outcomes, 1, drifted=False)
        covered.append(found.low <= 0.05 <= found.high)
    assert np.mean(covered) >= 0.95


def test_without_labels_an_estimate_says_so_and_after_drift_promises_nothing():
    no = np.zeros(400, bool)
    outcomes = Outcomes(np.full(400, 0.1), np.zeros(400), no, no, no)
    calm, drifted = (rates.estimate(outcomes, 500, x) for x in (False, True))
    assert not calm.labelled
    assert 0.05 < calm.low < 0.1 < calm.high < 0.16
    assert (drifted.value, drifted.low, drifted.high) == pytest.approx((0.1, 0, 1))
    assert all("without labels" in str(x) for x in (calm, drifted))
