from dataclasses import fields, replace

import numpy as np
import pytest
from scipy import special

from layerknn.detector.drift_reference import NEARBY, NO_CLASS, DriftReference, DriftSignals
from layerknn.detector.surplus import WINDOW, SurplusWindow, surplus

CLASSES = 10
# Some classes lie farther from the stored rows than others.
REMOTENESS = np.linspace(-0.5, 0.5, CLASSES)
# A style that is nearer than usual in the first layers and farther in the last. The p-value reads
# the mean of the layers, so it shows nothing.
STYLE = np.array([-2, -1, 0, 1, 2])


def drawn(random, count, layers=5, shift=0.0, classes=None):
    prediction = random.choice(CLASSES, count, p=classes)
    common = random.normal(size=count) + REMOTENESS[prediction]
    apart = 0.8 * common[:, None] + 0.6 * random.normal(size=(count, layers)) + shift
    level = apart.mean(axis=1) / np.sqrt(0.7 + 0.36 / layers)
    return DriftSignals(
        np.exp(0.1 * apart).astype(np.float32),
        np.full((count, NEARBY), NO_CLASS, np.int32),
        prediction,
        special.expit(level + random.normal(size=count) - 3),
        special.ndtr(-level),
    )


def joined(*parts):
    names = [field.name for field in fields(DriftSignals)]
    return DriftSignals(*(np.concatenate([getattr(x, name) for x in parts]) for name in names))


def reference_of(random, size=500, layers=5):
    return DriftReference.of(drawn(random, size, layers), CLASSES)


def copies(random, count, layers):
    """One of a copy's three nearest rows is at no distance."""
    usual = drawn(random, count, layers, shift=-1.0)
    return replace(usual, distances=usual.distances * np.float32(2 / 3))


def repeating(random, count, layers):
    popularity = 1 / np.arange(1, count + 1)
    return drawn(random, count, layers)[random.choice(count, count, p=popularity / sum(popularity))]


def with_copies(random, count, layers):
    both = joined(drawn(random, count, layers), copies(random, count, layers))
    return both[random.permutation(2 * count)[:count]]


def other_classes(random, count, layers):
    return drawn(random, count, layers, classes=random.dirichlet(np.full(CLASSES, 0.2)))


def sorted_by_class(random, count, layers):
    usual = drawn(random, count, layers)
    return usual[np.argsort(usual.prediction)]


@pytest.mark.parametrize("layers", [1, 5])
@pytest.mark.parametrize("traffic", [drawn, repeating, with_copies, other_classes, sorted_by_class])
def test_calm_calls_have_no_surplus_although_the_reference_is_noisy(traffic, layers):
    random, alarms = np.random.default_rng(0), []
    for size in [200, 1000] * 50:
        reference = reference_of(random, size, layers)
        for count in (1, 100, 2000):
            recent = traffic(random, max(count, WINDOW), layers)
            alarms.append(surplus(reference, recent, count).any())
    assert np.mean(alarms) <= 0.01


@pytest.mark.parametrize("count", [60, 400, 3000])
@pytest.mark.parametrize(("layers", "shift"), [(5, STYLE), (5, -STYLE), (5, 3.5), (1, 4.0)])
def test_the_new_half_of_a_batch_is_told_from_the_usual_half(count, layers, shift):
    random = np.random.default_rng(1)
    reference, half = reference_of(random, layers=layers), count // 2
    parts = (
        drawn(random, WINDOW, layers),
        drawn(random, half, layers, shift),
        drawn(random, half, layers),
    )
    found = surplus(reference, joined(*parts), count)
    assert found.shape == (count,) and 0 <= found.min() <= found.max() <= 1
    assert found[:half].mean() > 0.85
    assert (found[half:] == 0).mean() > 0.7


def test_two_styles_that_cancel_in_the_mean_are_both_found():
    random = np.random.default_rng(2)
    styles = (drawn(random, 100, shift=shift) for shift in (1.5 * STYLE, -1.5 * STYLE))
    found = surplus(reference_of(random), joined(*styles, drawn(random, 400)), 600)
    assert min(found[:100].mean(), found[100:200].mean()) > 0.8 > 0.1 > found[200:].mean()


