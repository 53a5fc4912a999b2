import re
import warnings

import numpy as np
import pytest
from scipy import stats

from layerknn.detect.budget import Budget, Forecast, samples_needed

GRID = np.linspace(0, 1, 2_001)[1:]


def calibrate(scores, wrong, max_risk, confidence_level=0.9, forecast=None):
    forecast = forecast or Forecast.of(GRID**3 / 2)
    return Budget.calibrate(forecast, scores, wrong, max_risk, confidence_level)


def test_230_right_predictions_prove_one_percent_and_229_do_not():
    scores, wrong = np.linspace(0, 0.4, 230), np.zeros(230, bool)
    assert samples_needed(0.01, 0.9) == 230
    assert calibrate(scores, wrong, 0.01).accepts(scores).all()
    with pytest.warns(UserWarning, match="230 accepted samples.* there are 229"):
        budget = calibrate(scores[1:], wrong[1:], 0.01)
    assert not budget.accepts(np.array([0.0, 0.5])).any()


def test_the_budget_that_the_warning_suggests_works():
    random = np.random.default_rng(0)
    scores = random.random(300) ** 3 / 2
    wrong = random.random(300) < scores + 0.05
    with pytest.warns(UserWarning, match="nothing is accepted") as caught:
        calibrate(scores, wrong, 0.01)
    suggested = float(re.search(r"allow max_risk=([\d.]+),", str(caught[0].message))[1])
    assert calibrate(scores, wrong, suggested).accepts(scores).any()


def test_a_model_that_is_always_wrong_gets_nothing_accepted():
    with pytest.warns(UserWarning, match=r"Calibrate on more data\.$"):
        assert calibrate(GRID, np.ones(len(GRID), bool), 0.5).threshold is None


TRUE_RATES = {
    "as forecast": GRID**3 / 2,
    "three times the forecast": np.minimum(1.5 * GRID**3, 1),
    "just over the budget at every threshold": np.full(len(GRID), 0.0501),
    "confident errors": GRID**3 / 2 + 0.5 * (GRID < 0.03),
    "waves about the budget": 0.05 + 0.04 * np.cos(40 * GRID),
}


def simulate_budgets(rates, runs=600, samples=1_000):
    """The true risk and the accepted share of the thresholds from many calibrations."""
    random, scores = np.random.default_rng(0), GRID**3 / 2
    forecast, outcomes = Forecast.of(scores), []
    for _ in range(runs):
        drawn = random.integers(len(GRID), size=samples)
        wrong = random.random(samples) < rates[drawn]
        with warnings.catch_warnings(action="ignore"):
            accepted = calibrate(scores[drawn], wrong, 0.05, forecast=forecast).accepts(scores)
        outcomes.append((rates[accepted].sum() / max(accepted.sum(), 1), accepted.mean()))
    return np.transpose(outcomes)


@pytest.mark.parametrize("case", TRUE_RATES)
def test_the_budget_is_broken_no_more_often_than_allowed(case):
    risks, _ = simulate_budgets(TRUE_RATES[case], runs=300)
    assert (risks > 0.05).sum() <= stats.binom.ppf(0.99, 300, 0.1)


def test_nearly_as_much_is_accepted_as_the_true_rates_would_allow():
    rates = TRUE_RATES["as forecast"]
    possible = (rates.cumsum() / np.arange(1, len(GRID) + 1) <= 0.05).mean()
    assert simulate_budgets(rates, runs=100)[1].mean() > 0.9 * possible
