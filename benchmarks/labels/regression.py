"""Compares `Monitor.from_labelled` without a model with logistic regression on the same labels.

python -m benchmarks.labels.regression [--seeds 10] [--labels 500 1000 2500] --data DATA

Both get the same vectors, of length 1 as a named encoder gives them, and are judged on 5,000 other
inputs. layerknn has its default settings, which were chosen on the seeds 100 to 102.

At the best threshold, the regression is trained on all labels with a C from cross-validation, and
gets the better of its largest probability and its margin. For a proven threshold, it is trained on
a half or two thirds of them, whichever does better, and the others prove the threshold by
layerknn's tests.
"""

import argparse
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import layerknn as lk
from benchmarks.loop import changes
from benchmarks.quality.errors import Score
from benchmarks.shared import datasets, markdown, styles
from layerknn.detector.forecast import STEPS, Tally
from layerknn.evaluate.metrics import METRICS, Ranking

MAX_RISK, ALPHA = 0.05, 0.1
JUDGED = 5_000
# For vectors whose total variance is 1.
STRENGTHS = (1, 3, 10, 30, 100, 300, 1_000)
# The shares of the labels that may train the regression, while the others prove its threshold.
TRAINED = (1 / 2, 2 / 3)

Labelled = tuple[np.ndarray, np.ndarray]


class Outcome(NamedTuple):
    """Percentages to review, and whether the proven threshold broke the budget."""

    best: float
    proven: float
    broken: bool


def questions(folder: Path | None) -> Labelled:
    """Banking77, as MiniLM's vectors."""
    found = changes._questions(folder)
    return found["x"], found["y"]


def photographs(folder: Path | None) -> Labelled:
    """CIFAR-10, as the vectors that enter the head of a frozen ResNet-18."""
    layers, labels = styles.layers(styles.PHOTOGRAPHS, folder)
    return [*layers.values()][-1], labels


SETS: dict[str, Callable[[Path | None], Labelled]] = {
    "Banking77": questions,
    "CIFAR-10": photographs,
}


def _decided(accepted: np.ndarray, wrong: np.ndarray) -> tuple[float, bool]:
    return 100 * (1 - accepted.mean()), bool(wrong[accepted].sum() > MAX_RISK * accepted.sum())


def ours(known: Labelled, new: Labelled) -> Outcome:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "run"
        monitor = lk.Monitor.from_labelled(None, known, path, np.asarray, MAX_RISK, previews=False)
        result = monitor.assess(new[0])
    wrong = result.answer != new[1]
    best = Score(result.answer_error_probability, wrong).load(MAX_RISK)
    return Outcome(best, *_decided(result.accepted, wrong))


def _scores(model: LogisticRegression, x: np.ndarray, y: np.ndarray) -> list[Score]:
    """By the largest probability, and by its margin over the next."""
    second, first = np.sort(model.predict_proba(x))[:, -2:].T
    wrong = model.predict(x) != y
    return [Score(1 - first, wrong), Score(1 - first + second, wrong)]


def _fitted(strength: float, x: np.ndarray, y: np.ndarray) -> LogisticRegression:
    return LogisticRegression(C=strength, max_iter=500).fit(x, y)


def _strength(x: np.ndarray, y: np.ndarray) -> float:
    """The C whose better score has the least area under the risk curve, in five folds."""
    areas = np.zeros((len(STRENGTHS), 2))
    for train, test in KFold(5).split(x):
        model = LogisticRegression(max_iter=500, warm_start=True)
        for row, strength in zip(areas, STRENGTHS, strict=True):
            model.set_params(C=strength).fit(x[train], y[train])
            rankings = (Ranking(s.doubt, s.wrong) for s in _scores(model, x[test], y[test]))
            row += [ranking.metrics(0)[METRICS.index("aurc")] for ranking in rankings]
    return STRENGTHS[areas.min(axis=1).argmin()]


def _proven(held_out: Score, new: Score) -> tuple[float, bool]:
    """layerknn's binomial tests, which here may begin where they do best in hindsight."""
    thresholds = np.unique(np.quantile(held_out.doubt, np.arange(1, STEPS + 1) / STEPS))
    tally = Tally.of(thresholds, held_out.doubt, held_out.wrong)
    last = tally.laxest(int(tally.p_values(MAX_RISK).argmin()), MAX_RISK, ALPHA)
    return _decided(new.doubt <= (-1 if last is None else thresholds[last]), new.wrong)


def regression(known: Labelled, new: Labelled) -> list[Outcome]:
    """An outcome for each split and score. All have the best load of the better score."""
    centre, spread = known[0].mean(axis=0), np.sqrt(known[0].var(axis=0).sum())
    (x, y), judged = (((inputs - centre) / spread, labels) for inputs, labels in (known, new))
    strength = _strength(x, y)
    best = min(score.load(MAX_RISK) for score in _scores(_fitted(strength, x, y), *judged))
    outcomes = []
    for count in (round(share * len(y)) for share in TRAINED):
        model = _fitted(strength, x[:count], y[:count])
        pairs = zip(_scores(model, x[count:], y[count:]), _scores(model, *judged), strict=True)
        outcomes += [Outcome(best, *_proven(*pair)) for pair in pairs]
    return outcomes


def compared(data: Labelled, labels: int, seeds: int) -> tuple[np.ndarray, np.ndarray]:
    """Each seed's outcome for layerknn, and for the regression at its best split and score."""
    vectors, truth = data[0] / np.linalg.norm(data[0], axis=1, keepdims=True), data[1]
    own, rival = [], []
    for seed in range(seeds):
        order = np.random.default_rng(seed).permutation(len(truth))[: labels + JUDGED]
        known, new = ((vectors[rows], truth[rows]) for rows in np.split(order, [labels]))
        with warnings.catch_warnings(action="ignore"):
            own.append(ours(known, new))
            rival.append(regression(known, new))
    ways = np.array(rival)
    return np.array(own), ways[:, ways[:, :, 1].mean(axis=0).argmin()]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--labels", type=int, nargs="+", default=[500, 1_000, 2_500])
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    rows, means = [], []
    for name, read in SETS.items():
        data = read(options.data)
        for labels in options.labels:
            own, rival = compared(data, labels, options.seeds)
            ratios = own[:, 0] / rival[:, 0]
            means.append(own[:, 0].mean() / rival[:, 0].mean())
            best, proven = ([f"{x[:, place].mean():.1f}" for x in (rival, own)] for place in (0, 1))
            broken = [f"{x[:, 2].sum():.0f}" for x in (rival, own)]
            ratio = [f"{means[-1]:.2f}", f"{(ratios > 1).sum()}", f"{ratios.max():.2f}"]
            rows.append([name, f"{labels:,}", *best, *ratio, *proven, *broken])
    best = [
        "Best threshold: regression",
        "layerknn",
        "Ratio",
        "Seeds that layerknn lost",
        "Worst ratio",
    ]
    proven = [
        "Proven threshold: regression",
        "layerknn",
        "Seeds over budget: regression",
        "layerknn",
    ]
    print(markdown.table(["Data", "Labels", *best, *proven], rows))
    print(f"\nThe mean of the ratios is {np.mean(means):.3f}.")


if __name__ == "__main__":
    main()
