import numpy as np
import pytest
from sklearn.datasets import load_digits

from benchmarks.shared import datasets


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps tests away from the models and data that real runs have cached."""
    monkeypatch.setattr(datasets, "CACHE", tmp_path_factory.mktemp("cache"))


@pytest.fixture
def small_digits(monkeypatch):
    """scikit-learn's digits at 12×12, which `datasets.load` gives in place of any data set."""
    digits = load_digits()
    pixels = np.pad(15 * digits.images.astype(np.uint8), [(0, 0), (2, 2), (2, 2)])[:, None]
    parts = pixels[:1200], digits.target[:1200], pixels[1200:], digits.target[1200:]
    data = datasets.Data("mnist", *parts, tuple("0123456789"))
    monkeypatch.setattr(datasets, "load", lambda name, folder: data)
    return data
