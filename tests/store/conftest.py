import numpy as np
import pytest

import layerknn as lk
from layerknn.search import engine
from layerknn.store import derived


@pytest.fixture
def unsynced_files():
    """The store's own tests do sync their files."""


@pytest.fixture
def indexing(monkeypatch):
    """Even a tiny repository is searched through indexes, which are saved."""
    monkeypatch.setattr(engine, "TINY_VALUES", 0)
    monkeypatch.setattr(engine.Kernels, "wanted", lambda *_: True)
    monkeypatch.setattr(derived, "_SMALL_BYTES", 0)


@pytest.fixture
def rows():
    """`rows(n, seed)` gives the activations and labels of n rows."""

    def make(count, seed=0):
        rng = np.random.default_rng(seed)
        layers = {"conv": rng.random((count, 12)), "fc": rng.random((count, 3))}
        return layers, rng.integers(0, 4, count)

    return make


@pytest.fixture
def repo(tmp_path, rows):
    """30 rows in two shards."""
    repository = lk.Repository.create(tmp_path / "repo")
    repository.add(*rows(24))
    repository.add(*rows(6, seed=1))
    return repository


@pytest.fixture
def content():
    """Everything that a folder holds, read afresh and verified."""

    def read(path):
        repo = lk.Repository.open(path)
        repo.verify()
        vectors = {x: repo._vectors(x, np.arange(len(repo))).tolist() for x in repo.layers}
        return repo.ids.tolist(), repo.labels.tolist(), vectors

    return read


@pytest.fixture
def leftovers():
    """The files in a folder that its manifest does not list."""

    def find(path):
        listed = {file.name for file in lk.Repository.open(path)._snapshot.manifest.files}
        names = {p.name for p in path.rglob("*") if p.is_file()}
        return names - listed - {"manifest.json", "write.lock"}

    return find
