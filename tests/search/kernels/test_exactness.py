import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.neighbors import NearestNeighbors

import layerknn as lk
from layerknn.search import engine
from layerknn.search.kernels import cascade, cpu, direct, gpu, metrics, product
from layerknn.search.kernels.points import Points
from layerknn.store import snapshot, transaction

KINDS = {
    "signed": lambda rng, shape: rng.normal(size=shape),
    "sparse": lambda rng, shape: np.maximum(rng.normal(size=shape) - 1, 0),
    "ties": lambda rng, shape: rng.integers(0, 2, shape),
    "offset": lambda rng, shape: 1000 + 0.1 * rng.normal(size=shape),
    "huge dimension": lambda rng, shape: rng.normal(size=shape) * np.r_[1e6, np.ones(shape[1] - 1)],
    "uneven dimensions": lambda rng, shape: rng.normal(size=shape) * np.geomspace(1, 50, shape[1]),
    "uneven rows": lambda rng, shape: (
        rng.normal(size=shape) * 10 ** rng.normal(0, 4, (shape[0], 1))
    ),
    "spiked": lambda rng, shape: rng.normal(size=shape) + 1e4 * (rng.random(shape) < 0.01),
    "nearly equal": lambda rng, shape: (
        np.cos(np.arange(shape[1])) * (1 + 2.0**-23 * rng.integers(-2, 3, shape))
    ),
    "parallel": lambda rng, shape: np.cos(np.arange(shape[1])) * rng.normal(size=(shape[0], 1)),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "denormal": lambda rng, shape: 1e-42 * rng.normal(size=shape),
    "enormous": lambda rng, shape: 1e29 * rng.normal(size=shape),
    "constant": lambda rng, shape: np.full(shape, 3.0),
    "dead": lambda rng, shape: np.zeros(shape),
}


@pytest.fixture(params=["kernels", "numpy", "torch"])
def device(request, kernels):
    """Each way to search exactly, as the argument `device`."""
    kernels(request.param != "numpy")
    return torch.device("cpu") if request.param == "torch" else None


@given(
    kinds=st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=2),
    sizes=st.lists(st.integers(1, 400), min_size=1, max_size=2),
    width=st.sampled_from([1, 2, 7, 8, 9, 64, 130, 1100]),
    count=st.integers(1, 11),
    k=st.integers(1, 30),
    seed=st.integers(0, 2**16),
)
def test_equals_brute_force(
    stored, assert_exact, metric, device, kinds, sizes, width, count, k, seed
):
    rng = np.random.default_rng(seed)
    parts = [KINDS[kinds[0]](rng, (size, width)) for size in sizes]
    rows = np.concatenate(parts)
    queries = np.concatenate([KINDS[kinds[-1]](rng, (count, width)), rows[:1]])
    assert_exact(stored(*parts, metric=metric), rows, queries, min(k, len(rows)), device=device)


@given(arrays(np.float32, (40, 3), elements=st.floats(-(2.0**99), 2.0**99, width=32)))
def test_equals_brute_force_on_any_floats(stored, assert_exact, metric, kernels, vectors):
    repo = stored(vectors[5:], metric=metric)
    for wanted in (True, False):
        kernels(wanted)
        assert_exact(repo, vectors[5:], vectors[:5], 3)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_data_is_exact_at_any_batch_size(stored, assert_exact, kernels, metric, kind):
    vectors = KINDS[kind](np.random.default_rng(1), (1509, 20))
    rows, queries = vectors[9:], np.vstack([vectors[:9], np.zeros((1, 20)), np.full((1, 20), -1e7)])
    repo = stored(rows, metric=metric)
    table = assert_exact(repo, rows, queries, 5)
    for index, query in enumerate(queries):
        kernels(index % 2)
        alone = repo.search({"x": query[None]}, 5)
        assert np.array_equal(alone.ids, table[index].ids)
        assert np.array_equal(alone.distances, table[index].distances)


