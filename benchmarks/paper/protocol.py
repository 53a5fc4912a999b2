"""The paper's evaluation: regressions that tell right predictions from wrong ones."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import train_test_split

from benchmarks.shared import markdown

KS = (3, 5, 10, 20)
MEASURES = ("DC", "LU")
REGRESSIONS = ("SM", "DC", "LU", "DC+LU", "SM+DC+LU")
METRICS = ["AUROC", "AUPR⁺", "AUPR⁻"]
SCORINGS = ("hard decisions", "continuous scores")

# Tables 1 and 2 of Font, Jorro-Aragoneses and Alaíz, arXiv 2506.19895, as the three METRICS.
PUBLISHED = {
    "mnist": {
        "DC, k = 3": (84.65, 99.57, 17.0),
        "DC, k = 5": (80.39, 99.46, 15.6),
        "DC, k = 10": (80.14, 99.45, 13.8),
        "DC, k = 20": (77.61, 99.38, 10.94),
        "LU, k = 3": (85.91, 99.61, 13.07),
        "LU, k = 5": (90.81, 99.74, 17.64),
        "LU, k = 10": (90.58, 99.74, 16.43),
        "LU, k = 20": (91.03, 99.75, 19.05),
        "None": (50.00, 98.39, 1.61),
        "SM": (90.03, 99.60, 33.96),
        "DC": (83.67, 99.34, 25.10),
        "LU": (92.55, 99.70, 24.75),
        "DC+LU": (92.81, 99.71, 26.76),
        "SM+DC+LU": (92.93, 99.71, 27.89),
    },
    "cifar10": {
        "DC, k = 3": (67.65, 72.22, 50.37),
        "DC, k = 5": (69.36, 73.41, 52.07),
        "DC, k = 10": (70.49, 74.09, 53.52),
        "DC, k = 20": (71.38, 74.54, 55.03),
        "LU, k = 3": (67.91, 72.29, 50.84),
        "LU, k = 5": (70.49, 74.24, 53.18),
        "LU, k = 10": (70.01, 73.83, 52.8),
        "LU, k = 20": (70.47, 74.19, 53.22),
        "None": (50.00, 60.80, 39.20),
        "SM": (71.33, 73.77, 55.50),
        "DC": (71.13, 73.41, 55.71),
        "LU": (72.30, 74.60, 56.37),
        "DC+LU": (73.49, 75.59, 57.56),
        "SM+DC+LU": (73.80, 75.78, 57.99),
    },
}


@dataclass(frozen=True)
class Predictions:
    """What the regressions see of the test set.

    Attributes:
        correct: Whether the network was right, (n,).
        softmax: Its largest probability, (n, 1).
        measures: For each of `MEASURES` and `KS`, the values by layer, (n, layers).
    """

    correct: np.ndarray
    softmax: np.ndarray
    measures: dict[tuple[str, int], np.ndarray]


def repeat(predictions: Predictions, splits: int) -> pd.DataFrame:
    """The metrics in percent, by `scoring`, `split` and `row`. DC and LU also have their `k`."""
    records = [
        {"scoring": scoring, "split": split, "row": row, **values}
        for scoring in SCORINGS
        for split in range(splits)
        for row, values in one_split(predictions, split, hard=scoring == SCORINGS[0]).items()
    ]
    return pd.DataFrame(records)


def one_split(predictions: Predictions, seed: int, hard: bool) -> dict[str, dict[str, float]]:
    """Table 1's rows on 16% of the predictions, which choose k, and Table 2's on another 20%."""
    correct = predictions.correct

    def split(rows: np.ndarray) -> list[np.ndarray]:
        return train_test_split(rows, test_size=0.2, random_state=seed, stratify=correct[rows])

    def regress(features: np.ndarray, fit: np.ndarray, score: np.ndarray) -> dict[str, float]:
        model = LogisticRegression(class_weight="balanced", solver="newton-cholesky")
        odds = model.fit(features[fit], correct[fit]).decision_function(features[score])
        return _metrics(correct[score], np.sign(odds) if hard else odds)

    train, test = split(np.arange(len(correct)))
    fit, validation = split(train)
    rows, chosen, features = {}, {}, {"SM": predictions.softmax}
    for measure in MEASURES:
        by_k = {k: regress(predictions.measures[measure, k], fit, validation) for k in KS}
        rows |= {f"{measure}, k = {k}": values for k, values in by_k.items()}
        chosen[measure] = KS[np.argmax([by_k[k]["AUROC"] for k in KS])]
        features[measure] = predictions.measures[measure, chosen[measure]]
    rows["None"] = _metrics(correct[test], np.zeros(len(test)))
    for name in REGRESSIONS:
        rows[name] = regress(np.hstack([features[part] for part in name.split("+")]), train, test)
    for measure in MEASURES:
        rows[measure]["k"] = chosen[measure]
    return rows


def _metrics(correct: np.ndarray, trust: np.ndarray) -> dict[str, float]:
    values = (
        roc_auc_score(correct, trust),
        average_precision_score(correct, trust),
        average_precision_score(~correct, -trust),
    )
    return {metric: 100 * value for metric, value in zip(METRICS, values, strict=True)}


def tables(results: pd.DataFrame, name: str) -> str:
    """Tables 1 and 2 in Markdown, the paper's figures beside those of `repeat`."""
    header = ["", "Source", *METRICS]
    first, second = [], []
    by_row = results.set_index(["row", "scoring", "split"]).sort_index()
    for row, published in PUBLISHED[name].items():
        lines = [[f"**{row}**", "paper", *(f"{value:.1f}" for value in published), ""]]
        for scoring in SCORINGS:
            ours = by_row.loc[row, scoring]
            gain = ours["AUROC"] - by_row.loc["SM", scoring]["AUROC"]
            lines.append(["", scoring, *(_interval(ours[metric]) for metric in METRICS)])
            lines[-1].append("" if row in ("None", "SM") else _interval(gain, "+.1f"))
        if "k =" in row:
            first += [line[:-1] for line in lines]
        else:
            second += lines
    choices = [
        [measure, scoring, *((by_row.loc[measure, scoring]["k"] == k).sum() for k in KS)]
        for measure in MEASURES
        for scoring in SCORINGS
    ]
    parts = [
        "Table 1, on the validation data:",
        markdown.table(header, first),
        "The number of splits that chose each k:",
        markdown.table(["Measure", "Scored on", *(f"k = {k}" for k in KS)], choices),
        "Table 2, on the test data:",
        markdown.table([*header, "AUROC − SM"], second),
    ]
    return "\n\n".join(parts)


def _interval(values: pd.Series, style: str = ".1f") -> str:
    """The mean, and the range of the middle 95% of the splits."""
    low, high = np.percentile(values, [2.5, 97.5])
    return f"{values.mean():{style}} ({low:{style}} to {high:{style}})"
