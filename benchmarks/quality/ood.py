"""Compares the out-of-distribution score with softmax and pytorch-ood's detectors.

python -m benchmarks.quality.ood [ARCHITECTURE:DATA:SEED ...] --data DATA

A model of MNIST or Fashion-MNIST is shown the other. Any other model is trained without some
classes, which the seed picks, and is shown those. The detector is fitted on the development part of
the known inputs, and only the other part of the known and of the unknown inputs is scored.

The score's constants were chosen on the development parts of these seven tasks, and of eleven more
with other seeds. The peers have their default settings, and those that measure distances read the
last layer before the output.
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pytorch_ood.detector import KNN, RMD, EnergyBased, Mahalanobis
from torch.nn import functional

import layerknn as lk
from benchmarks.shared import captures, datasets, markdown, pretrained, training
from benchmarks.shared.datasets import Data
from layerknn.evaluate.metrics import Ranking

MODELS = (
    "cnn:mnist:0",
    "cnn:fashion:0",
    "cnn:cifar10:0",
    "resnet18:cifar10-part:0",
    "dinov2:cifar10-part:0",
    "minilm12:banking77:0",
    "audio:digits:0",
)
OTHER_DATA = {"mnist": "fashion", "fashion": "mnist"}
LEFT_OUT_CLASSES = {"cifar10": 4, captures.PART: 4, "banking77": 19, "digits": 4}
MOST = 2_000
LEVEL = 0.05
RISK = 0.02
RESAMPLES = 200


@dataclass(frozen=True)
class Task:
    """A model's training rows, its labelled test inputs, and inputs of a kind that it never saw.

    Each is one part of `captures.parts`, cut to at most `MOST` inputs.
    """

    repository: lk.Repository
    heldout: lk.Activations
    labels: np.ndarray
    known: lk.Activations
    strangers: lk.Activations


@dataclass(frozen=True)
class Result:
    """Scores of known and unknown inputs by method, higher for the unknown, and our verdicts."""

    unknown: np.ndarray
    scores: dict[str, np.ndarray]
    p_values: np.ndarray
    accepted: np.ndarray


def without_classes(data: Data, count: int, seed: int) -> tuple[Data, np.ndarray]:
    """The data set less `count` random classes, and the classes that are left."""
    kept = np.sort(np.random.default_rng(seed).permutation(len(data.class_names))[count:])
    train, test = np.isin(data.train_labels, kept), np.isin(data.test_labels, kept)
    known = Data(
        data.name,
        data.train_inputs[train],
        np.searchsorted(kept, data.train_labels[train]),
        data.test_inputs[test],
        np.searchsorted(kept, data.test_labels[test]),
        tuple(data.class_names[label] for label in kept),
    )
    return known, kept


def task(spec: str, folder: Path | None, scratch: Path, part: int = 1) -> Task:
    """With `part=0`, the known and unknown inputs are development data too."""
    architecture, name, seed = spec.split(":")
    data = captures.data(name, folder)
    splits = captures.parts(len(data.test_labels))
    fitting, scored = splits[0], splits[part]
    if name in OTHER_DATA:
        test, others = captures.of_test_set(spec, folder), captures.data(OTHER_DATA[name], folder)
        strangers = captures.activations(spec, folder, others.test_inputs[scored[:MOST]])
        heldout, labels = _some(test, fitting), data.test_labels[fitting[:MOST]]
        return Task(
            captures.repository(spec, folder), heldout, labels, _some(test, scored), strangers
        )
    known, kept = without_classes(data, LEFT_OUT_CLASSES[name], int(seed))
    if architecture in pretrained.MODELS:
        layers, rows = (
            captures.frozen(architecture, data, "train"),
            np.isin(data.train_labels, kept),
        )
        layers = {layer: vectors[rows] for layer, vectors in layers.items()}
        head = pretrained.with_head(layers, known.train_labels)
        stored, test = head(layers), head(captures.frozen(architecture, data, "test"))
    else:
        model = training.trained(architecture, known, int(seed))
        stored, test = (training.captured(model, x) for x in (known.train_inputs, data.test_inputs))
    repository = lk.Repository.create(scratch)
    repository.add(stored, known.train_labels)
    usual = np.isin(data.test_labels, kept)
    fitting = fitting[usual[fitting]]
    labels = np.searchsorted(kept, data.test_labels[fitting[:MOST]])
    inputs = (_some(test, scored[kind[scored]]) for kind in (usual, ~usual))
    return Task(repository, _some(test, fitting), labels, *inputs)


def _some(found: lk.Activations, rows: np.ndarray) -> lk.Activations:
    rows = rows[:MOST]
    return lk.Activations({layer: found[layer][rows] for layer in found}, found.outputs[rows])


def measure(task: Task) -> Result:
    """Fits on half of the held-out inputs and proves a budget on the others."""
    repository, kinds = task.repository, (task.known, task.strangers)
    table, outputs = repository.search(task.heldout, evidence=True), task.heldout.outputs
    fitting, rest = ((table[x::2], outputs[x::2], task.labels[x::2]) for x in range(2))
    detector = lk.Detector.fit(*fitting).calibrate(*rest, max_risk=RISK)
    ours = [detector.assess(repository.search(x, evidence=True), x.outputs) for x in kinds]
    others = [peers(repository, x) for x in kinds]
    scores = {"layerknn": np.concatenate([result.ood_score for result in ours])}
    scores |= {method: np.concatenate([x[method] for x in others]) for method in others[0]}
    return Result(
        np.repeat([False, True], [len(result) for result in ours]),
        scores,
        np.concatenate([result.ood_p_value for result in ours]),
        np.concatenate([np.asarray(result.accepted) for result in ours]),
    )


def peers(repository: lk.Repository, queries: lk.Activations) -> Mapping[str, np.ndarray]:
    """The peers' scores at their default settings. All but two read the penultimate layer."""
    layer, labels = repository.layers[-2], torch.tensor(repository.labels)
    stored = repository._vectors(layer, np.arange(len(repository)))
    logits = torch.tensor(queries.outputs).double()
    plain = torch.tensor(stored), torch.tensor(queries[layer])
    unit = tuple(functional.normalize(vectors) for vectors in plain)
    scores = {
        "Softmax": -logits.log_softmax(dim=1).amax(dim=1),
        "Energy": EnergyBased.score(logits),
    }
    for method, peer, (train, features) in [
        ("KNN", KNN, plain),
        ("Mahalanobis", Mahalanobis, plain),
        ("Mahalanobis, normalised", Mahalanobis, unit),
        ("Relative Mahalanobis", RMD, plain),
        ("Relative Mahalanobis, normalised", RMD, unit),
    ]:
        scores[method] = peer(None).fit_features(train, labels).predict_features(features)
    return {method: score.numpy() for method, score in scores.items()}


