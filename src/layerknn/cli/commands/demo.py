"""`layerknn demo`: the whole job on scikit-learn's digits."""

import tempfile
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerknn.errors import require

if TYPE_CHECKING:
    from layerknn.detect import Assessment
    from layerknn.monitor import Monitor

TRAINING, HELD_OUT = 800, 500
EPOCHS = 20
SHOWN, NEIGHBOURS = 8, 5


@click.command()
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep the run and its report here.",
)
def demo(out: Path | None) -> None:
    """Train a small CNN on handwritten digits, find its likely errors, and write a report."""
    with tempfile.TemporaryDirectory() as temporary:
        monitor, test_data = _run(out or Path(temporary))
        # The report has to outlast this command, so that it can be opened.
        folder = out or Path(tempfile.mkdtemp(prefix="layerknn-demo-"))
        report = monitor.report(test_data, folder / "report.html")
    click.echo(f"\nTo see the training digits behind each prediction, open this report:\n{report}")


def _run(folder: Path) -> tuple["Monitor", Any]:
    torch = require("torch", "torch")
    from sklearn.datasets import load_digits
    from sklearn.metrics import roc_auc_score

    from layerknn.monitor import Monitor

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.manual_seed(0))
    sizes = [TRAINING, HELD_OUT, len(order) - TRAINING - HELD_OUT]
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order, None].split(sizes)
    labels = torch.tensor(digits.target)[order].split(sizes)
    train_data, heldout_data, test_data = zip(images, labels, strict=True)

    click.echo(f"Training a small CNN on {TRAINING} digits of 8×8 pixels", err=True)
    model = _train(torch, *train_data)
    click.echo("Storing its activations for them, layer by layer", err=True)
    monitor = Monitor.build(model, train_data, folder)
    click.echo(f"Fitting the detector on {HELD_OUT} other digits", err=True)
    result = monitor.fit(heldout_data).assess(test_data)

    truth = test_data[1].numpy()
    wrong = result.prediction != truth
    click.echo(f"\nThe model gets {wrong.sum()} of {len(wrong)} new held-out digits wrong.")
    click.echo("AUROC for telling those from the right ones (1 is perfect):")
    click.echo(f"  softmax   {roc_auc_score(wrong, -result.confidence):.3f}")
    click.echo(f"  layerknn  {roc_auc_score(wrong, result.error_probability):.3f}")
    click.echo(
        f"\nThe most doubtful predictions, with the labels of the {NEIGHBOURS} nearest training "
        "digits by layer:"
    )
    click.echo(_doubtful(result, truth))
    return monitor, test_data


def _train(torch: Any, images: Any, labels: Any) -> Any:
    nn = torch.nn
    model = nn.Sequential(
        OrderedDict(
            conv1=nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            fc=nn.Sequential(nn.Linear(128, 64), nn.ReLU()),
            output=nn.Linear(64, 10),
        )
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model


def _doubtful(result: "Assessment", truth: Any) -> str:
    import pandas as pd

    rows = (-result.error_probability).argsort()[:SHOWN]
    worst = result[rows]
    columns = {
        "true": truth[rows],
        "predicted": worst.prediction,
        "softmax": worst.confidence,
        "P(error)": worst.error_probability,
    }
    for index, layer in enumerate(worst.table.layers):
        nearest = worst.table.labels[:, index, :NEIGHBOURS]
        columns[layer] = ["".join(map(str, labels)) for labels in nearest]
    return pd.DataFrame(columns).to_string(index=False, float_format="{:.2f}".format, col_space=6)
