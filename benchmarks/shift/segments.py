"""How often a budget is broken in some segment of the census, with and without `segment=`.

The people of 2015 who served neither the model nor the fit are the population, and each
calibration draws from them. So every segment's true error rate is known.

python -m benchmarks.shift.segments --data DATA
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

import layerknn as lk
from benchmarks.shared import markdown
from layerknn.core.errors import muted
from layerknn.core.observation import Observation, concatenate
from layerknn.data.side_data import segment_names
from layerknn.detector.guarantees import Guarantees, Scores

ASKED = Guarantees(max_risk=0.1)
TRAINED, FITTED, CALIBRATED, DRAWS = 10_000, 3_000, 10_000, 100
COLUMNS = {"SEX": "Sex", "MAR": "Marital status", "CIT": "Citizenship", "SCHL": "Schooling"}


def census(folder: Path) -> tuple[lk.Detector, Observation, pd.DataFrame]:
    """A fitted detector, and the population as it sees them and as a table."""
    table = pd.read_parquet(folder / "employment" / "reference.parquet")
    table = table.sample(frac=1, random_state=0)
    x = table.drop(columns=["id", "employed", "year", "prediction", "predicted_probability"])
    y, start = table["employed"].to_numpy(int), TRAINED + FITTED
    model = HistGradientBoostingClassifier(random_state=0).fit(x[:TRAINED], y[:TRAINED])
    with TemporaryDirectory() as path:
        monitor = lk.Monitor.build(model, (x[:TRAINED], y[:TRAINED]), Path(path) / "run")
        monitor.fit((x[TRAINED:start], y[TRAINED:start]))
        blocks = monitor._pipeline(monitor._state).observe_for(
            (x[start:], y[start:]), {}, labels=True
        )
        return monitor.detector, concatenate(list(blocks)), x[start:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    detector, everyone, table = census(parser.parse_args().data)
    scores = Scores.joined([rating.scores(ASKED) for _, rating in detector._rated(everyone)])
    wrong, random, found = scores.answer != everyone.truth, np.random.default_rng(0), []
    segments = {column: segment_names(table[column]) for column in COLUMNS}
    for _ in range(DRAWS):
        rows = random.integers(len(everyone), size=CALIBRATED)
        drawn = everyone[rows]
        with muted():
            plain = detector._calibrated(drawn, ASKED)._policy
        for column, names in segments.items():
            with muted():
                named = replace(drawn, segments=names[rows])
                policy = detector._calibrated(named, replace(ASKED, by_segment=True))._policy
            # Both are held to the same groups: each large segment, and the others together.
            own = [x for x in policy.segment_budgets if x]
            groups = pd.Index(own).get_indexer(names) + 1
            for way, rule in (("For all", plain), ("By segment", policy)):
                accepted = rule.accepts(scores, names)
                counts, errors = (np.bincount(groups, x) for x in (accepted, accepted & wrong))
                worst = (errors / counts.clip(1)).max()
                found.append(
                    (column, way, len(own), worst > ASKED.max_risk, worst, accepted.mean())
                )
    frame = pd.DataFrame(found, columns=["column", "way", "own", "broken", "worst", "accepted"])
    lines = [
        [
            f"{COLUMNS[column]}, {x.own:.0f} of {table[column].nunique()}",
            way,
            f"{x.broken:.0%}",
            f"{x.worst:.1%}",
            f"{1 - x.accepted:.1%}",
        ]
        for (column, way), x in frame.groupby(["column", "way"], sort=False).mean().iterrows()
    ]
    header = (
        "Column, and its large segments",
        "Budget",
        "Broken",
        "Mean error rate of the worst",
        "To review",
    )
    print(f"The population has {len(everyone):,} people.\n\n{markdown.table(header, lines)}")


if __name__ == "__main__":
    main()
