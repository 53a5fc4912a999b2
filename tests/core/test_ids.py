"""A long id costs memory only where it is read."""

import pickle
import tracemalloc

import numpy as np
import pytest

import layerknn as lk
from layerknn.core import neighbours

LAYERS = dict.fromkeys("ab", np.arange(300.0)[:, None] + 1)
IDS = [*(f"row {number}" for number in range(299)), "x" * 1000]


@pytest.fixture
def repo(tmp_path):
    repository = lk.Repository.create(tmp_path, "manhattan")
    repository.add(LAYERS, np.arange(300) % 2, IDS)
    return repository


def test_a_table_does_not_grow_with_the_longest_id(repo):
    repo.search(LAYERS)
    tracemalloc.start()
    table = repo.search(LAYERS)
    kept = neighbours.without_evidence(neighbours.concatenate([table[:100], table[100:].top(20)]))
    assert (len(kept), kept.k, neighbours.ids_at(kept, np.s_[5, 0, 0])) == (300, 20, "row 5")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100 * table.labels.size


def test_ids_read_as_an_ordinary_array_of_strings(repo):
    table = repo.search(LAYERS, 1)
    assert table[:10].ids.dtype == "<U5"
    for same in (pickle.loads(pickle.dumps(table)), table):
        assert type(same.ids) is np.ndarray and same.ids is same.ids
        assert same.ids[:, 1, 0].tolist() == IDS
    assert neighbours.concatenate([repo.search(LAYERS, 1), table]).ids[:, 0, 0].tolist() == 2 * IDS
