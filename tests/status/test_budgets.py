"""The verdicts on budgets, in seeded simulations."""

import numpy as np
import pytest

from benchmarks.shift import simulation
from benchmarks.shift.simulation import ASKED, evidence, ledger
from layerknn.status.account import broken_segments


def lived(seed, rates, chance=0.03, daily=1_000):
    """The ledger after a day at each of these error rates."""
    chances = np.repeat(np.broadcast_to(chance, len(rates)), daily)
    return ledger(evidence(np.random.default_rng(seed), np.repeat(rates, daily), chances, daily))


def verdict(found):
    return found.verdict(found.promise(ASKED.alpha), ASKED.alpha)


def test_verdicts_do_not_err_more_for_being_asked_daily_or_for_unequal_chances():
    # Unweighted, these spot checks have an error rate of 14%.
    broken, kept = simulation.false_verdicts(20, daily=200)
    assert broken == 0
    assert kept <= 0.1


def test_a_good_year_does_not_hide_a_bad_week():
    for seed in range(5):
        assert verdict(lived(seed, [0.02] * 365, daily=500)) == "kept"
        found = lived(seed, [0.02] * 365 + [0.3] * 7, daily=500)
        assert found.promise(ASKED.alpha).allowance < 0
        assert verdict(found) == "broken"
        assert abs(found.standing.began - 365 * 500) <= 1_500


def test_a_rise_withholds_kept_before_it_proves_a_break():
    found = [verdict(lived(seed, [0.01] * 100 + [0.25])) for seed in range(30)]
    assert found.count("unknown") >= 15


def test_a_break_lasts_as_long_as_its_errors_and_no_longer():
    for seed in range(10):
        lasting = lived(seed, [0.03] * 5 + [0.3] * 5 + [0.1] * 60)
        assert [x.ended for x in lasting.breaks] == [None]
        (over,) = lived(seed, [0.03] * 5 + [0.3] * 5 + [0.02] * 20).breaks
        assert over.began < 10_000 < over.ended


def test_a_second_break_is_found_after_the_first_is_over():
    first, second = lived(0, [0.3] * 4 + [0.01] * 15 + [0.3] * 4).breaks
    assert first.ended <= 19_000 <= second.began < 19_100
    assert second.ended is None


def test_heavily_checked_good_days_do_not_outweigh_lightly_checked_bad_ones():
    found = [verdict(lived(x, [0.01, 0.09, 0.09], [0.5, 0.02, 0.02])) for x in range(100)]
    assert found.count("kept") <= 10


def test_inputs_that_were_hardly_checked_once_do_not_blind_the_test_for_ever():
    assert verdict(lived(0, [0.03] * 3 + [0.3] * 4, [1e-4] * 3 + [0.03] * 4)) == "broken"


@pytest.mark.parametrize("segments", [1, 200])
def test_many_calm_segments_raise_no_more_false_alerts_than_one(segments):
    assert simulation.false_segment_alerts(12, segments, 20_000) == 0


def test_one_bad_segment_among_200_is_found():
    random = np.random.default_rng(0)
    found = evidence(random, np.full(60_000, 0.04), 0.5, 400, 200)
    inside = (found.records["segment"] == 150) & found.records["spot_check"]
    found.records.labels[inside] = random.random(inside.sum()) < 0.25
    found.checks.labels[:] = found.records.labels[found.records["spot_check"]]
    assert list(broken_segments(ASKED, found)) == [150]
    assert not ledger(found).breaks
