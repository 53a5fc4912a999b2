"""Compares the out-of-distribution score with softmax and pytorch-ood's detectors."""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pytorch_ood.detector import KNN, EnergyBased, Mahalanobis
from sklearn.metrics import roc_auc_score

import layerknn as lk
from benchmarks.shared import datasets, markdown, training
from benchmarks.shared.datasets import Data

OTHER_DATA = {"mnist": "fashion", "fashion": "mnist"}
LEFT_OUT_CLASSES = {"cifar10": 4, "banking77": 19}
MOST_UNKNOWN = 4_000
LEVEL = 0.05


@dataclass(frozen=True)
class Result:
    """Scores of known and unknown inputs by method, higher for the unknown, and our p-values."""

    unknown: np.ndarray
    scores: dict[str, np.ndarray]
    p_values: np.ndarray


def without_classes(data: Data, count: int, seed: int) -> tuple[Data, np.ndarray]:
    """The data set less `count` random classes, and the test inputs of those classes."""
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
    return known, data.test_inputs[~test]


def task(name: str, folder: Path | None, seed: int) -> tuple[Data, np.ndarray]:
    """What the model is trained on, and inputs of a kind that it never sees."""
    data = datasets.load(name, folder)
    if name in OTHER_DATA:
        return data, datasets.load(OTHER_DATA[name], folder).test_inputs
    return without_classes(data, LEFT_OUT_CLASSES[name], seed)


def measure(data: Data, strangers: np.ndarray, seed: int) -> Result:
    """Fits on a third of the test set, and scores the rest of it together with `strangers`."""
    model = training.trained("cnn" if data.train_inputs.ndim > 1 else "minilm", data, seed)
    rng = np.random.default_rng(seed)
    fit, *rest = np.array_split(rng.permutation(len(data.test_labels)), 3)
    known = data.test_inputs[np.concatenate(rest)]
    inputs = np.concatenate([known, rng.permutation(strangers)[:MOST_UNKNOWN]])
    stored = _capture(model, data.train_inputs)
    heldout = _capture(model, data.test_inputs[fit])
    queries = _capture(model, inputs)
    with tempfile.TemporaryDirectory() as scratch:
        repo = lk.Repository.create(Path(scratch) / "run")
        repo.add(stored, data.train_labels)
        detector = lk.Detector.fit(repo.search(heldout), heldout.outputs, data.test_labels[fit])
        ours = detector.assess(repo.search(queries), queries.outputs)
    scores = {"layerknn": ours.ood_score, **_peers(stored, data.train_labels, queries)}
    return Result(np.arange(len(inputs)) >= len(known), scores, ours.ood_p_value)


def _capture(model: torch.nn.Module, inputs: np.ndarray) -> lk.Activations:
    """Texts go through the model in order of length, which saves most of the padding."""
    if inputs.ndim > 1:
        return lk.capture(model, training.batches(inputs))
    order = np.strings.str_len(inputs).argsort(kind="stable")
    found, back = lk.capture(model, training.batches(inputs[order], size=32)), order.argsort()
    return lk.Activations({layer: found[layer][back] for layer in found}, found.outputs[back])


def _peers(
    stored: lk.Activations, labels: np.ndarray, queries: lk.Activations
) -> dict[str, np.ndarray]:
    """The peers' scores at their default settings. Two of them read the penultimate layer."""
    layer = list(stored)[-2]
    logits, features = torch.tensor(queries.outputs).double(), torch.tensor(queries[layer])
    train = torch.tensor(stored[layer]), torch.tensor(labels)
    scores = {
        "Softmax": -logits.log_softmax(dim=1).amax(dim=1),
        "Energy": EnergyBased.score(logits),
        "KNN": KNN(None).fit_features(*train).predict_features(features),
        "Mahalanobis": Mahalanobis(None).fit_features(*train).predict_features(features),
    }
    return {method: score.numpy() for method, score in scores.items()}


def summary(results: Sequence[Result], resamples: int = 200) -> str:
    """Means over the seeds, with a paired bootstrap over inputs for each method against ours."""
    methods, rng = list(results[0].scores), np.random.default_rng(0)

    def aurocs(result: Result, rows: np.ndarray | slice) -> list[float]:
        return [100 * roc_auc_score(result.unknown[rows], result.scores[m][rows]) for m in methods]

    by_seed = np.array([aurocs(result, slice(None)) for result in results])
    draws = np.mean(
        [
            [aurocs(r, rng.choice(len(r.unknown), len(r.unknown))) for _ in range(resamples)]
            for r in results
        ],
        axis=0,
    )
    means = by_seed.mean(axis=0)
    lows, highs = np.percentile(draws - draws[:, :1], [2.5, 97.5], axis=0)
    rows = [
        [
            method,
            f"{means[m]:.2f}",
            ", ".join(f"{auroc:.1f}" for auroc in by_seed[:, m]),
            f"{means[m] - means[0]:+.2f} ({lows[m]:+.2f} to {highs[m]:+.2f})" if m else "",
        ]
        for m, method in enumerate(methods)
    ]
    false_alarms = np.mean([np.mean(r.p_values[~r.unknown] <= LEVEL) for r in results])
    caught = np.mean([np.mean(r.p_values[r.unknown] <= LEVEL) for r in results])
    return (
        markdown.table(["Method", "AUROC", "By seed", "Difference from layerknn"], rows)
        + f"\n\np ≤ {LEVEL} for {false_alarms:.1%} of known and {caught:.1%} of unknown inputs."
    )


def main(argv: Sequence[str] | None = None) -> None:
    names = [*OTHER_DATA, *LEFT_OUT_CLASSES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=names, help="what the model is trained on")
    datasets.add_data_option(parser)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    try:
        for name in arguments.names:
            results = [measure(*task(name, arguments.data, seed), seed) for seed in arguments.seeds]
            print(f"## {name}\n\n{summary(results)}\n", flush=True)
    except lk.Error as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
