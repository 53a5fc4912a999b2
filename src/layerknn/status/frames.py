"""The figures of a status by day, by class and by segment."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core.classes import Classes
from layerknn.core.keys import by_key
from layerknn.detector.guarantees import clauses
from layerknn.journal import legend
from layerknn.status.account import Ledger, is_kept, together
from layerknn.status.history import History
from layerknn.status.present import far_fewer
from layerknn.status.rates import Verdicts
from layerknn.status.result import BROKEN, KEPT, UNPROVEN, Estimate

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
_OF_DAYS = {
    "budget": str,
    "new_detector": bool,
    **dict.fromkeys(["queued", "open"], int),
    **dict.fromkeys(["account", "account_low", "account_high"], float),
}
_NO_ACCOUNT = (math.nan,) * 3


def by_class(
    verdicts: Verdicts, fitted_on: int, drifted: bool, showing: Sequence[int], classes: Classes
) -> "pd.DataFrame":
    """The table by predicted class. Accepted answers are listed under the answer.

    A label with several parts counts under each of its classes.
    """
    import pandas as pd

    def rows_by_class(codes: np.ndarray) -> dict[int, np.ndarray]:
        members, rows = legend.members(verdicts.legend.labels(codes))
        return {index: rows[places] for index, places in by_key(members)}

    predicted, answered = rows_by_class(verdicts.prediction), rows_by_class(verdicts.answer)
    indices, nothing, rows = sorted(predicted.keys() | answered.keys()), np.empty(0, int), []
    for index in indices:
        part, answers = (verdicts[x.get(index, nothing)] for x in (predicted, answered))
        overall = part.error_rate(fitted_on * len(part) / len(verdicts), drifted)
        accepted = answers.accepted_error_rate(fitted_on * len(answers) / len(verdicts), drifted)
        rows.append(_row(part, index in showing, overall, accepted))
    labels = pd.Index([legend.name(x, classes) for x in indices], name="class")
    return pd.DataFrame(rows, labels, list(_TYPES)).astype(_TYPES)


def by_segment(
    verdicts: Verdicts,
    names: Mapping[int, str],
    verdict: Callable[[int, np.ndarray], str],
    drifted: bool,
) -> "pd.DataFrame":
    """Broken segments come first, then those that are held back, and then by surely high errors.

    One that is held back has few accepted answers or none, so its errors cannot show its trouble.
    `verdict` gives that of a segment's number and its rows.
    """
    import pandas as pd

    found, types = {}, {**_TYPES, "budget": str}
    for number, rows in by_key(verdicts.segment):
        part = verdicts[rows]
        unsure = drifted or part.unchecked
        rates = part.error_rate(1, unsure), part.accepted_error_rate(1, unsure)
        found[names[number]] = [*_row(part, None, *rates), verdict(number, rows)]
    frame = pd.DataFrame(found.values(), pd.Index(found, name="segment"), list(types)).astype(types)
    counts, usual = frame["inputs"].to_numpy(), verdicts.accepted.sum() / max(len(verdicts), 1)
    held_back = far_fewer(1 - frame["review_share"].to_numpy(), counts, usual)
    errors = frame["accepted_error_rate"], frame["accepted_error_rate_low"]
    keys = *errors, held_back, frame["budget"] == BROKEN
    return frame.iloc[np.lexsort(-np.nan_to_num(np.array(keys, float)))]


def single_day(verdicts: Verdicts, fitted_on: int, drifted: bool, budget: str) -> "pd.DataFrame":
    rows = [[*_day(verdicts, fitted_on, drifted), budget, False, 0, 0, *_NO_ACCOUNT]]
    return _days({date.today(): row for row in rows if len(verdicts)})


def by_day(
    history: History, chosen: np.ndarray, fitted_on: int, alpha: float, last: int | None = None
) -> "pd.DataFrame":
    """The table of the `chosen` positions by day, or by their `last` days alone.

    A day's `drift` and `budget` tell whether it lay in one, as far as is known by now. `drift` is
    missing where the detector of that day cannot be tested any more.
    """
    evidence = history.evidence if len(chosen) == len(history) else history.evidence[chosen]
    days = [(day, chosen[rows]) for day, rows in by_key(history.days[chosen])][-(last or 0) :]
    judges, terms = history.records["detector"], evidence.terms
    arrivals = np.flatnonzero(np.diff(np.maximum.accumulate(judges))) + 1
    ends = {day: int(history.days.searchsorted(day, "right")) for day, _ in days}
    with history.journal.snapshot():
        drifts = history.drifts(list(ends.values()))
    ledgers: dict[Any, Ledger] = {}
    found = {}
    for day, rows in days:
        asked, words, account = terms[int(judges[rows].max())], [], _NO_ACCOUNT
        first, end = history.days.searchsorted(day), ends[day]
        for clause in clauses(asked):
            if clause not in ledgers:
                ledgers[clause] = Ledger(clause, evidence, alpha / len(clauses(asked)))
            ledger = ledgers[clause]
            promise = ledger.promise(asked.alpha, 0, end)
            broken = any(x.began < end and first < (x.ended or math.inf) for x in ledger.breaks)
            words.append(BROKEN if broken else KEPT if is_kept(promise) else UNPROVEN)
            if clause.kind == "max_risk" and promise.covered:
                guess = min(max(ledger.estimate(end), promise.overrun), promise.allowance)
                beyond = np.array([guess, promise.overrun, promise.allowance])
                account = tuple((clause.limit + beyond / promise.covered).clip(0, 1))
        part, drift = history.verdicts[rows], bool(drifts[end]) if end in drifts else None
        queued = part.drawn | ~part.accepted
        work = queued.sum(), (queued & ~part.answered).sum()
        new = bool(((arrivals >= first) & (arrivals < end)).any())
        row = [*_day(part, fitted_on, drift), together(words), new, *work, *account]
        found[date.fromordinal(day)] = row
    return _days(found)


def _day(verdicts: Verdicts, fitted_on: int, drift: bool | None) -> list[Any]:
    overall = verdicts.error_rate(fitted_on, bool(drift))
    return _row(verdicts, drift, overall, verdicts.accepted_error_rate(fitted_on, bool(drift)))


def _days(rows: Mapping[date, list[Any]]) -> "pd.DataFrame":
    import pandas as pd

    types, index = _TYPES | _OF_DAYS, pd.DatetimeIndex(list(rows), name="day")
    return pd.DataFrame(list(rows.values()), index, list(types)).astype(types)


def _row(verdicts: Verdicts, drift: bool | None, *rates: Estimate) -> list[Any]:
    """The values of `_TYPES`."""
    shares = [x.mean() if len(x) else math.nan for x in (~verdicts.accepted, verdicts.unfamiliar)]
    labels = (verdicts.answered & (verdicts.drawn | verdicts.accepted)).sum()
    counts = labels, (verdicts.drawn & ~verdicts.answered).sum()
    parts = [getattr(rate, part) for rate in rates for part in _PARTS.values()]
    return [len(verdicts), drift, *shares, *counts, *parts]
