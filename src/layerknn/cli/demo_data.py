"""The demo's parts: scikit-learn's digits, a small network, and ten days of made-up work."""

import time
import warnings
from collections import OrderedDict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from layerknn.core.classes import UNKNOWN
from layerknn.detector.assessment import Assessment
from layerknn.monitor.monitor import Monitor

TRAINING, HELD_OUT = 800, 500
EPOCHS = 20
SHOWN, NEIGHBOURS = 8, 5
MAX_RISK, SPOT_CHECK = 0.04, 0.3
USUAL_DAYS, DRIFTED_DAYS = 7, 3
SMUDGED, CROSSES = 80, 15

Digits = tuple[np.ndarray, np.ndarray]
"""Images of shape (n, 1, 8, 8), from 0 to 1, and their labels."""


def digits() -> list[Digits]:
    """Those to train on, those to fit the detector on, and new ones."""
    loaded = load_digits()
    order = np.random.default_rng(0).permutation(len(loaded.target))
    images = (loaded.images[:, None] / 16).astype(np.float32)
    parts = np.split(order, [TRAINING, TRAINING + HELD_OUT])
    return [(images[rows], loaded.target[rows]) for rows in parts]


def built(training: Digits, folder: Path) -> Monitor:
    """A monitor of a newly trained network: a CNN if torch is installed, or else a perceptron."""
    if find_spec("torch"):
        return Monitor.build(_cnn(training), training, folder)
    flatten = FunctionTransformer(lambda images: images.reshape(len(images), -1))
    network = MLPClassifier((64, 48, 32), batch_size=32, max_iter=2 * EPOCHS, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = make_pipeline(flatten, network).fit(*training)

    def hidden_layers(images: np.ndarray) -> dict[str, np.ndarray]:
        layers = {"pixels": (values := flatten.transform(images))}
        for depth, weights in enumerate(network.coefs_[:-1]):
            values = (values @ weights + network.intercepts_[depth]).clip(0)
            layers[f"fc{depth + 1}"] = values
        return layers

    return Monitor.build(model, training, folder, encoder=hidden_layers)


def aurocs(result: Assessment, truth: np.ndarray) -> dict[str, float]:
    """How well each score tells the wrong predictions from the right ones."""
    doubts = {"softmax": -result.confidence, "layerknn": result.error_probability}
    return {name: roc_auc_score(result.prediction != truth, x) for name, x in doubts.items()}


def doubtful(result: Assessment, truth: np.ndarray) -> pd.DataFrame:
    """The most doubtful predictions, with their nearest neighbours' labels in each layer."""
    rows = (-result.error_probability).argsort()[:SHOWN]
    worst = result[rows]
    columns: dict[str, Any] = {
        "true": truth[rows],
        "predicted": worst.prediction,
        "softmax": worst.confidence,
        "P(error)": worst.error_probability,
    }
    for index, layer in enumerate(worst.table.layers):
        nearest = worst.table.labels[:, index, :NEIGHBOURS]
        columns[layer.removeprefix("encoder.")] = ["".join(map(str, x)) for x in nearest]
    return pd.DataFrame(columns)


def fill_journal(monitor: Monitor, new: Digits) -> None:
    """Records a batch for each of the past days, and answers all items but the last day's."""
    pipeline, random = monitor._pipeline(monitor._state), np.random.default_rng(0)
    days, first = _days(*new, random), 0
    for ago, (inputs, truth) in zip(range(len(days))[::-1], days, strict=True):
        batch = {"inputs": inputs, "id": np.arange(first, first := first + len(inputs))}
        (block,) = pipeline.observe(batch, pipeline.options_to_record({}))
        # `assess(record=True)` does the same, but cannot date its records back.
        judged, then = pipeline.judged(block), time.time() - ago * 86_400
        numbers = pipeline.record(block, *judged, SPOT_CHECK, now=then, random=random)
        if ago:
            queued = np.isin(numbers, monitor.queue().index)
            monitor.review(numbers[queued], truth[queued])


def _days(images: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> list[Digits]:
    """On the last days the digits are smudged, and some are crosses, which belong to no class."""
    days = [(images[x], labels[x]) for x in np.array_split(range(len(labels)), USUAL_DAYS)]
    cross = np.maximum(np.eye(8), np.eye(8)[::-1])
    for rows in random.choice(len(labels), (DRIFTED_DAYS, SMUDGED), replace=False):
        smudged = (images[rows] + np.roll(images[rows], 1, axis=3)) / 2
        crosses = cross * random.uniform(0.6, 1, (CROSSES, 1, 8, 8))
        truth = np.append(labels[rows], [UNKNOWN] * CROSSES)
        days.append((np.concatenate([smudged, crosses], dtype=np.float32), truth))
    return days


def _cnn(training: Digits) -> Any:
    torch = import_module("torch")
    torch.manual_seed(0)
    nn, (images, labels) = torch.nn, map(torch.as_tensor, training)
    model = nn.Sequential(
        OrderedDict(
            conv1=nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            fc=nn.Sequential(nn.Linear(128, 64), nn.ReLU()),
            output=nn.Linear(64, 10),
        )
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model