def column(result: Result) -> dict[str, str]:
    """Each method's AUROC, with a paired bootstrap of the difference from the best peer's."""
    rankings = {name: Ranking(scores, result.unknown) for name, scores in result.scores.items()}
    aurocs = {name: 100 * ranking.auroc() for name, ranking in rankings.items()}
    ours, *others = aurocs
    best = max(others, key=aurocs.__getitem__)
    count = len(result.unknown)
    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    gaps = [100 * (rankings[ours].auroc(rows) - rankings[best].auroc(rows)) for rows in draws]
    low, high = np.percentile(gaps, [2.5, 97.5])
    cells = {name: f"{auroc:.2f}" for name, auroc in aurocs.items()}
    cells["layerknn less the best peer"] = f"{aurocs[ours] - aurocs[best]:+.2f}"
    cells["Its 95% interval"] = f"{low:+.2f} to {high:+.2f}"
    for what, chosen in (f"p ≤ {LEVEL}", result.p_values <= LEVEL), ("accepted", result.accepted):
        for kind, rows in ("Known", ~result.unknown), ("Unknown", result.unknown):
            cells[f"{kind} inputs, {what}"] = f"{chosen[rows].mean():.1%}"
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="ARCHITECTURE:DATA:SEED")
    datasets.add_data_option(parser)
    arguments = parser.parse_args(argv)
    columns = []
    for spec in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(column(measure(task(spec, arguments.data, Path(scratch)))))
    rows = [[name, *(cells[name] for cells in columns)] for name in columns[0]]
    print(markdown.table(["", *arguments.models], rows))


if __name__ == "__main__":
    main()
