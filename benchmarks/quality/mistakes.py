"""Compares the label audit with cleanlab on real mistakes: the crowd's labels of CIFAR-10N.

python -m benchmarks.quality.mistakes --data DATA [--all-layers]

The vectors come from a pretrained ResNet-18 at 112 pixels. cleanlab gets the probabilities of a
cross-validated logistic regression on the same vectors, with the better of two penalties. DATA must
hold `cifar10n.csv.gz`, with the columns `image`, `clean` and `aggregate`.
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss, precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import layerknn as lk
from benchmarks.quality.audit import Verdict, cleanlab
from benchmarks.shared import captures, markdown, pretrained

# The audit's settings were chosen on the second part. Figures come from the first.
PARTS = {"scored": slice(0, 8_000), "development": slice(8_000, 11_000)}
PENALTIES = (0.001, 0.01)


def crowd(folder: Path, part: str) -> tuple[pd.DataFrame, np.ndarray]:
    """The labels of one part, and its images."""
    labels = pd.read_csv(folder / "cifar10n.csv.gz")[PARTS[part]]
    data = captures.data("cifar10", folder)
    by_class = np.argsort(data.train_labels, kind="stable").reshape(10, -1)
    ranks = [int(Path(name).stem) for name in labels["image"]]
    return labels, data.train_inputs[by_class[labels["clean"], ranks]]


def vectors(images: np.ndarray, part: str) -> dict[str, np.ndarray]:
    """The default layers of a pretrained ResNet-18. The last is its pooled vector."""
    name = f"activations/resnet18-cifar10n-{part}"
    return captures.cached(name, lambda: pretrained.layers("resnet18", images))


def ours(layers: Mapping[str, np.ndarray], labels: np.ndarray) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch:
        repo = lk.Repository.create(Path(scratch) / "run")
        repo.add(layers, labels)
        frame = lk.audit_labels(repo).sort_values("id")
    return Verdict(*(frame[x].to_numpy() for x in ("suspicion", "flagged", "suggested_label")))


def cross_validated(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The logits of a logistic regression in five folds, with the penalty that fits them best."""
    models = (LogisticRegression(C=penalty, max_iter=60) for penalty in PENALTIES)
    found = [
        cross_val_predict(model, scale(vectors.astype(float)), labels, method="decision_function")
        for model in models
    ]
    return min(found, key=lambda logits: log_loss(labels, np.exp(log_softmax(logits, axis=1))))


def measure(layers: Mapping[str, np.ndarray], labels: np.ndarray, truth: np.ndarray) -> list[list]:
    """A row for each method: average precision, its flags' precision and recall, suggestions."""
    logits, wrong = cross_validated(np.hstack(list(layers.values())), labels), labels != truth
    verdicts = {
        "layerknn": ours(layers, labels),
        "cleanlab, self-confidence": cleanlab(labels, logits, "self_confidence"),
        "cleanlab, normalised margin": cleanlab(labels, logits, "normalized_margin"),
    }
    rows = []
    for method, verdict in verdicts.items():
        shares = (
            average_precision_score(wrong, verdict.suspicion),
            precision_score(wrong, verdict.flagged, zero_division=np.nan),
            verdict.flagged[wrong].mean(),
            (verdict.suggested == truth)[wrong].mean(),
        )
        rows.append([method, *(f"{100 * share:.1f}" for share in shares)])
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="with cifar10n.csv.gz and CIFAR-10"
    )
    parser.add_argument("--part", choices=list(PARTS), default="scored")
    parser.add_argument("--labels", choices=["aggregate", "random1", "worst"], default="aggregate")
    parser.add_argument("--all-layers", action="store_true", help="and not the pooled vector alone")
    arguments = parser.parse_args(argv)
    labels, images = crowd(arguments.data, arguments.part)
    layers = vectors(images, arguments.part)
    layers = layers if arguments.all_layers else dict([layers.popitem()])
    rows = measure(layers, labels[arguments.labels].to_numpy(), labels["clean"].to_numpy())
    header = ["Method", "Average precision", "Flags that are mistakes", "Mistakes flagged"]
    print(markdown.table([*header, "Mistakes with the right suggestion"], rows))


if __name__ == "__main__":
    main()
