"""Checks the budgets and the prediction sets by simulation, beside MAPIE.

python -m benchmarks.quality.guarantees [ARCHITECTURE:DATA:SEED ...] --data DATA

The detector is fitted on the development part of a test set. The rest is the population: each run
draws calibration data from it with replacement, so a threshold's true error rate is known exactly.

MAPIE controls the same error rate at the same confidence, with percentiles of its score as
candidate thresholds. Its figures are from the first 20 draws, with the better of Holm's procedure
and the split fixed sequence. For the rare class, the first class is thinned to 1% of the inputs,
and a run is broken if any of `RARE_BUDGETS` is, or any class's coverage.
"""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from mapie.risk_control import BinaryClassificationController

from benchmarks.shared import datasets, markdown, tables
from layerknn.core.classes import Classes
from layerknn.core.observation import Observation
from layerknn.detector.calibration import CalibrationData
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import Guarantees, Rating, Scores
from layerknn.detector.proof import Coverage, Proof

RISKS = (0.01, 0.02, 0.05)
COVERAGE = 0.95
SAMPLES = 2_000
RUNS = 200
PEER_RUNS = 20
PROCEDURES = ("bonferroni_holm", "split_fixed_sequence")
# MAPIE orders only thresholds whose p-values lie on this grid. Its own ends at 1e-25, which leaves
# out every lax threshold of a model that is far within its budget.
P_VALUES = np.append(np.logspace(-300, -25, 60), np.logspace(-25, 0, 240))
RARE_CLASS, RARE_SHARE, RARE_SAMPLES = 0, 0.01, 10_000
RARE_BUDGETS = {
    "max_risk": 0.05,
    "class_risk": {RARE_CLASS: 0.2},
    "class_miss": {RARE_CLASS: 0.1},
    "coverage": 0.9,
    "coverage_by_class": True,
}


