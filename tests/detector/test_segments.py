"""Budgets by segment, on populations whose every error rate is known."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import layerknn as lk
from layerknn.core.classes import Classes
from layerknn.core.errors import muted
from layerknn.detector import file
from layerknn.detector.calibration import CalibrationData, Grouping
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import ClassBudget, Guarantees, Rating
from layerknn.detector.policy import Policy
from layerknn.detector.proof import Proof

DOUBTS = np.linspace(0, 1, 201)[1:] ** 3 / 4
ASKED = Guarantees(max_risk=0.05, by_segment=True)
RUNS = 200
# A valid proof stays under this many broken runs 99 times in 100.
ALLOWED = stats.binom.ppf(0.99, RUNS, 0.1)


def scored(doubts):
    shares, zeros = np.column_stack([1 - doubts, doubts, 0 * doubts]), np.zeros(len(doubts))
    return Rating(shares, zeros.astype(int), zeros, zeros.astype(bool)).scores(ASKED)


EVERYONE = scored(DOUBTS)
FORECAST = Forecast.of(EVERYONE)


def by_segment(scores, truth, segments):
    data = CalibrationData(ASKED, Classes(2), scores, truth, *[truth] * 6)
    with muted():
        budgets = Grouping.of(segments, ASKED, FORECAST, 2).budgets(data, FORECAST)
    return Policy(asked=ASKED, segment_budgets=budgets).budget_for


def for_all(scores, truth, _):
    budget = Proof(ASKED, FORECAST, scores, truth, Classes(2)).budget
    return lambda _: budget


def each_by_itself(scores, truth, segments):
    return lambda x: for_all(scores[segments == x], truth[segments == x], None)(x)


def simulated(calibrate, rates, shares, monkeypatch):
    """In how many runs any segment's true rate is over the budget, and the share accepted."""
    monkeypatch.setattr("layerknn.detector.proof._ROUND_RISKS", [])  # Suggestions take time.
    monkeypatch.setattr("layerknn.detector.forecast.Tally.lacking", lambda *_: None)
    random, names = np.random.default_rng(0), np.array(list("abcdef")[: len(shares)], object)
    broken, accepted = 0, 0
    for _ in range(RUNS):
        own, drawn = random.choice(len(shares), 4_000, p=shares), random.integers(200, size=4_000)
        truth = (random.random(4_000) < rates[own, drawn]) * 1
        budget_for = calibrate(EVERYONE[drawn], truth, names[own])
        passes = np.array([budget_for(name).accepts(EVERYONE) for name in names])
        broken += ((rates * passes).sum(axis=1) > 0.05 * passes.sum(axis=1)).any()
        accepted += passes.mean(axis=1) @ shares / RUNS
    return broken, accepted


def test_a_small_segment_with_more_errors_keeps_the_budget_only_by_segment(monkeypatch):
    world = np.array([DOUBTS, DOUBTS, 3 * DOUBTS]), [0.5, 0.35, 0.15], monkeypatch
    broken, accepted = simulated(by_segment, *world)
    assert broken <= ALLOWED
    assert accepted > 0.7
    assert simulated(for_all, *world)[0] > 0.9 * RUNS


def test_the_segments_hold_together_and_not_merely_each(monkeypatch):
    world = np.full((6, len(DOUBTS)), 0.0501), [1 / 6] * 6, monkeypatch
    assert simulated(by_segment, *world)[0] <= ALLOWED
    assert simulated(each_by_itself, *world)[0] > ALLOWED


def test_a_segment_without_easy_inputs_still_gets_a_threshold():
    random = np.random.default_rng(0)
    doubts = np.append(random.uniform(0, 0.001, 3_000), random.uniform(0.01, 0.05, 3_000))
    scores, segments = scored(doubts), np.repeat(np.array(["easy", "hard"], object), 3_000)
    truth, forecast = (
        (random.random(6_000) < doubts) * 1,
        Forecast.of(scores[np.arange(0, 3_300, 3)]),
    )
    data = CalibrationData(ASKED, Classes(2), scores, truth, *[truth] * 6)
    budgets = Grouping.of(segments, ASKED, forecast, 2).budgets(data, forecast)
    assert budgets["easy"].review_share == 0
    assert budgets["hard"].review_share < 0.1


def test_a_segment_of_which_nothing_could_be_accepted_needs_review():
    scores, truth = scored(np.repeat([0.001, 0.5], 1_000)), np.zeros(2_000, int)
    scores.doubt[1_000:] = np.inf
    budget_for = by_segment(scores, truth, np.repeat(np.array(["near", "far"], object), 1_000))
    assert (budget_for("near").review_share, budget_for("far").threshold) == (0, None)


def test_the_counts_decide_which_segments_are_large():
    counts = {"": 5, "b": 900, "a": 2_000, "tiny": 3, "few": 40}
    segments = np.repeat(np.array(list(counts), object), list(counts.values()))
    found = Grouping.of(segments, ASKED, FORECAST, 2)
    assert {x: len(y) for x, y in found.rows.items()} == {"a": 2_000, "b": 900, "": 48}
    assert found.small == ("few", "tiny")
    assert 40 < found.needed < 900


