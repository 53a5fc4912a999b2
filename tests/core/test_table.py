import numpy as np
import pytest

import layerknn as lk
from layerknn.core.neighbours import Origin, concatenate

ORIGIN = Origin("cosine", "revision")


@pytest.fixture
def table():
    ids = np.arange(4 * 2 * 3).reshape(4, 2, 3)
    distances = (ids / 100).astype(np.float32)
    return lk.NeighborTable(("fc", "conv"), ids, ids % 5, distances, _origin=ORIGIN)


def assert_holds(table, ids):
    np.testing.assert_array_equal(table.ids, ids)
    np.testing.assert_array_equal(table.labels, ids % 5)
    np.testing.assert_allclose(table.distances, ids / 100)
    assert (table.layers, table._origin) == (("fc", "conv"), ORIGIN)
    assert (len(table), table.k) == (len(ids), ids.shape[2])


def test_top_keeps_the_nearest(table):
    assert_holds(table.top(2), table.ids[:, :, :2])


@pytest.mark.parametrize("k", [0, -1, 4, 1.5, True, None])
def test_top_refuses_a_k_that_the_table_cannot_give(table, k):
    with pytest.raises(lk.Error, match="k") as refusal:
        table.top(k)
    assert isinstance(refusal.value, ValueError)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (2, [2]),
        (-1, [3]),
        (np.int64(1), [1]),
        (slice(1, None, 2), [1, 3]),
        ([3, 0, 3], [3, 0, 3]),
        (np.array([True, False, False, True]), [0, 3]),
        ([], []),
    ],
)
def test_any_choice_of_rows_is_a_table(table, rows, expected):
    assert_holds(table[rows], table.ids[expected])


def test_iterating_gives_each_input_once(table):
    assert_holds(concatenate(list(table)), table.ids)


def test_the_frame_has_a_row_per_neighbour_and_layers_in_execution_order(table):
    frame = table.to_frame()
    assert len(frame) == 24
    expected = {"query": 2, "layer": "conv", "rank": 1, "id": 16, "label": 1, "distance": 0.16}
    assert frame.iloc[16].to_dict() == pytest.approx(expected)
    assert frame.sort_values("layer")["layer"].unique().tolist() == ["fc", "conv"]


def test_the_frame_of_no_inputs_keeps_its_columns(table):
    assert table[:0].to_frame().columns.tolist() == table.to_frame().columns.tolist()


def test_the_text_of_a_table_is_one_short_line(table):
    assert repr(table) == "NeighborTable(4 inputs, layers=('fc', 'conv'), k=3)"
