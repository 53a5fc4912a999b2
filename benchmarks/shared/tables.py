"""The benchmark models' neighbour tables for their test sets, searched once and cached.

python -m benchmarks.shared.tables cnn:mnist:0 resnet:cifar10:1 --data DATA
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import layerknn as lk
from benchmarks.shared import datasets, training
from layerknn.evaluate import mahalanobis
from layerknn.repository import folder_of

K = 50
BATCH = 32
DEFAULT_METRIC = "braycurtis"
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


def parts(count: int) -> list[np.ndarray]:
    """A test set's fixed 40% for development, and the rest, on which every figure is scored."""
    return np.split(np.random.default_rng(0).permutation(count), [count * 2 // 5])


def by_model(specs: Sequence[str], seeds: int) -> dict[str, list[str]]:
    """`specs` under their models' titles. Without any, the first `seeds` seeds of every model."""
    groups: dict[str, list[str]] = {}
    for spec in specs or [f"{model}:{seed}" for model in MODELS for seed in range(seeds)]:
        model = spec.rpartition(":")[0]
        groups.setdefault(MODELS.get(model, model), []).append(spec)
    return groups


def searched(spec: str, folder: Path | None, metric: str = DEFAULT_METRIC) -> Searched:
    """The test set of the model `ARCHITECTURE:DATA:SEED`, with default layers and pooling."""
    data = _data(spec.split(":")[1], folder)
    path = datasets.CACHE / "tables" / f"{_stem(spec, data, metric)}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".part.npz"), **_search(*_captured(spec, folder), metric))
        path.with_suffix(".part.npz").replace(path)
    with np.load(path) as saved:
        ids = saved["ids"]
        layers = tuple(saved["layers"].tolist())
        table = lk.NeighborTable(layers, ids, data.train_labels[ids], saved["distances"])
        return Searched(table, saved["logits"], data.test_labels, saved["mahalanobis"])


@cache
def _data(name: str, folder: Path | None) -> datasets.Data:
    return datasets.load(name, folder)


def _stem(spec: str, data: datasets.Data, metric: str) -> str:
    architecture, name, seed = spec.split(":")
    return f"{architecture}-{name}-{data.digest()}-{seed}-{metric}"


@lru_cache(maxsize=1)
def _captured(spec: str, folder: Path | None) -> tuple[lk.Repository, lk.Activations]:
    """The model's repository, and its activations for the test set."""
    architecture, name, seed = spec.split(":")
    data = _data(name, folder)
    model = training.trained(architecture, data, int(seed))
    path = datasets.CACHE / "repositories" / _stem(spec, data, DEFAULT_METRIC)
    try:
        repository = lk.Repository.open(path)
    except lk.Error:
        order = _by_length(data.train_inputs)
        train_data = training.batches(data.train_inputs[order], data.train_labels[order], BATCH)
        repository = lk.Monitor.build(model, train_data, path, ids=order).repository
    order = _by_length(data.test_inputs)
    captured = lk.capture(model, training.batches(data.test_inputs[order], size=BATCH))
    layers = {layer: vectors[order.argsort()] for layer, vectors in captured.items()}
    return repository, lk.Activations(layers, captured.outputs[order.argsort()])


def _by_length(inputs: np.ndarray) -> np.ndarray:
    """An order in which batches of texts need little padding. Images keep theirs."""
    return np.argsort([len(sample) for sample in inputs], kind="stable")


def _search(repository: lk.Repository, queries: lk.Activations, metric: str) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        if metric != repository.metric:
            rows, labels, ids = np.arange(len(repository)), repository.labels, repository.ids
            vectors = {
                layer: folder_of(repository).rows.vectors(layer, rows)
                for layer in repository.layers
            }
            repository = lk.Repository.create(folder, metric)
            repository.add(vectors, labels, ids)
        table = repository.search(queries, k=K, threads=torch.get_num_threads())
        layer = mahalanobis.mahalanobis_layer(folder_of(repository).rows, queries.outputs.shape[1])
        return {
            "layers": table.layers,
            "ids": table.ids.astype(np.int32),
            "distances": table.distances,
            "logits": queries.outputs,
            "mahalanobis": mahalanobis.distances(folder_of(repository).rows, layer, queries[layer]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="ARCHITECTURE:DATA:SEED")
    parser.add_argument("--metrics", nargs="+", default=[DEFAULT_METRIC])
    datasets.add_data_option(parser)
    arguments = parser.parse_args()
    for spec, metric in product(arguments.models, arguments.metrics):
        print(spec, metric, searched(spec, arguments.data, metric).table, flush=True)


if __name__ == "__main__":
    main()
