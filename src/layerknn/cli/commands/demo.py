"""`layerknn demo`: the whole job on scikit-learn's digits."""

import shlex
import shutil
import sys
import tempfile
import time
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
MAX_RISK, SPOT_CHECK = 0.03, 0.3
USUAL_DAYS, DRIFTED_DAYS, CROSSES = 7, 3, 15


@click.command()
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep the run, its report and its journal here.",
)
def demo(out: Path | None) -> None:
    """Train a small CNN on handwritten digits, find its likely errors, and fill a queue."""
    # The run has to outlast this command, so that the report and the app can be opened.
    folder = out or Path(tempfile.mkdtemp(prefix="layerknn-demo-"), "digits")
    monitor, test_data = _run(folder)
    report = monitor.report(test_data, folder / "report.html")
    click.echo(f"\nTo see the training digits behind each prediction, open this report:\n{report}")

    _fill_journal(monitor, *test_data)
    status = monitor.status()
    click.echo(
        f"\nThe run's journal now has {USUAL_DAYS + DRIFTED_DAYS} made-up days of work. In the last "
        f"{DRIFTED_DAYS} the digits are smudged, and some are crosses.\n"
        f"Its status finds {'drift' if status.drift else 'no drift'}, and {len(monitor.queue())} "
        "items wait for review. To answer them and see the status, open the app:"
    )
    # After `make demo`, the command is in an environment that has not been activated.
    program = "layerknn" if shutil.which("layerknn") else sys.argv[0]
    click.echo(shlex.join([program, "review", str(folder)]))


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
    click.echo(f"Fitting the detector on {HELD_OUT} other digits, for {MAX_RISK:.0%} errors", err=True)
    result = monitor.fit(heldout_data, max_risk=MAX_RISK).assess(test_data)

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


def _fill_journal(monitor: "Monitor", images: Any, labels: Any) -> None:
    """Records a batch for each of the past days, and answers all items but the last day's."""
    import numpy as np

    from layerknn.loop import recording
    from layerknn.monitor.facade import state_of
    from layerknn.monitor.sampling import Holder
    from layerknn.unknown import UNKNOWN

    state, random = state_of(monitor), np.random.default_rng(0)
    assert state.previewer is not None
    images, labels = images.numpy(), labels.numpy()
    days = [(images[x], labels[x]) for x in np.array_split(range(len(labels)), USUAL_DAYS)]
    cross = np.maximum(np.eye(8), np.eye(8)[::-1])
    for rows in np.array_split(random.permutation(len(labels))[:240], DRIFTED_DAYS):
        smudged = (images[rows] + np.roll(images[rows], 1, axis=3)) / 2
        crosses = cross * random.uniform(0.6, 1, (CROSSES, 1, 8, 8))
        truth = np.append(labels[rows], [UNKNOWN] * CROSSES)
        days.append((np.concatenate([smudged, crosses], dtype=np.float32), truth))

    holder, layers, first = Holder(state.previewer), list(monitor.repository.layers), 0
    for ago, (inputs, truth) in zip(range(len(days))[::-1], days, strict=True):
        batch = {"inputs": inputs, "id": np.arange(first, first := first + len(inputs))}
        (block,) = state.observe_for(batch, {}, preview=holder, layers=layers)
        seen, sample = holder.parted(block)
        # `assess(record=True)` does the same, but cannot date its records back.
        numbers = recording.record(
            *(state.journal, state.judge, seen, state.judge.assess(seen), SPOT_CHECK, sample),
            now=time.time() - ago * 86_400,
            random=random,
        )
        if ago:
            queued = np.isin(numbers, monitor.queue().index)
            monitor.review(numbers[queued], truth[queued])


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
