from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.shift import simulation
from benchmarks.shift.simulation import CLASSES, in_stream, usual
from layerknn.core.classes import Classes
from layerknn.detector.drift_reference import NO_CLASS, DriftReference
from layerknn.status import drift as drift_test
from layerknn.status.changepoints import starts


def stream(seed, size, shifted, reference=500):
    """Inputs whose rows `shifted` lie a standard deviation farther out in one layer."""
    random = np.random.default_rng(seed)
    known = DriftReference.of(usual(random, reference), CLASSES)
    signs = usual(random, size)
    signs.distances[shifted, 2] *= 1.3
    return known, signs


def test_p_values_are_those_of_fishers_test():
    known, signs = stream(0, 300, slice(100))
    counts = known.count(signs)
    expected = stats.hypergeom.sf(counts - 1, 800, counts + known.counts, 300)
    more = counts / 300 > known.counts / 500
    assert drift_test.p_values(known, counts, 300) == pytest.approx(np.where(more, expected, 1))


def test_the_weights_of_all_moments_sum_to_at_most_one():
    weights = {}
    for calls in range(1, 600):
        for call, weight in zip(*starts(calls), strict=True):
            assert call < calls
            weights[call] = max(weights.get(call, 0), weight)
    assert len(weights) == 599
    assert 0.4 < sum(weights.values()) <= 1


@pytest.mark.parametrize(("reference", "call", "repeated"), [(100, 200, 0), (500, 10, 0.3)])
@pytest.mark.slow
def test_false_alarms_do_not_pile_up(reference, call, repeated):
    assert simulation.false_alarms(20, reference, call, repeated) <= 0.05


def test_one_batch_raises_false_alarms_at_no_more_than_the_stated_rate():
    alarms = 0
    for seed in range(200):
        known, signs = stream(seed, 1_000, slice(0), reference=150)
        alarms += drift_test.in_batch(known, known.count(signs), 1_000) is not None
    assert alarms <= 4


@pytest.mark.parametrize("call", [1, 20, 100])
def test_a_shift_is_found_within_100_inputs_after_a_long_calm(call):
    for seed in range(5):
        known, signs = stream(seed, 20_100, slice(20_000, None))
        edges = np.arange(0, 20_101, call)
        before, after = in_stream(known, signs, edges, [20_000 // call, len(edges) - 1])
        assert before is None
        assert abs(after.onset.likely - 20_000) <= 40
        assert 20_000 <= after.onset.sure < 20_100


@pytest.mark.parametrize("seed", range(4))
def test_the_alarm_lasts_as_long_as_the_shift_and_no_longer(seed):
    known, signs = stream(seed, 12_000, slice(2_000, 8_000))
    found = in_stream(known, signs, np.arange(0, 12_001, 200), range(1, 61))
    alarms = [drift is not None for drift in found]
    assert alarms[:40] == [False] * 10 + [True] * 30
    assert not any(alarms[50:])


def test_a_lull_between_bursts_does_not_end_the_alarm():
    known, signs = stream(0, 6_000, np.arange(6_000) // 300 % 2 == 0)
    assert all(in_stream(known, signs, np.arange(0, 6_001, 300), range(7, 21)))


def test_a_call_may_be_sorted_by_class():
    known, signs = stream(0, 3_000, slice(0))
    signs = signs[signs.prediction.argsort()]
    assert in_stream(known, signs, np.array([0, 3_000]), [1]) == [None]
    assert in_stream(known, signs, np.array([0, 1_500, 3_000]), [2]) != [None]


def test_distances_that_shrink_are_drift_too():
    known, signs = stream(0, 60, slice(0))
    closer = replace(signs, distances=signs.distances * 0.7)
    assert drift_test.in_batch(known, known.count(signs), 60) is None
    assert drift_test.in_batch(known, known.count(closer), 60) is not None


@pytest.mark.parametrize("seed", range(3))
def test_a_new_class_that_only_the_neighbours_show_is_found_and_placed(seed):
    random = np.random.default_rng(seed)
    before, signs = usual(random, 1_000), usual(random, 2_000)
    for part in before, signs:
        part.nearby[:, 1:] = NO_CLASS
    known, edges = DriftReference.of(before, CLASSES), np.arange(0, 2_001, 100)
    assert in_stream(known, signs, edges, [20]) == [None]
    signs.nearby[1_000::10, 1] = 9
    (found,) = in_stream(known, signs, edges, [20])
    where = drift_test.explained(found, "abcdef", Classes(known.classes))
    assert where.classes == (9,)
    assert "More inputs than usual lie near the training examples of class 9." in where.signs


def test_inputs_that_are_all_less_familiar_are_not_said_to_lie_near_some_class():
    for seed in range(30):
        known, signs = stream(seed, 500, slice(0))
        signs = replace(signs, ood_p_value=signs.ood_p_value**1.5)
        found = drift_test.in_batch(known, known.count(signs), 500)
        assert "lie near" not in " ".join(
            drift_test.explained(found, "abcdef", Classes(known.classes)).signs
        )


def test_rounding_among_stored_copies_of_a_frequent_input_is_no_drift():
    random = np.random.default_rng(0)
    before, after = usual(random, 1_000), usual(random, 1_000)
    for signs, chosen in (before, 8), (after, 9):
        signs.distances[::5], signs.nearby[::5, 1:] = 1e-7, NO_CLASS
        signs.nearby[::5, 1] = chosen
    known = DriftReference.of(before, CLASSES)
    assert drift_test.in_batch(known, known.count(after), 1_000) is None


def under_daily_references(seed, learnt, moved=0.0, days=20, daily=150):
    """Each day has its own reference, made of one sample and a few more inputs.

    A `learnt` one has too little doubt, and too many of one class. From the fifth day on, the
    share `moved` of the inputs lies farther out.
    """
    random = np.random.default_rng(seed)
    pool, signs, references = usual(random, 1_000), usual(random, days * daily), []
    if learnt:
        pool.error_probability[:] = special.expit(special.logit(pool.error_probability) - 0.25)
        pool.prediction[::3] = 3
    for day in range(days):
        references.append(DriftReference.of(pool[: 800 + 10 * day], CLASSES))
    signs.distances[(np.arange(len(signs)) >= 4 * daily) & (random.random(len(signs)) < moved)] *= 2
    which, edges = np.arange(len(signs)) // daily, np.arange(days + 1) * daily
    return references, which, signs, edges


def test_references_that_share_their_noise_or_are_biased_raise_no_false_alarms():
    alarms = {}
    for biased, told in (False, False), (True, True), (True, False):
        parts = (under_daily_references(seed, biased) for seed in range(6))
        streams = (drift_test.Stream(x[0], [told] * 20, *x[1:]) for x in parts)
        alarms[biased, told] = sum(any(map(x.drift, (5, 10, 20))) for x in streams)
    assert alarms[False, False] == alarms[True, True] == 0
    assert alarms[True, False] >= 3


def test_a_drift_too_weak_for_one_day_adds_up_over_learnt_references():
    together = alone = 0
    for seed in range(6):
        references, *rest = under_daily_references(seed, True, moved=0.12, daily=60)
        stream = drift_test.Stream(references, [True] * 20, *rest)
        together += stream.drift(20) is not None
        alone += stream.drift(20, first=19) is not None
    assert (together, alone) == (6, 0)
