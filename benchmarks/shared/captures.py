"""The benchmark models' repositories and test activations, each captured once and cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets, pretrained, spoken, training
from benchmarks.shared.datasets import Data, cached

PART = "cifar10-part"
PART_TRAINING, PART_TEST = 2_000, 4_000
BATCH = 32


def parts(count: int) -> list[np.ndarray]:
    """A test set's fixed 40% for development, and the rest, on which every figure is scored."""
    return np.split(np.random.default_rng(0).permutation(count), [count * 2 // 5])


@cache
def data(name: str, folder: Path | None) -> Data:
    """A data set of `datasets.load`, the spoken `digits`, or `cifar10-part`."""
    if name == "digits":
        return spoken.Recordings.read(folder).data()
    if name != PART:
        return datasets.load(name, folder)
    whole = data("cifar10", folder)
    train = np.random.default_rng(0).permutation(len(whole.train_labels))[:PART_TRAINING]
    # Its development rows are development rows of the whole test set too.
    test = np.empty(PART_TEST, int)
    for own, among in zip(parts(PART_TEST), parts(len(whole.test_labels)), strict=True):
        test[own] = among[: len(own)]
    return replace(
        whole,
        name=PART,
        train_inputs=whole.train_inputs[train],
        train_labels=whole.train_labels[train],
        test_inputs=whole.test_inputs[test],
        test_labels=whole.test_labels[test],
    )


def stem(spec: str, folder: Path | None) -> str:
    """Names the cached files of the model `ARCHITECTURE:DATA:SEED`."""
    architecture, name, seed = spec.split(":")
    return f"{architecture}-{name}-{data(name, folder).digest()}-{seed}"


def frozen(name: str, source: Data, split: str) -> dict[str, np.ndarray]:
    """A pretrained network's layers for the `train` or `test` inputs."""
    inputs = source.train_inputs if split == "train" else source.test_inputs
    file = f"activations/{name}-{source.name}-{source.digest()}-{split}"
    return cached(file, lambda: pretrained.layers(name, inputs))


def activations(spec: str, folder: Path | None, inputs: np.ndarray) -> lk.Activations:
    """What the model computes for any inputs."""
    architecture, name, seed = spec.split(":")
    if architecture in pretrained.MODELS:
        return _head(architecture, name, folder)(pretrained.layers(architecture, inputs))
    trained_on = data("cifar10" if name == PART else name, folder)
    return training.captured(training.trained(architecture, trained_on, int(seed)), inputs)


def of_test_set(spec: str, folder: Path | None) -> lk.Activations:
    """The model's activations for its test set."""
    architecture, name, _ = spec.split(":")
    source = data(name, folder)

    def capture() -> lk.Activations:
        if architecture in pretrained.MODELS:
            return _head(architecture, name, folder)(frozen(architecture, source, "test"))
        return activations(spec, folder, source.test_inputs)

    return kept(f"{stem(spec, folder)}-test", capture)


def kept(name: str, capture: Callable[[], lk.Activations]) -> lk.Activations:
    """`cached` for activations."""

    def arrays() -> dict[str, np.ndarray]:
        found = capture()
        return {**found, "": found.outputs}

    layers = cached(f"activations/{name}", arrays)
    outputs = layers.pop("")
    return lk.Activations(layers, outputs)


def repository(spec: str, folder: Path | None) -> lk.Repository:
    """The model's training set. A row's id is its position in that set."""
    architecture, name, seed = spec.split(":")
    source = data(name, folder)
    path = datasets.CACHE / "repositories" / f"{stem(spec, folder)}-braycurtis"
    try:
        if len(found := lk.Repository.open(path)):
            return found
    except lk.Error:
        found = None
    if architecture in pretrained.MODELS:
        rows = _head(architecture, name, folder)(frozen(architecture, source, "train"))
    elif name == PART:
        rows = activations(spec, folder, source.train_inputs)
    else:
        model = training.trained(architecture, source, int(seed))
        order = training.by_length(source.train_inputs)
        batches = training.batches(source.train_inputs[order], source.train_labels[order], BATCH)
        return lk.Monitor.build(model, batches, path, ids=order).repository
    made = lk.Repository.create(path) if found is None else found
    made.add(rows, source.train_labels)
    return made


@lru_cache(maxsize=1)
def _head(
    architecture: str, name: str, folder: Path | None
) -> Callable[[dict[str, np.ndarray]], lk.Activations]:
    source = data(name, folder)
    return pretrained.with_head(frozen(architecture, source, "train"), source.train_labels)
