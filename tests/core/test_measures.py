from collections import Counter
from math import log

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import entropy

import layerknn as lk
from layerknn.core.neighbours import dominant_class


def table_of(labels):
    labels = np.asarray(labels, dtype=np.int64)
    ranks = np.broadcast_to(np.arange(labels.shape[2]), labels.shape)
    layers = tuple(f"layer{n}" for n in range(labels.shape[1]))
    return lk.NeighborTable(layers, ranks, labels, ranks.astype(np.float32))


def test_the_mnist_example_in_the_papers_figure_2():
    table = table_of([[[8, 4, 8, 8, 9], [9, 9, 9, 9, 7]]])
    assert dominant_class(table).tolist() == [[8, 9]]
    assert lk.decision_change(table).tolist() == [[False, True]]
    first = -(0.6 * log(0.6) + 2 * 0.2 * log(0.2))
    last = -(0.8 * log(0.8) + 0.2 * log(0.2))
    assert lk.layer_uncertainty(table)[0] == pytest.approx([first, last])


def test_the_cifar_example_in_the_papers_figure_2():
    table = table_of([[[6, 6, 0, 0, 3], [5, 3, 2, 7, 5]]])
    assert dominant_class(table).tolist() == [[6, 5]]
    assert lk.decision_change(table).tolist() == [[False, True]]
    first = -(2 * 0.4 * log(0.4) + 0.2 * log(0.2))
    last = -(0.4 * log(0.4) + 3 * 0.2 * log(0.2))
    assert lk.layer_uncertainty(table)[0] == pytest.approx([first, last])


@pytest.mark.parametrize(
    ("labels", "winner"),
    [([6, 0, 0, 6], 6), ([0, 6, 6, 0], 0), ([3, 7, 1, 1, 7], 7), ([4, 2, 9], 4), ([4, 2, 2], 2)],
)
def test_a_tie_goes_to_the_tied_class_with_the_nearest_neighbour(labels, winner):
    assert dominant_class(table_of([[labels]])).item() == winner


def test_a_change_is_against_the_previous_layer_not_the_first():
    table = table_of([[[1], [2], [2], [1]]])
    assert lk.decision_change(table).tolist() == [[False, True, False, True]]


@given(
    arrays(
        np.int64,
        array_shapes(min_dims=3, max_dims=3, max_side=7),
        elements=st.sampled_from([0, 1, 2, 999_999]),
    )
)
def test_both_measures_follow_their_formulas(labels):
    table = table_of(labels)
    changes, entropies = lk.decision_change(table), lk.layer_uncertainty(table)
    assert changes.dtype == bool
    for row, layers in enumerate(labels.tolist()):
        counts = [Counter(layer) for layer in layers]
        modes = [max(layer, key=layer.count) for layer in layers]
        assert changes[row].tolist() == [
            mode != modes[max(n - 1, 0)] for n, mode in enumerate(modes)
        ]
        assert entropies[row] == pytest.approx([entropy(list(c.values())) for c in counts])


def test_equal_splits_have_exactly_equal_entropy():
    rng = np.random.default_rng(0)
    split = np.repeat(np.arange(5), [7, 6, 3, 3, 1])
    table = table_of([[rng.permutation(5)[rng.permutation(split)]] for _ in range(50)])
    assert len(np.unique(lk.layer_uncertainty(table))) == 1


@pytest.mark.parametrize("measure", [lk.decision_change, lk.layer_uncertainty])
def test_no_inputs_give_no_rows(measure):
    assert measure(table_of(np.zeros((0, 3, 5)))).shape == (0, 3)


@pytest.mark.parametrize("measure", [lk.decision_change, lk.layer_uncertainty])
def test_a_bare_array_is_refused(measure):
    with pytest.raises(lk.Error, match="NeighborTable"):
        measure(np.zeros((2, 3, 5), int))
