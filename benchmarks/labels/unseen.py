"""Checks the budget of `Monitor.from_labelled`, and compares it with splitting the labels by hand.

python -m benchmarks.labels.unseen [--labels 600] [--runs 100] --data DATA

In the simulated worlds the chance that any answer is wrong is known exactly. Their model gives only
a class, from a few of the features. The verdicts therefore rest on the neighbours, which is where
rows that are one another's neighbours could do the most harm.
"""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from scipy import special
from scipy.spatial import distance

import layerknn as lk
from benchmarks.shared import captures, datasets, markdown

CLASSES = 3
MAX_RISK = 0.1
JUDGED = 1_000
# The shares of the labels that a split by hand stores. The others go to `fit`.
STORED = (1 / 3, 1 / 2, 2 / 3)

# Labelled inputs and their labels, then other inputs and each one's probability of every class.
Draw = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Clusters:
    """Equally likely clusters of unit variance around `centres`, whose classes take turns."""

    centres: np.ndarray
    encoder = None

    @classmethod
    def of(cls, clusters: int, features: int, spread: float) -> Self:
        return cls(spread * np.random.default_rng(0).normal(size=(clusters, features)))

    def draw(self, count: int, random: np.random.Generator) -> Draw:
        cluster = random.integers(len(self.centres), size=count + JUDGED)
        noise = random.normal(size=(len(cluster), self.centres.shape[1]))
        known, new = np.split((self.centres[cluster] + noise).astype(np.float32), [count])
        return known, cluster[:count] % CLASSES, new, self._posterior(new)

    def model(self, inputs: np.ndarray) -> np.ndarray:
        return self._posterior(np.asarray(inputs)[:, :3]).argmax(axis=1)

    def _posterior(self, inputs: np.ndarray) -> np.ndarray:
        """Given as many of the features as `inputs` has."""
        squares = distance.cdist(inputs, self.centres[:, : inputs.shape[1]], "sqeuclidean")
        return special.softmax(-squares / 2, axis=1).reshape(len(inputs), -1, CLASSES).sum(axis=1)


@dataclass(frozen=True)
class Images:
    """Scored CIFAR-10 images. An input is the frozen ResNet-18's logits and DINOv2's vector."""

    inputs: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, folder: Path | None) -> Self:
        data = captures.data(captures.PART, folder)
        logits = captures.of_test_set(f"resnet18:{captures.PART}:0", folder).outputs
        *_, vectors = captures.frozen("dinov2", data, "test").values()
        scored = captures.parts(len(logits))[1]
        return cls(np.hstack([logits, vectors])[scored], data.test_labels[scored])

    def draw(self, count: int, random: np.random.Generator) -> Draw:
        known, new = np.split(random.permutation(len(self.labels)), [count])
        x, y = self.inputs, self.labels
        return x[known], y[known], x[new], np.eye(10)[y[new]]

    def model(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs)[:, :10]

    def encoder(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs)[:, 10:]


WORLDS = {"3 clusters": Clusters.of(3, 8, 0.7), "60 clusters": Clusters.of(60, 8, 1.5)}


def simulate(world: Clusters | Images, labels: int, runs: int, stored: float = 1) -> np.ndarray:
    """Each run's error rate among accepted answers, and its share accepted, (runs, 2)."""
    random, outcomes, count = np.random.default_rng(1), [], round(stored * labels)
    built: dict[str, Any] = {"encoder": world.encoder, "previews": False}
    asked: dict[str, Any] = {"max_risk": MAX_RISK, "answer": "corrected"}
    for _ in range(runs):
        x, y, new, truth = world.draw(labels, random)
        with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path = Path(folder) / "run"
            if count < labels:
                monitor = lk.Monitor.build(world.model, (x[:count], y[:count]), path, **built)
                monitor.fit((x[count:], y[count:]), **asked)
            else:
                monitor = lk.Monitor.from_labelled(world.model, (x, y), path, **built, **asked)
            result = monitor.assess(new)
        errors = 1 - truth[np.arange(len(new)), result.answer][result.accepted]
        outcomes.append([errors.sum() / max(len(errors), 1), len(errors) / len(new)])
    return np.array(outcomes)


def row(world: Clusters | Images, labels: int, runs: int) -> list[str]:
    """The shares accepted are of the same draws: the first fifth."""
    (errors, accepted), few = simulate(world, labels, runs).T, -(-runs // 5)
    shares = [accepted[:few], *(simulate(world, labels, few, x)[:, 1] for x in STORED)]
    return [f"{(errors > MAX_RISK).sum()} of {runs}", *(f"{100 * x.mean():.1f}" for x in shares)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=600)
    parser.add_argument("--runs", type=int, default=100, help="a fifth as many are split by hand")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    worlds = {**WORLDS, "CIFAR-10": Images.of(options.data)}
    rows = [[name, *row(world, options.labels, options.runs)] for name, world in worlds.items()]
    by_hand = [f"By hand, storing {share:.0%}" for share in STORED]
    print(markdown.table(["Data", "Runs over budget", "Accepted, %", *by_hand], rows))


if __name__ == "__main__":
    main()
