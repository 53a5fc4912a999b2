"""Repositories of up to a million rows: shifted and mirrored CIFAR-10 through the paper's CNN."""

import json
import shutil
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets

FOLDER = datasets.CACHE / "scale"
LAYERS = ["pool1", "pool2", "fc", "output"]
STEP = 12_500
SHIFTS = [(0, 0), *(s for s in product((-2, 0, 2), repeat=2) if any(s)), (1, 1)]


def peak_bytes() -> int:
    """The most that this process has had resident, mapped files included: Linux's `VmHWM`."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def augmented(data: datasets.Data, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    side = data.train_inputs.shape[2]
    for (down, right), mirror in product(SHIFTS, (1, -1)):
        for start in range(0, len(data.train_labels), STEP):
            part = slice(start, start + min(STEP, rows))
            padded = np.pad(data.train_inputs[part], [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect")
            moved = padded[:, :, 2 + down : 2 + down + side, 2 + right : 2 + right + side]
            yield np.ascontiguousarray(moved[..., ::mirror]), data.train_labels[part]
            rows -= len(moved)
            if not rows:
                return


def build(rows: int, folder: Path | None) -> None:
    """Writes the repository of `rows` rows, what that took, and the test set's activations."""
    from benchmarks.shared import training

    data = datasets.load("cifar10", folder)
    model = training.trained("cnn", data, 0)
    shutil.rmtree(FOLDER / str(rows), ignore_errors=True)
    repository = lk.Repository.create(FOLDER / str(rows))
    seconds = {"capture": 0.0, "store": 0.0}
    for images, labels in augmented(data, rows):
        start = time.process_time()
        activations = lk.capture(model, training.batches(images, size=64), LAYERS)
        captured = time.process_time()
        repository.add(activations, labels)
        seconds["capture"] += captured - start
        seconds["store"] += time.process_time() - captured
    cost = json.dumps({**seconds, "peak": peak_bytes()})
    test = lk.capture(model, training.batches(data.test_inputs, size=64), LAYERS)
    np.savez(FOLDER / "test.npz", labels=data.test_labels, **test)
    (FOLDER / f"{rows}.json").write_text(cost)


def test_set(count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The activations and labels of `count` test images. The layer `output` holds the logits.

    They are evenly spaced, because a test set that comes in class folders is sorted by class.
    """
    with np.load(FOLDER / "test.npz") as saved:
        rows = np.arange(count) * len(saved["labels"]) // count
        return {layer: saved[layer][rows] for layer in LAYERS}, saved["labels"][rows]


def error_auroc(table: lk.NeighborTable, outputs: np.ndarray, labels: np.ndarray) -> float:
    """How well the detector tells wrong predictions from right ones, in percent, over 3 folds."""
    from sklearn.metrics import roc_auc_score

    folds, scores = np.random.default_rng(0).permutation(len(labels)) % 3, np.empty(len(labels))
    for scored in folds == np.arange(3)[:, None]:
        detector = lk.Detector.fit(table[~scored], outputs[~scored], labels[~scored])
        scores[scored] = detector.assess(table[scored], outputs[scored]).error_probability
    return 100 * float(roc_auc_score(outputs.argmax(axis=1) != labels, scores))
