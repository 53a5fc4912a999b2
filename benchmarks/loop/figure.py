"""The picture of a month: people's work day by day, and the errors so far against the budget."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.loop.stream import Day

CHANGE_DAY = 9
_COLOURS = "#1d4ed8", "#b45309", "#6b7280", "#047857"


def draw(
    path: Path, title: str, loops: Mapping[str, Sequence[Sequence[Day]]], max_risk: float
) -> None:
    """Each loop's runs are added up."""
    figure = Figure((9, 3.2), dpi=150, layout="constrained")
    work, errors = figure.subplots(1, 2, sharex=True)
    for (name, runs), colour in zip(loops.items(), _COLOURS, strict=False):
        inputs, accepted, wrong, seen = np.sum(runs, axis=0).T
        days = np.arange(1, len(inputs) + 1)
        work.plot(days, 100 * seen / inputs, color=colour, label=name)
        errors.plot(days, 100 * wrong.cumsum() / accepted.cumsum().clip(1), color=colour)
    errors.axhline(100 * max_risk, color="black", linewidth=1)
    errors.annotate("Budget", (1, 100 * max_risk), (0, 3), textcoords="offset points")
    work.set(title="Inputs that people see (%)", ylim=(0, None))
    errors.set(title="Wrong among all accepted so far (%)", ylim=(0, 130 * max_risk))
    for axes in (work, errors):
        axes.axvline(CHANGE_DAY - 0.5, color="#9ca3af", linestyle=":")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("Day")
    work.legend(frameon=False, loc="upper right")
    figure.suptitle(f"{title} from day {CHANGE_DAY}")
    figure.savefig(path)
