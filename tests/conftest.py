import gc
import os
import sys
from importlib.abc import MetaPathFinder

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

HEAVY = {
    *("torch", "torchvision", "transformers", "timm", "peft", "sentence_transformers", "keras"),
    *("jax", "onnx", "onnxruntime", "xgboost", "lightgbm", "distributed", "playwright"),
    *("cleanlab", "faiss", "mapie", "pooch", "pytorch_ood"),
}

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


@pytest.fixture(autouse=True)
def seeded_spot_checks(monkeypatch):
    """Spot checks are drawn without a seed. In a test they differ, but not from run to run."""
    make, seeds = np.random.default_rng, np.random.SeedSequence(0)
    monkeypatch.setattr(
        np.random,
        "default_rng",
        lambda seed=None: make(seeds.spawn(1)[0] if seed is None else seed),
    )


class WithoutFrameworks(MetaPathFinder):
    """Skips whatever test or test file reaches for a framework or the browser."""

    def find_spec(self, name, path=None, target=None):
        if name in HEAVY:
            pytest.skip(f"needs {name}", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip tests that need a framework")


def pytest_configure(config):
    if config.getoption("--fast"):
        sys.meta_path.insert(0, WithoutFrameworks())


@pytest.fixture
def one_data_set(monkeypatch):
    """Lets a test of how files and models are read use its training data for every step."""
    from layerknn.detector import leaks

    monkeypatch.setattr(leaks, "copies", lambda table: leaks.twins(table) & False)
    monkeypatch.setattr(leaks.Sketch, "recognised", lambda *_: 0)