class Population:
    """The scored part of a test set, as a detector that was fitted on `known` sees it."""

    def __init__(self, known: Observation, scored: Observation) -> None:
        self.detector, self.known, self.seen = Detector._fit(known, "evidence"), known, scored
        self._rated = list(self.detector._rated(scored))
        self._known = list(self.detector._rated(known))

    def sample(self, asked: Guarantees) -> CalibrationData:
        return CalibrationData.of(self._rated, [asked], self.detector._scorer.classes)[0]

    def draws(
        self, runs: int, size: int = SAMPLES, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return np.random.default_rng(0).choice(len(self.seen), (runs, size), p=weights)

    def accepted(self, everyone: CalibrationData, draws: np.ndarray) -> np.ndarray:
        """Which of the population each run's proof accepts, (runs, n)."""
        asked, scores, found = everyone.asked, everyone.scores, []
        for rows in draws:
            drawn = Scores(*(column[rows] for column in vars(scores).values()))
            forecast = self.detector._scorer.forecasts[asked.answer]
            proof = Proof(asked, forecast, drawn, everyone.truth[rows], everyone.classes)
            found.append(proof.budget.accepts(scores))
        return np.array(found)

    def budget_row(self, risk: float) -> list[str]:
        cells = []
        for answer in ("model", "corrected"):
            everyone = self.sample(Guarantees(max_risk=risk, answer=answer))
            accepted = self.accepted(everyone, self.draws(RUNS))
            wrong = everyone.scores.answer != everyone.truth
            cells += [((accepted & wrong).sum(1) > risk * accepted.sum(1)).mean(), accepted.mean()]
        [learning], everyone = (
            CalibrationData.of(self._known, [Guarantees()], self.detector._scorer.classes),
            self.sample(Guarantees()),
        )
        for trust in (lambda x: 1 - x.error_probability, lambda x: x.confidence):
            pair = trust(learning), trust(everyone)
            cells.append(max(self._mapie(*pair, risk, procedure) for procedure in PROCEDURES))
        return [f"{risk:.0%}", *_percent(cells)]

    def set_row(self) -> list[str]:
        """The mean coverage and size of the sets: ours, then those on the model's probabilities."""
        cells, said, truth = [], self.seen.outputs, self.seen.truth
        own = np.column_stack([np.exp(said.log_probabilities), np.zeros(len(truth))])
        softmax = Rating(own, said.prediction, np.empty(0), np.zeros(len(truth), bool))
        ours = np.concatenate([rating.set_scores() for _, rating in self._rated])
        for scores in (ours, softmax.set_scores()):
            true = scores[np.arange(len(truth)), truth]
            rules = [Coverage.overall(true[x], truth[x], COVERAGE)[0] for x in self.draws(RUNS)]
            thresholds = [rule.threshold for rule in rules]
            covered, size = (
                np.searchsorted(np.sort(x, None), thresholds, "right") for x in (true, scores)
            )
            cells += [f"{100 * covered.mean() / len(true):.1f}", f"{size.mean() / len(true):.2f}"]
        return cells

    def rare_row(self) -> list[str]:
        """Runs that break any of `RARE_BUDGETS`, and the share accepted: unasked, then asked."""
        truth, classes = self.seen.truth, self.detector._scorer.classes.count
        asked, rare = (
            Guarantees().amended(Classes(classes, None), **RARE_BUDGETS),
            truth == RARE_CLASS,
        )
        weights = np.where(rare, RARE_SHARE / rare.sum(), (1 - RARE_SHARE) / (~rare).sum())
        draws, cells = self.draws(RUNS, RARE_SAMPLES, weights), []
        overall = replace(asked, class_risk=(), class_miss=(), coverage_by_class=False)
        for everyone in (self.sample(overall), self.sample(asked)):
            accepted, answer = self.accepted(everyone, draws), everyone.scores.answer
            errors, broken = accepted & (answer != truth), np.zeros(len(draws), bool)
            for among, of, limit in (
                (np.ones(len(truth)), accepted, asked.max_risk),
                (answer == RARE_CLASS, accepted, asked.class_risk[0].limit),
                (rare, np.ones_like(accepted), asked.class_miss[0].limit),
            ):
                broken |= errors @ (weights * among) > limit * (of @ (weights * among))
            for run, rows in enumerate(draws):
                drawn = replace(everyone, truth=truth[rows], set_scores=everyone.set_scores[rows])
                limits = np.broadcast_to(drawn.coverage().threshold, classes)
                covered = np.bincount(truth, everyone.set_scores <= limits[truth])
                broken[run] |= (covered < asked.coverage * np.bincount(truth)).any()
            cells += [broken.mean(), (accepted @ weights).mean()]
        return _percent(cells)

    def _mapie(self, learning: np.ndarray, trust: np.ndarray, risk: float, procedure: str) -> float:
        """The share that its control of precision accepts, with percentiles as its thresholds."""
        controller = BinaryClassificationController(
            lambda x: np.column_stack([1 - x, x]),
            "precision",
            1 - risk,
            Guarantees().confidence_level,
            list_predict_params=np.quantile(learning, np.arange(100) / 100),
            fwer_method=procedure,
        )
        if procedure == "split_fixed_sequence":
            right = (~self.known.wrong).astype(int)
            controller.learn_fixed_sequence_order(learning, right, P_VALUES, binary=True)
        shares = []
        for rows in self.draws(PEER_RUNS):
            controller.calibrate(trust[rows], (~self.seen.wrong[rows]).astype(int))
            threshold = controller.best_predict_param
            shares.append(0 if threshold is None else (trust >= threshold).mean())
        return float(np.mean(shares))


def thinned(seen: Observation) -> Observation:
    """With so few inputs of `RARE_CLASS` that they are `RARE_SHARE` of all."""
    rare = seen.truth == RARE_CLASS
    return seen[np.flatnonzero(~rare | (rare.cumsum() <= RARE_SHARE * (~rare).sum() + 1))]


def _percent(shares: Sequence[float]) -> list[str]:
    return [f"{100 * share:.1f}" for share in shares]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default every model, with seed 0")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    budgets, sets, rare = [], [], []
    for name, spec in tables.titled(options.models).items():
        seen = tables.searched(spec, options.data).observed()
        known, scored = (seen[rows] for rows in tables.parts(len(seen)))
        # Both sides warn whenever a run accepts nothing.
        with warnings.catch_warnings(action="ignore"):
            population = Population(known, scored)
            budgets += [[name, *population.budget_row(risk)] for risk in RISKS]
            sets.append([name, *population.set_row()])
            rare.append([name, *Population(thinned(known), scored).rare_row()])
    ours = ["Runs over budget, %", "Accepted, %", "Corrected: over budget, %", "Accepted, %"]
    peers = ["MAPIE on our score", "MAPIE on softmax"]
    print(markdown.table(["Model", "Budget", *ours, *peers], budgets), end="\n\n")
    unasked = ["Overall guarantees only: runs that break one, %", "Accepted, %"]
    asked = ["With class guarantees: runs that break one, %", "Accepted, %"]
    print(markdown.table(["Model", *unasked, *asked], rare), end="\n\n")
    print(markdown.table(["Model", "Coverage, %", "Size", "On softmax: coverage, %", "Size"], sets))


if __name__ == "__main__":
    main()
