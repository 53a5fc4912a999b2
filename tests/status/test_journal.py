from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import layerknn as lk
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import ArgumentError
from layerknn.data.times import beginning
from layerknn.status import history


def with_new_meaning(seen):
    """The inputs are as ever, but ants are now to be called bees."""
    return replace(seen, labels=np.where(seen.labels == 0, 1, seen.labels))


def test_an_empty_journal_says_how_to_fill_it(world):
    status = world.status()
    assert (status.inputs, status.drift, status.budget) == (0, False, "unknown")
    assert "record" in status.advice[0]
    assert status.to_frame().empty
    assert not world.journal.path.exists()


def test_spot_checks_prove_the_budget_once_they_are_answered(world):
    world.calibrate(max_risk=0.12)
    seen = world.observe(2_000)
    truth = world.record(seen, spot_check=0.4)
    before = world.status()
    assert (before.budget, before.error_rate.labelled) == ("unknown", False)
    assert before.unanswered == before.spot_checks > 700
    world.answer(truth)
    after = world.status()
    assert (after.budget, after.drift, after.unanswered) == ("kept", False, 0)
    assert after.error_rate.labels == after.spot_checks
    assert after.error_rate.low < seen.wrong.mean() < after.error_rate.high


def test_reviews_that_are_no_spot_checks_prove_nothing(world):
    world.answer(world.record(world.observe(1_000)))
    status = world.status()
    assert (status.budget, status.error_rate.labelled) == ("unknown", False)
    assert "No spot checks were drawn" in " ".join(status.advice)


def test_a_change_of_meaning_is_caught_by_spot_checks_alone(world):
    for day in range(6):
        seen = world.observe(400)
        world.answer(world.record(with_new_meaning(seen) if day > 3 else seen, day, 0.15))
    status = world.status()
    assert (status.drift, status.budget, status.alert) == (False, "broken", True)
    assert status.budgets[0].since.date() == date(2026, 3, 6)
    assert "broken" not in status.to_frame()["budget"][:4].tolist()


def test_skipped_errors_cannot_prove_the_budget(world):
    seen = with_new_meaning(world.observe(1_500))
    truth = world.record(seen, spot_check=0.3)
    world.answer(truth, keep=lambda records: ~seen.wrong)
    status = world.status()
    wrong = seen.wrong[world.detector._assess(seen).accepted].mean()
    assert (status.budget, status.budgets[0].errors) == ("unknown", 0)
    assert status.accepted_error_rate.low < wrong < status.accepted_error_rate.high
    assert "passed over" in " ".join(status.advice)


def test_spot_checks_that_have_not_had_their_turn_are_not_held_against_the_budget(world):
    world.calibrate(max_risk=0.12)
    world.answer(world.record(world.observe(2_000), 0, 0.4))
    world.record(world.observe(500), 1, 0.4)
    status = world.status()
    assert (status.budget, status.error_rate.unanswered) == ("kept", 0)
    assert status.unanswered > 150
    late = world.observe(1_000, blur=0.5)
    world.record(late, 2, 0.4)
    status = world.status()
    assert (status.budget, status.drift) == ("unknown", True)
    assert status.error_rate.high > 0.4


def test_drift_is_dated_and_stands_until_a_new_detector_has_shown_it_over(world):
    for day in range(5):
        world.answer(world.record(world.observe(300, blur=0.5 * (day > 2)), day, 0.5))
    status = world.status()
    assert (status.drift, status.budget, status.inputs) == (True, "broken", 1_500)
    assert status.drift_since.date() == date(2026, 3, 5)

    world.calibrate(shift={"blur": 0.5}, max_risk=0.25)
    status = world.status()
    assert (status.drift, status.drift_tested, status.budget) == (True, False, "broken")
    world.answer(world.record(world.observe(600, blur=0.5), 5, 0.5))
    status = world.status()
    assert (status.alert, status.inputs) == (False, 2_100)
    assert status.past == ("The budget was broken from about 2026-03-05 to 2026-03-07.",)
    days = status.to_frame()
    assert days.index.tolist() == pd.date_range("2026-03-02", periods=6).tolist()
    assert days["drift"].tolist() == [False, False, False, True, True, False]
    assert days["budget"].iloc[4] == "broken"
    assert days["new_detector"].tolist() == [False] * 5 + [True]


