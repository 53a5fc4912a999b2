import numpy as np
import pytest

import layerknn as lk


def simulated(count, seed=0, classes=4, layers=3, k=10, signal=2.0, margin=2.5, priors=None):
    """A table, logits and labels. The logits are calibrated, and every layer sees the label
    through noise of its own, the more clearly the larger `signal` is."""
    random = np.random.default_rng(seed)
    labels = random.choice(classes, count, p=priors)
    truth = np.eye(classes)[labels]
    logits = margin * (margin * truth + random.normal(size=truth.shape))
    views = np.exp(signal * truth[:, None] + random.normal(size=(count, layers, classes)))
    bounds = (views / views.sum(axis=2, keepdims=True)).cumsum(axis=2)[:, :, None, :-1]
    neighbours = (random.random((count, layers, k, 1)) > bounds).sum(axis=3)
    distances = np.sort(random.uniform(0.2, 0.6, neighbours.shape), axis=2).astype(np.float32)
    ids = random.integers(10_000, size=neighbours.shape)
    names = tuple(f"layer{number}" for number in range(layers))
    return lk.NeighborTable(names, ids, neighbours, distances), logits, labels


@pytest.fixture(scope="session")
def simulate():
    return simulated


@pytest.fixture(scope="session")
def fitted():
    return lk.Detector.fit(*simulated(1_000, seed=1))


@pytest.fixture(scope="session")
def calibrated(fitted):
    return fitted.calibrate(*simulated(1_000, seed=2), max_risk=0.02, coverage=0.95)
