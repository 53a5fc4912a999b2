"""How well the detector finds errors, beside every baseline; or with `--study`, by metric and k.

python -m benchmarks.quality.errors [--study] [ARCHITECTURE:DATA:SEED ...] --data DATA

A fixed 40% of each test set is for development, and no figure is scored on it. The rest is scored
in three folds, each by detectors that were fitted on the other 80% of the test set.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import layerknn as lk
from benchmarks.shared import datasets, markdown, tables
from benchmarks.shared.tables import Searched
from layerknn import outputs
from layerknn.evaluate import baselines
from layerknn.evaluate.baselines import Split, Trial
from layerknn.evaluate.comparison import DEFAULT_RISK, OURS, RESAMPLES, compared
from layerknn.evaluate.metrics import METRICS, Ranking, bootstrap

FOLDS = 3
FEW = 500
DRAWS = 5
OURS_ON_FEW = f"{OURS}, fitted on {FEW}"
DISTANCES = ("braycurtis", "euclidean", "manhattan", "cosine")
NEIGHBOURS = (3, 5, 10, 20, 50)


def splits(count: int) -> list[Split]:
    """The rows to fit on, and the rows to score, for each fold."""
    development, scored = tables.parts(count)
    random = np.random.default_rng(0)
    return [
        (random.permutation(np.append(development, np.setdiff1d(scored, fold))), fold)
        for fold in np.array_split(scored, FOLDS)
    ]


def small_splits(count: int) -> list[Split]:
    """Draws of a few development rows to fit on, each with all the scored rows.

    Detectors from so few errors differ in scale, so their scores must not share one ranking.
    """
    development, scored = tables.parts(count)
    random = np.random.default_rng(0)
    return [(random.permutation(development)[:FEW], scored) for _ in range(DRAWS)]


def detected(
    test: Searched, folds: Sequence[Split], k: int = 20, method: str = "evidence"
) -> tuple[np.ndarray, np.ndarray]:
    """The error probabilities and the second opinions for the scored rows."""
    results = [
        lk.Detector.fit(*test.part(known, k), method=method).assess(*test.part(scored, k)[:2])
        for known, scored in folds
    ]
    return (
        np.concatenate([result.error_probability for result in results]),
        np.concatenate([result.second_opinion for result in results]),
    )


@dataclass(frozen=True)
class Run:
    """One model's accuracies, and each score's metrics on the scored rows and on resamples."""

    accuracies: tuple[float, float]
    values: dict[str, np.ndarray]
    resampled: dict[str, np.ndarray]


def run(test: Searched) -> Run:
    count = len(test.labels)
    folds, scored = splits(count), tables.parts(count)[1]
    trial = Trial(test.table.top(20), outputs.read(test.logits, count), test.labels, folds)
    wrong = trial.wrong[scored]
    rankings = {
        name: Ranking(doubt[scored], wrong, claims)
        for name, (doubt, claims) in baselines.scores(trial, test.mahalanobis).items()
    }
    doubt, second_opinion = detected(test, folds)
    rankings[OURS] = Ranking(doubt, wrong, True)
    draws = {f"draw {number}": split for number, split in enumerate(small_splits(count))}
    for name, split in draws.items():
        rankings[name] = Ranking(detected(test, [split])[0], wrong, True)
    values = {name: ranking.metrics(DEFAULT_RISK) for name, ranking in rankings.items()}
    resampled = bootstrap(rankings, len(scored), DEFAULT_RISK, RESAMPLES)
    for found in (values, resampled):
        found[OURS_ON_FEW] = np.mean([found.pop(name) for name in draws], axis=0)
    return Run(
        (1 - wrong.mean(), (second_opinion == test.labels[scored]).mean()), values, resampled
    )


class Summary:
    """The mean over one model's seeds. They share their resamples, since they share a test set."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.seeds = len(runs)
        self.accuracies = np.mean([run.accuracies for run in runs], axis=0)
        names = runs[0].values
        self._values = {name: np.mean([run.values[name] for run in runs], 0) for name in names}
        self._resampled = {
            name: np.mean([run.resampled[name] for run in runs], 0) for name in names
        }
        self.frame = compared(self._values, self._resampled)
        self.best_baseline = str(self.frame.auroc.drop([OURS, OURS_ON_FEW]).idxmax())

    def gain(self, name: str, against: str, metric: str = "auroc") -> str:
        """A difference times 100, with its paired 95% interval."""
        frame = 100 * compared(self._values, self._resampled, against)
        low, high = (frame[f"{metric}_diff_{end}"][name] for end in ("low", "high"))
        return f"{frame[metric][name] - frame[metric][against]:+.2f} [{low:+.2f}, {high:+.2f}]"

    def percent(self, name: str, metric: str = "auroc") -> str:
        return f"{100 * self.frame[metric][name]:.2f}"


