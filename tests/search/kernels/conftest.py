import itertools

import numpy as np
import pytest

import layerknn as lk
from layerknn.search import engine
from layerknn.search.kernels import metrics


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Even the smallest search runs on the kernels, until `kernels(False)`."""

    def choose(wanted):
        monkeypatch.setattr(engine.Kernels, "wanted", lambda *_: wanted)

    choose(True)
    return choose


@pytest.fixture(params=metrics.METRICS)
def metric(request):
    return request.param


@pytest.fixture
def stored(tmp_path):
    """Makes a repository with one layer, "x", from one or more arrays of rows."""
    numbers = itertools.count()

    def make(*parts, metric="braycurtis"):
        repo = lk.Repository.create(tmp_path / str(next(numbers)), metric)
        for part in parts:
            repo.add({"x": part}, np.arange(len(part)) % 3)
        return repo

    return make


@pytest.fixture
def assert_exact():
    def check(repo, rows, queries, k, **options):
        table = repo.search({"x": queries}, k, **options)
        rows, queries = np.float32(rows), np.float32(queries)
        positions, distances = metrics.brute_force(repo.metric, queries, rows, k)
        assert table.ids[:, 0].tolist() == positions.tolist()
        assert np.array_equal(table.distances[:, 0], distances)
        return table

    return check


@pytest.fixture(scope="session")
def smooth():
    """Rows and queries like a feature map's: sparse, with neighbouring values alike or opposite."""
    rng = np.random.default_rng(0)
    vectors = np.repeat(rng.normal(size=(4540, 8)) @ rng.normal(size=(8, 64)), 4, axis=1)
    vectors = np.maximum(vectors + 0.2 * rng.normal(size=vectors.shape), 0).astype(np.float32)
    vectors[:, ::4] *= -1
    return vectors[:4500], vectors[4500:]
