"""The benchmark models' neighbour tables for their test sets, searched once and cached.

python -m benchmarks.shared.tables cnn:mnist:0 resnet:cifar10:1 --data DATA
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import layerknn as lk
from benchmarks.shared import captures, datasets
from benchmarks.shared.captures import parts as parts
from benchmarks.shared.table_arrays import from_arrays, to_arrays
from layerknn.core.observation import Observation

K = 50
DEFAULT_METRIC = "braycurtis"
MODELS = {
    "cnn:mnist": "CNN, MNIST",
    "cnn:fashion": "CNN, Fashion-MNIST",
    "cnn:cifar10": "CNN, CIFAR-10",
    "resnet:cifar10": "ResNet, CIFAR-10",
    "minilm:banking77": "MiniLM, Banking77",
    "resnet18:cifar10-part": "Frozen ResNet-18, CIFAR-10",
    "dinov2:cifar10-part": "Frozen DINOv2, CIFAR-10",
    "audio:digits": "Audio CNN, spoken digits",
}


@dataclass(frozen=True)
class Searched:
    """A model's test set: 50 neighbours with further evidence, logits, labels and any views."""

    table: lk.NeighborTable
    logits: np.ndarray
    labels: np.ndarray
    views: np.ndarray | None = None

    def part(
        self, rows: np.ndarray, k: int = 20
    ) -> tuple[lk.NeighborTable, np.ndarray, np.ndarray]:
        """The arguments of `Detector.fit` for some rows."""
        return self.table.top(k)[rows], self.logits[rows], self.labels[rows]

    def observed(self, k: int = 20) -> Observation:
        """All rows, as a monitor would see them."""
        seen = Observation.of(self.table.top(k), self.logits, labels=self.labels)
        return replace(seen, views=self.views)


def titled(specs: Sequence[str]) -> dict[str, str]:
    """`specs` by their titles. Without any, every model with the seed 0."""
    titles = {f"{model}:0": title for model, title in MODELS.items()}
    return {titles.get(spec, spec): spec for spec in specs or titles}


def searched(spec: str, folder: Path | None, metric: str = DEFAULT_METRIC) -> Searched:
    """The test set of the model `ARCHITECTURE:DATA:SEED`, with default layers and pooling."""

    def search() -> dict[str, np.ndarray]:
        repository, queries = captures.repository(spec, folder), captures.of_test_set(spec, folder)
        if metric == repository.metric:
            return _arrays(repository, queries) | {"logits": queries.outputs}
        every = np.arange(len(repository))
        vectors = {layer: repository._vectors(layer, every) for layer in repository.layers}
        return _among(vectors, repository.labels, queries, metric) | {"logits": queries.outputs}

    saved = captures.cached(f"searched/{captures.stem(spec, folder)}-{metric}", search)
    return Searched(_table(saved), saved["logits"], _data(spec, folder).test_labels)


def with_view(spec: str, folder: Path | None) -> Searched:
    """The same with one view: an image's mirror image, or a sound 50 ms later."""

    def capture() -> dict[str, np.ndarray]:
        inputs = _data(spec, folder).test_inputs
        changed = inputs[..., ::-1].copy() if inputs.ndim == 4 else np.roll(inputs, 400, axis=1)
        return {"views": captures.activations(spec, folder, changed).outputs[:, None]}

    saved = captures.cached(f"activations/{captures.stem(spec, folder)}-view", capture)
    return replace(searched(spec, folder), views=saved["views"])


def with_encoder(spec: str, folder: Path | None, encoder: str) -> Searched:
    """The same with a further layer: the pooled vector of one of `pretrained.MODELS`."""
    data = _data(spec, folder)

    def search() -> dict[str, np.ndarray]:
        train, test = ([*captures.frozen(encoder, data, x).values()][-1] for x in ("train", "test"))
        return _among({"encoder": train}, data.train_labels, {"encoder": test}, DEFAULT_METRIC)

    more = captures.cached(f"searched/{encoder}-{data.name}-{data.digest()}-encoder", search)
    test = searched(spec, folder)
    # Each layer is searched and measured by itself, so the tables can be joined afterwards.
    own = to_arrays(test.table)
    joined = {name: np.concatenate([own[name], more[name]], axis=1) for name in own}
    layers = np.array([*test.table.layers, "encoder"])
    return replace(test, table=_table(joined | {"layers": layers}))


def _data(spec: str, folder: Path | None) -> datasets.Data:
    return captures.data(spec.split(":")[1], folder)


def _arrays(repository: lk.Repository, queries: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    table = repository.search(queries, k=K, evidence=True, threads=torch.get_num_threads())
    return to_arrays(table) | {"layers": np.array(table.layers)}


def _among(
    vectors: Mapping[str, np.ndarray],
    labels: np.ndarray,
    queries: Mapping[str, np.ndarray],
    metric: str,
) -> dict[str, np.ndarray]:
    with TemporaryDirectory() as folder:
        repository = lk.Repository.create(folder, metric)
        repository.add(vectors, labels)
        return _arrays(repository, queries)


def _table(arrays: Mapping[str, np.ndarray]) -> lk.NeighborTable:
    return from_arrays(arrays, arrays["layers"].tolist())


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
