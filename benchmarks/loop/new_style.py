"""What is accepted of a first batch in which half of the images are of a new style.

python -m benchmarks.loop.new_style --data DATA [--styles ...] [--seeds ...]

The model is a whole ResNet-18 with a linear head, on CIFAR-10. No label arrives. The surplus's
settings were chosen on the styles that are not the default here, and on seeds below 100.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

import layerknn as lk
from benchmarks.shared import datasets, markdown, pretrained, styles

MAX_RISK = 0.05
# So many images train the head, and as many are held out.
LABELS = 1_500
# Each style's images, and as many photographs, are cut into batches of each size.
HALF, SIZES = 500, (60, 250, 1_000)
HEADER = (
    "Style",
    "Batch",
    "Wrong among accepted",
    "Usual half accepted",
    "The same without the style",
    "Ratio",
    "New half accepted",
)


def _prepared(pixels: np.ndarray) -> torch.Tensor:
    return torch.cat(list(pretrained.enlarged(pixels, styles.SIDE)))


def _classifier(vectors: np.ndarray, labels: np.ndarray) -> torch.nn.Module:
    """ResNet-18, whose head is a logistic regression on these of its vectors."""
    head = LogisticRegression(C=10 / vectors.var(axis=0).sum(), max_iter=300).fit(vectors, labels)
    model = pretrained.frozen("resnet18")
    weights = {"weight": torch.from_numpy(head.coef_), "bias": torch.from_numpy(head.intercept_)}
    model.head.load_state_dict(weights)
    return model


def batches(
    folder: Path | None, names: Sequence[str], seed: int
) -> Iterator[tuple[str, int, np.ndarray]]:
    """For each batch its style and size, and the counts that `row` reads."""
    random, data = np.random.default_rng(seed), datasets.load("cifar10", folder)
    layers, labels = styles.layers(styles.PHOTOGRAPHS, folder)
    pixels = data.train_inputs[styles.rows(styles.PHOTOGRAPHS, len(data.train_labels))]
    train, heldout = random.choice(len(labels), (2, LABELS), replace=False)
    model = _classifier([*layers.values()][-1][train], labels[train])
    usual, new = random.choice(len(data.test_labels), (2, HALF), replace=False)
    photographs = _prepared(data.test_inputs[usual])

    with TemporaryDirectory() as path, warnings.catch_warnings(action="ignore"):
        monitor = lk.Monitor.build(model, (_prepared(pixels[train]), labels[train]), path)
        monitor.fit(
            (_prepared(pixels[heldout]), labels[heldout]), max_risk=MAX_RISK, answer="corrected"
        )
        before = monitor.assess(photographs).accepted
        for style in names:
            changed = _prepared(styles.drawn(style, data.test_inputs[new]))
            for size in SIZES:
                for rows in np.arange(HALF - HALF % (size // 2)).reshape(-1, size // 2):
                    # A monitor of its own, so that no earlier batch gives the change away.
                    inputs = torch.cat([photographs[rows], changed[rows]])
                    result = lk.Monitor.open(path, model).assess(inputs)
                    wrong = result.answer != data.test_labels[np.append(usual[rows], new[rows])]
                    halves = result.accepted.reshape(2, -1).sum(axis=1)
                    errors = wrong[result.accepted].sum()
                    yield style, size, np.array([len(rows), before[rows].sum(), *halves, errors])


def row(counts: np.ndarray) -> list[str]:
    """The figures of `HEADER`, from the sum of some batches' counts."""
    half, before, usual, new, errors = counts
    shares = [errors / max(usual + new, 1), usual / half, before / half]
    return [*(f"{x:.1%}" for x in shares), f"{usual / max(before, 1):.2f}", f"{new / half:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scored = ["sketches", "negatives", "outlines"]
    parser.add_argument("--styles", nargs="+", choices=styles.STYLES, default=scored)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 103))
    datasets.add_data_option(parser)
    arguments, found = parser.parse_args(), defaultdict(list)
    for seed in arguments.seeds:
        for style, size, counts in batches(arguments.data, arguments.styles, seed):
            found[style, size].append(counts)
    print(markdown.table(HEADER, [[*key, *row(np.sum(x, axis=0))] for key, x in found.items()]))


if __name__ == "__main__":
    main()