@pytest.mark.parametrize("k", [3, 50])
def test_neighbours_that_crowd_into_few_tiles_are_all_found(
    stored, assert_exact, smooth, metric, k
):
    # Data that is sorted by class, with copies side by side, has many neighbours in one tile.
    rows = smooth[0][np.argsort(smooth[0][:, 1])][::3].repeat(3, axis=0)
    rows = rows + np.float32(1e-3) * (np.arange(len(rows)) % 3 == 0)[:, None]
    assert_exact(stored(rows, metric=metric), rows, np.vstack([smooth[1][:6], rows[[7, -1]]]), k)


def test_a_metric_without_an_index_measures_every_row(stored, assert_exact, smooth, monkeypatch):
    monkeypatch.delitem(cpu.INDEXES, "manhattan")
    rows = smooth[0][:1001]
    assert_exact(stored(rows, metric="manhattan"), rows, smooth[1][:6], 20)


def test_definitions_agree_with_scikit_learn(metric):
    rows = np.random.default_rng(0).normal(size=(60, 9)).astype(np.float32)
    rows[7] = 0
    peer = NearestNeighbors(n_neighbors=60, metric=metric, algorithm="brute").fit(np.float64(rows))
    expected, _ = peer.kneighbors(np.float64(rows[:10]))
    np.testing.assert_allclose(
        metrics.brute_force(metric, rows[:10], rows, 60)[1], expected, atol=1e-6
    )


