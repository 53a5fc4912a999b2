"""A status by day and by class."""

import math
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.detector.guarantees import Names
from layerknn.status import budgets
from layerknn.status.drift_test import Drift
from layerknn.status.facts import Facts
from layerknn.status.history import History
from layerknn.status.result import Estimate

if TYPE_CHECKING:
    import pandas as pd

_RATES = "error_rate", "accepted_error_rate"
_PARTS = {"": "value", "_low": "low", "_high": "high", "_labelled": "labelled"}
_TYPES = {
    "inputs": int,
    "drift": "boolean",
    "review_share": float,
    "unfamiliar_share": float,
    "labels": int,
    "unanswered": int,
    **{rate + part: bool if part == "_labelled" else float for rate in _RATES for part in _PARTS},
}


def by_class(
    facts: Facts, fitted_on: int, drifted: bool, showing: Sequence[int], names: Names
) -> "pd.DataFrame":
    """Accepted answers are listed under the answer, which may not be the prediction."""
    import pandas as pd

    predicted, answered = dict(_split(facts.prediction)), dict(_split(facts.answer))
    classes, nothing, rows = sorted(predicted.keys() | answered.keys()), np.empty(0, int), []
    for index in classes:
        part, answers = (facts[x.get(index, nothing)] for x in (predicted, answered))
        overall = part.error_rate(fitted_on * len(part) / len(facts), drifted)
        accepted = answers.accepted_error_rate(fitted_on * len(answers) / len(facts), drifted)
        rows.append(_row(part, index in showing, overall, accepted))
    labels = pd.Index([budgets.name_of(index, names) for index in classes], name="class")
    return pd.DataFrame(rows, labels, list(_TYPES)).astype(_TYPES)


def of_batch(facts: Facts, fitted_on: int, drifted: bool, budget: str) -> "pd.DataFrame":
    rows = [_day(facts, fitted_on, drifted, budget, False)] if len(facts) else []
    return _days([date.today()] * len(rows), rows)


def by_day(history: History, first: int, fitted_on: int) -> "pd.DataFrame":
    """A day's `drift` and `budget` are those at its end, or before a new detector's arrival.

    `drift` is missing where the detector of that day cannot be tested any more.
    """
    facts = history.facts
    if first >= len(facts):
        return _days([], [])
    times = facts.time[first:]
    begin, last = date.fromtimestamp(times.min()), date.fromtimestamp(times.max())
    dates = [begin + timedelta(day) for day in range((last - begin).days + 1)]
    midnights = np.array([datetime.combine(day, time()).timestamp() for day in dates])
    days = {
        dates[x - 1]: first + rows for x, rows in _split(midnights.searchsorted(times, "right"))
    }
    arrivals = history.arrivals[1:]
    ends = {
        day: [*arrivals[(arrivals > rows[0]) & (arrivals <= rows[-1])].tolist(), int(rows[-1]) + 1]
        for day, rows in days.items()
    }
    drifts: dict[int, Drift | None] = {}
    moments = np.unique(np.concatenate(list(ends.values())))
    for detector, places in _split(np.array([history.newest(end) for end in moments])):
        if history.reference(detector):
            own = moments[places].tolist()
            drifts |= zip(own, history.drift(detector, own), strict=True)
    found = []
    for day, rows in days.items():
        known = [drifts[end] is not None for end in ends[day] if end in drifts]
        words = [x.word for end in ends[day] for x in history.verdicts(end, drifts.get(end))]
        new = bool(np.isin(arrivals, rows).any())
        drifted = any(known) if known else None
        found.append(_day(facts[rows], fitted_on, drifted, budgets.together(words), new))
    return _days(list(days), found)


def _day(facts: Facts, fitted_on: int, drift: bool | None, budget: str, new: bool) -> list[Any]:
    overall = facts.error_rate(fitted_on, bool(drift))
    accepted = facts.accepted_error_rate(fitted_on, bool(drift))
    return [*_row(facts, drift, overall, accepted), budget, new]


def _days(days: Sequence[date], rows: Sequence[list[Any]]) -> "pd.DataFrame":
    import pandas as pd

    types = {**_TYPES, "budget": str, "new_detector": bool}
    return pd.DataFrame(rows, pd.DatetimeIndex(list(days), name="day"), list(types)).astype(types)


def _row(facts: Facts, drift: bool | None, *rates: Estimate) -> list[Any]:
    """The values of `_TYPES`."""
    shares = [x.mean() if len(x) else math.nan for x in (~facts.accepted, facts.unfamiliar)]
    counts = [(facts.spot & x).sum() for x in (facts.answered, ~facts.answered)]
    counts[1] += facts.waiting.sum()
    parts = [getattr(rate, part) for rate in rates for part in _PARTS.values()]
    return [len(facts), drift, *shares, *counts, *parts]


def _split(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each key with its positions, both in ascending order."""
    order = np.argsort(keys, kind="stable")
    values, firsts = np.unique(keys[order], return_index=True)
    return zip(values.tolist(), np.split(order, firsts)[1:], strict=True)
