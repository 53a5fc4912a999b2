"""How well the detector finds errors and how much review it leaves, beside every rival.

python -m benchmarks.quality.errors [ARCHITECTURE:DATA:SEED ...] [--figure FILE] --data DATA

A fixed 40% of each test set is for development, and no figure is scored on it. The rest is scored
in three folds, each by detectors that were fitted on the other 80% of the test set.

The intervals are paired 95% bootstrap intervals over the test inputs, and leave out the variation
between trainings. The calibration error is the mean gap between `error_probability` and the error
rate in 15 bins, beside what chance alone would leave. Plain Mahalanobis distance may rank errors
below chance, since it is meant for inputs of another kind.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy import stats

from benchmarks.shared import captures, datasets, markdown, tables
from layerknn.core import neighbours
from layerknn.core.observation import Observation
from layerknn.detector.detector import Detector
from layerknn.detector.guarantees import ANSWERS, Guarantees
from layerknn.evaluate import baselines
from layerknn.evaluate.baselines import LabelledPredictions, Split
from layerknn.evaluate.comparison import DEFAULT_RISK, OURS
from layerknn.evaluate.metrics import METRICS, Ranking

FOLDS = 3
FEW = 500
DRAWS = 5
RESAMPLES = 500
BUDGETS = (0.01, DEFAULT_RISK, 0.05)
# A model's second row stores only a part of its training set, since the encoder is slow.
ADDITIONS = {
    "cnn:fashion": [("fashion", "view")],
    "cnn:cifar10": [("cifar10", "view"), (captures.PART, "dinov2")],
    "resnet:cifar10": [("cifar10", "view"), (captures.PART, "dinov2")],
    "minilm:banking77": [("banking77", "minilm12")],
    "resnet18:cifar10-part": [(captures.PART, "dinov2")],
    "dinov2:cifar10-part": [(captures.PART, "resnet18")],
    "audio:digits": [("digits", "view")],
}


def splits(count: int) -> list[Split]:
    """The rows to fit on, and the rows to score, for each fold."""
    development, scored = tables.parts(count)
    random = np.random.default_rng(0)
    return [
        (random.permutation(np.append(development, np.setdiff1d(scored, fold))), fold)
        for fold in np.array_split(scored, FOLDS)
    ]


def small_splits(count: int) -> list[Split]:
    """Draws of a few development rows to fit on, each with all the scored rows."""
    development, scored = tables.parts(count)
    random = np.random.default_rng(0)
    return [(random.permutation(development)[:FEW], scored) for _ in range(DRAWS)]


@dataclass(frozen=True)
class Score:
    """A doubt about each scored answer, which is infinite if that must never be accepted."""

    doubt: np.ndarray
    wrong: np.ndarray

    def auroc(self) -> float:
        return 100 * Ranking(self.doubt, self.wrong).auroc()

    def load(self, budget: float = DEFAULT_RISK) -> float:
        """The percentage left for review by the best threshold in hindsight."""
        shares, risks = Ranking(self.doubt, self.wrong).risk_coverage()
        within = (risks <= budget) & (shares <= np.isfinite(self.doubt).mean())
        return 100 * (1 - shares.max(where=within, initial=0))

    def calibration_errors(self) -> tuple[float, float]:
        """Its own, and the mean of what chance leaves if errors follow the doubts exactly."""
        drawn = np.random.default_rng(0).random((50, len(self.doubt))) < self.doubt
        found = [Ranking(self.doubt, x, True).metrics(0) for x in (self.wrong, *drawn)]
        own, *ideal = np.array(found)[:, METRICS.index("calibration_error")]
        return own, float(np.nanmean(ideal))

    def gain(self, other: Self) -> str:
        """The difference in AUROC, with its paired 95% bootstrap interval."""
        ours, theirs = (Ranking(x.doubt, x.wrong) for x in (self, other))
        random, count = np.random.default_rng(0), len(self.doubt)
        draws = (random.integers(count, size=count) for _ in range(RESAMPLES))
        gains = [100 * (ours.auroc(rows) - theirs.auroc(rows)) for rows in draws]
        low, high = np.nanpercentile(gains, [2.5, 97.5])
        return f"{self.auroc() - other.auroc():+.2f} ({low:+.2f} to {high:+.2f})"


@dataclass(frozen=True)
class Detected:
    """The detector's error probability, and the doubts that decide on each kind of answer."""

    errors: Score
    model: Score
    corrected: Score

    @classmethod
    def of(cls, seen: Observation, folds: Sequence[Split]) -> Self:
        parts = []
        for known, scored in folds:
            for block, rating in Detector._fit(seen[known], "evidence")._rated(seen[scored]):
                each = (rating.scores(Guarantees(answer=answer)) for answer in ANSWERS)
                pairs = [(x.doubt, x.answer != block.truth) for x in each]
                parts.append([(rating.error_probability, block.wrong), *pairs])
        columns = zip(*parts, strict=True)
        return cls(*(Score(*map(np.concatenate, zip(*x, strict=True))) for x in columns))