@pytest.mark.parametrize("metric", ["braycurtis", "manhattan"])
@pytest.mark.parametrize("levels", [None, 3])
def test_learnt_groups_stay_exact(stored, assert_exact, smooth, metric, levels, monkeypatch):
    if levels:
        monkeypatch.setattr(cascade, "_cost", lambda levels, width: -len(levels))
    rows, queries = smooth
    repo = stored(rows, metric=metric)
    assert_exact(repo, rows, np.vstack([queries, 50 * queries[:2], -queries[:2], rows[:2]]), 20)
    (index,) = repo._engine().loaded.values()
    assert len(index.levels) == levels or not levels
    assert index.levels[0].group.min() < 0
    assert index.levels[0].width(8) <= rows.shape[1] / 3


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("narrow", [False, True], ids=["projected", "bytes"])
@pytest.mark.parametrize("kind", KINDS)
def test_shortened_codes_stay_exact(stored, assert_exact, metric, narrow, kind, monkeypatch):
    def always(sample, rows, choose=product.choose):
        assert np.isfinite(choose(sample, rows)[0]).all()
        basis = product._components(sample.directions, 16)[: 0 if narrow else None]
        return product._shortening(basis), narrow

    monkeypatch.setattr(product, "SAMPLE_ROWS", 200)
    monkeypatch.setattr(product, "choose", always)
    rng = np.random.default_rng(4)
    # In rows of few distinct values, the projection's bound is as tight as it can be.
    vectors = KINDS[kind](rng, (620, 70))
    vectors[:400] = KINDS[kind](rng, (400, 7)).repeat(10, axis=1)
    rows, queries = vectors[10:-10], np.vstack([vectors[:12], vectors[-10:], 0 * vectors[:1]])
    assert_exact(stored(rows, metric=metric), rows, queries, 5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_few_components_are_chosen_where_they_suffice(stored, assert_exact, smooth, metric):
    rows, queries = smooth
    repo = stored(rows, metric=metric)
    assert_exact(repo, rows, np.vstack([queries[:9], 50 * queries[:2], -queries[:2], rows[:2]]), 20)
    (index,) = repo._engine().loaded.values()
    assert 0 < len(index.basis) <= rows.shape[1] / 2


@pytest.mark.parametrize(("spike", "narrow"), [(0, True), (30, False)])
def test_bytes_are_scanned_in_a_wide_layer_unless_spikes_make_them_coarse(spike, narrow):
    rng = np.random.default_rng(0)
    vectors = rng.uniform(-1, 1, (2048, 1024)) + spike * np.eye(2048, 1024)[np.arange(2048) % 1024]
    points = Points.of(np.float32(vectors), np.zeros(1024), 1.0, cosine=False)
    assert product.choose(points, 60_000)[1] == narrow


def test_later_slabs_take_over_the_groups(stored, assert_exact, smooth, monkeypatch):
    for module in (snapshot, transaction):
        monkeypatch.setattr(module, "SHARD_ROWS", 4500)
    rows = np.vstack([smooth[0], 3 - 2 * smooth[0][:3000]])
    repo = stored(rows)
    assert_exact(repo, rows, np.vstack([smooth[1][:4], 3 - 2 * smooth[1][:4]]), 20)
    first, second = (x.levels[0] for x in repo._engine().loaded.values())
    assert np.array_equal(first.group, second.group) and first.step != second.step


def test_threads_shards_and_memory_do_not_change_the_table(stored, metric, device, monkeypatch):
    rng = np.random.default_rng(2)
    rows, queries = rng.integers(0, 3, (2, 900, 12))
    expected = stored(rows, metric=metric).search({"x": queries[:70]}, 9, threads=1)
    monkeypatch.setattr(cpu, "WORKING_BYTES", 50_000)
    monkeypatch.setattr(direct, "_PAIRS", 3_000)
    monkeypatch.setattr(direct, "_VALUES", 500)
    monkeypatch.setattr(gpu, "TILE_VALUES", 3_000)
    repo = stored(rows[:600], rows[600:850], rows[850:890], rows[890:], metric=metric)
    assert len(repo._snapshot.shards) == 4
    assert len(repo._snapshot.spans) > 1
    table = repo.search({"x": queries[:70]}, 9, threads=2, device=device)
    assert np.array_equal(table.ids, expected.ids)
    assert np.array_equal(table.distances, expected.distances)


def test_layers_on_threads_of_their_own_give_the_same_table(tmp_path, kernels, monkeypatch):
    rng, repo = np.random.default_rng(0), lk.Repository.create(tmp_path)
    layers = {
        name: rng.normal(size=(300, width)) for name, width in zip("abc", (40, 3, 9), strict=True)
    }
    repo.add(layers, np.zeros(300))
    expected = repo.search(layers, 4)
    kernels(False)
    monkeypatch.setattr(engine, "_THREADED_SECONDS", 0)
    table = repo.search(layers, 4)
    assert np.array_equal(table.ids, expected.ids)
    assert np.array_equal(table.distances, expected.distances)


def test_more_rows_than_one_shard_holds(stored, assert_exact):
    rows = np.random.default_rng(3).random((70_000, 4))
    repo = stored(rows)
    assert len(repo._snapshot.spans) == 2
    assert_exact(repo, rows, rows[[0, 65_535, 65_536, 69_999]], 20)


def test_zero_vectors_have_defined_distances(stored, metric):
    table = stored(np.array([[0, 0], [3, 4]]), metric=metric).search({"x": np.zeros((1, 2))}, 2)
    expected = {"braycurtis": [0, 1], "manhattan": [0, 7], "euclidean": [0, 5], "cosine": [1, 1]}
    assert table.distances[0, 0].tolist() == expected[metric]
    assert table.ids[0, 0].tolist() == [0, 1]


def test_row_order_decides_among_identical_rows(stored, metric, device):
    rows = np.tile([1.0, 2.0, 0.3], (300, 1))
    rows[::2] = [5, 0, 1]
    repo = stored(rows, metric=metric)
    assert repo.search({"x": rows[1:2]}, 4, device=device).ids.ravel().tolist() == [1, 3, 5, 7]


def test_leave_one_out_drops_the_row_itself(stored):
    table = stored(np.ones((9, 2)))._leave_one_out(3, [0, 2, 8], {})
    assert table.ids[:, 0].tolist() == [[1, 2, 3], [0, 1, 3], [0, 1, 2]]


@pytest.mark.parametrize("device", ["cuda:99", "teapot", "meta", 1.5])
def test_a_device_that_does_not_work_is_refused(stored, device):
    with pytest.raises(lk.Error, match="Cannot search on device"):
        stored(np.ones((3, 2))).search({"x": np.ones((1, 2))}, 1, device=device)


def test_a_device_is_never_asked_for_more_distances_than_rocm_gets_right(stored, monkeypatch):
    sizes = []

    def cdist(queries, rows, p):
        sizes.append(len(queries) * len(rows))
        raise InterruptedError

    monkeypatch.setattr(torch, "cdist", cdist)
    with pytest.raises(InterruptedError):
        stored(np.ones((4096, 1))).search({"x": np.ones((9000, 1))}, device=torch.device("cpu"))
    assert 2**23 < sizes[0] < 2**24
