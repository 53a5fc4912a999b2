import gc
import os
import shutil
import sys
from contextlib import contextmanager, nullcontext
from importlib.abc import MetaPathFinder
from pathlib import Path
from random import Random, SystemRandom

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

HEAVY = {
    *("torch", "torchvision", "transformers", "timm", "peft", "sentence_transformers", "keras"),
    *("jax", "onnx", "onnxruntime", "xgboost", "lightgbm", "distributed", "playwright"),
    *("cleanlab", "faiss", "mapie", "pooch", "pytorch_ood", "psycopg"),
}
MEMORY = Path("/dev/shm")

os.environ.setdefault("KERAS_BACKEND", "torch")
# A forked child must not collect an earlier test's garbage. Freeing a native session there waits
# for ever on threads that only the parent has.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@contextmanager
def seeded():
    """Spot checks, the queue's order and second answers are drawn without a seed.

    In this block they differ, but not from run to run.
    """
    make, seeds, turns = np.random.default_rng, np.random.SeedSequence(0), Random(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SystemRandom, "random", lambda _: turns.random())
        patch.setattr(
            np.random,
            "default_rng",
            lambda seed=None: make(seeds.spawn(1)[0] if seed is None else seed),
        )
        yield


@pytest.fixture(autouse=True)
def seeded_draws():
    with seeded():
        yield


class SeededFixtures:
    """Fixtures that tests share are made before `seeded_draws`, by whichever test comes first."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        with nullcontext() if fixturedef.scope == "function" else seeded():
            return (yield)


@pytest.fixture(autouse=True)
def unsynced_files(monkeypatch):
    """Only a power cut shows whether a file was synced, so a test does not wait for the disk."""
    monkeypatch.setattr(os, "fsync", os.fstat)


class WithoutFrameworks(MetaPathFinder):
    """Skips whatever test or test file reaches for a framework, the browser or PostgreSQL."""

    def find_spec(self, name, path=None, target=None):
        if name in HEAVY:
            pytest.skip(f"needs {name}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip tests that need a framework")
    parser.addoption("--postgres", action="store_true", help="keep all journals in PostgreSQL")


def pytest_configure(config):
    config.pluginmanager.register(SeededFixtures())
    config.addinivalue_line("markers", "both_databases: also runs with its journal in PostgreSQL")
    config.addinivalue_line("markers", "sqlite: is an exception to that")
    if config.getoption("--fast"):
        sys.meta_path.insert(0, WithoutFrameworks())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the imports' objects from the garbage collector, which takes a second for each pass."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Puts files with slow tests first, so that no worker is left alone with one at the end."""
    slow = {x.path for x in items if x.get_closest_marker("slow") or "browser" in x.fixturenames}
    items.sort(key=lambda x: x.path not in slow)


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if marked("sqlite") or "postgres" in metafunc.fixturenames:
        return
    if metafunc.config.getoption("--postgres"):
        metafunc.parametrize("database_kind", ["postgres"], indirect=True)
    elif marked("both_databases") and not metafunc.config.getoption("--fast"):
        metafunc.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    """A PostgreSQL server that tests share. One that kills its server starts its own."""
    from benchmarks.postgres import PostgresServer

    # Each journal is over a hundred files, and a disk takes long to make and delete so many.
    roomy = MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > 2**30
    # Nothing may count on the server's own default for a durable commit.
    settings = {"fsync": "off", "synchronous_commit": "off", "autovacuum": "off"}
    with PostgresServer(MEMORY if roomy else None, **settings) as server:
        yield server


@pytest.fixture(autouse=True)
def database_kind(request):
    """On "postgres", each run's own journal is there, and begins as a copy of any in its folder."""
    if (kind := getattr(request, "param", "sqlite")) == "sqlite":
        yield kind
        return
    from layerknn.journal.journal import FILE, Journal, copy_whole
    from layerknn.learning.pool.inputs import PoolInputs

    server, of, urls, opened = request.getfixturevalue("postgres"), Journal.of, {}, []

    def in_postgres(repository, path=None):
        if path is None and not (path := urls.get(repository.path)):
            own = of(repository)
            if not own.exists() and PoolInputs.of(repository.path):
                return own  # A pool always begins in its folder.
            path = urls[repository.path] = server.journal()
            if own.exists():
                copy_whole(own, of(repository, path), retire=False)
                own.database.close()
                for file in repository.path.glob(f"{FILE}*"):
                    file.unlink()
        opened.append(of(repository, path))
        return opened[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "of", in_postgres)
        yield kind
    for journal in opened:
        journal.database.close()


@pytest.fixture
def one_data_set(monkeypatch):
    """Lets a test of how files and models are read use its training data for every step."""
    from layerknn.detector import repeats

    monkeypatch.setattr(repeats, "copies", lambda table: repeats.twins(table) & False)
    monkeypatch.setattr(repeats.Sketch, "recognised", lambda *_: 0)
