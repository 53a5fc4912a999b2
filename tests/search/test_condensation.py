import numpy as np
import pytest

import layerknn as lk
from layerknn.search import condensation


def sample(count, seed, noise=0.0):
    """Three classes in two layers. A share of the labels is drawn at random."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    layers = {name: rng.normal(size=(count, 4)) + 2 * np.eye(3, 4)[labels] for name in "ab"}
    return layers, np.where(rng.random(count) < noise, rng.integers(3, size=count), labels)


@pytest.fixture
def repo(tmp_path):
    repo = lk.Repository.create(tmp_path / "whole", "euclidean", class_names=list("wxyz"))
    layers, labels = sample(1500, 0, noise=0.4)
    labels[77] = 3
    with repo._transaction() as change:
        ids = [f"row {i}" for i in range(1500)]
        change.append(layers, labels, ids, [i.encode() for i in ids])
        change.metadata["note"] = {"kept": True}
    return repo


@pytest.mark.parametrize("block_rows", [400, 2**16])
@pytest.mark.slow
def test_it_keeps_real_rows_with_all_that_belongs_to_them(repo, tmp_path, monkeypatch, block_rows):
    monkeypatch.setattr(condensation, "BLOCK_ROWS", block_rows)
    small = repo.condense(tmp_path / "small", fraction=0.1)
    small.verify()
    positions = repo._positions(small.ids)
    assert len(small) == 150 and (np.diff(positions) > 0).all()
    assert np.array_equal(small.labels, repo.labels[positions]) and set(small.labels) == {
        0,
        1,
        2,
        3,
    }
    assert np.array_equal(small._vectors("b", range(150)), repo._vectors("b", positions))
    assert small._previews(small.ids) == [i.encode() for i in small.ids]
    for name in ("metric", "layers", "class_names"):
        assert getattr(small, name) == getattr(repo, name)
    assert small._metadata == repo._metadata
    assert small._origin != repo._origin
    assert np.array_equal(repo.condense(tmp_path / "again", 0.1).ids, small.ids)


def test_its_neighbours_are_right_more_often_than_a_random_samples(repo, tmp_path):
    queries, labels = sample(500, 1)
    drawn = lk.Repository.create(tmp_path / "drawn", "euclidean")
    drawn.add({x: repo._vectors(x, range(150)) for x in "ab"}, repo.labels[:150])
    condensed, random = (
        (small.search(queries, 5).labels[:, 0] == labels[:, None]).mean()
        for small in (repo.condense(tmp_path / "small"), drawn)
    )
    assert condensed > random + 0.1


@pytest.mark.parametrize(("rows", "fraction", "kept"), [(1, 0.1, 1), (9, 0.99, 9), (900, 0.002, 2)])
def test_any_size_works_with_one_layer_and_many_classes(tmp_path, rows, fraction, kept):
    repo = lk.Repository.create(tmp_path / "whole")
    repo.add({"dead": np.zeros((rows, 2))}, np.arange(rows) * 1000)
    assert len(repo.condense(tmp_path / "small", fraction)) == kept


def test_the_ids_of_dropped_rows_are_not_given_out_again(tmp_path):
    repo = lk.Repository.create(tmp_path / "whole")
    repo.add(*sample(200, 0))
    small = repo.condense(tmp_path / "small", 0.02)
    small.add(*sample(1, 1))
    assert small.ids[-1] == 200


@pytest.mark.parametrize("fraction", [0, 1, 10, "0.1", float("nan")])
def test_a_bad_fraction_is_refused(repo, tmp_path, fraction):
    with pytest.raises(ValueError, match="fraction must be between 0 and 1"):
        repo.condense(tmp_path / "small", fraction)


def test_a_failure_leaves_no_folder_and_a_used_folder_is_left_alone(repo, tmp_path):
    with pytest.raises(lk.Error, match="already holds a repository"):
        repo.condense(repo.path)
    with pytest.raises(lk.Error, match="no rows"):
        lk.Repository.create(tmp_path / "empty").condense(tmp_path / "small")
    with next(repo.path.glob("shards/*.layer0.npy")).open("r+b") as file:
        file.seek(1000)
        file.write(b"1234")
    with pytest.raises(lk.Error, match="damaged"):
        repo.condense(tmp_path / "small")
    assert not (tmp_path / "small").exists()


def test_new_rows_never_get_the_id_of_a_row_that_was_left_out(tmp_path):
    whole = lk.Repository.create(tmp_path / "whole")
    whole.add(*sample(200, 0))
    whole.remove([199])
    small = whole.condense(tmp_path / "small")
    small.add(*sample(1, 1))
    assert small.ids[-1] == 200
