from pathlib import Path

import numpy as np
import pytest

import layerknn as lk
from layerknn.search import lookup
from layerknn.search.cluster import _plan, connected
from layerknn.store import snapshot, transaction


def activations(count, seed):
    """Clusters in one layer, and many ties in the other."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(40, 16))
    blobs = centres[rng.integers(40, size=count)] + 0.5 * rng.normal(size=(count, 16))
    return {"blobs": blobs, "ties": rng.integers(3, size=(count, 2))}


QUERIES = activations(50, 2)


def stored(path, count=9001, metric="braycurtis"):
    repo = lk.Repository.create(path, metric)
    repo.add(activations(count, 1), np.arange(count) % 3)
    return repo


def assert_same(a, b):
    assert np.array_equal(a.ids, b.ids) and np.array_equal(a.distances, b.distances)
    assert np.array_equal(a.labels, b.labels) and a._origin == b._origin


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("metric", ["braycurtis", "cosine"])
@pytest.mark.slow
def test_the_table_equals_the_local_one(client, tmp_path, monkeypatch, metric, approximate):
    monkeypatch.setattr("layerknn.search.cluster.BLOCK_BYTES", 100_000 if approximate else 10_000)
    monkeypatch.setattr(lookup, "SAMPLE_ROWS", 64)
    remote, local = (stored(tmp_path / name, metric=metric) for name in "ab")
    for repo in (remote, local):
        repo.add(QUERIES, np.zeros(50))
    table = remote.search(QUERIES, approximate=approximate, client=client)
    assert_same(table, local.search(QUERIES, approximate=approximate))
    assert len(remote.search({x: a[:0] for x, a in QUERIES.items()}, client=client)) == 0


def test_every_worker_takes_a_part_of_one_shard_and_keeps_it_warm(client, tmp_path):
    def engine():
        from layerknn.search.cluster import _warm

        return id(_warm[tmp_path][1])

    repo = stored(tmp_path)
    repo.search(QUERIES, client=client)
    engines = client.run(engine)
    repo.search(QUERIES, client=client)
    assert len(engines) == 2 and client.run(engine) == engines


@pytest.mark.parametrize("slots", [1, 2, 7, 300])
@pytest.mark.parametrize("share", [0.1, 1.0])
def test_a_plan_pairs_each_row_with_each_query_once(tmp_path, monkeypatch, slots, share):
    for module in (snapshot, transaction):
        monkeypatch.setattr(module, "SHARD_ROWS", 700)
    state, seen = stored(tmp_path, 2000)._snapshot, np.zeros((2000, 9), int)
    plan = list(_plan(state, [share], 9, list(range(slots))))
    for _, scope, queries in plan:
        run = state.spans[scope.slabs[0]].shards
        seen[state.starts[run.start] : state.starts[run.stop]][
            scope.rows or slice(None), queries
        ] += 1
    assert len(state.spans) == 3 and (seen == 1).all()
    assert slots == 300 or len({slot for slot, *_ in plan}) == slots


def test_a_worker_that_cannot_see_the_folder_says_so(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lk.Error, match=r"worker tcp://127.0.0.1:\d+ .* cannot see the folder"):
        stored(Path("/proc/self/cwd/private")).search(QUERIES, client=client)


def test_workers_search_the_callers_state_or_say_that_it_changed(client, tmp_path):
    repo = stored(tmp_path)
    expected, writer = repo.search(QUERIES), lk.Repository.open(tmp_path)
    writer.add(QUERIES, np.zeros(50))
    assert_same(repo.search(QUERIES, client=client), expected)
    writer.remove(expected.ids[0, 0])
    assert_same(writer.search(QUERIES, client=client), writer.search(QUERIES))
    with pytest.raises(lk.Error, match="has changed since it was opened"):
        repo.search(QUERIES, client=client)


def test_an_address_gives_a_client_or_a_clear_error(cluster, client, tmp_path):
    repo = stored(tmp_path)
    with connected(cluster.scheduler_address) as own:
        assert_same(repo.search(QUERIES, client=own), repo.search(QUERIES))
    with pytest.raises(lk.Error, match="client is closed"):
        repo.search(QUERIES, client=own)
    with pytest.raises(lk.Error, match="Cannot reach"), connected("nonsense://127.0.0.1:1"):
        pass


def test_a_worker_killed_during_the_search_changes_nothing(client, killing, tmp_path):
    repo = stored(tmp_path)
    with killing("layerknn.search.indexed", "Indexed", "_step"):
        table = repo.search(QUERIES, client=client)
    assert_same(table, repo.search(QUERIES))
