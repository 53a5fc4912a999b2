import json

import numpy as np
import pytest

import layerknn as lk
from benchmarks.shift.simulation import CLASSES, LAYERS, usual
from layerknn.detector.drift_reference import NEARBY, NO_CLASS, TAILS, DriftReference, DriftSignals


def test_each_cut_leaves_its_share_of_new_inputs_beyond_it():
    random = np.random.default_rng(0)
    reference = DriftReference.of(usual(random, 4_000), CLASSES)
    shares = reference.parts(reference.count(usual(random, 20_000)))[0] / 20_000
    assert shares[:-1] == pytest.approx(np.broadcast_to(TAILS, shares[:-1].shape), abs=0.025)


def test_a_small_reference_does_not_flatter_its_own_pattern():
    random, surplus = np.random.default_rng(0), []
    for _ in range(40):
        reference = DriftReference.of(usual(random, 25), CLASSES)
        rates = reference.count(usual(random, 200)) / 200 - (reference.counts + 1) / 26
        surplus.append(reference.parts(rates)[0][-1, 1, 1])
    # Without leaving each input out of the covariance, this is about 0.15.
    assert abs(np.mean(surplus)) < 0.04


def test_a_saved_reference_counts_alike():
    random = np.random.default_rng(0)
    reference, signs = DriftReference.of(usual(random, 300), CLASSES), usual(random, 500)
    content = json.loads(json.dumps(reference.to_json()))
    loaded = DriftReference.from_json(content, LAYERS, CLASSES)
    assert (loaded.count(signs) == reference.count(signs)).all()
    assert loaded.to_json() == content
    with pytest.raises(ValueError, match="counted more often"):
        DriftReference.from_json({**content, "size": 3}, LAYERS, CLASSES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [1, 2, 30])
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("distance", [0, 1e30])
def test_inputs_that_are_all_alike_make_a_reference(size, layers, distance):
    distances = np.full((size, layers), distance, np.float32)
    signs = DriftSignals(
        distances, np.zeros((size, 1), int), np.zeros(size, int), np.zeros(size), np.ones(size)
    )
    content = json.dumps(DriftReference.of(signs, 2).to_json(), allow_nan=False)
    reference = DriftReference.from_json(json.loads(content), layers, 2)
    assert (reference.count(signs) == reference.counts).all()


@pytest.mark.parametrize(
    ("last_two", "expected"),
    [
        ([[3, 3, 1], [3, 0, 3]], [3, 0, 1]),
        ([[lk.UNKNOWN, 2, 2], [2, lk.UNKNOWN, 2]], [2]),
        ([[lk.UNKNOWN], [lk.UNKNOWN]], []),
        ([[9, 7, 5, 3, 1], [8, 6, 4, 2, 0]], [9, 8, 7, 6, 5, 4, 3, 2]),
    ],
)
def test_nearby_classes_are_those_of_the_last_two_layers_nearest_first(last_two, expected):
    labels = np.array([[[11] * len(last_two[0]), *last_two]])
    table = lk.NeighborTable(("a", "b", "c"), labels, labels, np.ones(labels.shape, np.float32))
    scores = np.zeros((3, 1))
    found = DriftSignals.of(table, *scores).nearby
    assert found.tolist() == [expected + [NO_CLASS] * (NEARBY - len(expected))]
    assert DriftSignals.of(table[:0], *scores[:, :0]).nearby.shape == (0, NEARBY)
