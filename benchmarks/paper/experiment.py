"""Repeats the paper's experiment, and prints its Tables 1 and 2 beside ours.

python -m benchmarks.paper.experiment mnist --data DATA

It trains the paper's CNN, and stores all six layers unpooled for the whole training set, which
takes over 10 GB. Class-balanced regressions learn on 80% of the test set and are scored on the
rest. A fifth of the first part chooses the number of neighbours, which varies from split to split.
AUPR⁺ and AUPR⁻ are the average precision for finding right and wrong predictions.

The paper gives no kernel size, padding or batch size. Ours are unpadded 3×3 convolutions and
batches of 64.
"""

import argparse
import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

import layerknn as lk
from benchmarks.paper import protocol
from benchmarks.paper.protocol import KS, Predictions
from benchmarks.shared import datasets, memory, training
from benchmarks.shared.datasets import Data
from layerknn.core.progress import progress

LAYERS = ("conv1", "pool1", "conv2", "pool2", "fc", "softmax")
# 1,000 inputs have up to 200 MB of unpooled activations.
QUERIES = 1_000


def paper_model(data: Data, seed: int = 0) -> tuple[nn.Module, tuple[str, ...]]:
    """The paper's trained network, which ends in a softmax, and the names of its six layers."""
    stages = training.trained("cnn", data, seed).named_children()
    return nn.Sequential(OrderedDict(stages, softmax=nn.Softmax(dim=1))).eval(), LAYERS


def build(model: nn.Module, data: Data, path: Path) -> lk.Repository:
    """Stores every training image's six layers, unpooled."""
    batches = training.batches(data.train_inputs, data.train_labels)
    return lk.Monitor.build(
        model, batches, path, layers=LAYERS, pool="flatten", class_names=data.class_names
    ).repository


def predict(model: nn.Module, data: Data, repo: lk.Repository) -> Predictions:
    """Classifies the test set, and measures DC and LU for every k from one search."""
    outputs, tables = [], []
    with progress("Searching", len(data.test_inputs)) as bar:
        for start in range(0, len(data.test_inputs), QUERIES):
            inputs = training.images(data.test_inputs[start : start + QUERIES])
            activations = lk.capture(model, inputs, layers=LAYERS, pool="flatten")
            outputs.append(activations.outputs)
            tables.append(repo.search(activations, k=max(KS)))
            bar.update(len(inputs))
    probabilities = np.concatenate(outputs).astype(float)
    return Predictions(
        correct=probabilities.argmax(axis=1) == data.test_labels,
        softmax=probabilities.max(axis=1, keepdims=True),
        measures={
            (name, k): np.concatenate([measure(table.top(k)) for table in tables], dtype=float)
            for name, measure in {"DC": lk.decision_change, "LU": lk.layer_uncertainty}.items()
            for k in KS
        },
    )


def run(data: Data, path: Path, seed: int, splits: int) -> None:
    """Trains, builds the repository at `path`, searches it and prints the results."""
    model, _ = paper_model(data, seed)
    with memory.reported("Build"):
        repo = build(model, data, path)
    with memory.reported("Search"):
        predictions = predict(model, data, repo)
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    print(f"Repository: {len(repo):,} rows, {size / 1e9:.1f} GB on disk")
    errors = np.count_nonzero(~predictions.correct)
    print(f"Accuracy: {predictions.correct.mean():.2%} ({errors:,} errors)\n", flush=True)
    print(protocol.tables(protocol.repeat(predictions, splits), data.name))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(protocol.PUBLISHED))
    datasets.add_data_option(parser)
    parser.add_argument("--out", type=Path, help="keep the repository, 9 to 13 GB, in this folder")
    parser.add_argument("--seed", type=int, default=0, help="of the training (default: 0)")
    parser.add_argument("--splits", type=int, default=50, help="80/20 splits (default: 50)")
    arguments = parser.parse_args(argv)
    if arguments.splits < 1:
        parser.error("--splits must be 1 or more")
    try:
        data = datasets.load(arguments.name, arguments.data)
        datasets.CACHE.mkdir(parents=True, exist_ok=True)
        # Not the system's temporary folder, which is often held in memory.
        with tempfile.TemporaryDirectory(dir=datasets.CACHE) as scratch:
            run(data, arguments.out or Path(scratch) / "run", arguments.seed, arguments.splits)
    except lk.Error as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
