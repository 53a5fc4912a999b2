"""Checks the budget of `Monitor.from_labelled` by simulation, beside splitting the labels by hand.

python -m benchmarks.labels.unseen

Inputs come from Gaussian clusters, so the chance that any answer is wrong is known exactly. The
model gives only a class, from a few of the features. The verdicts therefore rest on the neighbours,
which is where rows that are one another's neighbours could do the most harm.
"""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import special
from scipy.spatial import distance

import layerknn as lk
from benchmarks.shared import markdown

CLASSES = 3
MAX_RISK = 0.1
JUDGED = 1_000


@dataclass(frozen=True)
class World:
    """Equally likely clusters of unit variance around `centres`, whose classes take turns."""

    centres: np.ndarray

    @classmethod
    def of(cls, clusters: int, features: int, spread: float) -> "World":
        return cls(spread * np.random.default_rng(0).normal(size=(clusters, features)))

    def draw(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        cluster = random.integers(len(self.centres), size=count)
        noise = random.normal(size=(count, self.centres.shape[1]))
        return (self.centres[cluster] + noise).astype(np.float32), cluster % CLASSES

    def posterior(self, inputs: np.ndarray) -> np.ndarray:
        """Given as many of the features as `inputs` has."""
        squares = distance.cdist(inputs, self.centres[:, : inputs.shape[1]], "sqeuclidean")
        return special.softmax(-squares / 2, axis=1).reshape(len(inputs), -1, CLASSES).sum(axis=1)

    def model(self, inputs: np.ndarray) -> np.ndarray:
        return self.posterior(np.asarray(inputs)[:, :3]).argmax(axis=1)

    def outcome(self, monitor: lk.Monitor, inputs: np.ndarray) -> tuple[bool, float]:
        """Whether the budget is broken, and the share accepted."""
        result = monitor.assess(inputs)
        errors = 1 - self.posterior(inputs)[np.arange(len(inputs)), result.answer]
        return errors[
            result.accepted
        ].sum() > MAX_RISK * result.accepted.sum(), result.accepted.mean()


WORLDS = {"3 clusters": World.of(3, 8, 0.7), "60 clusters": World.of(60, 8, 1.5)}


def simulate(world: World, labels: int, runs: int, by_hand: bool = False) -> np.ndarray:
    """Each run's `outcome`. By hand, half the labels are stored and the others go to `fit`."""
    random, outcomes, half = np.random.default_rng(1), [], labels // 2
    for _ in range(runs):
        (x, y), (new, _) = world.draw(labels, random), world.draw(JUDGED, random)
        with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            path, given = Path(folder) / "run", {"max_risk": MAX_RISK, "answer": "corrected"}
            if by_hand:
                monitor = lk.Monitor.build(world.model, (x[:half], y[:half]), path, previews=False)
                monitor.fit((x[half:], y[half:]), **given)
            else:
                monitor = lk.Monitor.from_labelled(
                    world.model, (x, y), path, previews=False, **given
                )
            outcomes.append(world.outcome(monitor, new))
    return np.array(outcomes)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=600)
    parser.add_argument("--runs", type=int, default=100, help="a fifth as many are split by hand")
    options = parser.parse_args(arguments)
    rows = []
    for name, world in WORLDS.items():
        broken, accepted = simulate(world, options.labels, options.runs).T
        by_hand = simulate(world, options.labels, -(-options.runs // 5), by_hand=True)[:, 1]
        shares = (f"{100 * x.mean():.1f}" for x in (accepted, by_hand))
        rows.append([name, f"{broken.sum():.0f} of {options.runs}", *shares])
    print(markdown.table(["Data", "Runs over budget", "Accepted, %", "Split by hand"], rows))


if __name__ == "__main__":
    main()
