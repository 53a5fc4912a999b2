"""The repositories and queries of the speed benchmark: real activations, captured once."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets
from layerknn.store import manifest, shards

K = 20
FOLDER = datasets.CACHE / "speed"
MODELS = {
    "cnn:fashion:0": "CNN, Fashion-MNIST",
    "resnet:cifar10:0": "ResNet, CIFAR-10",
    "minilm:banking77:0": "MiniLM, Banking77",
}


@dataclass(frozen=True)
class Setup:
    """The command's options."""

    data: Path | None
    models: Sequence[str]
    queries: int
    repeats: int
    threads: int
    stored: int
    cpu_time: bool
    beside: Sequence[Path]


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, which `make` fills unless an earlier run has."""
    if not path.exists():
        partial = path.with_name(f"{path.name}.part")
        shutil.rmtree(partial, ignore_errors=True)
        partial.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(path)
    return path


def workload(spec: str, setup: Setup) -> tuple[lk.Repository, dict[str, np.ndarray]]:
    """A model's training set with the default layers, and some of its test set's activations."""
    from benchmarks.shared import captures

    queries = evenly(captures.of_test_set(spec, setup.data), setup.queries)
    return captures.repository(spec, setup.data), queries


def evenly(layers: Mapping[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
    """Up to `count` samples from all over `layers`."""
    total = len(next(iter(layers.values())))
    rows = np.linspace(0, total - 1, min(count, total)).astype(int)
    return {layer: vectors[rows] for layer, vectors in layers.items()}


def values(repository: lk.Repository) -> int:
    """The values of one row."""
    return sum(repository._widths.values())


@contextmanager
def unindexed(repository: lk.Repository, metric: str) -> Iterator[lk.Repository]:
    """The same files under any metric, in a temporary folder that has no index yet."""
    with tempfile.TemporaryDirectory(dir=repository.path.parent) as name:
        folder = Path(name)
        shutil.copytree(
            repository.path / shards.FOLDER, folder / shards.FOLDER, copy_function=os.link
        )
        manifest.write(folder, replace(manifest.read(repository.path), metric=metric))
        yield lk.Repository.open(folder)
