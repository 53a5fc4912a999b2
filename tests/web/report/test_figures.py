import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch import nn

import layerknn as lk
from layerknn import plot_neighbors, plot_trace


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def test_the_trace_plots_shares_changes_and_uncertainty(monitor, test_data):
    result = monitor.assess(test_data)
    one = result[result.decision_change.any(axis=1).argmax()]
    above, below = plot_trace(one).axes
    heights = np.array([bars.datavalues for bars in above.containers])
    np.testing.assert_allclose(heights[0], (one.table.labels[0] == one.prediction).mean(axis=1))
    np.testing.assert_allclose(heights.sum(axis=0), 1)
    assert (
        above.lines[0].get_xdata().tolist() == np.flatnonzero(one.decision_change[0]).tolist() != []
    )
    np.testing.assert_array_equal(below.lines[0].get_ydata(), one.layer_uncertainty[0])


def test_the_grid_shows_the_input_and_its_nearest_images(tmp_path):
    torch.manual_seed(0)
    pixels, labels = torch.randint(256, (61, 3, 8, 8)), torch.arange(61) % 2
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 2))
    train, heldout, test = zip((pixels / 255).split(30), labels.split(30), strict=True)
    monitor = lk.Monitor.build(model, train, tmp_path, class_names=[r"$\no$", r"$\math$"])
    one = monitor.fit(heldout).assess(test)
    figure = plot_neighbors(one, k=2)
    drawn = [axes.images[0].get_array() for axes in figure.axes]
    wanted = pixels[[60, *one.table.ids[0, :, :2].ravel()]].permute(0, 2, 3, 1)
    np.testing.assert_array_equal(drawn, wanted)
    for each in figure, plot_trace(one):
        each.savefig(io.BytesIO(), format="pdf")


def test_figures_work_from_plain_arrays_and_want_one_row(monitor, model, test_data):
    activations = lk.capture(model, test_data["inputs"][:2])
    result = monitor.detector.assess(
        monitor.repository.search(activations, evidence=True), activations.outputs
    )
    assert result.table.ids[1, 0, 0] in plot_neighbors(result[1], k=1).axes[1].get_xlabel()
    with pytest.raises(lk.Error, match=r"result\[0\]"):
        plot_trace(result)