def test_a_fifth_that_overlaps_the_usual_inputs_is_found_in_proportion():
    random = np.random.default_rng(3)
    recent = joined(drawn(random, 200, 1, shift=1.6), drawn(random, 800, 1))
    found = surplus(reference_of(random, 800, 1), recent, 1000)
    assert 0.1 < found.mean() < 0.35
    assert found[:200].mean() > 3 * found[200:].mean()
    assert found[recent.ood_p_value > 0.8].mean() < 0.002


def test_a_surplus_that_is_predicted_as_one_class_spares_the_others():
    random = np.random.default_rng(11)
    new, usual = drawn(random, 200, 1, 2.5, np.eye(CLASSES)[4]), drawn(random, 800, 1)
    found = surplus(reference_of(random, 800, 1), joined(new, usual), 1000)
    assert found[:200].mean() > 0.85
    assert found[200:][usual.prediction != 4].mean() < 0.04


def test_a_batch_that_is_all_new_is_all_surplus():
    random = np.random.default_rng(4)
    assert surplus(reference_of(random), drawn(random, 30, shift=STYLE), 30).mean() > 0.9


def test_copies_of_stored_rows_are_never_part_of_a_surplus():
    random = np.random.default_rng(5)
    recent = joined(copies(random, 100, 5), drawn(random, 200, shift=STYLE), drawn(random, 200))
    found = surplus(reference_of(random), recent, 500)
    assert not found[:100].any() and found[100:300].mean() > 0.85


def test_a_large_batch_is_judged_alone_and_in_any_order():
    random = np.random.default_rng(6)
    reference, strange = reference_of(random), drawn(random, WINDOW, shift=STYLE)
    assert not surplus(reference, joined(strange, drawn(random, WINDOW)), WINDOW).any()
    batch, order = joined(strange, drawn(random, 1000)), random.permutation(WINDOW + 1000)
    found = surplus(reference, batch, len(batch))
    np.testing.assert_allclose(surplus(reference, batch[order], len(batch)), found[order])


def test_single_inputs_show_a_surplus_soon_and_lose_it_again():
    random = np.random.default_rng(7)
    window, order = SurplusWindow(reference_of(random)), random.permutation(200)
    mixed, new = joined(drawn(random, 100, shift=STYLE), drawn(random, 100))[order], order < 100
    assert not window.add(drawn(random, 1000)).any()
    found = np.concatenate([window.add(mixed[i : i + 1]) for i in range(200)])
    assert found[20:][new[20:]].mean() > 0.85 and found[~new].mean() < 0.1
    later = [window.add(drawn(random, 64)) for _ in range(12)]
    assert np.mean(later) < 0.03 and not np.any(later[8:])


@pytest.mark.parametrize("layers", [1, 5])
def test_the_window_gives_what_the_function_does(layers):
    random = np.random.default_rng(8)
    reference = reference_of(random, layers=layers)
    window, calls, alarms = SurplusWindow(reference), [], []
    for number, count in enumerate(random.choice([0, 1, 1, 2, 7, 40, 300, 700], 80)):
        calls.append(drawn(random, count, layers, shift=2.0 * (number % 20 > 14)))
        found = window.add(calls[-1])
        np.testing.assert_array_equal(found, surplus(reference, joined(*calls), count))
        alarms.append(found.any())
    assert 10 < sum(alarms) < 60


def test_a_reference_of_release_1_has_no_layers_and_still_serves():
    random = np.random.default_rng(9)
    usual = drawn(random, 500)
    reference = DriftReference.of(replace(usual, distances=usual.distances[:, :0]), CLASSES)
    reference.counts[reference.cuts.size :] = 500
    assert not surplus(reference, drawn(random, 300), 300).any()
    found = surplus(reference, joined(drawn(random, 150, shift=4.0), drawn(random, 150)), 300)
    assert found[:150].mean() > 0.85 > 0.1 > found[150:].mean()


def test_a_reference_of_equal_inputs_and_a_class_that_it_lacks():
    random = np.random.default_rng(10)
    same = replace(drawn(random, 1)[np.zeros(300, int)], prediction=np.arange(300) % CLASSES)
    reference = DriftReference.of(same, CLASSES)
    assert not surplus(reference, same, 300).any()
    new = replace(drawn(random, 100, shift=8.0), prediction=np.arange(100) % (CLASSES + 2))
    found = surplus(reference, joined(new, same[:100]), 200)
    assert found[:100].min() > 0.9 and not found[100:].any()
