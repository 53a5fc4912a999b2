import shutil

import numpy as np
import pytest

from benchmarks.loop.world import Inputs, World
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.queue import Queue


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A run with a budget of 5% and no journal. Tests change copies of it."""
    path = tmp_path_factory.mktemp("world") / "run"
    World.built(path, np.random.default_rng(0), Guarantees(0.05), size=800)
    return path


@pytest.fixture
def run(fitted, tmp_path):
    return World(shutil.copytree(fitted, tmp_path / "run"))


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture
def day(random):
    """Records new inputs, answers the queue, and returns the true label of each record."""

    def live(run, count, spot_check, drift=None, answer=True):
        inputs = Inputs.drawn(random, count, drift)
        _, numbers = run.record(inputs, spot_check, random=random)
        truth = dict(zip(numbers.tolist(), inputs.labels.tolist(), strict=True))
        if answer:
            queued = run.queue().index
            Queue(run.journal).review({x: truth[x] for x in queued if x in truth})
        return truth

    return live
