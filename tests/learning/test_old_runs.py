import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import layerknn as lk

V1 = Path(__file__).parents[1] / "data" / "run-v1"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::layerknn.core.errors.Notice")
@pytest.mark.parametrize("fit_again", [False, True])
def test_a_run_of_version_1_takes_up_the_loop(tmp_path, fit_again):
    model, known = runpy.run_path(V1 / "v1_model.py")["make"](), np.load(V1 / "inputs.npz")["x"]
    random = np.random.default_rng(0)

    def images(count):
        found = known[random.integers(len(known), size=count)]
        return torch.tensor(found + random.normal(0, 0.05, found.shape), dtype=torch.float32)

    def truth(inputs):
        """The model is right but for every twentieth input."""
        return (model(inputs).argmax(dim=1).numpy() + (np.arange(len(inputs)) % 20 == 0)) % 3

    monitor = lk.Monitor.open(shutil.copytree(V1 / "run", tmp_path / "run"), model)
    if fit_again:
        monitor.fit((held := images(600), truth(held)), k=5, max_risk=0.2)
        assert monitor.status(3 * images(100)).drift_layers
    rows, inputs = len(monitor.repository), images(600)
    inputs[::10] = 5 * torch.rand(60, *known.shape[1:], generator=torch.Generator().manual_seed(0))
    labels = np.where(np.arange(600) % 10 == 0, lk.UNKNOWN, truth(inputs))
    monitor.assess(inputs, record=True, spot_check=0.6)
    queue = monitor.queue()
    assert monitor.review(queue.index, labels[queue["id"]]).status().error_rate.labelled
    monitor = lk.Monitor.open(monitor.learn().repository.path, model)
    monitor.repository.verify()
    assert lk.UNKNOWN in monitor.repository.labels[rows:]
    result = monitor.assess(torch.cat([images(100), 5 * torch.rand(20, *known.shape[1:])]))
    assert result.error_probability[100:].min() > 0.5
    assert result.accepted[:100].mean() > 0.5