@dataclass(frozen=True)
class Addition:
    """The detector with an encoder or a view, and softmax on the same inputs."""

    name: str
    softmax: Score
    ours: Detected


@dataclass(frozen=True)
class Result:
    """One model's scores. `labels` is how many each fold learnt from."""

    labels: int
    rivals: Mapping[str, Score]
    ours: Detected
    neighbours_only: Score
    on_few: Sequence[Detected]
    additions: Sequence[Addition]

    @property
    def softmax(self) -> Score:
        return self.rivals["softmax"]


def measured(spec: str, folder: Path | None) -> Result:
    seen, repository = tables.searched(spec, folder).observed(), captures.repository(spec, folder)
    folds, scored = splits(len(seen)), tables.parts(len(seen))[1]
    from_vectors = captures.cached(
        f"searched/{captures.stem(spec, folder)}-rivals",
        lambda: baselines.from_vectors(
            repository, replace(seen, vectors=captures.of_test_set(spec, folder))
        ),
    )
    found = baselines.scores(
        LabelledPredictions(seen.table, seen.outputs, seen.truth, folds), from_vectors
    )
    plain = replace(seen, table=neighbours.without_evidence(seen.table))
    return Result(
        len(folds[0][0]),
        {name: Score(doubt[scored], seen.wrong[scored]) for name, (doubt, _) in found.items()},
        Detected.of(seen, folds),
        Detected.of(plain, folds).errors,
        [Detected.of(seen, [split]) for split in small_splits(len(seen))],
        [_added(spec, folder, *x) for x in ADDITIONS.get(spec.rpartition(":")[0], ())],
    )


def _added(spec: str, folder: Path | None, data: str, name: str) -> Addition:
    architecture, own, seed = spec.split(":")
    spec = f"{architecture}:{data}:{seed}"
    test = (
        tables.with_view(spec, folder)
        if name == "view"
        else tables.with_encoder(spec, folder, name)
    )
    seen = test.observed()
    scored = seen[tables.parts(len(seen))[1]]
    doubt = baselines.softmax(LabelledPredictions(scored.table, scored.outputs, scored.truth, ()))
    title = name if data == own else f"{name}, on {data}"
    return Addition(title, Score(doubt, scored.wrong), Detected.of(seen, splits(len(seen))))


def review_table(results: Mapping[str, Result]) -> str:
    rows = []
    for name, x in results.items():
        best = min(x.rivals, key=lambda rival: x.rivals[rival].load())
        loads = (x.softmax, x.rivals[best], x.ours.model, x.ours.corrected)
        accuracies = (100 * (1 - y.wrong.mean()) for y in (x.softmax, x.ours.corrected))
        figures = [*accuracies, *(y.load() for y in loads)]
        rows.append([name, f"{x.labels:,}", *(f"{y:.1f}" for y in figures), best])
    header = ["Model", "Labels", "Accuracy", "Corrected accuracy", "Review: softmax", "Best rival"]
    return markdown.table([*header, OURS, "Corrected", "Which rival"], rows)


