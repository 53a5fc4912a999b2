"""The repositories and queries of the speed benchmark: real activations, captured once."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets
from layerknn.repository import folder_of

FOLDER = datasets.CACHE / "speed"
WORKLOADS = {
    "mnist": ("paper", "mnist"),
    "cifar10": ("paper", "cifar10"),
    "pooled-mnist": ("cnn", "mnist"),
    "pooled-cifar10": ("cnn", "cifar10"),
    "minilm": ("minilm", "banking77"),
}


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, which `make` fills unless an earlier run has."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.part")
        shutil.rmtree(partial, ignore_errors=True)
        partial.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path


def workload(
    name: str, folder: Path | None, metric: str = "braycurtis"
) -> tuple[lk.Repository, dict[str, np.ndarray]]:
    """The training set's repository, and the test set's activations."""

    def source() -> tuple[Any, Iterable[Any], Iterable[Any], dict[str, Any]]:
        from benchmarks.paper import experiment
        from benchmarks.shared import training

        architecture, data_name = WORKLOADS[name]
        data = datasets.load(data_name, folder)
        if architecture == "paper":
            model, layers = experiment.paper_model(data)
            options = {"layers": layers, "pool": "flatten"}
        else:
            model, options = training.trained(architecture, data, 0), {}
        train = training.batches(data.train_inputs, data.train_labels, 32)
        return model, train, training.batches(data.test_inputs, size=32), options

    def build(path: Path) -> None:
        model, train, _, options = source()
        lk.Monitor.build(model, train, path, **options)

    def capture(path: Path) -> None:
        model, _, test, options = source()
        path.mkdir()
        for number, vectors in enumerate(lk.capture(model, test, **options).values()):
            np.save(path / f"{number}.npy", vectors)

    def copy(path: Path) -> None:
        lk.Repository.create(path, metric).add(vectors_of(repository), repository.labels)

    repository = lk.Repository.open(cached(FOLDER / name / "braycurtis", build))
    repository = lk.Repository.open(cached(FOLDER / name / metric, copy))
    saved = cached(FOLDER / name / "queries", capture)
    return repository, {x: np.load(saved / f"{i}.npy") for i, x in enumerate(repository.layers)}


def vectors_of(repository: lk.Repository) -> Mapping[str, np.ndarray]:
    rows = np.arange(len(repository))
    return {layer: folder_of(repository).rows.vectors(layer, rows) for layer in repository.layers}
