"""Draws the errors of the Banking77 model from day to day, as new intents appear.

python -m benchmarks.shift.curve --data DATA --out docs/images/drift.png
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.shift import shifts, tasks

DAILY, CALM_DAYS, SHIFTED_DAYS = 250, 4, 11
SPOT_CHECK, AFTER_ALARM = 0.3, 0.5


def days_of(task: tasks.Task, shift: str) -> pd.DataFrame:
    """The queue is answered daily. From the first alert on, `learn` runs every other day."""
    parts = [(task.usual, x) for x in range(CALM_DAYS)]
    parts += [(task.shifts[shift], x) for x in range(SHIFTED_DAYS)]
    rows, alerted = [], False
    with TemporaryDirectory() as folder:
        monitor = shifts.fitted(task, Path(folder) / "run")
        for day, (source, part) in enumerate(parts, 1):
            inputs, morning = source[part * DAILY : (part + 1) * DAILY], time.time()
            result = shifts.review(monitor, inputs, AFTER_ALARM if alerted else SPOT_CHECK)
            status = monitor.status(since=morning)
            wrong, rate = pd.Series(result.answer != inputs.labels), status.error_rate
            alerted |= (alert := monitor.status().alert)
            learns = alerted and day % 2 == 0
            errors = wrong.mean(), rate.low, rate.high, result.error_probability.mean()
            verdicts = wrong[result.accepted].mean(), status.review_share
            rows.append([day, *errors, *verdicts, alert, learns])
            if learns:
                monitor.learn()
    names = ["day", "errors", "low", "high", "expected", "accepted", "review", "alert", "learns"]
    return pd.DataFrame(rows, columns=names).set_index("day")


def draw(days: pd.DataFrame, max_risk: float) -> Figure:
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    errors, accepted, review = figure.subplots(3, sharex=True, height_ratios=[3, 2, 2])
    errors.fill_between(
        days.index, days.low, days.high, alpha=0.25, lw=0, label="Status's interval"
    )
    errors.plot(days.errors, "o-", color="black", ms=4, label="True")
    errors.plot(days.expected, "--", label="Expected without labels")
    accepted.plot(days.accepted, "o-", color="black", ms=4, label="True")
    accepted.axhline(max_risk, color="C3", ls=":", label="Budget")
    review.plot(days.review, "o-", color="black", ms=4)
    for day in days.index[days.learns]:
        review.annotate("learn", (day + 0.5, 0.03), rotation=90, ha="center", color="dimgrey")
    titles = "The model's errors", "Errors among accepted answers", "Inputs that need review"
    for axes, title in zip((errors, accepted, review), titles, strict=True):
        for index, day in enumerate(days.index[days.alert]):
            label = "Status alerts" if axes is errors and not index else None
            axes.axvspan(day - 0.5, day + 0.5, color="C1", alpha=0.15, lw=0, label=label)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    errors.set_ylim(top=1.3 * days.high.max())
    errors.legend(frameon=False, loc="upper center", ncols=4, fontsize=9)
    accepted.legend(frameon=False)
    review.set(xlabel=f"Day. New intents appear on day {CALM_DAYS + 1}.", xticks=days.index)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of data sets")
    parser.add_argument("--out", type=Path, required=True, help="the picture to write")
    arguments = parser.parse_args()
    task = tasks.banking(arguments.data)
    days = days_of(task, tasks.NEW_IN_A_TENTH)
    print(days.to_csv())
    draw(days, task.max_risk).savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