def ratio_table(results: Mapping[str, Result]) -> str:
    """Review over softmax's: the geometric mean over the models that err more than the budget."""
    rows = []
    for budget in BUDGETS:
        needy = [x for x in results.values() if x.softmax.wrong.mean() > budget]
        columns = [
            [(x.ours.errors, x.softmax) for x in needy],
            [(x.ours.model, x.softmax) for x in needy],
            [(x.ours.corrected, x.softmax) for x in needy],
            [(y.ours.corrected, y.softmax) for x in needy for y in x.additions[-1:] or [x]],
        ]
        means = [
            stats.gmean([ours.load(budget) / rival.load(budget) for ours, rival in pairs])
            for pairs in columns
            if pairs
        ]
        rows.append([f"{budget:.0%}", len(needy), *(f"{mean:.2f}" for mean in means)])
    header = ["Budget", "Models", "By score alone", OURS, "Corrected", "With the last addition"]
    return markdown.table(header, rows)


def auroc_tables(results: Mapping[str, Result]) -> list[str]:
    gains, few, every = [], [], {}
    for name, x in results.items():
        best, ours = max(x.rivals, key=lambda rival: x.rivals[rival].auroc()), x.ours.errors
        calibration = "{:.3f} ({:.3f})".format(*ours.calibration_errors())
        gains.append([name, ours.gain(x.softmax), best, ours.gain(x.rivals[best]), calibration])
        draws = [y.errors.auroc() - x.softmax.auroc() for y in x.on_few]
        load = np.mean([y.model.load() for y in x.on_few])
        few.append([name, f"{np.mean(draws):+.2f}", f"{min(draws):+.2f}", f"{load:.1f}"])
        scores = {**x.rivals, f"{OURS}, neighbours only": x.neighbours_only, OURS: ours}
        every[name] = {score: f"{y.auroc():.2f}" for score, y in scores.items()}
    names = max(every.values(), key=len)
    return [
        markdown.table(
            ["Model", "Over softmax", "Best rival", "Over it", "Calibration error"], gains
        ),
        markdown.table(["Model", f"On {FEW} labels, over softmax", "Worst draw", "Review"], few),
        markdown.table(
            ["AUROC", *every], [[x, *(y.get(x, "") for y in every.values())] for x in names]
        ),
    ]


def addition_table(results: Mapping[str, Result]) -> str:
    rows = [
        [
            *(name, x.name, x.ours.errors.gain(x.softmax)),
            *(f"{y.load():.1f}" for y in (x.softmax, x.ours.model, x.ours.corrected)),
        ]
        for name, result in results.items()
        for x in result.additions
    ]
    header = ["Model", "Addition", "AUROC over softmax", "Review: softmax", OURS, "Corrected"]
    return markdown.table(header, rows)


def draw(results: Mapping[str, Result], path: Path) -> None:
    """Each model's review load against the budget, up to its error rate or 10%."""
    from matplotlib.figure import Figure

    figure = Figure((11, 2.7 * -(-len(results) // 4) + 0.4), layout="constrained")
    for number, (name, x) in enumerate(results.items(), 1):
        axes = figure.add_subplot(-(-len(results) // 4), 4, number, title=name)
        budgets = np.linspace(0.1, 1, 40) * min(x.softmax.wrong.mean(), 0.1)
        best = [min(rival.load(budget) for rival in x.rivals.values()) for budget in budgets]
        axes.plot(100 * budgets, best, ":", color="#d55e00", label="The best rival")
        for label, score, style, colour in (
            ("Softmax", x.softmax, "-", "grey"),
            (OURS, x.ours.model, "-", "#0072b2"),
            (f"{OURS}, with corrected answers", x.ours.corrected, "--", "#009e73"),
        ):
            loads = [score.load(budget) for budget in budgets]
            axes.plot(100 * budgets, loads, style, color=colour, label=label)
        axes.set(xlabel="Error budget, %", ylabel="Inputs to review, %", xlim=0, ylim=0)
        axes.title.set_fontsize(10)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default every model, with seed 0")
    parser.add_argument("--figure", type=Path, help="draws review load against budget")
    datasets.add_data_option(parser)
    options = parser.parse_args(arguments)
    results = {x: measured(y, options.data) for x, y in tables.titled(options.models).items()}
    found = review_table(results), ratio_table(results), addition_table(results)
    print(*found, *auroc_tables(results), sep="\n\n")
    if options.figure:
        draw(results, options.figure)


if __name__ == "__main__":
    main()