def test_evidence_adds_up_over_daily_detectors_and_none_clears_a_break(world):
    for day in range(12):
        world.calibrate(400, max_risk=0.1)
        world.answer(world.record(with_new_meaning(world.observe(100)), day, 0.12))
        if (status := world.status()).budget == "broken":
            break
    assert (status.budget, status.inputs) == ("broken", 100 * (day + 1))
    assert day > 0
    world.calibrate(400, max_risk=0.1)
    assert world.status().budget == "broken"


def test_a_process_with_an_older_detector_is_pointed_out_and_its_inputs_are_tested(world):
    old = world.detector
    world.record(world.observe(50))
    world.calibrate()
    world.record(world.observe(100))
    new = world.detector
    world.use(old)
    world.record(world.observe(200, blur=0.5))
    world.use(new)
    status = world.status()
    assert status.drift
    assert "older detector has judged 200 inputs" in status.advice[-1]


@pytest.mark.both_databases
def test_since_selects_the_period(world):
    for day in range(3):
        world.record(world.observe(200, blur=0.5 * (day > 0)), day)
    status = world.status(since=datetime(2026, 3, 4))
    assert (status.inputs, status.drift, len(status.to_frame())) == (200, True, 1)
    status = world.status(since="2026-03-05")
    assert (status.inputs, status.drift, status.since) == (0, False, None)


def test_a_new_class_in_a_tenth_is_found_and_grouped_within_1000_inputs(world):
    world.record(world.observe(1_000))
    truth = {}
    for _ in range(10):
        truth |= world.record(world.observe(100, new=0.1, away=7), 1, 0.1)
    status = world.status()
    group = status.unfamiliar.iloc[0]
    assert status.drift
    assert np.mean([truth[x] == UNKNOWN for x in group["records"]]) > 0.85
    records = world.journal.records()
    assert not records["accepted"][np.isin(records["number"], group["records"])].any()


def test_a_long_journal_is_read_in_laps_and_a_large_call_in_part(world, monkeypatch):
    monkeypatch.setattr(history, "LAP", 256)
    for day, size in enumerate([1_000, *[100] * 8]):
        world.record(world.observe(size, blur=0.5 * (day > 6)), day)
    assert world.status().to_frame()["drift"].tolist() == [False] * 7 + [True] * 2


def test_changed_rows_void_the_verdict(world):
    world.calibrate(max_risk=0.12)
    world.answer(world.record(world.observe(2_000), 0, 0.4))
    lk.Repository.open(world.repository.path).remove([0])

    status = world.status()
    assert status.budget == "unknown"
    assert (status.alert, status.now.accepted_share, status.next_step.action) == (True, 0, "learn")
    assert "void" in status.now.reasons[0]


def test_moments_are_read_as_people_write_them():
    noon = datetime(2026, 3, 1, 12)
    alike = noon, noon.astimezone(UTC), "2026-03-01 12:00", " 2026-03-01t12:00", noon.timestamp()
    alike += pd.Timestamp(noon), np.datetime64(noon, "ns"), "1 March 2026 12:00", "1.3.2026 12:00"
    assert {beginning(x) for x in alike} == {noon.timestamp()}
    assert beginning(noon.date()) == beginning("2026-03-01") == noon.timestamp() - 43_200
    week = (datetime.now(UTC) - timedelta(7)).timestamp()
    for span in ("7d", "1 Week", "168h", timedelta(7), np.timedelta64(7, "D")):
        assert beginning(span) == pytest.approx(week, abs=60)


@pytest.mark.parametrize("since", ["03/01/2026", "", 7, True, timedelta(-1), np.nan, pd.NaT, [1]])
def test_other_moments_are_refused(since):
    with pytest.raises(ArgumentError, match="since must be a date"):
        beginning(since)


def test_an_earlier_detectors_days_are_judged_by_its_own_class_budgets(world):
    world.calibrate(2_000, max_risk=0.2, class_risk={"bee": 0.08})
    seen = world.observe(2_000)
    labels = np.where((seen.labels == 1) & (seen.ids % 4 == 0), 0, seen.labels)
    world.answer(world.record(replace(seen, labels=labels), 0, 0.5))
    world.calibrate(max_risk=0.2)
    world.answer(world.record(world.observe(1_000), 1, 0.5))
    assert world.status().to_frame()["budget"].tolist() == ["broken", "kept"]


def test_the_table_by_day_outlasts_an_erasure(world):
    world.record(world.observe(200))
    status = world.status()
    world.erase(records=[5])
    assert status.to_frame()["inputs"].tolist() == [200]
