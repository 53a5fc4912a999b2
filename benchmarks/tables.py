"""The benchmark models' neighbour tables for their test sets, searched once and cached.

python -m benchmarks.tables cnn:mnist:0 resnet:cifar10:1 --data DATA
"""

import argparse
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import layerknn as lk
from benchmarks import datasets, training
from layerknn.evaluate import mahalanobis

K = 50
MODELS = {
    "cnn:mnist": "CNN, MNIST",
    "cnn:fashion": "CNN, Fashion-MNIST",
    "cnn:cifar10": "CNN, CIFAR-10",
    "resnet:cifar10": "ResNet, CIFAR-10",
    "minilm:banking77": "MiniLM, Banking77",
}


@dataclass(frozen=True)
class Searched:
    """A model's test set: 50 neighbours, logits, labels and Mahalanobis distances to each class."""

    table: lk.NeighborTable
    logits: np.ndarray
    labels: np.ndarray
    mahalanobis: np.ndarray

    def part(
        self, rows: np.ndarray, k: int = 20
    ) -> tuple[lk.NeighborTable, np.ndarray, np.ndarray]:
        """The arguments of `Detector.fit` for some rows."""
        return self.table.top(k)[rows], self.logits[rows], self.labels[rows]


def searched(spec: str, folder: Path | None, metric: str = "braycurtis") -> Searched:
    """The test set of the model `ARCHITECTURE:DATA:SEED`, with default layers and pooling."""
    architecture, name, seed = spec.split(":")
    data = _data(name, folder)
    stem = f"{architecture}-{name}-{data.digest()}-{seed}-{metric}"
    path = datasets.CACHE / "tables" / f"{stem}.npz"
    if not path.exists():
        model = training.trained(architecture, data, int(seed))
        arrays = _search(model, data, datasets.CACHE / "repositories" / stem, metric)
        path.parent.mkdir(exist_ok=True)
        np.savez(path.with_suffix(".part.npz"), **arrays)
        path.with_suffix(".part.npz").replace(path)
    with np.load(path) as saved:
        ids = saved["ids"]
        layers = tuple(saved["layers"].tolist())
        table = lk.NeighborTable(layers, ids, data.train_labels[ids], saved["distances"])
        return Searched(table, saved["logits"], data.test_labels, saved["mahalanobis"])


_data = cache(datasets.load)


def _search(model: nn.Module, data: datasets.Data, path: Path, metric: str) -> dict[str, Any]:
    shutil.rmtree(path, ignore_errors=True)
    train_data = training.batches(data.train_inputs, data.train_labels, size=32)
    repository = lk.Monitor.build(model, train_data, path, metric=metric).repository
    queries = lk.capture(model, training.batches(data.test_inputs, size=32))
    table = repository.search(queries, k=K, threads=torch.get_num_threads())
    layer = mahalanobis.mahalanobis_layer(repository)
    return {
        "layers": table.layers,
        "ids": table.ids.astype(np.int32),
        "distances": table.distances,
        "logits": queries.outputs,
        "mahalanobis": mahalanobis.distances(repository, layer, queries[layer]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="ARCHITECTURE:DATA:SEED")
    parser.add_argument("--metric", default="braycurtis")
    datasets.add_data_option(parser)
    arguments = parser.parse_args()
    for spec in arguments.models:
        print(spec, searched(spec, arguments.data, arguments.metric).table, flush=True)


if __name__ == "__main__":
    main()
