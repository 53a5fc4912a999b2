import pytest

from benchmarks.loop.month import Month, live, load, quiet, risk


@pytest.mark.slow
def test_daily_learning_brings_the_budget_back_although_reviewers_skip(tmp_path):
    setting = {"skipping": 0.3, "days": 10, "drift_day": 4, "spot_check": 0.2, "max_risk": 0.06}
    month = Month("new class", **setting)
    days = live(month, 0, tmp_path / "learning")
    assert [day.alarm for day in days[:4]] == [False, False, False, True]
    assert risk(quiet(days)) <= month.max_risk
    assert 0 < risk(days[-2:]) <= month.max_risk
    assert load(days[-2:], month) < 0.7 < max(load([day], month) for day in days)

    stubborn = live(Month("new class", learning=False, **setting), 0, tmp_path / "not")
    assert risk(stubborn[-2:]) > 2 * month.max_risk
