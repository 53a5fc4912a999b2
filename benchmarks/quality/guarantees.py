"""Checks the error budget and the prediction sets by simulation, beside MAPIE on softmax.

python -m benchmarks.quality.guarantees [ARCHITECTURE:DATA:SEED ...] --data DATA

The detector is fitted on the development part of a test set. The rest is the population: each run
draws calibration data from it with replacement, so a threshold's true error rate is known exactly.
"""

import argparse
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from mapie.risk_control import BinaryClassificationController
from scipy import special

import layerknn as lk
from benchmarks.shared import datasets, markdown, tables
from benchmarks.shared.tables import Searched
from layerknn import outputs
from layerknn.detect.budget import Budget
from layerknn.detect.conformal import Coverage
from layerknn.detect.detector import judge_of
from layerknn.detect.judge import error_probability
from layerknn.observation import Observation

RISKS = (0.01, 0.02, 0.05)
CONFIDENCE_LEVEL = 0.9
COVERAGE = 0.95
SAMPLES = 2_000
RUNS = 1_000
PEER_RUNS = 50


class Population:
    """The scored part of a test set, as the detector and the model see it."""

    def __init__(self, test: Searched) -> None:
        development, scored = tables.parts(len(test.labels))
        self.detector = lk.Detector.fit(*test.part(development))
        table, logits, self.labels = test.part(scored)
        said = outputs.read(logits, len(scored))
        # What `Detector.calibrate` computes, once for all runs.
        self.shares = judge_of(self.detector).model.shares(Observation.of(table, logits))
        self.doubt = error_probability(self.shares, said.prediction)
        self.wrong = said.prediction != self.labels
        self.probabilities = np.exp(said.log_probabilities)
        _, logits, labels = test.part(development)
        self._learning = special.softmax(logits.astype(float), axis=1), logits.argmax(1) == labels

    def draws(self, runs: int) -> np.ndarray:
        return np.random.default_rng(0).integers(len(self.wrong), size=(RUNS, SAMPLES))[:runs]

    def ours(self, risk: float) -> Callable[[np.ndarray], np.ndarray]:
        """From the rows to calibrate on, to which of the population's predictions are accepted."""
        calibrate = partial(Budget.calibrate, judge_of(self.detector).forecast)
        return lambda rows: calibrate(
            self.doubt[rows], self.wrong[rows], risk, CONFIDENCE_LEVEL
        ).accepts(self.doubt)

    def mapie(self, risk: float, fwer_method: str) -> Callable[[np.ndarray], np.ndarray]:
        """The same by MAPIE's control of precision, with the confidence's percentiles as grid."""
        probabilities, right = self._learning
        controller = BinaryClassificationController(
            lambda p: np.column_stack([1 - p.max(axis=1), p.max(axis=1)]),
            "precision",
            1 - risk,
            CONFIDENCE_LEVEL,
            list_predict_params=np.quantile(probabilities.max(axis=1), np.arange(100) / 100),
            fwer_method=fwer_method,
        )
        if fwer_method == "split_fixed_sequence":
            controller.learn_fixed_sequence_order(probabilities, right.astype(int), binary=True)

        def accepted(rows: np.ndarray) -> np.ndarray:
            controller.calibrate(self.probabilities[rows], (~self.wrong[rows]).astype(int))
            threshold = controller.best_predict_param
            return self.probabilities.max(axis=1) >= (np.inf if threshold is None else threshold)

        return accepted

    def budget_row(self, risk: float) -> list[str]:
        ours = np.array([*map(self.ours(risk), self.draws(RUNS))])
        broken = (ours & self.wrong).sum(axis=1) > risk * ours.sum(axis=1)
        peers = [
            np.mean([*map(self.mapie(risk, method), self.draws(PEER_RUNS))])
            for method in ("bonferroni_holm", "split_fixed_sequence")
        ]
        return [f"{risk:.0%}", *(f"{100 * x:.1f}" for x in (broken.mean(), ours.mean(), *peers))]

    def set_row(self) -> list[str]:
        """The mean coverage and size of the sets: ours, then those on the model's probabilities."""
        cells = []
        for shares in (self.shares, self.probabilities):
            scores = 1 - shares[np.arange(len(shares)), self.labels]
            rules = [Coverage.calibrate(scores[rows], COVERAGE) for rows in self.draws(RUNS)]
            covered = np.mean([scores <= rule.threshold for rule in rules])
            size = np.mean([rule.sets(shares).sum() / len(shares) for rule in rules])
            cells += [f"{100 * covered:.2f}", f"{size:.2f}"]
        return cells


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default five models, with seed 0")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    budgets, sets = [], []
    for name, specs in tables.by_model(options.models, seeds=1).items():
        for spec in specs:
            population = Population(tables.searched(spec, options.data))
            # Both sides warn whenever a run accepts nothing.
            with warnings.catch_warnings(action="ignore"):
                budgets += [[name, *population.budget_row(risk)] for risk in RISKS]
            sets.append([name, *population.set_row()])
    peers = ["MAPIE, Holm", "MAPIE, split fixed sequence"]
    header = ["Model", "Budget", "Runs over budget, %", "Accepted, %", *peers]
    print(markdown.table(header, budgets), end="\n\n")
    print(markdown.table(["Model", "Coverage, %", "Size", "On softmax: coverage, %", "Size"], sets))


if __name__ == "__main__":
    main()