@pytest.fixture(scope="module")
def heldout(simulate):
    """The labels of the segment "odd" are random, and there are 30 segments of 20 inputs."""
    table, outputs, labels = simulate(3_000, seed=3)
    segments = np.array(["usual"] * 1_800 + ["odd"] * 600 + [x // 20 for x in range(600)], object)
    labels[segments == "odd"] = np.random.default_rng(0).integers(4, size=600)
    return table, outputs, labels, segments


@pytest.fixture(scope="module")
def segmented(fitted, heldout):
    with pytest.warns(UserWarning, match='Not every budget is proven for the segment "odd", so'):
        return fitted.calibrate(*heldout[:3], max_risk=0.05, segment=heldout[3])


def test_each_input_gets_the_rule_of_its_segment(segmented, simulate):
    new, policy = simulate(300, seed=4)[:2], segmented._policy
    verdicts = {x: segmented.assess(*new, segment=x) for x in ("usual", "odd", 3, "new", None)}
    assert not verdicts["odd"].accepted.any()
    assert verdicts["usual"].accepted.mean() > 0.8
    assert policy.budget_for("3") is policy.budget_for("new") is policy.budget_for("")
    for name in (3, "new", None):
        within = verdicts[name].error_probability <= min(policy.budget_for("").threshold, 0.5)
        np.testing.assert_array_equal(verdicts[name].accepted, within)
    mixed = segmented.assess(*new, segment=["usual", "odd"] * 150).accepted
    np.testing.assert_array_equal(mixed, verdicts["usual"].accepted & (np.arange(300) % 2 == 0))
    assert 0.2 < policy.budget.review_share < 0.4
    summary = segmented.summary()
    assert 'need review for: "odd" 100.0%, "usual" ' in summary
    assert 'share one budget with the segments "0", "1", "10"' in summary


def test_without_small_segments_new_ones_get_the_threshold_of_all_data(fitted, simulate):
    data = simulate(1_000, seed=2)
    detector = fitted.calibrate(*data, max_risk=0.05, segment=np.arange(1_000) % 2)
    plain = fitted.calibrate(*data, max_risk=0.05)
    assert detector._policy.budget_for("new").threshold == plain._policy.budget.threshold
    assert "threshold of all data together, which is not proven for them" in detector.summary()
    with pytest.warns(UserWarning, match="No segment is large enough"):
        small = fitted.calibrate(*data, max_risk=0.05, segment=np.arange(1_000) % 100)
    assert small._policy.budget == replace(plain._policy.budget, asked=small._policy.asked)
    assert 'so all share one: the segments "0", "1"' in small.summary()


def test_class_budgets_hold_within_each_segment(fitted, simulate):
    table, outputs, labels = simulate(6_000, seed=5)
    segments = np.arange(6_000) % 6 == 0
    labels[segments & (outputs.argmax(axis=1) == 0) & (np.arange(6_000) % 5 == 0)] = 1
    with pytest.warns(UserWarning, match='the segment "True"'):
        detector = fitted.calibrate(table, outputs, labels, class_risk={0: 0.1}, segment=segments)
    result = detector.assess(table, outputs, segment=segments)
    assert not result.accepted[segments & (result.answer == 0)].any()
    assert result.accepted[segments & (result.answer != 0)].mean() > 0.8
    assert result.accepted[~segments & (result.answer == 0)].mean() > 0.8
    assert detector._policy.budget_for("True").asked.class_risk == (ClassBudget((0,), 0.1),)


def test_a_later_calibration_keeps_the_segments_unless_told(segmented, fitted, simulate):
    data = simulate(1_000, seed=2)
    with pytest.raises(lk.Error, match=r"no sample has one.*segment=False"):
        segmented.calibrate(*data)
    plain = segmented.calibrate(*data, segment=False)
    assert plain._digest == fitted.calibrate(*data, max_risk=0.05)._digest
    with pytest.raises(lk.Error, match="so it needs one, such as max_risk"):
        fitted.calibrate(*data, coverage=0.9, segment=data[2])


def test_the_file_holds_segments_only_where_there_are_some(segmented, calibrated, tmp_path):
    calibrated.save(path := tmp_path / "detector.json")
    assert "segment" not in path.read_text()
    segmented.save(path)
    loaded = lk.Detector.load(path)
    assert loaded._policy.segment_budgets == segmented._policy.segment_budgets
    assert (loaded._digest, loaded.summary()) == (segmented._digest, segmented.summary())
    document = json.loads(path.read_text())
    document["segment_budgets"]["usual"]["miss_thresholds"] = [0.5]
    content = {x: y for x, y in document.items() if x not in ("format", "version", "sha256")}
    path.write_text(json.dumps(document | {"sha256": file.checksum(content)}))
    with pytest.raises(lk.Error, match="damaged"):
        lk.Detector.load(path)
