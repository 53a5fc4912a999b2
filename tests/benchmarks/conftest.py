import pytest

from benchmarks import datasets


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps tests away from the models and data that real runs have cached."""
    monkeypatch.setattr(datasets, "CACHE", tmp_path_factory.mktemp("cache"))
