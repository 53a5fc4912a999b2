import shutil

import numpy as np
import pytest

import layerknn as lk
from benchmarks.loop.world import NAMES, Inputs, model
from tests.journal.conftest import day, fitted, random, run  # noqa: F401


def built(path, classifier=model, train=None, **options):
    """A monitor without a detector, and data to fit one on."""
    generator = np.random.default_rng(0)
    train, held = train or Inputs.drawn(generator, 500), Inputs.drawn(generator, 700)
    data = train.points, train.labels
    return lk.Monitor.build(classifier, data, path, class_names=NAMES, **options), held


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """The folder of a monitor with a budget of 10% and no journal. Tests change copies of it."""
    monitor, held = built(tmp_path_factory.mktemp("monitor") / "run")
    return monitor.fit((held.points, held.labels), k=10, max_risk=0.1).repository.path


@pytest.fixture
def monitor(served, tmp_path):
    return lk.Monitor.open(shutil.copytree(served, tmp_path / "run"), model)


def answered(monitor, records, labels):
    """Answers those of these records that are in the queue."""
    queued = np.isin(records, monitor._state.journal.observed(records))
    return monitor.review(records[queued], labels[queued])


def work(monitor, inputs, spot_check=0.5, **more):
    """Records the inputs, answers their items, and returns the verdicts."""
    result = monitor.assess(inputs.points, record=True, spot_check=spot_check, **more)
    answered(monitor, result.records, inputs.labels)
    return result


def risk(monitor, inputs, **more):
    """The share of the accepted answers that is wrong, and the share that is accepted."""
    result = monitor.assess(inputs.points if isinstance(monitor, lk.Monitor) else inputs, **more)
    wrong = (result.answer != inputs.labels) & result.accepted
    return wrong.sum() / max(result.accepted.sum(), 1), result.accepted.mean()
