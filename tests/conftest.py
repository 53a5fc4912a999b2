import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("KERAS_BACKEND", "torch")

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