def comparison(groups: dict[str, list[str]], folder: Path | None) -> None:
    summaries = [
        Summary([run(tables.searched(spec, folder)) for spec in specs]) for specs in groups.values()
    ]

    def show(corner: str, rows: dict[str, Callable[[Summary], object]]) -> None:
        cells = [[name, *map(cell, summaries)] for name, cell in rows.items()]
        print(markdown.table([corner, *groups], cells), end="\n\n")

    show(
        "",
        {
            "Seeds": lambda s: s.seeds,
            "Accuracy": lambda s: f"{100 * s.accuracies[0]:.2f}",
            "Accuracy of the second opinion": lambda s: f"{100 * s.accuracies[1]:.2f}",
            "AUROC of softmax": lambda s: s.percent("softmax"),
            f"AUROC of {OURS}": lambda s: f"**{s.percent(OURS)}**",
            "Less softmax's": lambda s: s.gain(OURS, "softmax"),
            "Best baseline": lambda s: s.best_baseline,
            "Less the best baseline's": lambda s: s.gain(OURS, s.best_baseline),
            f"Fitted on {FEW}, less softmax's": lambda s: s.gain(OURS_ON_FEW, "softmax"),
            "Calibration error": lambda s: s.percent(OURS, "calibration_error"),
            "Log loss less temperature scaling's": lambda s: s.gain(
                OURS, "temperature scaling", "log_loss"
            ),
        },
    )
    scores = summaries[0].frame.index
    rows = [[name, *(summary.percent(name) for summary in summaries)] for name in scores]
    print(markdown.table(["AUROC", *groups], rows), end="\n\n")
    rows = [
        [
            metric,
            *(f"{s.percent('softmax', metric)} → {s.percent(OURS, metric)}" for s in summaries),
        ]
        for metric in METRICS[1:]
    ]
    print(markdown.table([f"softmax → {OURS}", *groups], rows))


def study(groups: dict[str, list[str]], folder: Path | None) -> None:
    """The AUROC of both methods for each metric at k = 20, and for each k with Bray-Curtis."""
    settings = [(metric, 20) for metric in DISTANCES]
    settings += [(DISTANCES[0], k) for k in NEIGHBOURS if k != 20]

    def aurocs(spec: str, metric: str, k: int) -> list[float]:
        test = tables.searched(spec, folder, metric)
        count = len(test.labels)
        wrong = (test.logits.argmax(axis=1) != test.labels)[tables.parts(count)[1]]
        doubts = (detected(test, splits(count), k, method)[0] for method in ("evidence", "paper"))
        return [100 * Ranking(doubt, wrong).auroc() for doubt in doubts]

    columns = [
        np.mean([[aurocs(spec, *setting) for setting in settings] for spec in specs], axis=0)
        for specs in groups.values()
    ]
    rows = [
        [*setting, *(f"{evidence:.2f} ({paper:.2f})" for evidence, paper in cells)]
        for setting, *cells in zip(settings, *columns, strict=True)
    ]
    print(markdown.table(["Metric", "k", *groups], rows))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default five models, with seeds 0 to 2")
    parser.add_argument("--study", action="store_true")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    groups = tables.by_model(options.models, seeds=1 if options.study else 3)
    (study if options.study else comparison)(groups, options.data)


if __name__ == "__main__":
    main()
