"""Compares the label audit with cleanlab, on labels that were flipped before training.

python -m benchmarks.quality.audit --data DATA [--rows 10000] [--seeds 0]

A tenth of Fashion-MNIST's first labels are flipped to a random other class, and the CNN is trained
on them. layerknn audits that one model. cleanlab gets out-of-sample probabilities from five more
trainings, and once the model's own.
"""

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from scipy.special import softmax
from sklearn.metrics import average_precision_score, precision_score
from sklearn.model_selection import StratifiedKFold

import layerknn as lk
from benchmarks.shared import datasets, markdown, training
from benchmarks.shared.datasets import Data

FLIPPED = 0.1
FOLDS = 5


@dataclass(frozen=True)
class Verdict:
    """What a method says of each training row."""

    suspicion: np.ndarray
    flagged: np.ndarray
    suggested: np.ndarray


def flip(labels: np.ndarray, classes: int, share: float, seed: int) -> np.ndarray:
    """The labels with `share` of them changed, each to a random other class."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(labels))[: round(share * len(labels))]
    noisy = labels.copy()
    noisy[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
    return noisy


def audit(data: Data, seed: int) -> tuple[Verdict, np.ndarray]:
    """Our verdict from a single training, and that model's logits for its own training rows."""
    model = training.trained("cnn", data, seed)
    activations = lk.capture(model, training.batches(data.train_inputs))
    with tempfile.TemporaryDirectory() as scratch:
        repo = lk.Repository.create(Path(scratch) / "run")
        repo.add(activations, data.train_labels)
        frame = lk.audit_labels(repo).sort_values("id")
    columns = (frame[column].to_numpy() for column in ("suspicion", "flagged", "suggested_label"))
    return Verdict(*columns), activations.outputs


def cross_validated_logits(data: Data, seed: int) -> np.ndarray:
    """Each training row's logits from a model that was trained without it."""
    inputs, labels = data.train_inputs, data.train_labels
    logits = np.empty((len(labels), len(data.class_names)))
    for fit, rest in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(inputs, labels):
        fold = replace(data, train_inputs=inputs[fit], train_labels=labels[fit])
        logits[rest] = training.predict(training.trained("cnn", fold, seed), inputs[rest]).numpy()
    return logits


def cleanlab(labels: np.ndarray, logits: np.ndarray, method: str) -> Verdict:
    """cleanlab's verdict by one of its label quality scores."""
    probabilities = softmax(logits.astype(float), axis=1)
    quality = get_label_quality_scores(labels, probabilities, method=method)
    flagged = find_label_issues(labels, probabilities, n_jobs=1)
    return Verdict(1 - quality, flagged, logits.argmax(axis=1))


def measure(clean: Data, seed: int) -> dict[str, list[float]]:
    """For each method: average precision, precision and recall of its flags, right suggestions."""
    labels = flip(clean.train_labels, len(clean.class_names), FLIPPED, seed)
    noisy, wrong = replace(clean, train_labels=labels), labels != clean.train_labels
    ours, own_logits = audit(noisy, seed)
    logits = cross_validated_logits(noisy, seed)
    verdicts = {
        "layerknn": ours,
        "cleanlab, self-confidence": cleanlab(labels, logits, "self_confidence"),
        "cleanlab, normalised margin": cleanlab(labels, logits, "normalized_margin"),
        "cleanlab, without retraining": cleanlab(labels, own_logits, "self_confidence"),
    }
    return {
        method: [
            average_precision_score(wrong, verdict.suspicion),
            precision_score(wrong, verdict.flagged, zero_division=np.nan),
            verdict.flagged[wrong].mean(),
            (verdict.suggested == clean.train_labels)[wrong].mean(),
        ]
        for method, verdict in verdicts.items()
    }


def summary(results: Sequence[dict[str, list[float]]]) -> str:
    """Means over the seeds in percent, and each seed's average precision."""
    rows = []
    for method in results[0]:
        by_seed = 100 * np.array([result[method] for result in results])
        first, *others = (f"{mean:.1f}" for mean in by_seed.mean(axis=0))
        rows.append([method, first, ", ".join(f"{value:.1f}" for value in by_seed[:, 0]), *others])
    header = ["Method", "Average precision", "By seed", "Flags that are flips", "Flips flagged"]
    return markdown.table([*header, "Flips with the right suggestion"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    datasets.add_data_option(parser)
    parser.add_argument("--rows", type=int, default=20_000, help="the first of Fashion-MNIST")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args(argv)
    try:
        data, rows = datasets.load("fashion", arguments.data), slice(arguments.rows)
        data = replace(
            data, train_inputs=data.train_inputs[rows], train_labels=data.train_labels[rows]
        )
        print(summary([measure(data, seed) for seed in arguments.seeds]))
        flagged = audit(data, arguments.seeds[0])[0].flagged
        print(f"\nWith no label flipped, layerknn flags {flagged.mean():.1%} of the rows.")
    except lk.Error as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
