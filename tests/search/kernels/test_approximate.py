import shutil

import numpy as np
import pytest

import layerknn as lk
from layerknn.search import lookup
from layerknn.search.kernels import cells, metrics
from layerknn.store import derived


@pytest.fixture(params=cells.PROBED_METRICS)
def metric(request):
    return request.param


@pytest.fixture(scope="module")
def blobs():
    """Rows and queries from 40 overlapping clusters."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(40, 24))[rng.integers(40, size=6200)] + 1
    vectors = (vectors + 0.6 * rng.normal(size=vectors.shape)).astype(np.float32)
    return vectors[:6000], vectors[6000:]


def assert_same(a, b):
    assert np.array_equal(a.ids, b.ids) and np.array_equal(a.distances, b.distances)


def forbid_indexing(monkeypatch):
    monkeypatch.setattr(cells.Cells, "_recipe", lambda *_: pytest.fail("It indexed again."))


def test_it_finds_most_neighbours_in_a_few_cells(stored, blobs, metric, capsys):
    rows, queries = blobs
    repo = stored(rows, metric=metric)
    found, exact = (repo.search({"x": queries}, approximate=x) for x in (True, False))
    shared = np.mean([np.isin(a, b).mean() for a, b in zip(found.ids, exact.ids, strict=True)])
    assert 0.95 <= shared < 1
    assert repo.recall({"x": queries}) == {"x": pytest.approx(shared)}
    assert found._origin.approximate and not exact._origin.approximate
    assert capsys.readouterr().err.count("% of the cells") == 1


HARD = {
    "plain": lambda x: x,
    "offset": lambda x: 1000 + x / 10,
    "huge dimension": lambda x: x * np.float32([1e6] + [1] * 23),
    "huge": lambda x: x * np.float32(1e28),
    "tiny": lambda x: x * np.float32(1e-40),
    "ties and zero vectors": lambda x: np.maximum(np.rint(x / 6), 0),
    "dead": lambda x: 0 * x,
}


@pytest.mark.parametrize("kind", HARD)
def test_it_is_exact_within_the_cells_that_it_probes(stored, blobs, metric, kind):
    rows, queries = HARD[kind](blobs[0][:4200]), HARD[kind](blobs[1][:9])
    engine = stored(rows, metric=metric)._engine()
    keys = engine.indexed.search([queries], 5, engine.whole([0.2]), 1, 2**30)
    positions, distances = engine.unpack(keys)
    (index,) = engine.loaded.values()
    visitors, starts = index.visitors(index.encode(index.prepared(queries)), 0.2)
    chosen = np.array([np.isin(range(9), own) for own in np.split(visitors, starts[1:-1])])
    assert (chosen.sum(axis=0) == np.ceil(0.2 * len(chosen))).all()
    for query, own, found, reported in zip(queries, chosen.T, positions, distances, strict=True):
        probed = np.unique(index.arrays["rows"][own.repeat(np.diff(index.arrays["first"]))])
        probed = probed[probed >= 0]
        best, expected = metrics.brute_force(metric, query[None], rows[probed], 5)
        np.testing.assert_allclose(reported, expected, rtol=2e-7, atol=1e-14 * (metric == "cosine"))
        assert metric == "cosine" or np.array_equal(found, probed[best])


def test_the_table_is_the_same_for_any_batch_thread_count_and_memory(stored, blobs, metric):
    rows, queries = blobs
    repo = stored(rows, metric=metric)
    whole = repo.search({"x": queries}, approximate=True)
    assert_same(repo.search({"x": queries[7:8]}, approximate=True, threads=1), whole[7])
    assert_same(repo.search({"x": queries}, approximate=True, memory=2**24), whole)
    assert len(repo.search({"x": queries[:0]}, approximate=True)) == 0


def test_a_layer_without_clusters_is_searched_exactly(tmp_path, blobs):
    noise = np.random.default_rng(0).normal(size=(6200, 64))
    repo = lk.Repository.create(tmp_path)
    repo.add({"noise": noise[:6000], "blobs": blobs[0]}, np.zeros(6000))
    recall = repo.recall({"noise": noise[6000:], "blobs": blobs[1]})
    assert recall["noise"] == 1 > recall["blobs"] >= 0.95


def test_cells_with_too_few_rows_never_give_a_padding_id(stored, blobs, assert_exact):
    rows, queries = blobs
    repo = stored(rows)
    repo._engine().chosen_shares[lookup.depth(700)] = [0.001]
    assert_exact(repo, rows, queries[:3], 700, approximate=True)
    assert_exact(repo, rows, queries[:3], len(rows), approximate=True)


def test_a_small_repository_is_searched_exactly(stored, blobs, assert_exact):
    rows = blobs[0][:500]
    assert assert_exact(stored(rows), rows, blobs[1], 20, approximate=True)._origin.approximate


def test_the_index_is_saved_and_survives_appends(stored, blobs, monkeypatch):
    rows, queries = blobs
    repo = stored(rows)
    first = repo.search({"x": queries}, approximate=True)
    forbid_indexing(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(lookup, "choose_shares", None)
        assert_same(lk.Repository.open(repo.path).search({"x": queries}, approximate=True), first)
    repo.add({"x": queries}, np.zeros(len(queries)))
    table = lk.Repository.open(repo.path).search({"x": queries}, approximate=True)
    assert table.ids[:, 0, 0].tolist() == list(range(6000, 6200))


def test_a_damaged_index_is_made_again(stored, blobs):
    repo = stored(blobs[0])
    first = repo.search({"x": blobs[1]}, approximate=True)
    paths = list((repo.path / derived.FOLDER).glob(f"*{cells.NAME}*"))
    assert len(paths) == 2
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[:4096] + bytes(len(content) - 4128) + content[-32:])
    assert_same(lk.Repository.open(repo.path).search({"x": blobs[1]}, approximate=True), first)


def test_a_folder_that_cannot_hold_the_index_gives_the_same_table(stored, blobs):
    repo = stored(blobs[0])
    first = repo.search({"x": blobs[1]}, approximate=True)
    # Permissions do not stop root, but a file in the place of the folder does.
    shutil.rmtree(repo.path / derived.FOLDER)
    (repo.path / derived.FOLDER).touch()
    assert_same(lk.Repository.open(repo.path).search({"x": blobs[1]}, approximate=True), first)


def test_it_follows_removal_and_relabelling(stored, blobs):
    repo, queries = stored(blobs[0]), {"x": blobs[1]}
    gone = np.unique(repo.search(queries, approximate=True).ids[:, 0, 0])
    repo.remove(gone)
    repo.relabel(repo.ids, np.full(len(repo), 7))
    table = repo.search(queries, approximate=True)
    assert not np.isin(table.ids, gone).any() and (table.labels == 7).all()
    assert repo.recall(queries)["x"] >= 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"approximate": "no"}, "True or False"),
        ({"approximate": True, "device": "cuda"}, "A device searches exactly"),
        ({"memory": 8}, "in bytes"),
        ({"client": "tcp://127.0.0.1:1"}, "must be a dask.distributed.Client"),
    ],
)
def test_bad_options_are_refused(stored, blobs, options, message):
    with pytest.raises(ValueError, match=message):
        stored(blobs[0][:50]).search({"x": blobs[1]}, **options)
