import numpy as np
import pytest

import layerknn as lk


def points(count, width, seed=0):
    random = np.random.default_rng(seed)
    return 3 * random.normal(size=(5, width))[np.arange(count) % 5] + random.normal(
        size=(count, width)
    )


@pytest.fixture
def store(tmp_path):
    def store(layers, metric="braycurtis"):
        repo = lk.Repository.create(tmp_path / "run", metric)
        count = len(next(iter(layers.values())))
        repo.add(layers, np.arange(count) % 5, [f"r{n}" for n in range(count)])
        return repo

    return store


@pytest.mark.parametrize("metric", ["braycurtis", "cosine", "euclidean"])
def test_copies_and_near_copies_form_groups_largest_first(store, metric):
    vectors = points(300, 32)
    vectors[[10, 20]] = vectors[3]
    vectors[7] = vectors[200] + 0.1 * np.random.default_rng(1).normal(size=32)
    found = lk.find_duplicates(store({"fc": vectors, "dead": np.zeros((300, 2))}, metric))
    assert list(found) == ["group", "id", "label", "distance"]
    assert found.groupby("group")["id"].agg(list).tolist() == [["r3", "r10", "r20"], ["r7", "r200"]]
    assert found["label"].tolist() == [3, 0, 0, 2, 0]
    assert found["distance"][:3].max() < found["distance"][3] == found["distance"][4]


@pytest.mark.parametrize("width", [1, 2, 8, 64])
def test_rows_that_are_close_by_chance_are_no_duplicates(store, width):
    found = lk.find_duplicates(store({"fc": points(200, width)}, "euclidean"))
    assert found.empty
    assert list(found) == ["group", "id", "label", "distance"]


def test_a_tiny_class_far_from_the_rest_is_no_group(store):
    vectors = points(200, 32)
    vectors[:3] = 30 * np.arange(32) + np.random.default_rng(1).normal(size=(3, 32))
    assert lk.find_duplicates(store({"fc": vectors}, "euclidean")).empty


def test_a_crowd_larger_than_the_search_is_one_group(store):
    vectors = points(400, 32)
    vectors[:60] = vectors[0] + 0.01 * np.random.default_rng(1).normal(size=(60, 32))
    repo = store({"fc": vectors})
    for found in lk.find_duplicates(repo), lk.find_duplicates(repo, {"fc": vectors[:1]}):
        assert found["id"].tolist() == [f"r{n}" for n in range(60)]
        assert (found["group"] == 0).all()


def test_rows_that_only_the_last_layer_confuses_are_no_duplicates(store):
    late = points(200, 3)
    late[5] = late[0]
    assert lk.find_duplicates(store({"early": points(200, 32), "late": late})).empty


def test_other_inputs_find_the_rows_that_they_repeat(store):
    vectors = points(330, 32)
    repo, inputs = store({"fc": vectors[:300]}), vectors[300:].copy()
    inputs[[4, 9]] = vectors[[77, 5]] + 0.01
    found = lk.find_duplicates(repo, {"fc": inputs})
    assert found[["group", "id"]].to_numpy().tolist() == [[4, "r77"], [9, "r5"]]
    assert lk.find_duplicates(repo, {"fc": inputs[:0]}).empty
    with pytest.raises(lk.Error, match="fc"):
        lk.find_duplicates(repo, {"other": inputs})
